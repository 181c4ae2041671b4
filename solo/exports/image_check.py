"""Checking an export from image files, by following its own description of its input."""

import inspect
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from solo import storage
from solo.backbones.spec import BackboneSpec
from solo.backbones.store import EXPORTED
from solo.data import preprocess
from solo.data.loader import Pipeline
from solo.data.order import eval_jobs
from solo.data.sources.folders import Files
from solo.errors import ConfigError
from solo.exports.equivalence import knows_deep_images
from solo.inference.model_input import ModelInput
from solo.serialization import read_object

PREPARE = "preprocess.py"  # in an export's folder
DEPTHS = ("uint8", "uint16", "float32")  # solo reads every file as one of these

# The mean difference, in 255ths of the range of values. Libraries place a crop's edges up to half
# a pixel apart. The wrong fit, or a filter without antialiasing, costs over 20 on these images.
_TOLERANCE = 4
_SHRINKING = 3  # odd, so that only antialiasing removes a pattern of single pixels


def sample_files(
    spec: BackboneSpec, only_8_bits: bool = False
) -> Iterator[tuple[Path, np.ndarray, Tensor]]:
    """A wide and a tall image at each depth that the model knows: its file, its H×W×C values, and
    the views that solo makes of it."""
    seen = ModelInput.of(spec)
    channels = len(spec.mean)
    height, width = (_SHRINKING * math.floor(side / seen.crop_pct) for side in seen.shape)
    pipeline = Pipeline(spec.mean, spec.std, seen.decoder())
    depths = DEPTHS if knows_deep_images(spec) and not only_8_bits else DEPTHS[:1]
    shapes = ((height, 2 * width), (2 * height, width))
    with tempfile.TemporaryDirectory() as scratch:
        for (rows, columns), depth in itertools.product(shapes, depths):
            pixels = at_depth(_pattern(rows, columns, channels), depth, spec)
            if channels in (1, 3) and depth == "uint8":
                path = Path(scratch, "image.png")
                Image.fromarray(pixels.squeeze(2) if channels == 1 else pixels).save(path)
            else:
                path = Path(scratch, "image.npy")
                np.save(path, pixels)
            jobs = eval_jobs(np.arange(1), 1, 0, 1)
            [batch] = pipeline.streamed(Files("", [str(path)]), seen.view_set(), jobs)
            yield path, pixels, batch.views[0]


def at_depth(pixels: np.ndarray, depth: str, spec: BackboneSpec) -> np.ndarray:
    """The values with which a file of this depth shows the same 8-bit picture, if it can."""
    if depth == "uint8":
        return pixels
    black, white = spec.value_range or (0, 65535 if depth == "uint16" else 1)
    values = black + pixels / 255 * (white - black)
    return (values.clip(0, 65535).round() if depth == "uint16" else values).astype(depth)


def _pattern(height: int, width: int, channels: int) -> np.ndarray:
    """Slopes that show which part is seen, under a chequerboard that shows how it is shrunk."""
    down, across = np.mgrid[:height, :width]
    shares = np.linspace(0, 1, channels)
    slopes = (down / height)[..., None] * shares + (across / width)[..., None] * (1 - shares)
    return (190 * slopes + 64 * ((down + across) % 2)[..., None]).astype(np.uint8)


def check_input(
    format: str,
    spec: BackboneSpec,
    follow: Callable[[Path, np.ndarray], Any],
    only_8_bits: bool = False,
) -> None:
    """Raise unless `follow` makes the same input from an image's file, or its values, as solo."""
    std = torch.tensor(spec.std)[:, None, None]
    for path, pixels, ours in sample_files(spec, only_8_bits):
        theirs = torch.as_tensor(follow(path, pixels))
        # On a tiny input, a part of a pixel is a good part of the slopes.
        tolerance = _TOLERANCE + 190 / min(spec.input_shape) * (spec.fit == "center")
        if ours.shape != theirs.shape or ((ours - theirs) * std).abs().mean() * 255 > tolerance:
            raise input_refusal(format, spec)


def check_description(format: str, spec: BackboneSpec, description: dict[str, Any]) -> None:
    """For a format that leaves the input to the user: `description` is what the export holds."""

    def follow(path: Path, pixels: np.ndarray) -> np.ndarray:
        return preprocess.prepare(path if path.suffix == ".png" else pixels, description)

    check_input(format, spec, follow)


def check_transform(
    format: str, spec: BackboneSpec, transform: Callable[[Image.Image], Tensor]
) -> None:
    """For a library's own way from an 8-bit grey or RGB image to a batch."""

    def follow(path: Path, _: np.ndarray) -> Tensor:
        with Image.open(path) as image:
            return transform(image)

    check_input(format, spec, follow, only_8_bits=True)


def for_timm(spec: BackboneSpec) -> dict[str, Any]:
    """The keys of a `pretrained_cfg` from which timm builds its transform."""
    return {
        "input_size": [len(spec.mean), *spec.input_shape],
        "mean": spec.mean,
        "std": spec.std,
        "crop_pct": spec.crop_pct,
        "interpolation": "bicubic",
        "crop_mode": "squash" if spec.fit == "whole" else "center",
    }


def needs_prepare(spec: BackboneSpec) -> bool:
    """Whether the model takes images that timm's and transformers' own transforms cannot read."""
    return knows_deep_images(spec) or len(spec.mean) not in (1, 3)


def add_prepare(format: str, spec: BackboneSpec, folder: Path) -> str:
    """Put `preprocess.py` in the folder of a model that needs it. Returns a line that says so."""
    if not needs_prepare(spec):
        return ""
    storage.write_text(folder / PREPARE, inspect.getsource(preprocess))
    check_description(format, spec, read_object(folder / "config.json")[EXPORTED])
    return (
        f"\n{format} itself reads only 8-bit grey and RGB images. Make the input with "
        f'`prepare` from {PREPARE} in the folder, and the description under "{EXPORTED}" in '
        "config.json."
    )


def input_refusal(format: str, spec: BackboneSpec) -> ConfigError:
    return ConfigError(
        f"--format {format} cannot express this model's input, {ModelInput.of(spec)}, so the "
        "export would answer differently. --format onnx --preprocess holds any input, and "
        "--fit whole exports the model for whole images."
    )
