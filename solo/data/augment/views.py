"""Which views to make of a batch: training's random ones, or evaluation's fixed ones."""

from dataclasses import asdict, dataclass

import numpy as np

from solo import rng
from solo.config.blocks.views import Shape, as_shape
from solo.config.schema import ResolvedView
from solo.data.augment import draws
from solo.data.augment.randaugment import rand_augment
from solo.data.order import Job
from solo.data.preprocess import resized_views, view_boxes


@dataclass(frozen=True)
class Augmented:
    """Training's views."""

    views: list[ResolvedView]
    seed: int

    @property
    def shapes(self) -> list[Shape]:
        return [as_shape(view.crop_size) for view in self.each]

    @property
    def each(self) -> list[ResolvedView]:
        """One entry for each view, so an entry with `num_crops: 6` comes six times."""
        return [view for view in self.views for _ in range(view.count)]

    def rows(self, job: Job, sizes: np.ndarray, numbers: range | None = None) -> np.ndarray:
        """The (V, B, columns) parameters, for images with (B, 2) heights and widths.

        With `numbers`, only those views' parameters.
        """
        keys = draws.sample_keys(self.seed, job.epoch, job.draws)
        each = self.each
        return np.stack([draws.draw(each[n], n, keys, sizes) for n in numbers or range(len(each))])

    @property
    def makes_targets(self) -> bool:
        return type(self).targets is not Augmented.targets

    def targets(self, shown: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """For a supervised task: entries of `batch.extras`, from the positions of the images and
        the (V, B, columns) parameters of their views. It runs in the loader's workers."""
        return {}

    def rand_augment(self, job: Job, rendered: list[np.ndarray]) -> None:
        for number, (view, pixels) in enumerate(zip(self.each, rendered, strict=True)):
            if view.rand_augment:
                keys = draws.sample_keys(self.seed, job.epoch, job.draws)
                rand_augment(pixels, view.rand_augment, rng.split(rng.key("rand", number), keys))


@dataclass(frozen=True)
class Centred:
    """Evaluation's one view: the largest central box of its shape, shrunk to `share` a side."""

    size: int | Shape
    share: float

    @property
    def shapes(self) -> list[Shape]:
        return [as_shape(self.size)]

    def rows(self, job: Job, sizes: np.ndarray, numbers: range | None = None) -> np.ndarray:
        return draws.plain_rows(sizes, self.share, draws.aspect_of(self.size))[None]


@dataclass(frozen=True)
class Whole(Centred):
    """All of the image, stretched to the view's shape."""

    share: float = 1.0

    def rows(self, job: Job, sizes: np.ndarray, numbers: range | None = None) -> np.ndarray:
        rows = draws.plain_rows(sizes)
        rows[:, draws.TOP : draws.LEFT + 1] = 0
        rows[:, draws.HEIGHT : draws.WIDTH + 1] = sizes
        return rows[None]


@dataclass(frozen=True)
class Tiled:
    """The fewest tiles that cover an image, evenly spaced. They overlap where they must."""

    size: Shape
    side: int | None = None  # a tile's height in the image's pixels; None: as large as fits

    @property
    def shapes(self) -> list[Shape]:
        return [self.size]

    def rows_of(self, height: int, width: int) -> np.ndarray:
        """(tiles, columns) parameters for one image."""
        fit = {"fit": "tiles", "tile_size": self.side}
        boxes = view_boxes((height, width), draws.aspect_of(self.size), fit)
        rows = draws.plain_rows(np.tile([height, width], (len(boxes), 1)))
        for row, (left, top, right, bottom) in zip(rows, boxes, strict=True):
            row[draws.TOP : draws.WIDTH + 1] = top, left, bottom - top, right - left
        return rows


@dataclass(frozen=True)
class ByPillow:
    """The views of any fit, made bit for bit as a program without solo makes them."""

    size: Shape
    fit: str
    crop_pct: float
    tile_size: int | None

    @property
    def shapes(self) -> list[Shape]:
        return [self.size]

    def views_of(self, pixels: np.ndarray) -> np.ndarray:
        """(views, height, width, C) of one image's uint8 or float32 pixels."""
        size = {"input_size": self.size[0], "input_width": self.size[1]}
        return resized_views(pixels, asdict(self) | size | {"resizer": "pillow"})


ViewSet = Augmented | Centred | Tiled | ByPillow
