"""A user's network trains, resumes, and comes back as it went in."""

import copy
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn

import solo
from solo.backbones.families import adapter_for
from solo.cli import main
from solo.nn.dropout import KeyedDrop
from tests.backbones.networks import Encoder, encoder
from tests.support import assert_same_run, checkpoint, on_ranks, random_batch, tiny
from tests.train.test_resume import stopped_after

FUNCTION = "tests.backbones.networks:encoder"
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def short(images, method="simclr", **changes):
    cfg = tiny(images, method, "cnn", **{"max_steps": 2} | changes)
    del cfg["backbone"]
    return cfg | {key: value for key, value in changes.items() if key == "backbone"}


def trained(run):
    state = checkpoint(run)["state_dict"]
    return {k.removeprefix("backbone."): v for k, v in state.items() if k.startswith("backbone.")}


@pytest.mark.parametrize("output", ["vectors", "map", "channels_last", "tokens", "list", "dict"])
def test_every_kind_of_output_gives_the_same_features(output):
    net = encoder(output).eval()
    expected = encoder().eval()(IMAGES)
    torch.testing.assert_close(adapter_for(net).features(IMAGES), expected)
    if output != "vectors":
        assert adapter_for(net).tokens(IMAGES).patches.shape == (2, 16, 6)
        assert adapter_for(net).grid(IMAGES) == (4, 4)


@pytest.mark.parametrize("output", ["text", "integers", "one_row"])
def test_an_unreadable_output_is_refused_before_training(images, output):
    with pytest.raises(solo.ConfigError, match="Encoder returns"):
        solo.pretrain(short(images, run_dir="run"), backbone=encoder(output))
    assert not Path("run").exists()


def test_the_network_comes_back_with_its_own_layers_and_dtype(images, caplog):
    net = encoder("dict").half()
    before = copy.deepcopy(net)
    run = solo.pretrain(short(images, "byol", report={"enabled": True}), backbone=net)
    assert "unused.bias" in caplog.text and "gallery" in (run / "report.html").read_text()
    assert str(net) == str(before) and net.last.weight.dtype == torch.float16
    assert all(param.requires_grad for param in net.parameters())
    assert not torch.equal(net.last.weight, before.last.weight)
    assert torch.equal(net.unused.weight, before.unused.weight)
    later = solo.load_weights(Encoder("dict"), run)
    torch.testing.assert_close(later.state_dict(), trained(run), check_dtype=False)
    torch.testing.assert_close(net.last.weight, later.last.weight.half())
    for name in ("state.pt", "state.safetensors"):
        solo.export(run, "state_dict", name)
        assert solo.load_weights(Encoder(), name).last.weight.equal(later.last.weight)
    Encoder().load_state_dict(torch.load("state.pt"), strict=True)
    features = solo.load_backbone(run, backbone=Encoder("dict"))(IMAGES)
    torch.testing.assert_close(features, later.eval()(IMAGES)["p3"].mean((2, 3)))
    with pytest.raises(solo.DataError, match="another shape"):
        solo.load_weights(Encoder(width=7), run)


def test_it_resumes_whatever_its_new_random_weights(images):
    whole = solo.pretrain(short(images, max_steps=4, run_dir="whole"), backbone=encoder())
    cfg = short(images, max_steps=4, run_dir="parts")
    with stopped_after(2):
        solo.pretrain(cfg, backbone=encoder())
    with pytest.raises(solo.ConfigError, match="different experiment"):
        solo.pretrain(cfg, backbone=Encoder(width=7))
    assert_same_run(solo.pretrain(cfg, backbone=Encoder()), whole, 0)


def _with_a_network_for_each_rank(cfg):
    net = encoder("list") if solo.distributed.rank() == 0 else Encoder("list")
    return solo.pretrain(cfg, backbone=net)


@pytest.mark.matrix
def test_two_ranks_equal_one(images):
    one = solo.pretrain(short(images, "byol", run_dir="one"), backbone=encoder("list"))
    two = on_ranks(2, _with_a_network_for_each_rank, short(images, "byol", run_dir="two"))
    assert_same_run(one, two)


def test_a_stored_run_never_imports_the_function_that_it_names(images, monkeypatch, capsys):
    shutil.copy(Path(__file__).with_name("networks.py"), "my_nets.py")
    monkeypatch.setattr(sys, "path", [*sys.path])
    name = "my_nets.py:encoder"
    run = solo.pretrain(short(images, backbone={"name": name, "kwargs": {"output": "map"}}))
    assert main(["embed", str(run), str(images / "val"), "--out=a.npz", f"--backbone={name}"]) == 0
    del sys.modules["my_nets"]
    Path("my_nets.py").write_text("raise SystemExit('imported')")
    assert main(["embed", str(run), str(images / "val"), "--out=b.npz"]) == 2
    assert f"--backbone {name}" in capsys.readouterr().err
    assert main(["report", str(run)]) == 0
    assert main(["export", str(run), "--format=state_dict", "--out=state.pt"]) == 0
    saved = checkpoint(run)
    saved["hyper_parameters"]["cfg"] |= {"imports": ["my_nets.py"], "backbone": {"name": name}}
    torch.save(saved, "forged.ckpt")
    with pytest.raises(solo.ConfigError, match="never imports"):
        solo.methods.SimCLR.load_from_checkpoint("forged.ckpt")
    solo.methods.SimCLR.load_from_checkpoint(run / "last.ckpt", backbone=Encoder("map"))


