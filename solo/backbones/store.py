"""Backbones on disk: a folder of safetensors and JSON, or inside a checkpoint."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from solo import checkpoints, files, rng
from solo.backbones import solo_learn
from solo.backbones.build import build_backbone
from solo.backbones.spec import BackboneSpec
from solo.config.convert import convert, plain
from solo.errors import ConfigError, DataError

FORMAT_VERSION = 1

Model = str | os.PathLike[str]
Weights = dict[str, Tensor]


def save_backbone(folder: Path, spec: BackboneSpec, weights: Weights) -> None:
    with files.writing(folder):
        folder.mkdir(exist_ok=True)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    with files.atomic_write(folder / "model.safetensors") as file:
        file.write(safetensors.torch.save(tensors))
    files.write_json(
        folder / "config.json", {"format_version": FORMAT_VERSION, **plain(asdict(spec))}
    )


def _locate(model: Model) -> Path:
    """The backbone's folder, or else a checkpoint."""
    path = Path(model).expanduser()
    if path.is_file():
        return path.parent if path.name == "model.safetensors" else path
    for folder in (path / "backbone", path):
        if (folder / "config.json").is_file() and (folder / "model.safetensors").is_file():
            return folder
    if (path / "last.ckpt").is_file():
        return path / "last.ckpt"
    if (path / "args.json").is_file() and (newest := solo_learn.newest_checkpoint(path)):
        return newest
    raise DataError(f"{path} is not a run folder, a checkpoint or a saved backbone.")


def _spec(values: Any, path: Path) -> BackboneSpec:
    try:
        return convert(values, BackboneSpec, "backbone")
    except ConfigError as error:
        raise DataError(f"{path} does not describe a backbone: {error}") from error


def read_model(
    model: Model, method: str | None = None, kwargs: dict[str, Any] | None = None
) -> tuple[BackboneSpec, Weights]:
    """`method` and `kwargs` settle what a checkpoint of solo-learn's leaves open."""
    path = _locate(model)
    if path.is_dir():
        values = files.read_json(path / "config.json", FORMAT_VERSION)
        del values["format_version"]
        try:
            return _spec(values, path), safetensors.torch.load_file(path / "model.safetensors")
        except (OSError, safetensors.SafetensorError) as error:
            raise DataError(f"Cannot read {path / 'model.safetensors'}: {error}") from error
    checkpoint = checkpoints.read_tensors(path)
    if not (isinstance(checkpoint, dict) and "format_version" in checkpoint):
        return solo_learn.imported(path, checkpoint, {"method": method, "kwargs": kwargs or {}})
    files.check_version(checkpoint, path, checkpoints.FORMAT_VERSION)
    spec, state = _spec(checkpoint.get("backbone_spec"), path), checkpoint["state_dict"]
    return spec, {
        k.removeprefix("backbone."): v for k, v in state.items() if k.startswith("backbone.")
    }


def load_weights(net: nn.Module, weights: Weights, origin: Model) -> None:
    """Every tensor must fit: a network that is partly random would be evaluated in silence."""
    own = net.state_dict()
    problems = {
        "missing": [name for name in own if name not in weights],
        "unexpected": [name for name in weights if name not in own],
        "of another shape": [n for n in own if n in weights and own[n].shape != weights[n].shape],
    }
    if any(problems.values()):
        found = (f"{len(v)} {k} ({', '.join(v[:3])})" for k, v in problems.items() if v)
        raise DataError(f"The tensors in {origin} do not fit the backbone: {'; '.join(found)}.")
    net.load_state_dict(weights)


def load_backbone(model: Model, method: str | None = None) -> nn.Module:
    """The backbone of a run folder, a checkpoint or a saved backbone, in float32 and eval mode.

    It maps normalised images (N, C, H, W) to features (N, D). Its `spec` holds the input size,
    the mean and the standard deviation that it was trained with. `method` names what trained a
    checkpoint of solo-learn's that has lost its args.json.
    """
    spec, weights = read_model(model, method)
    with rng.seeded("load"):
        net = build_backbone(spec)
    load_weights(net, weights, model)
    vars(net)["spec"] = spec
    return net.to(torch.float32).eval()
