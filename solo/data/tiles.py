"""`--fit tiles`: covering an image with views of the model's shape, and joining their features."""

import numpy as np
import torch
from torch import Tensor

from solo.batch import NO_LABEL
from solo.data.augment import draws, kernels
from solo.data.augment.views import ByPillow, Tiled
from solo.data.decode.decoder import UnreadableImage
from solo.data.decode.values import full_scale
from solo.data.order import Job
from solo.data.render import RawBatch, Renderer
from solo.data.skipping import Skipped


class TileRenderer(Renderer):
    """Decodes each image in full. Its batches have a row for each view, so with tiles an image's
    index and target are repeated."""

    view_set: Tiled | ByPillow

    def render(self, job: Job) -> RawBatch:
        skipped = Skipped()
        targets = self.source.labels[job.indexes].astype(np.int64)
        tiles = []
        rows = []
        for position, index in enumerate(job.indexes.tolist()):
            try:
                pixels = self.source.read(index, self.decoder)
            except UnreadableImage as error:
                skipped[error.name] = error.reason
                targets[position] = NO_LABEL
                pixels = np.zeros((1, 1, self.channels), np.uint8)
            if isinstance(self.view_set, ByPillow):
                tiles.append(by_pillow(self.view_set, pixels))
                rows.append(draws.plain_rows(np.tile(pixels.shape[:2], (len(tiles[-1]), 1))))
            else:
                rows.append(self.view_set.rows_of(*pixels.shape[:2]))
                tiles.append(self._tiles(pixels, rows[-1]))
        counts = [len(of_one_image) for of_one_image in rows]
        return RawBatch(
            indexes=torch.from_numpy(job.indexes.repeat(counts)),
            views=[torch.from_numpy(np.concatenate(tiles))],
            targets=torch.from_numpy(targets.repeat(counts)),
            rows=torch.from_numpy(np.concatenate(rows)[None]),
            skipped=skipped,
        )

    def _tiles(self, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
        tiles = np.empty((len(rows), *self.view_set.size, self.channels), dtype)
        if pixels.dtype == np.float32:
            draws.lift_bounds(rows)
        for row, tile in zip(rows, tiles, strict=True):
            kernels.render(pixels, 1, row, False, tile, 255 / full_scale(pixels))
        return tiles


def by_pillow(view_set: ByPillow, pixels: np.ndarray) -> np.ndarray:
    """The views of an image of any depth, with values from 0 to 255."""
    if pixels.dtype == np.uint8:
        return view_set.views_of(pixels)
    views = view_set.views_of(pixels * np.float32(255 / full_scale(pixels)))
    return views if pixels.dtype == np.float32 else views.clip(0, 255)


def mean_of_each_image(indexes: np.ndarray, features: Tensor) -> tuple[np.ndarray, Tensor]:
    """From a row for each tile to a row for each image, in their order."""
    images, counts = torch.from_numpy(indexes).unique_consecutive(return_counts=True)
    return images.numpy(), torch.stack([tiles.mean(0) for tiles in features.split(counts.tolist())])