def test_a_method_stores_the_true_spec_and_its_teacher_drops_nothing():
    net = encoder()
    model = solo.methods.BYOL(short(None, "byol"), backbone=net)
    assert model.backbone is net and model.spec.architecture == "own/Encoder"
    assert isinstance(net.drop, KeyedDrop) and net.drop.p == 0.3
    assert torch.equal(model.momentum_backbone(IMAGES), model.momentum_backbone(IMAGES))


def test_a_method_trains_a_timm_classifiers_features_and_not_its_logits():
    net = timm.create_model("test_resnet", num_classes=5)
    assert solo.methods.BYOL(short(None, "byol"), backbone=net).features_dim == net.num_features


def _small_vit():
    return torchvision.models.VisionTransformer(16, 4, 2, 2, 12, 24, num_classes=5)


def _transformers(name, **settings):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    if "ResNet" not in name:
        settings |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings |= {"image_size": 16, "patch_size": 4}
        settings |= {"mlp_ratio": 2} if "Dinov2" in name else {"intermediate_size": 32}
    return kind(kind.config_class(**settings))


LIBRARY_NETWORKS = {
    "torchvision_vit": _small_vit,
    "timm_vit": lambda: timm.create_model("test_vit", img_size=16, patch_size=4, depth=1),
    "vit": lambda: _transformers("ViTModel"),
    "mae": lambda: _transformers("ViTMAEModel"),
    "dinov2": lambda: _transformers("Dinov2Model", drop_path_rate=0.2),
    "registers": lambda: _transformers("Dinov2WithRegistersModel"),
    "dinov3": lambda: _transformers("DINOv3ViTModel", num_register_tokens=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARY_NETWORKS)
@pytest.mark.parametrize("kind", ["dinov2", "mae", "ijepa"])
def test_other_libraries_vits_take_the_masked_methods(name, kind):
    net = LIBRARY_NETWORKS[name]()
    first = copy.deepcopy(net.state_dict())
    cfg = solo.load_config(short(None, kind))
    plan = solo.plan.resolve(cfg, solo.config.auto.UNSEEN, backbone=net)
    model = solo.methods.METHODS[kind].from_plan(plan, solo.plan.StartingWeights())
    torch.testing.assert_close(model.backbone.state_dict(), first)  # pretrained weights stay
    model.static_shapes = True  # which pads I-JEPA's masks
    model.training_step(random_batch(model.cfg, 4)).backward()
    idle = [n for n, p in model.backbone.named_parameters() if p.requires_grad and p.grad is None]
    assert idle == []


@pytest.mark.slow
def test_a_torchvision_classifier_keeps_its_head_and_opens_without_code(images):
    net = torchvision.models.shufflenet_v2_x0_5(num_classes=7)
    head = net.fc.weight.clone()
    run = solo.pretrain(short(images, max_steps=1, precision="32-true"), backbone=net)
    assert torch.equal(net.fc.weight, head) and net.eval()(IMAGES).shape == (2, 7)
    loaded = solo.load_backbone(run)
    assert loaded.spec.architecture == "torchvision/shufflenet_v2_x0_5"
    torch.testing.assert_close(net.fc(loaded(IMAGES)), net(IMAGES))
    other = solo.load_weights(torchvision.models.shufflenet_v2_x0_5(num_classes=3), run)
    assert torch.equal(other.conv5[0].weight, net.conv5[0].weight)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "name",
    [
        *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "googlenet"),
        *("inception_v3", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_x_400mf"),
        *("resnet18", "squeezenet1_1", "swin_t", "maxvit_t", "vit_b_32"),
    ],
)
def test_each_torchvision_family_learns_in_all_but_its_head(name):
    size = 224 if name == "maxvit_t" else 96
    views = [{"crop_size": size, "num_crops": 2}]
    cfg = short(None, backbone={"name": f"torchvision/{name}"}, augmentations=views)
    model = solo.methods.SimCLR(cfg)
    model.training_step(random_batch(model.cfg, 2)).backward()
    idle = {n for n, p in model.backbone.named_parameters() if p.grad is None}
    assert idle and idle <= adapter_for(model.backbone).classifier_names()


@pytest.mark.matrix
@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_the_encoder_of_a_larger_network_is_pretrained_in_place(images, task):
    if task == "detection":
        build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
        whole = build(weights_backbone=None, min_size=64, max_size=64)
        part = whole.backbone.body
    else:
        whole = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
        part = whole.backbone
    before = copy.deepcopy(whole.state_dict())
    solo.pretrain(
        short(images, max_steps=1, precision="32-true", check_val_every_n_epoch=0), backbone=part
    )
    changed = [n for n, t in whole.state_dict().items() if not torch.equal(t, before[n])]
    assert len(changed) > 50 and all(name.startswith("backbone.") for name in changed)
    assert len(whole.eval()(torch.rand(1, 3, 64, 64))) == 1


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (Encoder, "not the class Encoder"),
        (nn.LazyConv2d(4, 3), "no shape yet"),
        (nn.Conv2d(1, 4, 3), "data.channels=3"),
    ],
)
def test_mistakes(images, backbone, message):
    with pytest.raises(solo.ConfigError, match=message):
        solo.pretrain(short(images), backbone=backbone)


@pytest.mark.parametrize(
    ("name", "message"),
    [("nowhere:net", "cannot import nowhere"), (FUNCTION + "r", "Did you mean encoder")],
)
def test_a_function_that_is_not_there(images, name, message):
    with pytest.raises(solo.ConfigError, match=message):
        solo.pretrain(short(images, backbone={"name": name}))
