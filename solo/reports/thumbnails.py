"""Small pictures of whole images, as a model reads them."""

import numpy as np
from PIL import Image

from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.decode.values import full_scale
from solo.data.sources.base import Source


def thumbnail(source: Source, index: int, decoder: Decoder, side: int = 128) -> Image.Image:
    """In RGB, with at most `side` pixels on a side. Deep images are stretched to their range."""
    try:
        picture = source.open(index, decoder)
        pixels, _ = picture.decode(min(picture.height, picture.width) / side)
    except UnreadableImage:
        pixels = np.zeros((1, 1, 3), np.uint8)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if pixels.dtype != np.uint8:
        low, high = (
            (0, full_scale(pixels)) if decoder.value_range else np.percentile(pixels, [1, 99])
        )
        pixels = ((pixels - low) / max(high - low, 1e-12) * 255).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels)
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    return image
