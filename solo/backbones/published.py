"""Folders as timm and transformers publish them: a config.json beside the weights."""

import re
from pathlib import Path
from typing import Any

import torch

from solo import checkpoints, files
from solo.backbones import layouts
from solo.backbones.spec import BackboneSpec, Hints, Stored, Weights
from solo.config.auto import IMAGENET_MEAN, IMAGENET_STD
from solo.errors import DataError, log

WEIGHTS = ("model.safetensors", "pytorch_model.bin")

# transformers' names -> timm's, applied in this order.
_VIT_NAMES = {
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_RESNET_NAMES: dict[str, Any] = {
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d)\.layers": lambda m: f"layer{int(m[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda m: f"conv{int(m[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda m: f"bn{int(m[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers", "resnet")
# Settings that no tensor shows, with the only values that our networks have.
_FIXED = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}


def imported(folder: Path, config: dict[str, Any]) -> Stored:
    path = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
    if not path:
        raise DataError(f"{folder} has a config.json, but no {' or '.join(WEIGHTS)}.")
    if "architecture" not in config and config.get("model_type") not in _TYPES:
        raise DataError(
            f"{folder} holds a model of type {config.get('model_type')}. solo reads timm's models "
            f"and, of transformers', {', '.join(_TYPES)}. timm may have this one: try timm/NAME."
        )
    weights = checkpoints.read_tensors(path)
    try:
        read = _from_timm if "architecture" in config else _from_transformers
        return read(path, config, weights)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise DataError(f"{path} does not fit the config.json beside it: {error!r}.") from error


def _from_timm(path: Path, config: dict[str, Any], weights: Weights) -> Stored:
    stated = config.get("pretrained_cfg", config)
    heads = stated.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
    kept = {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}
    layouts.report_left_out(path, weights.keys() - kept.keys())
    kwargs = dict(config.get("model_args") or {})
    kwargs = {key: v for key, v in kwargs.items() if key not in ("in_chans", "num_classes")}
    inputs = stated["input_size"][-1], stated.get("crop_pct") or 0.875
    normalisation = list(stated["mean"]), list(stated["std"])
    name = config["architecture"].partition(".")[0]
    return Stored(BackboneSpec(name, kwargs, "standard", *inputs, *normalisation), kept)


def _from_transformers(path: Path, config: dict[str, Any], weights: Weights) -> Stored:
    kind = config["model_type"]
    fixed = _FIXED | {"hidden_act": "relu" if kind == "resnet" else "gelu"}
    if odd := [key for key, value in fixed.items() if config.get(key, value) != value]:
        raise DataError(f"{path}: solo cannot build a {kind} with {odd[0]}={config[odd[0]]}.")
    names, kept, left_out = _RESNET_NAMES if kind == "resnet" else _VIT_NAMES, {}, set()
    for old, tensor in weights.items():
        name = old.removeprefix(f"{kind.removesuffix('_mae')}.")
        if name.startswith(("classifier.", "pooler.", "decoder.")):
            left_out.add(old)
            continue
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        kept[name] = tensor
    layouts.report_left_out(path, left_out)
    for name in [name for name in kept if ".attn.query." in name]:
        parts = [kept.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        kept[name.replace("query", "qkv")] = torch.cat(parts)
    kwargs = {}
    if kind != "resnet":
        resizing = "antialiased" if kind == "dinov2_with_registers" else "plain"
        kwargs = {"num_heads": config["num_attention_heads"], "position_resizing": resizing}
        if (eps := config.get("layer_norm_eps", 1e-6 if "dinov2" in kind else 1e-12)) != 1e-6:
            kwargs["norm_eps"] = eps
    swiglu = bool(config.get("use_swiglu_ffn"))
    name, kwargs, kept = layouts.recognise(path, kept, Hints(kwargs=kwargs), swiglu)
    size = config.get("image_size", 224)
    return Stored(BackboneSpec(name, kwargs, "standard", *_inputs(path, size, config)), kept)


def _inputs(
    path: Path, size: int, config: dict[str, Any]
) -> tuple[int, float, list[float], list[float]]:
    """(input size, crop share, mean, std), from the image processor's settings."""
    file = path.with_name("preprocessor_config.json")
    stated = files.read_object(file) if file.is_file() else {}
    channels = config.get("num_channels", 3)
    usual = config["model_type"] != "vit" and channels == 3
    mean, std = (IMAGENET_MEAN, IMAGENET_STD) if usual else ([0.5] * channels, [0.5] * channels)
    if not stated:
        log.warning("%s is missing, so mean %s and std %s are assumed.", file, mean, std)

    def side(value: Any) -> int:
        return value if isinstance(value, int) else min(v for v in value.values() if v)

    resized = side(stated.get("size") or size)
    cropped = stated.get("do_center_crop", True) and stated.get("crop_size")
    size = side(cropped or resized)
    share = stated.get("crop_pct") or min(size / resized, 1.0)
    return size, share, list(stated.get("image_mean", mean)), list(stated.get("image_std", std))
