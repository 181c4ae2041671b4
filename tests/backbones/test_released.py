"""Weights as other projects save them, on tiny random models."""

import argparse
import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.layers import SwiGLUPacked

import solo
from solo.backbones import hub
from solo.methods import METHODS
from tests.support import saved_backbone, tiny

pytestmark = pytest.mark.slow

close = torch.testing.assert_close


def vit(width=192, heads=3, **options):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": width, "depth": 2, "num_heads": heads}
    net = timm.models.VisionTransformer(num_classes=0, **shape, **options).eval()
    for param in net.parameters():
        param.data.add_(0.05 * torch.randn_like(param))
    return net


@pytest.fixture(scope="module")
def resnet():
    net = torchvision.models.resnet18()
    net(torch.randn(4, 3, 32, 32))
    net.fc = torch.nn.Identity()
    return net.eval()


def named(net, prefix=""):
    return {prefix + name: tensor for name, tensor in net.state_dict().items()}


def same(path, net, size=16, **hints):
    images = torch.randn(2, 3, size, size)
    close(solo.load_backbone(path, **hints)(images), net(images), atol=1e-4, rtol=0)


HEAD = torch.zeros(3)
# Name -> a checkpoint of (the network that is handed on, its other copy).
VIT_LAYOUTS = {
    "dino-backbone": lambda a, b: named(a),
    "dino": lambda a, b: {
        "student": named(b, "module.backbone.") | {"module.head.mlp.0.bias": HEAD},
        "teacher": named(a, "backbone."),
        "args": argparse.Namespace(arch="vit_tiny"),
    },
    "ibot": lambda a, b: {"state_dict": named(a) | {"masked_embed": torch.zeros(1, 192)}},
    "mae": lambda a, b: {"model": named(a) | {"decoder_embed.bias": HEAD, "mask_token": HEAD}},
    "mocov3": lambda a, b: {
        "state_dict": named(a, "module.base_encoder.")
        | named(b, "module.momentum_encoder.")
        | {"module.base_encoder.head.0.weight": HEAD}
    },
    "lightly-masked": lambda a, b: {
        "state_dict": named(a, "backbone.vit.") | {"backbone.mask_token": HEAD, "decoder.b": HEAD}
    },
    "lightly-dino": lambda a, b: {
        "state_dict": named(a, "teacher_backbone.") | named(b, "student_backbone.")
    },
}


@pytest.mark.parametrize("layout", VIT_LAYOUTS)
def test_vit_checkpoints(layout):
    net, other = vit(), vit()
    torch.save(VIT_LAYOUTS[layout](net, other), "w.pth")
    same("w.pth", net)
    if layout in ("dino", "lightly-dino", "mocov3"):
        same("w.pth", other, network="teacher" if layout == "mocov3" else "student")


def test_moco_v3s_small_vit_has_twelve_heads():
    torch.save(VIT_LAYOUTS["mocov3"](net := vit(384, 12), net), "w.pth")
    same("w.pth", net)


def test_heads_are_asked_for_where_the_width_does_not_show_them():
    safetensors.torch.save_file(named(net := vit(12, 2)), "w.safetensors")
    with pytest.raises(solo.DataError, match="num_heads"):
        solo.load_backbone("w.safetensors")
    same("w.safetensors", net, num_heads=2)


@pytest.mark.parametrize("swiglu", [False, True])
def test_dinov2_with_registers_and_chunked_blocks(swiglu):
    mlp = (
        {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "mlp_ratio": 16 / 3}
        if swiglu
        else {}
    )
    net = vit(init_values=0.5, reg_tokens=4, no_embed_class=True, **mlp)
    state, offset = named(net), torch.randn(1, 1, 192)
    state["pos_embed"] = torch.cat([offset, state["pos_embed"]], 1)
    state |= {"cls_token": state["cls_token"] - offset, "register_tokens": state.pop("reg_token")}
    state = {re.sub(r"blocks\.(\d)", r"blocks.\1.\1", name): v for name, v in state.items()}
    if swiglu:
        state = {n.replace("fc1", "w12").replace("fc2", "w3"): v for n, v in state.items()}
    state["mask_token"] = torch.full((1, 192), 0.25)
    torch.save({"teacher": {f"backbone.{name}": v for name, v in state.items()}}, "w.pth")
    same("w.pth", net)
    config = tiny(None, "dinov2") | {"backbone": {"weights": "w.pth"}}
    assert METHODS["dinov2"](config).mask_token.tolist() == [0.25] * 192


@pytest.mark.parametrize("layout", ["moco-old-format", "lightly-sequential", "lightly", "bare"])
def test_resnet_checkpoints(resnet, layout, caplog):
    state = named(resnet) | {"fc.0.weight": HEAD}
    if layout == "moco-old-format":
        state = {f"module.encoder_q.{k}": v for k, v in state.items() if "num_batches" not in k}
    elif layout != "bare":
        net = torch.nn.Sequential(*list(resnet.children())[:-1]) if "seq" in layout else resnet
        state = named(net, "backbone.") | {"projection_head.layers.0.weight": HEAD}
    content = state if layout == "bare" else {"state_dict": state, "arch": "resnet18"}
    torch.save(content, "w.pth.tar", _use_new_zipfile_serialization="old" not in layout)
    same("w.pth.tar", resnet, 32)
    assert "1 tensors are no part of the backbone" in caplog.text and "assumed" in caplog.text


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda state: state.pop("blocks.1.norm2.bias"), r"1 missing \(blocks.1.norm2.bias"),
        (lambda state: state.update({"blocks.0.extra": HEAD}), r"1 unexpected \(blocks.0.extra"),
        (lambda state: state.update({"norm.bias": HEAD}), r"1 of another shape \(norm.bias"),
        (lambda state: state.pop("patch_embed.proj.weight"), "backbone.name"),
    ],
)
def test_no_tensor_is_skipped_in_silence(change, said):
    change(state := named(vit()))
    torch.save(state, "w.pth")
    with pytest.raises(solo.DataError, match=said):
        solo.load_backbone("w.pth")


