"""Exports for transformers, full-size positions, heads, and what an export may replace."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

import solo
from solo.backbones.families import adapter_for
from tests.backbones.test_own_networks import _transformers
from tests.support import photo, saved_backbone

transformers = pytest.importorskip("transformers")
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
VIT = {"patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
RESNET = {"embedding_size": 64, "hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}
PUBLISHED = {
    "ViTModel": {},
    "ViTMAEModel": {},
    "Dinov2Model": {},
    "Dinov2WithRegistersModel": {},
    "DINOv3ViTModel": {"num_register_tokens": 4},
    "ResNetModel": RESNET | {"layer_type": "basic"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_of_transformers_goes_back_as_it_came(name):
    source = _transformers(name, **PUBLISHED[name]).eval()
    with torch.no_grad():
        for param in source.parameters():
            param.add_(0.05 * torch.randn_like(param))
    source.save_pretrained("theirs")
    solo.export("theirs", "transformers", "back")
    back = transformers.AutoModel.from_pretrained("back")
    assert type(back) is type(source)
    expected = {k: v for k, v in source.state_dict().items() if not k.startswith("pooler")}
    if "Registers" in name:  # the class token's position is folded into it
        for key in ("cls_token", "position_embeddings"):
            del expected[f"embeddings.{key}"]
        torch.testing.assert_close(back(IMAGES)[0], source(IMAGES)[0])
    torch.testing.assert_close({key: back.state_dict()[key] for key in expected}, expected)
    torch.testing.assert_close(
        solo.load_backbone("back")(IMAGES), solo.load_backbone("theirs")(IMAGES)
    )
    fresh = solo.load_weights(_transformers(name, **PUBLISHED[name]), "theirs").state_dict()
    torch.testing.assert_close({key: fresh[key] for key in expected}, expected)
    assert transformers.AutoImageProcessor.from_pretrained("back").image_mean


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("vit_tiny", VIT),
        ("vit_tiny", VIT | {"reg_tokens": 2}),
        ("vit_small_patch16_dinov3", VIT),
        ("transformers/Dinov2Model", {"hidden_size": 12, "num_hidden_layers": 1, "patch_size": 4}),
    ],
)
def test_our_vits_go_to_transformers(name, kwargs):
    model = saved_backbone("model", name, **kwargs)
    solo.export(model, "transformers", "out")
    hidden = transformers.AutoModel.from_pretrained("out")(IMAGES).last_hidden_state
    patches = adapter_for(solo.load_backbone(model)).tokens(IMAGES).patches
    torch.testing.assert_close(hidden[:, -16:], patches, atol=1e-4, rtol=1e-4)


def test_what_transformers_cannot_express_is_refused():
    with pytest.raises(solo.ConfigError, match="cannot express small_cnn"):
        solo.export(saved_backbone("model", "small_cnn"), "transformers", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("format", ["timm", "transformers", "state_dict"])
def test_positions_keep_their_full_size(format):
    model = saved_backbone("model", "vit_tiny", img_size=40, position_resizing="plain", **VIT)
    path = Path(solo.export(model, format, "out.safetensors" if format == "state_dict" else "out"))
    tensors = safetensors.torch.load_file(path / "model.safetensors" if path.is_dir() else path)
    assert [t.shape[1] for name, t in tensors.items() if "pos" in name] == [101]
    if format == "timm":
        theirs = timm.create_model("local-dir:out", pretrained=True).eval()
        torch.testing.assert_close(theirs(IMAGES), solo.load_backbone(model)(IMAGES))


@pytest.mark.parametrize("format", ["onnx", "torchvision", "detectron2", "state_dict"])
@pytest.mark.parametrize("name", ["cat.jpg", "notes.pkl", "model/model.safetensors"])
def test_an_export_replaces_no_other_file(format, name):
    saved_backbone("model", "small_cnn")
    Image.fromarray(photo(8, 8)).save("cat.jpg")
    Path("notes.pkl").write_text("mine")
    before = Path(name).read_bytes()
    with pytest.raises(solo.ConfigError, match="would replace"):
        solo.export("model", format, name)
    assert Path(name).read_bytes() == before


@pytest.mark.matrix
@pytest.mark.parametrize("command", ["linear", "evaluate"])
def test_a_predictor_keeps_its_head_and_class_names(images, command):
    model = saved_backbone("model", "resnet18")
    data = {"train_path": str(images / "train"), "val_path": str(images / "val")}
    if command == "linear":
        cfg = {
            "pretrained_feature_extractor": model,
            "data": data,
            "max_steps": 3,
            "precompute": True,
        }
        cfg |= {"probe": {"batch_norm": True}, "optimizer": {"global_batch_size": 32}}
        predictor = solo.linear(cfg | {"report": {"enabled": False}, "precision": "32-true"})
        logits = solo.eval.classifier.load_classifier(predictor)(IMAGES)
    else:
        solo.evaluate(model, *data.values(), shots="all", out="compared")
        predictor = Path("compared/best")
        head = safetensors.torch.load_file(predictor / "head.safetensors")
        logits = solo.load_backbone(model)(IMAGES) @ head["weight"].T + head["bias"]
    close = {"atol": 1e-3, "rtol": 1e-3}

    solo.export(predictor, "timm", "for_timm")
    theirs = timm.create_model("local-dir:for_timm", pretrained=True).eval()
    torch.testing.assert_close(theirs(IMAGES), logits, **close)
    assert theirs.pretrained_cfg["label_names"] == ["ant", "bee", "cat"]
    tables = [
        solo.predict(p, images / "val", f"{n}.csv") for n, p in enumerate([predictor, "for_timm"])
    ]
    assert tables[0].read_text() == tables[1].read_text()

    solo.export(predictor, "torchvision", "net.pt")
    theirs = torchvision.models.resnet18(num_classes=3).eval()
    theirs.load_state_dict(torch.load("net.pt"))
    torch.testing.assert_close(theirs(IMAGES), logits, **close)
    assert json.loads(Path("net.predictor.json").read_text())["names"] == ["ant", "bee", "cat"]

    if command == "linear":
        session = pytest.importorskip("onnxruntime").InferenceSession(
            solo.export(predictor, "onnx", "net.onnx").path
        )
        [theirs] = session.run(["logits"], {"images": IMAGES.numpy()})
        np.testing.assert_allclose(theirs, logits.detach(), **close)
        assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [
            "ant",
            "bee",
            "cat",
        ]
