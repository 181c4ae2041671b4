"""Reading a batch, and making its views with the user's own transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from solo import rng
from solo.config.blocks.views import View
from solo.config.schema import Config
from solo.data import skipping
from solo.data.augment import draws, generators, transforms
from solo.data.augment.transforms import OwnTransform
from solo.data.augment.views import Augmented
from solo.data.dataset import Dataset, decoder_for
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.order import Job
from solo.data.partners import Origin
from solo.data.render import RawBatch, Renderer
from solo.data.sources.base import Source
from solo.errors import ConfigError, log

_IMAGES_TRIED = 8


@dataclass
class _Image:
    index: int
    name: str
    pixels: np.ndarray


def with_own_views(dataset: Dataset, cfg: Config, transform: Any, fewest: int) -> Dataset:
    """`dataset`, whose `stats` have the views that `transform=` makes, if it is given."""
    if transform is None:
        if any(view.transform for view in cfg.augmentations):
            raise ConfigError(
                "augmentations: this config's views were made by a transform in Python. Pass it "
                "again, as solo.pretrain(cfg, transform=...)."
            )
        return dataset
    if cfg.view_schedule:
        log.warning("view_schedule is ignored, because `transform=` makes the views.")
    views = try_transforms(transform, dataset.train, decoder_for(cfg), fewest)
    return replace(dataset, stats=replace(dataset.stats, own_views=views))


def try_transforms(given: Any, source: Source, decoder: Decoder, fewest: int) -> list[View]:
    """The views that `transform=` makes. A faulty transform is refused here, before training."""
    images = {}
    skipped = skipping.Skipped()
    for index in rng.permutation(rng.key("transform"), len(source)).tolist():
        try:
            images[source.name(index)] = source.read(index, decoder)
        except UnreadableImage as error:
            skipped[error.name] = error.reason
        if len(images) == _IMAGES_TRIED:
            break
    if not images:
        raise skipping.too_many(skipped, "None of the images can be read.")
    return transforms.views_made_by(given, images, fewest)


@dataclass(eq=False)
class TransformRenderer(Renderer):
    """Calls each transform once for each sample, seeded by the epoch, the sample and its place."""

    view_set: Augmented
    transforms: Sequence[OwnTransform] = ()

    def compile_kernels(self) -> None:
        """None is used."""

    def render(self, job: Job) -> RawBatch:
        shapes = self.view_set.shapes
        origins = self.partners.origins(job, len(shapes))
        keys = draws.sample_keys(self.view_set.seed, job.epoch, job.draws)
        skipped = skipping.Skipped()
        shown = job.indexes.copy()
        samples = []
        with generators.keeping_global_generators():
            for position, key in enumerate(keys.tolist()):
                images = [self._read(origin, position, job.epoch, skipped) for origin in origins]
                shown[position] = images[0].index
                samples.append(self._views(images, key))
        views = [np.stack([sample[number] for sample in samples]) for number in range(len(shapes))]
        batch = RawBatch(
            indexes=torch.from_numpy(job.indexes),
            views=[torch.from_numpy(view).contiguous() for view in views],
            targets=torch.from_numpy(self.source.labels[shown].astype(np.int64)),
            rows=torch.empty(0),
            skipped=skipped,
            shown=shown,
        )
        return self.with_targets(batch)

    def _views(self, images: list[_Image], key: int) -> list[np.ndarray]:
        shapes = self.view_set.shapes
        views: list[np.ndarray] = []
        call = 0
        while len(views) < len(shapes):
            transform = self.transforms[call % len(self.transforms)]
            image = images[len(views) % len(images)]
            made = transform(image.pixels, rng.key(key, call), image.name)
            if len(made) > 1 and len(images) > 1:
                raise ConfigError(
                    f"{transform.name} makes several views of one image, but this run takes its "
                    "views from different images. Give one callable for each view."
                )
            expected = shapes[len(views) : len(views) + len(made)]
            transforms.check_shapes(transform, made, expected, image.name)
            views += made
            call += 1
        return views

    def _read(self, origin: Origin, position: int, epoch: int, skipped: skipping.Skipped) -> _Image:
        """The image, or else its stand-in."""
        source = origin.source
        wanted = int(origin.indexes[position])
        for index in (wanted, *skipping.stand_ins(wanted, len(source), self.view_set.seed, epoch)):
            try:
                return _Image(index, source.name(index), source.read(index, self.decoder))
            except UnreadableImage as error:
                skipped[error.name] = error.reason
        raise skipping.too_many(skipped, "Hardly any of the images can be read.")
