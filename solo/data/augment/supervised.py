"""Fine-tuning's one view of an image, and the targets that move with it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from solo import rng
from solo.config.blocks.views import Shape
from solo.data.augment import draws
from solo.data.augment.views import Augmented
from solo.data.order import Job

_STRETCH = 0.15  # the most that the logarithm of a crop's aspect ratio moves
_ON_A_POINT = 1 / 3  # of the crops, as in nnU-Net (Isensee et al., 2021)


def working_shape(sizes: np.ndarray, scale: float, tile: Shape) -> np.ndarray:
    """The (B, 2) sizes at which images are cut into tiles.

    An image is resized by `scale`, but not shrunk below a tile. A side that is still shorter than
    the tile's is stretched to it.
    """
    filling = np.minimum((np.array(tile) / sizes).max(1, keepdims=True), 1)
    return np.maximum(np.rint(sizes * np.maximum(scale, filling)), tile).astype(np.int64)


@dataclass(frozen=True)
class Supervised(Augmented):
    """Crops that show the image as prediction will, zoomed and stretched a little.

    Args:
        scale: as in `working_shape`, for a model that sees tiles. A crop then has between
            `crop_min_scale` of a tile's area and the inverse of that. With None, the model sees the
            whole image, stretched to the view's shape.
        points: for each image, (P, 2) rows and columns, one of which a third of its crops hold.
    """

    scale: float | None = None
    points: Callable[[int], np.ndarray] | None = None

    def rows(self, job: Job, sizes: np.ndarray, numbers: range | None = None) -> np.ndarray:
        rows = super().rows(job, sizes, numbers)
        keys = draws.sample_keys(self.seed, job.epoch, job.draws)
        random = rng.uniform(rng.split(rng.key("supervised crop"), keys), 6).astype(np.float64)
        zoom, stretch, chance, choice, place = np.split(random, [1, 2, 3, 4], axis=1)
        extent = np.rint(sizes * self._shares(sizes, zoom, stretch)).clip(1, sizes)
        corner = np.floor(place * (sizes - extent + 1))
        for position in np.flatnonzero(chance < _ON_A_POINT):
            if self.points and len(points := self.points(int(job.indexes[position]))):
                point = points[int(choice[position, 0] * len(points))]
                corner[position] = point - np.floor(place[position] * extent[position])
        corner = corner.clip(0, sizes - extent)
        rows[0, :, draws.TOP : draws.WIDTH + 1] = np.concatenate([corner, extent], axis=1)
        return rows

    def _shares(self, sizes: np.ndarray, zoom: np.ndarray, stretch: np.ndarray) -> np.ndarray:
        """Each crop's height and width, as fractions of its image's."""
        crop = self.views[0].rrc
        shape = self.shapes[0]
        unzoomed = np.ones(sizes.shape)
        low, high = crop.crop_min_scale, crop.crop_max_scale
        if self.scale is not None:
            unzoomed = np.array(shape) / working_shape(sizes, self.scale, shape)
            high = high / low
        if not crop.enabled or low == 1:
            return unzoomed
        area = low * (high / low) ** zoom
        return unzoomed * np.sqrt(area * np.exp((2 * stretch - 1) * [-_STRETCH, _STRETCH]))


def sampled_pixels(row: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The image's rows and columns that are nearest to those of a view, before it is transposed."""
    axes = (
        (draws.TOP, draws.HEIGHT, draws.FLIP_DOWN, shape[0]),
        (draws.LEFT, draws.WIDTH, draws.FLIP, shape[1]),
    )
    ys, xs = (
        (row[start] + (np.arange(n) + 0.5) * row[length] / n).astype(np.int64)[
            :: -1 if row[flip] else 1
        ]
        for start, length, flip, n in axes
    )
    return ys, xs


def moved_boxes(corners: np.ndarray, row: np.ndarray, shape: Shape) -> np.ndarray:
    """(M, 4) boxes in an image's pixels, in those of its view. They may lie outside it."""
    points = corners.reshape(-1, 2, 2) - row[[draws.LEFT, draws.TOP]]
    points = points / row[[draws.WIDTH, draws.HEIGHT]]
    points = np.where(row[[draws.FLIP, draws.FLIP_DOWN]] > 0, 1 - points, points)
    if row[draws.TRANSPOSE]:
        points = points[..., ::-1]
    return (np.sort(points, axis=1) * shape[::-1]).reshape(-1, 4)
