"""`solo export`."""

import pickle
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import torchvision

import solo
from solo.cli import main
from solo.exports import formats
from tests.support import checkpoint, finish, saved_backbone, start, tiny

pytestmark = pytest.mark.slow

VIT = {"patch_size": 4, "embed_dim": 12, "depth": 1}
close = torch.testing.assert_close


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return saved_backbone(tmp_path_factory.mktemp("resnet"), "resnet18", 32)


@pytest.mark.parametrize(
    ("name", "channels", "kwargs"),
    [
        ("test_resnet", 3, {}),
        ("test_resnet", 5, {}),
        ("test_convnext", 1, {}),
        ("vit_tiny", 1, VIT | {"reg_tokens": 2}),
        ("vit_tiny", 3, VIT | {"img_size": 48, "position_resizing": "plain"}),
    ],
)
def test_timm(name, channels, kwargs):
    model, images = (
        saved_backbone("m", name, 32, channels, **kwargs),
        torch.randn(2, channels, 32, 32),
    )
    for _ in range(2):  # an export may replace an export
        solo.export(model, "timm", "out")
    net = timm.create_model("local-dir:out", pretrained=True).eval()
    close(net(images), solo.load_backbone(model)(images))
    close(net(images), solo.load_backbone("out")(images))
    inputs = timm.data.resolve_model_data_config(net)
    assert (tuple(inputs["input_size"]), list(inputs["std"])) == (
        (channels, 32, 32),
        [0.3] * channels,
    )
    assert timm.create_model("local-dir:out", pretrained=True, num_classes=7)(images).shape == (
        2,
        7,
    )
    assert "local-dir:" in Path("out/README.md").read_text()


@pytest.mark.matrix
def test_timm_needs_no_solo(resnet):
    solo.export(resnet, "timm", "out")
    program = "import sys, timm; sys.modules['solo'] = None\n"
    program += "print(timm.create_model('local-dir:out', pretrained=True).num_features)"
    assert finish(start(program=["-c", program]))[0].strip() == "512"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs"), [("small_cnn", {}), ("vit_tiny", VIT | {"img_size": 24})]
)
def test_onnx_takes_any_batch(name, kwargs):
    model = saved_backbone("m", name, **kwargs)
    session = onnxruntime.InferenceSession(solo.export(model, "onnx", "m.onnx").path)
    for images in (torch.randn(1, 3, 16, 16), torch.randn(5, 3, 16, 16)):
        [feats] = session.run(["features"], {"images": images.numpy()})
        close(torch.tensor(feats), solo.load_backbone(model)(images), atol=1e-4, rtol=1e-4)
    assert b"site-packages" not in Path("m.onnx").read_bytes()


def test_torchvision(resnet):
    theirs, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, 32, 32)
    state = torch.load(solo.export(resnet, "torchvision", "r.pth").path, weights_only=True)
    assert theirs.load_state_dict(state, strict=False) == (["fc.weight", "fc.bias"], [])
    theirs.fc = torch.nn.Identity()
    close(theirs(images), solo.load_backbone(resnet)(images))


@pytest.mark.parametrize("out", ["r.pkl", "r.pth"])
def test_detectron2(resnet, out):
    path, ours = (
        solo.export(resnet, "detectron2", out).path,
        solo.load_backbone(resnet).state_dict(),
    )
    content = pickle.loads(path.read_bytes()) if out == "r.pkl" else torch.load(path)
    assert content["matching_heuristics"] and len(content["model"]) == 100
    for theirs, name in {
        "stem.conv1.weight": "conv1.weight",
        "stem.conv1.norm.running_var": "bn1.running_var",
        "res2.1.conv2.norm.running_mean": "layer1.1.bn2.running_mean",
        "res5.0.shortcut.weight": "layer4.0.downsample.0.weight",
        "res3.0.shortcut.norm.running_var": "layer2.0.downsample.1.running_var",
    }.items():
        close(torch.as_tensor(content["model"][theirs]), ours[name])


@pytest.mark.parametrize(
    ("method", "flags", "prefix"),
    [
        ("dino", [], "backbone"),
        ("byol", ["--teacher"], "momentum_backbone"),
    ],
)
def test_the_validated_network_is_the_default(images, method, flags, prefix):
    run = solo.pretrain(tiny(images, method, "vit", max_steps=2, precision="32-true"))
    state, name = checkpoint(run)["state_dict"], "blocks.0.mlp.fc1.weight"
    assert not torch.equal(state[f"backbone.{name}"], state[f"momentum_backbone.{name}"])
    assert main(["export", str(run), "--format", "timm", "--out", "out", *flags]) == 0
    assert torch.equal(solo.load_backbone("out").state_dict()[name], state[f"{prefix}.{name}"])


@pytest.mark.parametrize(
    ("format", "name", "changes", "said"),
    [
        ("timm", "small_cnn", {}, "cannot express small_cnn"),
        ("timm", "test_resnet", {"stem": "cifar"}, "CIFAR stem"),
        ("torchvision", "resnet18", {"stem": "cifar"}, "CIFAR stem"),
        ("torchvision", "resnet18", {"channels": 1}, "1 channels"),
        ("detectron2", "vit_tiny", VIT, "only ResNets"),
    ],
)
def test_what_a_format_cannot_express(format, name, changes, said):
    with pytest.raises(solo.ConfigError, match=said):
        solo.export(saved_backbone("m", name, **changes), format, "out")
    assert [path.name for path in Path().iterdir()] == ["m"]


def test_an_export_that_differs_is_not_written(resnet, monkeypatch):
    solo.export(resnet, "torchvision", "r.pth")
    earlier = Path("r.pth").read_bytes()
    inode = Path("r.pth").stat().st_ino  # a second export could have the same bytes
    plain = torchvision.models.resnet18
    other = lambda: plain(norm_layer=lambda width: torch.nn.BatchNorm2d(width, eps=1))  # noqa: E731
    monkeypatch.setattr(formats.torchvision.models, "resnet18", other)
    with pytest.raises(solo.TrainingError, match="differs"):
        solo.export(resnet, "torchvision", "r.pth")
    assert Path("r.pth").read_bytes() == earlier
    assert Path("r.pth").stat().st_ino == inode


def test_an_export_never_replaces_its_source(resnet):
    for format, out in (("timm", resnet), ("torchvision", f"{resnet}/model.safetensors")):
        with pytest.raises(solo.ConfigError, match="--out"):
            solo.export(resnet, format, out)


@pytest.mark.matrix
@pytest.mark.parametrize(("format", "name"), [("timm", "out"), ("state_dict", "out.pt")])
def test_from_a_bucket_into_a_bucket(resnet, bucket, format, name):
    model = bucket.put_folder(resnet, "model")
    for _ in range(2):
        said = str(solo.export(model, format, f"{bucket}/{name}"))
    assert f"{bucket}/{name}" in said and f'{name}"' in said and "Download it" in said
    ours, theirs = (solo.load_backbone(each).conv1.weight for each in (resnet, f"{bucket}/{name}"))
    assert torch.equal(ours, theirs)
