"""Telling an architecture from the names and shapes of its tensors."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from solo.backbones.families.timm_vit import TimmViT
from solo.backbones.spec import Hints, Weights
from solo.errors import DataError

RESNETS: dict[tuple[int, ...], str] = {  # by (bottleneck, depth of each stage)
    (False, 2, 2, 2, 2): "resnet18",
    (False, 3, 4, 6, 3): "resnet34",
    (True, 3, 4, 6, 3): "resnet50",
    (True, 3, 4, 23, 3): "resnet101",
    (True, 3, 8, 36, 3): "resnet152",
}
VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}
_HEADS_OF_WIDTH = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1408: 16, 1536: 24}
_SWIGLU_NAMES = {r"mlp\.w12\.": "mlp.fc1.", r"mlp\.w3\.": "mlp.fc2."}
_DINOV3_NAMES = {
    r"^storage_tokens$": "reg_token",
    r"ls(\d)\.gamma$": r"gamma_\1",
    r"mlp\.w1\.": "mlp.fc1_g.",
    r"mlp\.w2\.": "mlp.fc1_x.",
    r"mlp\.w3\.": "mlp.fc2.",
}
_DINOV3_SIZES = {  # by (width, SwiGLU)
    (384, False): "small",
    (384, True): "small_plus",
    (1024, False): "large",
    (1280, True): "huge_plus",
    (4096, True): "7b",
}
_ROPE_PERIODS = "rope_embed.periods"
_ROPE_BASE = 100.0


class Recognised(NamedTuple):
    architecture: str
    kwargs: dict[str, Any]
    weights: Weights  # as timm has them


def count(weights: Weights, pattern: str) -> int:
    """How many different texts the first group of `pattern` matches in the tensors' names."""
    return len({found[1] for name in weights if (found := re.match(pattern, name))})


def renamed(weights: Weights, names: dict[str, str]) -> Weights:
    """`names` has regular expressions and their replacements, which are applied in order."""
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def resnet_name(weights: Weights) -> str | None:
    depths = (count(weights, rf"layer{n}\.(\d+)\.") for n in range(1, 5))
    return RESNETS.get(("layer1.0.conv3.weight" in weights, *depths))


def is_plain_vit(weights: Weights, name: str | None) -> bool:
    """Whether these are the tensors of timm's VisionTransformer, and `name` does not deny it."""
    has_mlp = "blocks.0.mlp.fc1.weight" in weights or "blocks.0.mlp.w12.weight" in weights
    has_input = {"pos_embed", "patch_embed.proj.weight"} <= weights.keys()
    if name and not (name.startswith("vit_") or TimmViT.builds(name)):
        return False
    return has_mlp and has_input and weights["pos_embed"].dim() == 3 and "dist_token" not in weights


def recognise(path: Path, weights: Weights, hints: Hints, swiglu: bool = False) -> Recognised:
    """`swiglu` says that a ViT's `fc1` is a gate and a value, where its name does not."""
    if _ROPE_PERIODS in weights:
        return _authors_dinov3(path, weights, hints)
    if is_plain_vit(weights, hints.name):
        swiglu = swiglu or "blocks.0.mlp.w12.weight" in weights
        return _vit(path, renamed(weights, _SWIGLU_NAMES), hints, swiglu)
    if name := hints.name or resnet_name(weights):
        return Recognised(name, dict(hints.kwargs), weights)
    raise DataError(
        f"{path} holds neither a ViT nor a ResNet in a layout that solo knows"
        + (f" (its first tensor is {next(iter(weights))})" if weights else " (it has no tensors)")
        + ". If it is the state dict of another backbone, name that: backbone.name or --backbone."
    )


def _shape_arguments(weights: Weights, first_mlp_layer: str) -> dict[str, Any]:
    width, _, patch, _ = weights["patch_embed.proj.weight"].shape
    hidden = len(weights[f"blocks.0.mlp.{first_mlp_layer}.weight"])
    return {
        "patch_size": patch,
        "embed_dim": width,
        "depth": count(weights, r"blocks\.(\d+)\."),
        "mlp_ratio": (hidden if hidden % width == 0 else hidden + 0.5) / width,  # timm rounds down
    }


