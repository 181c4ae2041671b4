"""A run as it will probably be, built before its processes start and its images are listed."""

import contextlib
import copy
import io
from collections.abc import Iterator
from dataclasses import replace

from torch.utils.data import Subset

from solo.config.auto import PUBLISHED
from solo.config.fields import AUTO
from solo.config.schema import FINETUNE, Config
from solo.data.sources.extras import Extras
from solo.data.sources.options import ReadOptions
from solo.data.sources.torch_datasets import TorchImages, check_indexable
from solo.errors import SoloError, without_logging
from solo.train.launch.layout import Layout
from solo.train.objects import UserObjects
from solo.train.preparation import Run, open_data, prepare_run

_ITEMS_READ = 8


def sketch(cfg: Config, layout: Layout, objects: UserObjects) -> Run | None:
    """None if the config or the data is at fault, which the real run then reports.

    The images are read only if the size of the views depends on them.
    """
    objects = replace(objects, backbone=copy.deepcopy(objects.backbone))  # a method changes it
    sizes_are_stated = objects.transform is None and cfg.augmentations[0].crop_size != AUTO
    # Opening its data would read every mask. A classifier is the least that it can need.
    sizes_are_stated |= cfg.method == FINETUNE
    with contextlib.suppress(SoloError), _silent():
        if cfg.data.dataset in PUBLISHED and objects.transform is None:
            stats = PUBLISHED[cfg.data.dataset]
        else:
            stats = PUBLISHED["imagenet"] if sizes_are_stated else open_data(cfg, objects).stats
        return prepare_run(cfg, layout, stats, objects=objects)
    return None


def some_extras(cfg: Config, objects: UserObjects) -> Extras | None:
    """Values of the kinds that the run's batches will carry, which a step may need to be traced."""
    with _silent():
        own = objects.dataset
        if own is None:
            return open_data(cfg, objects).train.extras if cfg.data.extra_columns else None
        check_indexable(own)
        named = None if cfg.data.extra_columns is None else ReadOptions.of(cfg.data).extra_columns
        return TorchImages(Subset(own, range(min(len(own), _ITEMS_READ))), named).extras


@contextlib.contextmanager
def _silent() -> Iterator[None]:
    """The real run says all of it again."""
    discarded = io.StringIO()
    with (
        without_logging(),
        contextlib.redirect_stdout(discarded),
        contextlib.redirect_stderr(discarded),
    ):
        yield
