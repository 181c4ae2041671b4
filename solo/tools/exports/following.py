"""Checking an export from image files, by following its own description of its input."""

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from solo.backbones.spec import BackboneSpec
from solo.data import preprocess
from solo.data.loader import Pipeline
from solo.data.order import eval_jobs
from solo.data.sources.folders import Files
from solo.errors import ConfigError
from solo.tools.model_input import ModelInput

# The mean difference, in 255ths of the range of values. Libraries place a crop's edges up to half
# a pixel apart. The wrong fit, or a filter without antialiasing, costs over 20 on these images.
_TOLERANCE = 4
_SHRINKING = 3  # odd, so that only antialiasing removes a pattern of single pixels


def sample_files(spec: BackboneSpec) -> Iterator[tuple[Path, np.ndarray, Tensor]]:
    """A wide and a tall image: its file, its H×W×C values, and the views that solo makes of it."""
    seen = ModelInput.of(spec)
    channels = len(spec.mean)
    height, width = (_SHRINKING * math.floor(side / seen.crop_pct) for side in seen.shape)
    pipeline = Pipeline(spec.mean, spec.std, seen.decoder())
    with tempfile.TemporaryDirectory() as scratch:
        for shape in ((height, 2 * width), (2 * height, width)):
            pixels = _pattern(*shape, channels)
            path = Path(scratch, "image.png" if channels in (1, 3) else "image.npy")
            if channels in (1, 3):
                Image.fromarray(pixels.squeeze(2) if channels == 1 else pixels).save(path)
            else:
                np.save(path, pixels)
            jobs = eval_jobs(np.arange(1), 1, 0, 1)
            [batch] = pipeline.streamed(Files("", [str(path)]), seen.view_set(), jobs)
            yield path, pixels, batch.views[0]


def _pattern(height: int, width: int, channels: int) -> np.ndarray:
    """Slopes that show which part is seen, under a chequerboard that shows how it is shrunk."""
    down, across = np.mgrid[:height, :width]
    shares = np.linspace(0, 1, channels)
    slopes = (down / height)[..., None] * shares + (across / width)[..., None] * (1 - shares)
    return (190 * slopes + 64 * ((down + across) % 2)[..., None]).astype(np.uint8)


def check_input(format: str, spec: BackboneSpec, follow: Callable[[Path, np.ndarray], Any]) -> None:
    """Raise unless `follow` makes the same input from an image's file, or its values, as solo."""
    std = torch.tensor(spec.std)[:, None, None]
    for path, pixels, ours in sample_files(spec):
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


def opened(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.copy()


def input_refusal(format: str, spec: BackboneSpec) -> ConfigError:
    return ConfigError(
        f"--format {format} cannot express this model's input, {ModelInput.of(spec)}, so the "
        "export would answer differently. --format onnx --preprocess holds any input, and "
        "--fit whole exports the model for whole images."
    )
