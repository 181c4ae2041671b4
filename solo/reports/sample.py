"""A fixed sample of a run's training images, seen by its backbone before and after training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from solo import rng
from solo.backbones.configured import backbone_for, read_configured
from solo.backbones.families import adapter_for
from solo.batch import NO_LABEL
from solo.config.schema import frozen
from solo.data import skipping
from solo.data.augment.views import Augmented
from solo.data.groups import with_likely_groups
from solo.data.order import eval_jobs
from solo.data.provenance import trained_on
from solo.data.sources import identity
from solo.data.sources.base import Source, Subset
from solo.errors import DataError
from solo.eval.knn import class_votes, neighbours, vote_weights
from solo.inference.features import Extractor
from solo.reports.pictures import Display
from solo.reports.run import Run
from solo.reports.verdict import VIEW_MATCHING, Measure

THUMBNAIL = 96
SHOWN = 8  # images whose views, neighbours and patches are drawn
_MOST = 600
_FEWEST = 64
_FOR_PICTURES = 128
_BATCH = 32
_VOTERS = 10


@dataclass
class Item:
    thumbnail: Image.Image
    name: str
    label: int
    class_name: str


class Sample:
    first: Tensor  # the first few images, normalised

    def __init__(
        self, run: Run, source: Source, device: str, backbone: str | nn.Module | None = None
    ) -> None:
        """`backbone` is the user's own network, if the run trained one."""
        self.run = run
        self.source = source
        self.cfg = run.inputs()
        self._module = backbone if isinstance(backbone, nn.Module) else None
        self.extractor = Extractor(
            run.folder, device=device, batch_size=_BATCH, workers=0, backbone=backbone
        )
        spec = self.extractor.spec
        self.display = Display(spec.mean, spec.std)
        # Small next to the run itself, so that a short trial is not held up by its report. But a
        # few steps can damage good weights, and it takes hundreds of images to show that.
        share = 1 if self.cfg.backbone.weights and not run.trains_classifier else 1 / 16
        seen = (run.last("step") or 0) * (run.keys.get("optimizer.global_batch_size") or 0)
        count = int(min(max(share * seen, _FEWEST), _MOST))
        self.is_judged = "weight_mix" in run.summary  # so the sample is only for pictures
        if self.is_judged:
            count = min(count, _FOR_PICTURES)
        wanted = rng.permutation_slice(rng.key("report"), len(source), 0, count)
        self.nets = [self.extractor.net]
        if not run.trains_classifier:
            self.nets.append(self._at_the_start())
        self.items: list[Item] = []
        kept: list[np.ndarray] = []
        feats = []
        for indexes, images in self.extractor.images(source, wanted):
            self.first = self.first if kept else images[:SHOWN]
            self.items += map(self._item, indexes.tolist(), self.display(images))
            kept.append(indexes)
            feats.append(self._seen(images))
        if len(self.items) < 2:
            raise skipping.too_many(self.extractor.pipeline.skipped, "Too few images can be read.")
        self.indexes = np.concatenate(kept)
        self.feats = torch.cat(feats, dim=1)  # (nets, N, D)
        if not self.feats.isfinite().all():
            raise DataError("The backbone's features are not finite.")

    def _at_the_start(self) -> nn.Module:
        with rng.seeded(self.cfg.seed, "weights"):
            start = read_configured(self.cfg, self._module) if self.cfg.backbone.weights else None
            net = backbone_for(self.cfg, self.extractor.spec, start)
        return net.to(self.extractor.device).eval()

    @torch.no_grad()
    def _seen(self, images: Tensor) -> Tensor:
        feats = [adapter_for(net).features(images) for net in self.nets]
        return torch.stack([F.normalize(each, dim=1).cpu() for each in feats])

    def _item(self, index: int, image: Image.Image) -> Item:
        image.thumbnail((THUMBNAIL, THUMBNAIL), Image.Resampling.BICUBIC)
        label = self.source.label(index)
        name = PurePath(self.source.name(index)).parts[-2:]
        return Item(image, "/".join(name), label, [*self.source.classes, ""][label])

    def views(self, count: int, entries: int | None = None) -> Iterator[list[Tensor]]:
        """Training's views of the first `count` images, batch by batch."""
        view_set = Augmented(frozen(self.cfg).augmentations[:entries], self.cfg.seed)
        jobs = eval_jobs(self.indexes[:count], _BATCH, 0, 1)
        return (b.views for b in self.extractor.pipeline.streamed(self.source, view_set, jobs))

    def nearest(self, k: int) -> tuple[Tensor, Tensor]:
        """(cosines, positions) of each image's neighbours among the others, after training."""
        cosines = (self.feats[0] @ self.feats[0].T).fill_diagonal_(-math.inf)
        return cosines.topk(min(k, len(cosines) - 1))

    def measures(self) -> list[Measure]:
        if len(self.nets) < 2 or self.is_judged:
            return []
        size = len(self.items)
        found = [] if self.run.measures else self._knn()
        if self.cfg.augmentations[0].transform:
            return found
        views = torch.cat([self._seen(views[0]) for views in self.views(size, entries=1)], dim=1)
        after, before = (
            (neighbours(view, feats, 1, "cosine")[1][:, 0] == torch.arange(size)).numpy()
            for view, feats in zip(views, self.feats, strict=True)
        )
        what = f"How often an augmented image is matched to its original, among {size} images."
        return [*found, Measure.of_hits(VIEW_MATCHING, what, before, after)]

    def _knn(self) -> list[Measure]:
        """Each image is classified by the others, apart from its copies and its own group."""
        sample = Subset(self.source, self.indexes)
        seen = trained_on(self.run.folder)
        if (sample.labels == NO_LABEL).any() or len(seen.labelled) or seen.has_unlisted_labels:
            return []
        units = identity.units(with_likely_groups(sample))
        if len(np.unique(units)) < 2:
            return []
        labels = torch.from_numpy(sample.labels).long()
        is_own = torch.from_numpy(units[:, None] == units)
        hits = []
        for feats in self.feats:
            cosines = (feats @ feats.T).masked_fill_(is_own, -math.inf)
            nearest, places = cosines.topk(min(_VOTERS, len(labels) - 1))
            votes = class_votes(vote_weights(nearest), labels[places], int(labels.max()) + 1)
            hits.append((votes.argmax(1) == labels).numpy())
        return [Measure.of_sample(sample, units, before=hits[1], after=hits[0])]