def test_another_architecture_by_name_and_from_a_timm_folder():
    net = timm.create_model("test_convnext", num_classes=5).eval()
    safetensors.torch.save_file(named(net), "w.safetensors")
    Path("hub").mkdir()
    timm.models._hub.save_for_hf(net, "hub", safe_serialization=True)
    net.reset_classifier(0)
    same("w.safetensors", net, 32, backbone="test_convnext")
    same("hub", net, 32)
    spec = solo.load_backbone("hub").spec
    assert (spec.input_size, spec.mean) == (160, list(net.pretrained_cfg["mean"]))


def as_transformers(net, kind):
    names = {
        r"^(cls_token)": r"embeddings.\1",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "^blocks": "encoder.layer",
        r"^norm\.": "layernorm.",
        "attn.proj": "attention.output.dense",
        r"ls(\d).gamma": r"layer_scale\1.lambda1",
    }
    if kind == "vit":
        names |= {"norm1": "layernorm_before", "norm2": "layernorm_after", "^": "vit."}
        names |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    state = {"classifier.bias": HEAD}
    for name, tensor in named(net).items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        parts = (
            zip(("query", "key", "value"), tensor.chunk(3), strict=False)
            if "qkv" in name
            else [("", tensor)]
        )
        state |= {name.replace("attn.qkv", f"attention.attention.{p}"): t.clone() for p, t in parts}
    return state


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_transformers_folders_and_hub_names(kind, monkeypatch):
    eps = {"norm_layer": lambda width, **_: torch.nn.LayerNorm(width, eps=0.1)}
    net = vit(12, 2, init_values=0.5 if kind == "dinov2" else None, **eps)
    safetensors.torch.save_file(as_transformers(net, kind), "model.safetensors")
    config = {"model_type": kind, "num_attention_heads": 2, "layer_norm_eps": 0.1}
    Path("config.json").write_text(json.dumps(config))
    inputs = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    Path("preprocessor_config.json").write_text(json.dumps(inputs | {"image_std": [1, 2, 3]}))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file, revision: str(Path.cwd() / file)
    )
    same(f"someone/{kind}", net)
    spec = solo.load_backbone(".").spec
    assert (spec.input_size, spec.crop_pct, spec.std) == (16, 0.8, [1, 2, 3])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("facebook/dinov2-small", "facebook/dinov2-small"),
        ("hf-hub:runs/a@v1", "runs/a@v1"),
        ("resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
        ("resnet18", "timm/resnet18.a1_in1k"),
        *(
            (text, None)
            for text in ("runs/typo", "gone/last.ckpt", "a/b/c", "/a/b", "../a", "typo")
        ),
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(text, name):
    Path("runs").mkdir()
    assert hub.repository(text) == name


def test_without_the_hub_the_message_names_the_model():
    with pytest.raises(solo.DataError, match="no file or folder nobody/nothing"):
        solo.load_backbone("nobody/nothing")


@pytest.mark.parametrize(
    ("resizing", "how"),
    [
        ("antialiased", {"size": 3, "antialias": True}),
        ("plain", {"size": 3}),
        ("offset", {"scale_factor": 3.1 / 4}),
    ],
)
def test_positions_are_resized_as_the_source_does(resizing, how):
    model = saved_backbone(
        "m", "vit_tiny", patch_size=4, embed_dim=12, depth=1, position_resizing=resizing
    )
    net, images = solo.load_backbone(model), torch.randn(2, 3, 12, 12)
    grid = F.interpolate(net.pos_embed[:, 1:].mT.unflatten(2, (4, 4)), mode="bicubic", **how)
    config = tiny(None) | {"backbone": {"weights": model, "kwargs": {"img_size": 12}}}
    smaller = METHODS["simclr"](config).backbone.eval()
    close(smaller.pos_embed[:, 1:], grid.flatten(2).mT)
    close(smaller(images), net(images))


@pytest.mark.parametrize("channels", [1, 6])
@pytest.mark.parametrize("name", ["small_cnn", "test_vit"])
def test_the_first_layer_adapts_to_other_channels(name, channels, caplog):
    model, grey = saved_backbone("m", name), torch.randn(2, 1, 16, 16)
    config = tiny(None, data={"channels": channels}) | {"backbone": {"weights": model}}
    net = METHODS["simclr"](config).backbone.eval()
    close(net(grey.repeat(1, channels, 1, 1)), solo.load_backbone(model)(grey.repeat(1, 3, 1, 1)))
    assert f"adapted to {channels}" in caplog.text
