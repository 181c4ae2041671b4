"""Bare weights, and checkpoints as DINO, DINOv2, iBOT, MAE, MoCo and lightly save them.

None of these states its architecture, so that is read from the names and shapes of the tensors.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from solo.backbones.spec import (
    MASK_TOKEN,
    BackboneSpec,
    Hints,
    Network,
    Stored,
    Weights,
    crop_share,
)
from solo.config.auto import IMAGENET_MEAN, IMAGENET_STD
from solo.errors import DataError, log

_CONTAINERS = ("state_dict", "model", "student", "teacher")
# Where a backbone may be: (the student's, the teacher's, which of them its authors hand on).
_PLACES: list[tuple[str, str, Network]] = [
    ("student.backbone.", "teacher.backbone.", "teacher"),  # DINO, DINOv2, iBOT
    ("student_backbone.", "teacher_backbone.", "teacher"),  # lightly's DINO
    ("encoder_q.", "encoder_k.", "student"),  # MoCo v1 and v2
    ("base_encoder.", "momentum_encoder.", "student"),  # MoCo v3
    ("backbone.", "backbone_momentum.", "student"),  # lightly
    ("student.", "teacher.", "teacher"),
]
_HEADS = re.compile(r"(fc|head|classifier|decoder_\w+)(\..*)?")
_NAMES = {
    r"^vit\.": "",  # lightly's masked ViT
    r"^0\.(?=weight)": "conv1.",  # lightly's nn.Sequential of a ResNet's children
    r"^1\.": "bn1.",
    **{rf"^{4 + n}\.": f"layer{1 + n}." for n in range(4)},
    r"^blocks\.\d+\.(?=\d)": "blocks.",  # DINOv2's chunks of blocks
    r"mlp\.w12\.": "mlp.fc1.",
    r"mlp\.w3\.": "mlp.fc2.",
    r"^masked_embed$": MASK_TOKEN,
}
_RESNETS: dict[tuple[int, ...], str] = {  # by (bottleneck, depth of each stage)
    (False, 2, 2, 2, 2): "resnet18",
    (False, 3, 4, 6, 3): "resnet34",
    (True, 3, 4, 6, 3): "resnet50",
    (True, 3, 4, 23, 3): "resnet101",
    (True, 3, 8, 36, 3): "resnet152",
}
_FIRST_LAYERS = [f"{name}.weight" for name in ("conv1", "patch_embed.proj", "stem.0", "conv_stem")]
VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}
_HEADS_OF_WIDTH = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1536: 24}


def under(state: dict[str, Any], prefix: str) -> Weights:
    return {name[len(prefix) :]: v for name, v in state.items() if name.startswith(prefix)}


def count(weights: Weights, pattern: str) -> int:
    return len({found[1] for name in weights if (found := re.match(pattern, name))})


def report_left_out(path: Path, names: Iterable[str]) -> None:
    if names := sorted(names):
        groups = sorted({name.partition(".")[0] for name in names})
        log.warning(
            "%s: %d tensors are no part of the backbone, and are left out (%s).",
            *(path, len(names), ", ".join(groups[:8])),
        )


def _flat(checkpoint: Any, prefix: str = "") -> Weights:
    """All the weights under dotted names, without the wrappers of DDP and torch.compile."""
    found: Weights = {}
    for key, value in checkpoint.items() if isinstance(checkpoint, dict) else ():
        if isinstance(value, Tensor):
            found[prefix + re.sub(r"\b(module|_orig_mod)\.", "", str(key))] = value
        elif key in _CONTAINERS:
            found |= _flat(value, f"{prefix}{key}." if key in ("student", "teacher") else prefix)
    return found


def imported(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    state = _flat(checkpoint)
    prefix, other, network, released = _place(state, hints.network)
    inside, weights = under(state, prefix), {}
    left_out = {name for name in state if not name.startswith((prefix, *other))}
    for name, tensor in inside.items():
        for pattern, replacement in _NAMES.items() if not _is_sequential(inside, hints) else ():
            name = re.sub(pattern, replacement, name)
        # Beside its classifier, the head of a ConvNeXt or PoolFormer has the last norm.
        if _HEADS.fullmatch(name) and not name.startswith("head.norm."):
            left_out.add(name)
        else:
            weights[name] = tensor
    kwargs: dict[str, Any] = {}
    if "patch_embed.proj.weight" in weights and "cls_token" in weights:
        if prefix in ("base_encoder.", "momentum_encoder.") and weights["cls_token"].numel() == 384:
            kwargs["num_heads"] = 12
        timms = hints.name or any(name.startswith("vit.") for name in inside)
        if not (timms or "register_tokens" in weights or "reg_token" in weights):
            kwargs["position_resizing"] = "offset"
    hints = Hints(hints.method, hints.name, kwargs | hints.kwargs)
    name, kwargs, weights = recognise(path, weights, hints, any(".w12." in n for n in inside))
    report_left_out(path, left_out)
    return Stored(_assumed(path, name, kwargs, weights), weights, None, network, released)


def _is_sequential(weights: Weights, hints: Hints) -> bool:
    """A user's own nn.Sequential, whose numbers are its real names."""
    return bool(hints.name) and "0.weight" in weights and "4.0.conv1.weight" not in weights


