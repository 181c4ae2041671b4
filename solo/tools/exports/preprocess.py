"""From an image file to an exported model's input, with numpy and Pillow alone.

This file imports nothing of solo's, so copy it to wherever the export runs:

    views = prepare("photo.jpg", description)  # (tiles, C, H, W); one view unless `fit` is tiles
    logits = model(views).mean(0)
"""

import math
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

__all__ = ["prepare"]

_MOST_TILES = 1024


def prepare(image: str | os.PathLike[str] | np.ndarray, description: dict[str, Any]) -> np.ndarray:
    """The normalised float32 views of one image, as (views, channels, height, width).

    Args:
        image: a file that Pillow reads in full, or H×W×C values as the file stores them. Fill any
            missing pixels with their band's mean first.
        description: the export's description of its input.
    """
    channels = len(description["mean"])
    pixels = image if isinstance(image, np.ndarray) else _read(image, channels)
    pixels = np.atleast_3d(pixels)
    levels = np.broadcast_to(_levels(pixels, description), (*pixels.shape[:2], channels))
    height = description["input_size"]
    width = description.get("input_width") or height
    planes = [Image.fromarray(levels[..., channel].copy()) for channel in range(channels)]
    views = np.array(
        [
            # Pillow's filter widens as it shrinks, which is the antialiasing.
            [plane.crop(box).resize((width, height), Image.Resampling.BICUBIC) for plane in planes]
            for box in _boxes(pixels.shape[:2], width / height, description)
        ]
    )
    if pixels.dtype.kind == "u" or isinstance(description.get("value_range"), list):
        views = views.clip(0, 255)
    if pixels.dtype == np.uint8:
        views = views.round()
    mean, std = (np.reshape(description[key], (-1, 1, 1)) for key in ("mean", "std"))
    return ((views / 255 - mean) / std).astype(np.float32)


def _read(path: str | os.PathLike[str], channels: int) -> np.ndarray:
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # one band of over 8 bits
        return np.asarray(image)
    paper = Image.new("RGB", image.size, "white")
    opaque = image.convert("RGBA").getchannel("A").point(lambda alpha: 255 if alpha else 0)
    paper.paste(image.convert("RGB"), mask=opaque)
    return np.asarray(paper.convert("L") if channels == 1 else paper)


def _levels(pixels: np.ndarray, description: dict[str, Any]) -> np.ndarray:
    """float32, with black at 0 and white at 255."""
    values = pixels.astype(np.float32)
    window = description.get("value_range")
    if pixels.dtype == np.uint8:
        return values
    if isinstance(window, list):
        low, high = window
        return ((values - low) * (255 / (high - low))).clip(0, 255)
    if window or description.get("eight_bit"):
        raise ValueError("This model knows 8-bit images. Add a value_range to its description.")
    return values / 257 if pixels.dtype.kind == "u" and pixels.itemsize == 2 else values * 255


def _boxes(
    shape: tuple[int, ...], aspect: float, description: dict[str, Any]
) -> list[tuple[int, int, int, int]]:
    """(left, top, right, bottom) of each view. `aspect` is a view's width over its height."""
    size = np.array(shape)
    unit = np.array([1, aspect])
    largest = (size / unit).min()
    fit = description.get("fit", "center")
    if fit == "tiles":
        side = min(description.get("tile_size") or largest, largest)
        extent = np.maximum(np.rint(side * unit), 1)
        while np.ceil(size / extent).prod() > _MOST_TILES:
            extent = np.minimum(np.ceil(extent * 1.1), size)
        tops, lefts = (
            np.linspace(0, length - tile, math.ceil(length / tile)).round()
            for length, tile in zip(size, extent, strict=True)
        )
    else:
        central = np.maximum(np.rint(largest * unit * description["crop_pct"]), 1)
        extent = size if fit == "whole" else central
        tops, lefts = np.rint((size - extent) / 2)[:, None]
    return [
        (int(left), int(top), int(left + extent[1]), int(top + extent[0]))
        for top in tops
        for left in lefts
    ]
