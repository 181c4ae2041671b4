"""Which views to make of a batch: training's random ones, or evaluation's central one."""

from dataclasses import dataclass

import numpy as np

from solo import rng
from solo.config.schema import ResolvedView
from solo.data.augment import draws
from solo.data.augment.randaugment import rand_augment
from solo.data.order import Job


@dataclass(frozen=True)
class Augmented:
    """Training's views."""

    views: list[ResolvedView]
    seed: int

    @property
    def sizes(self) -> list[int]:
        return [view.crop_size for view in self.each]

    @property
    def each(self) -> list[ResolvedView]:
        """One entry for each view, so an entry with `num_crops: 6` comes six times."""
        return [view for view in self.views for _ in range(view.count)]

    def rows(self, job: Job, sizes: np.ndarray) -> np.ndarray:
        """The (V, B, columns) parameters, for images with (B, 2) heights and widths."""
        keys = draws.sample_keys(self.seed, job.epoch, job.indexes)
        return np.stack([draws.draw(view, i, keys, sizes) for i, view in enumerate(self.each)])

    def rand_augment(self, job: Job, rendered: list[np.ndarray]) -> None:
        for number, (view, pixels) in enumerate(zip(self.each, rendered, strict=True)):
            if view.rand_augment:
                keys = draws.sample_keys(self.seed, job.epoch, job.indexes)
                rand_augment(pixels, view.rand_augment, rng.split(rng.key("rand", number), keys))


@dataclass(frozen=True)
class Centred:
    """Evaluation's one view: the central square, with `share` of the shorter side."""

    size: int
    share: float

    @property
    def sizes(self) -> list[int]:
        return [self.size]

    def rows(self, job: Job, sizes: np.ndarray) -> np.ndarray:
        return draws.plain_rows(sizes, self.share)[None]


ViewSet = Augmented | Centred