def _vit(path: Path, weights: Weights, hints: Hints, swiglu: bool) -> Recognised:
    if "register_tokens" in weights:  # they have no positions, and timm then wants none for cls
        positions = weights["pos_embed"]
        weights["reg_token"] = weights.pop("register_tokens")
        weights["cls_token"] = weights["cls_token"] + positions[:, :1]
        weights["pos_embed"] = positions[:, 1:]
    kwargs = _shape_arguments(weights, "fc1")
    width = kwargs["embed_dim"]
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    rows = weights["pos_embed"].shape[1]
    if math.isqrt(rows) ** 2 == rows:
        kwargs["no_embed_class"] = True
    else:
        rows -= registers + ("cls_token" in weights)
    kwargs["img_size"] = kwargs["patch_size"] * math.isqrt(rows)
    if registers:
        kwargs["reg_tokens"] = registers
    if "blocks.0.ls1.gamma" in weights:
        kwargs["init_values"] = 1e-5
    if "blocks.0.attn.qkv.bias" not in weights:
        kwargs["qkv_bias"] = False
    if "fc_norm.weight" in weights:
        kwargs["global_pool"] = "avg"
    if "cls_token" not in weights:
        kwargs |= {"class_token": False, "fc_norm": "fc_norm.weight" in weights}
        if "attn_pool.latent" not in weights:
            kwargs["global_pool"] = "avg"

    # A full timm name states its heads. `vit_small` and the like say no more than the width does.
    if "num_heads" not in hints.kwargs:
        states_heads = hints.name and hints.name.removeprefix("vit_") not in VIT_SIZES.values()
        if width in _HEADS_OF_WIDTH and not states_heads:
            kwargs["num_heads"] = _HEADS_OF_WIDTH[width]
        elif not hints.name:
            raise DataError(
                f"The tensors in {path} do not show the ViT's number of heads. Give "
                "backbone.kwargs.num_heads, or load_backbone(path, num_heads=N)."
            )
    size = VIT_SIZES.get(width, "base")
    name = f"vit_{size}"
    if swiglu or ("init_values" in kwargs and kwargs["patch_size"] == 14 and size != "tiny"):
        name = f"vit_{'giant' if swiglu else size}_patch14{'_reg4' * (registers == 4)}_dinov2"
    return Recognised(hints.name or name, kwargs | hints.kwargs, weights)


def dinov3(weights: Weights, hints: Hints, num_heads: int, rope_base: float) -> Recognised:
    """A DINOv3 ViT whose tensors have timm's names. Its features are the class token."""
    swiglu = "blocks.0.mlp.fc1_g.weight" in weights
    kwargs = _shape_arguments(weights, "fc1_g" if swiglu else "fc1")
    kwargs |= {
        "num_heads": num_heads,
        "num_reg_tokens": weights["reg_token"].shape[1] if "reg_token" in weights else 0,
        "qkv_bias": "blocks.0.attn.q_bias" in weights,
        "swiglu_mlp": swiglu,
        "swiglu_align_to": int(swiglu),  # any but 0 keeps the gate in a layer of its own
        "rope_temperature": rope_base,
        "global_pool": "token",
    }
    size = _DINOV3_SIZES.get((kwargs["embed_dim"], swiglu), "base")
    name = f"vit_{size}_patch16_dinov3"
    if kwargs["qkv_bias"] and size != "7b":
        name += "_qkvb"
    if hints.name and hints.name.removesuffix("_qkvb") == name.removesuffix("_qkvb"):
        name = hints.name
    return Recognised(name, kwargs | hints.kwargs, weights)


def _authors_dinov3(path: Path, weights: Weights, hints: Hints) -> Recognised:
    weights = renamed(weights, _DINOV3_NAMES)
    periods = weights.pop(_ROPE_PERIODS).double()
    for name in [name for name in weights if name.endswith("attn.qkv.bias")]:
        bias = weights.pop(name) * weights.pop(f"{name}_mask", 1)
        query, key, value = bias.chunk(3)
        if key.any():
            raise DataError(f"{path}: solo cannot build a DINOv3 whose keys have a bias ({name}).")
        weights[name.replace("qkv.bias", "q_bias")] = query
        weights[name.replace("qkv.bias", "v_bias")] = value
    if "patch_embed.proj.weight" not in weights or not count(weights, r"blocks\.0\.mlp\.(fc1)"):
        raise DataError(f"{path} holds only a part of a DINOv3.")
    num_heads = len(weights["patch_embed.proj.weight"]) // (4 * len(periods))
    return dinov3(weights, hints, num_heads, _rope_base(path, periods))


def _rope_base(path: Path, periods: torch.Tensor) -> float:
    """The base whose powers these are. Published files round them to bfloat16."""
    exponents = torch.arange(len(periods), dtype=periods.dtype) / len(periods)
    for base in (_ROPE_BASE, float(periods[-1] ** (1 / exponents[-1]))):
        if torch.allclose(base**exponents, periods, rtol=0.01):
            return base
    raise DataError(f"{path}: solo cannot build a DINOv3 with these {_ROPE_PERIODS}.")
