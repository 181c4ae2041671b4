"""Small sets of images that stay on the device, so that they are decoded only once."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from solo import progress
from solo.config.blocks.views import Shape, as_shape
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.render import RawBatch
from solo.data.sources.base import Source

RESIDENT_BYTES = 1 << 30  # of training images, on each device
RESIDENT_EVALUATION_BYTES = 1 << 29  # of evaluation's views, on each device, for all sets together
_LARGEST_RESIDENT_SIDE = 128


def resident_training_bytes(source: Source, decoder: Decoder) -> int:
    """What the `device` executor keeps on each device, if all images are like the first."""
    try:
        first = source.read(0, decoder)
    except UnreadableImage:
        return 0
    total = len(source) * first.size
    is_small = max(first.shape[:2]) <= _LARGEST_RESIDENT_SIDE and total <= RESIDENT_BYTES
    return total if is_small and first.dtype == np.uint8 else 0


def resident_evaluation_bytes(
    counts: list[int], size: int | Shape, channels: int, ranks: int = 1
) -> int:
    """What validation keeps on each device, for sets of 8-bit images with these lengths."""
    kept = 0
    for count in counts:
        share = math.ceil(count / ranks) * math.prod(as_shape(size)) * channels
        if kept + share <= RESIDENT_EVALUATION_BYTES:
            kept += share
    return kept


def load_training_images(source: Source, decoder: Decoder) -> Tensor | None:
    """All the images as (N, H, W, C), if they are few, small, of one size, 8-bit and readable."""
    if not resident_training_bytes(source, decoder):
        return None
    try:
        shape = source.read(0, decoder).shape
        images = np.empty((len(source), *shape), np.uint8)
        with progress.activity("Loading the images into memory") as work:
            for index in range(len(source)):
                work.detail = f"{index:,} of {len(source):,}"
                image = source.read(index, decoder)
                if image.shape != shape or image.dtype != np.uint8:
                    return None
                images[index] = image
    except UnreadableImage:
        return None
    return torch.from_numpy(images)


@dataclass
class KeptBatches:
    """One pass over an evaluation set, as long as its views fit into `room` bytes."""

    room: int
    batches: list[RawBatch] = field(default_factory=list)
    nbytes: int = 0

    @property
    def fits(self) -> bool:
        return self.nbytes <= self.room

    def add(self, batch: RawBatch) -> None:
        self.nbytes += sum(view.nbytes for view in batch.views)
        if self.fits:
            self.batches.append(_copied(batch))
        else:
            self.batches.clear()


def _copied(batch: RawBatch) -> RawBatch:
    """A worker's tensors each hold shared memory and an open file, and both are scarce."""
    return batch._replace(
        indexes=batch.indexes.clone(),
        views=[view.clone() for view in batch.views],
        targets=batch.targets.clone(),
        rows=torch.empty(0),
    )
