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
from solo.backbones.importers.architectures import renamed
from solo.backbones.importers.transformers_names import from_timm, to_timm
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


def as_vissl(net):
    state = named(net)
    return {"class_token": state.pop("cls_token"), "pos_embedding": state.pop("pos_embed"), **state}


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
    "lightly-dino-benchmark": lambda a, b: {
        "state_dict": named(a, "backbone.vit.") | named(b, "student_backbone.vit.")
    },
    "lightly-byol-benchmark": lambda a, b: {
        "state_dict": named(a, "backbone.") | named(b, "teacher_backbone.")
    },
    "vissl": lambda a, b: {
        "classy_state_dict": {
            "base_model": {"model": {"trunk": as_vissl(a), "heads": {"0.bias": HEAD}}},
            "loss": as_vissl(b),
        }
    },
    "wrapper": lambda a, b: {"state_dict": named(a, "net.body.") | {"criterion.weight": HEAD}},
    "wrapper-like-solo-learn": lambda a, b: {
        "state_dict": named(a, "encoder.") | {"classifier.weight": HEAD}
    },
    "nested": lambda a, b: {"nets": {"main": named(a, "_orig_mod.")}, "best": HEAD},
    "shared": lambda a, b: named(a, "net.") | named(a, "online.net."),
    "ema": lambda a, b: named(a, "online.") | named(b, "ema_model."),
}


@pytest.mark.parametrize("layout", VIT_LAYOUTS)
def test_vit_checkpoints(layout):
    net, other = vit(), vit()
    torch.save(VIT_LAYOUTS[layout](net, other), "w.pth")
    same("w.pth", net)
    if layout in ("dino", "lightly-dino", "lightly-dino-benchmark"):
        same("w.pth", other, network="student")
    if layout in ("mocov3", "lightly-byol-benchmark", "ema"):
        same("w.pth", other, network="teacher")
    # Naming the backbone changes nothing, even where positions are resized.
    for name in ("vit_tiny", "vit_tiny_patch16_224"):
        same("w.pth", solo.load_backbone("w.pth"), 28, backbone=name)


def test_ijepa_gives_the_mean_patch_of_its_target_encoder():
    target, context = (vit(class_token=False, global_pool="avg", fc_norm=False) for _ in range(2))
    networks = {"encoder": named(context, "module."), "target_encoder": named(target, "module.")}
    torch.save(networks | {"predictor": {"module.mask_token": HEAD}}, "w.pth.tar")
    same("w.pth.tar", target)
    same("w.pth.tar", context, network="student")


def test_two_backbones_of_unknown_roles_are_not_guessed():
    torch.save(named(vit(), "left.") | named(vit(), "right."), "w.pth")
    with pytest.raises(solo.DataError, match=r"2 backbones.*'left.', 'right.'"):
        solo.load_backbone("w.pth")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_an_error(value):
    path = Path(saved_backbone("m", "small_cnn"), "model.safetensors")
    state = safetensors.torch.load(path.read_bytes())
    name = next(name for name in state if name.endswith("weight"))
    state[name].view(-1)[1] = value
    safetensors.torch.save_file(state, path)
    with pytest.raises(solo.DataError, match=f"{name} in m holds NaN or infinite"):
        solo.load_backbone("m")


def dinov3(name):
    shape = {"embed_dim": 32, "num_heads": 2, "depth": 2, "patch_size": 4, "mlp_ratio": 2.5}
    net = timm.create_model(name, global_pool="token", rope_temperature=100, **shape).eval()
    for param in net.parameters():
        param.data.add_(0.2 * torch.randn_like(param))
    return net


def as_dinov3(net):
    names = {"reg_token": "storage_tokens", r"gamma_(\d)": r"ls\1.gamma"}
    if hasattr(net.blocks[0].mlp, "fc1_g"):
        names |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    state = renamed(named(net), names)
    for block in ("blocks.0.attn.", "blocks.1.attn."):
        query, value = state.pop(f"{block}q_bias"), state.pop(f"{block}v_bias")
        state[f"{block}qkv.bias"] = torch.cat([query, torch.ones(32), value])
        state[f"{block}qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
    periods = (100 ** (torch.arange(4) / 4)).bfloat16()
    return state | {"rope_embed.periods": periods, "mask_token": torch.ones(1, 32)}


@pytest.mark.parametrize("size", ["small", "small_plus"])
def test_dinov3_gives_its_class_token(size):
    net, gated = dinov3(f"vit_{size}_patch16_dinov3_qkvb"), size == "small_plus"
    torch.save(as_dinov3(net), "w.pth")
    same("w.pth", net, 24)
    state = from_timm("dinov3_vit", named(net), gated)
    assert {"layer.1.attention.k_proj.weight", "layer.1.mlp.up_proj.bias"} <= state.keys()
    safetensors.torch.save_file(state, "model.safetensors")
    config = {"model_type": "dinov3_vit", "num_attention_heads": 2, "use_gated_mlp": gated}
    Path("config.json").write_text(json.dumps(config))
    same(".", net, 24)


def test_a_dinov3_that_timm_cannot_express_is_refused():
    state = as_dinov3(dinov3("vit_small_patch16_dinov3_qkvb"))
    torch.save(state | {"rope_embed.periods": torch.arange(2.0, 6)}, "periods.pth")
    torch.save({name: v for name, v in state.items() if "bias_mask" not in name}, "bias.pth")
    for name in ("periods", "bias"):
        with pytest.raises(solo.DataError, match=f"cannot build a DINOv3.*{name}"):
            solo.load_backbone(f"{name}.pth")


def test_transformers_names_of_a_resnet_go_both_ways(resnet):
    state = from_timm("resnet", named(resnet))
    assert "encoder.stages.1.layers.0.shortcut.normalization.running_var" in state
    assert not any(name.startswith(("layer", "conv", "bn")) for name in state)
    close(to_timm("resnet", state), named(resnet))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: named(net, "module.") | {"module.prototypes.weight": HEAD},  # SwAV
        lambda net: {"state_dict": named(net, "module.encoder.") | {"module.predictor.b": HEAD}},
        lambda net: {
            "classy_state_dict": {
                "base_model": {"model": {"trunk": named(net, "_feature_blocks.")}}
            }
        },
        lambda net: named(torch.nn.Sequential(net, torch.nn.Linear(512, 2))),
        lambda net: named(torch.nn.Sequential(*net.children(), torch.nn.Linear(512, 2))),
    ],
    ids=["swav", "simsiam", "vissl", "sequential", "children"],
)
def test_a_resnet_under_any_prefix(resnet, wrap):
    torch.save(wrap(resnet), "w.pth")
    same("w.pth", resnet, 32)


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
    assert "no part of the backbone" not in caplog.text and "assumed" in caplog.text


def test_only_a_surprising_tensor_is_named(resnet, caplog):
    torch.save(named(resnet, "backbone.") | {"fc.weight": HEAD, "neck.weight": HEAD}, "w.pth")
    same("w.pth", resnet, 32)
    assert "1 tensors are no part of the backbone, and are left out (neck)" in caplog.text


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
    torch.save(named(net, "model.trunk.") | {"model.probe.bias": HEAD}, "wrapped.pth")
    same("wrapped.pth", net, 32, backbone="test_convnext")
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