def _place(
    state: Weights, asked: Network | None
) -> tuple[str, list[str], Network | None, Network | None]:
    """(the backbone's prefix, that of its other copy, which it is, which is handed on)."""
    for student, teacher, released in _PLACES:
        both: dict[Network, str] = {"student": student, "teacher": teacher}
        if there := {network: p for network, p in both.items() if under(state, p)}:
            released = released if released in there else next(iter(there))
            network = asked if asked and asked in there else released
            return there.pop(network), list(there.values()), network, released
    return "", [], None, None


def _assumed(path: Path, name: str, kwargs: dict[str, Any], weights: Weights) -> BackboneSpec:
    first = next((weights[n] for n in _FIRST_LAYERS if n in weights), None)
    channels = 3 if first is None else first.shape[1]
    small = name.startswith("resnet") and first is not None and first.shape[-1] == 3
    small = small and "conv1.weight" in weights
    size = min(kwargs.get("img_size", 32 if small else 224), 224)
    size -= size % kwargs.get("patch_size", 1)
    mean, std = IMAGENET_MEAN, IMAGENET_STD
    if channels != 3:
        mean, std = [0.5] * channels, [0.25] * channels
    log.warning(
        "%s does not state its input, so %d px, mean %s and std %s are assumed.",
        *(path, size, mean, std),
    )
    stem: Any = "cifar" if small else "standard"
    return BackboneSpec(name, kwargs, stem, size, crop_share(size), mean, std)


def resnet_name(weights: Weights) -> str | None:
    depths = (count(weights, rf"layer{n}\.(\d+)\.") for n in range(1, 5))
    return _RESNETS.get(("layer1.0.conv3.weight" in weights, *depths))


def recognise(
    path: Path, weights: Weights, hints: Hints, swiglu: bool = False
) -> tuple[str, dict[str, Any], Weights]:
    """(architecture, its arguments, the weights as timm has them)."""
    is_vit = {"cls_token", "pos_embed", "patch_embed.proj.weight", "blocks.0.mlp.fc1.weight"}
    if is_vit <= weights.keys() and (hints.name or "vit_").startswith("vit_"):
        name, kwargs, weights = _vit(path, dict(weights), hints, swiglu)
        return name, kwargs | hints.kwargs, weights
    if found := hints.name or resnet_name(weights):
        return found, dict(hints.kwargs), weights
    raise DataError(
        f"{path} holds neither a ViT nor a ResNet in a layout that solo knows"
        + (f" (its first tensor is {next(iter(weights))})" if weights else " (it has no tensors)")
        + ". If it is the state dict of another backbone, name that: backbone.name or --backbone."
    )


def _vit(
    path: Path, weights: Weights, hints: Hints, swiglu: bool
) -> tuple[str, dict[str, Any], Weights]:
    width, _, patch, _ = weights["patch_embed.proj.weight"].shape
    if "register_tokens" in weights:  # they have no positions, and timm then wants none for cls
        weights["reg_token"], positions = weights.pop("register_tokens"), weights["pos_embed"]
        weights["cls_token"] = weights["cls_token"] + positions[:, :1]
        weights["pos_embed"] = positions[:, 1:]
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    rows, hidden = weights["pos_embed"].shape[1], len(weights["blocks.0.mlp.fc1.weight"])
    patches_only = math.isqrt(rows) ** 2 == rows
    scaled, pooled = "blocks.0.ls1.gamma" in weights, "fc_norm.weight" in weights
    kwargs: dict[str, Any] = {
        "img_size": patch * math.isqrt(rows if patches_only else rows - 1 - registers),
        "patch_size": patch,
        "embed_dim": width,
        "depth": count(weights, r"blocks\.(\d+)\."),
        "mlp_ratio": (hidden if hidden % width == 0 else hidden + 0.5) / width,
    }
    rare = {"reg_tokens": registers, "no_embed_class": patches_only}
    rare |= {"init_values": scaled and 1e-5, "global_pool": pooled and "avg"}  # type: ignore[dict-item]
    kwargs |= {key: value for key, value in rare.items() if value}
    if "blocks.0.attn.qkv.bias" not in weights:
        kwargs["qkv_bias"] = False
    if not hints.name and "num_heads" not in hints.kwargs:
        if width not in _HEADS_OF_WIDTH:
            raise DataError(
                f"The tensors in {path} do not show the ViT's number of heads. Give "
                "backbone.kwargs.num_heads, or load_backbone(path, num_heads=N)."
            )
        kwargs["num_heads"] = _HEADS_OF_WIDTH[width]
    size = VIT_SIZES.get(width, "base")
    name = f"vit_{size}"
    if swiglu or (scaled and patch == 14 and size != "tiny"):
        name = f"vit_{'giant' if swiglu else size}_patch14{'_reg4' * (registers == 4)}_dinov2"
    return hints.name or name, kwargs, weights
