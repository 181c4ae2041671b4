"""From the `data` block to sources, and to the statistics that settle `auto`."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from solo import distributed
from solo.batch import NO_LABEL
from solo.config.auto import PUBLISHED, UNSEEN, DatasetStats
from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.data.decode.decoder import Decoder
from solo.data.groups import GroupLeak, find_group_leak
from solo.data.guard import Guard
from solo.data.infer.cells import AmbiguousLabels
from solo.data.labelled import kind_of, refuse_pack_without_boxes
from solo.data.mixture import Mixture, check_weights
from solo.data.sources import builtin, extra_columns, holdout, identity
from solo.data.sources.base import Source, Subset, share_of_each_class
from solo.data.sources.labels import explain_targets
from solo.data.sources.locate import open_collection, open_images
from solo.data.sources.options import ReadOptions
from solo.data.sources.splits import (
    ALL,
    TEST,
    TRAIN,
    UNLABELED,
    VAL,
    choose_split,
    find_split,
    role,
    split_names,
    take_split,
)
from solo.data.sources.torch_datasets import TorchImages
from solo.data.sources.unused import refuse_unused
from solo.data.statistics import measure_images
from solo.errors import ConfigError, DataError, log
from solo.storage import Places, listed, may_match

Given = tuple[Any, Any]  # a caller's own training and validation Datasets, or None for each


@dataclass
class Dataset:
    train: Source
    val: Source | None
    stats: DatasetStats
    # The kNN bank, where `train` is an unlabelled pool. If it is `val`, each image is left out of
    # its own neighbours.
    bank: Source | None = None
    guard: Guard = field(default_factory=lambda: Guard("data.train_path", "data.val_path"))
    # The training images as they were listed, if some were taken away because they would leak.
    unguarded: Source | None = None
    mixture: Mixture | None = None  # with `data.weights`
    # Of the training images' targets that are not classes, by the key that names them.
    target_digests: dict[str, str] = field(default_factory=dict)
    val_target_digest: str | None = None  # likewise

    def digests(self) -> dict[str, str]:
        """Of what `data.extra_columns` and `data.weights` refer to, for a run's identity."""
        found = dict(self.target_digests)
        if self.train.extras:
            found["data.extra_columns"] = self.train.extras.digest()
        if self.mixture:
            found["data.weights"] = " ".join(map(str, self.mixture.starts))
        return found

    def overview(self) -> dict[str, str]:
        """Lines on the mix of sources and on the extra columns, by their headings."""
        shares = enumerate(self.mixture.lines() if self.mixture else (), 1)
        lines = {f"Source {number}": line for number, line in shares}
        if self.train.extras:
            lines["Extras"] = ", ".join(self.train.extras.kinds())
        return lines

    def group_leak(self) -> GroupLeak | None:
        """Between the validation images and those whose labels their classifier has."""
        if self.val is None:
            return None
        guard = self.guard
        return find_group_leak(self.bank or self.train, self.val, guard.train_key, guard.val_key)


def decoder_for(cfg: Config) -> Decoder:
    data = cfg.data
    return Decoder(
        channels=None if data.channels == AUTO else int(data.channels),
        max_pixels=data.max_pixels,
        value_range=None if data.value_range == AUTO else data.value_range,
        nodata="detect" if data.nodata == AUTO else data.nodata,
    )


def open_dataset(cfg: Config, given: Given = (None, None), labelled_only: bool = False) -> Dataset:
    """Every rank gets the same sources: rank 0 lists the files, and downloads first.

    `labelled_only` leaves out the training images that have no label.
    """
    return on_every_rank(cfg, given, functools.partial(_open, cfg, given, labelled_only))


def on_every_rank(cfg: Config, given: Given, open_here: Callable[[], Dataset]) -> Dataset:
    in_memory = any(own is not None for own in given) or cfg.data.dataset == "sample"
    if in_memory or builtin.is_download(cfg.data):
        first: list[Dataset] = []
        distributed.on_first_rank(lambda: first.append(open_here()))
        return first[0] if first else open_here()
    return distributed.on_first_rank(open_here)


def open_sources(
    cfg: Config, given: Given, labelled_only: bool, kind: str | None = None
) -> tuple[Source, Source | None]:
    """The training and the validation images as they are listed.

    `kind` is that of the targets which a task needs, or `auto` for those of the training images.
    """
    data = cfg.data
    for own, key in zip(given, ("train_path", "val_path"), strict=True):
        if own is not None and (getattr(data, key) or data.dataset != "custom"):
            raise ConfigError(f"A Dataset was given, so leave out data.{key} and data.dataset.")
    options = ReadOptions.of(data)
    if kind:
        options = options.for_targets(kind)
    if options.extra_columns and (data.dataset == "sample" or builtin.is_download(data)):
        raise ConfigError(
            f"data.extra_columns is set, but data.dataset={data.dataset} has no table."
        )
    if data.dataset == "sample":
        if data.train_path or data.val_path:
            raise ConfigError(
                "data.dataset is sample, the images that ship with solo, but data.train_path or "
                "data.val_path is given. To train on that folder, add data.dataset=custom."
            )
        return builtin.sample(train=True), builtin.sample(train=False)
    if builtin.is_download(data):
        downloaded = builtin.from_torchvision(data, train=True, unlabelled=not labelled_only)
        return downloaded, builtin.from_torchvision(data, train=False, unlabelled=False)
    train: Source
    val = None
    if given[0] is not None:
        takes_all = data.extra_columns is None and not labelled_only
        train = TorchImages(given[0], None if takes_all else options.extra_columns)
    elif data.train_path:
        collection = _open_training_images(data.train_path, options, cfg)
        if collection.table and options.extra_columns:
            collection.extras = extra_columns.from_tables(collection.table, options)
        train, val = _splits(collection, cfg)
    else:
        raise ConfigError(
            "data.train_path is not set. Give a folder of images, or try data.dataset=sample."
        )
    if kind:
        refuse_pack_without_boxes(train, kind, "data.train_path")
    if kind == AUTO:  # a few rows may not show what the whole column is
        options = options.for_targets(kind_of(train, "data.train_path"))
    if given[1] is not None:
        val = TorchImages(given[1])
    elif data.val_path:
        val = open_images(data.val_path, "data.val_path", options.validating(), (VAL, TEST))
    refuse_unused(options, train, val)
    return train, val


def _open_training_images(paths: Places, options: ReadOptions, cfg: Config) -> Source:
    """Under `data.no_labels`, only a validation split needs its labels, and can do without."""
    key = "data.train_path"
    if not cfg.data.no_labels:
        return open_collection(paths, key, options)
    if not cfg.data.val_path:
        with contextlib.suppress(AmbiguousLabels):
            return open_collection(paths, key, options)
    return open_collection(paths, key, replace(options, label_type="none"))


def _splits(collection: Source, cfg: Config) -> tuple[Source, Source | None]:
    """The split to train on and, if no other is given, the one to validate on."""
    data = cfg.data
    key = "data.train_path"
    names = split_names(collection)
    train = choose_split(collection, data.split, [TRAIN], key)
    trained = [find_split(collection, data.split or TRAIN) or ALL]
    if train is not collection and not data.split:
        if data.no_labels and (pool := [name for name in names if role(name) == UNLABELED]):
            trained += pool
            train = take_split(collection, *trained)
        if any(name not in trained and role(name) not in (VAL, TEST) for name in names):
            log.warning(
                f"{key} holds the splits {', '.join(names)}, and only {' and '.join(trained)} "
                f"{'are' if trained[1:] else 'is'} trained on. data.split picks another, or `all`."
            )
    if data.val_path:
        return train, None
    if data.val_split and (data.val_fraction or train is collection):
        cause = "data.val_fraction is set too" if data.val_fraction else f"all {key} is trained on"
        raise ConfigError(f"data.val_split is {data.val_split}, but {cause}. Leave it out.")
    others = [name for name in names if role(name) == VAL and name not in trained]
    if data.val_fraction or train is collection or not (data.val_split or others):
        return train, None
    if not data.val_split and role(trained[0]) == VAL:
        return train, None
    return train, choose_split(collection, data.val_split, [VAL], key, "val_split")


def _open(cfg: Config, given: Given = (None, None), labelled_only: bool = False) -> Dataset:
    data = cfg.data
    check_weights(cfg)
    train, val = open_sources(cfg, given, labelled_only)
    if train.targets and not (train.classes or data.no_labels):
        log.warning(explain_targets(train, "data.train_path"))
    if data.no_labels or len(train.classes) < 2:
        train.drop_labels()
    guard = Guard("data.train_path", val_key(cfg, given))
    guard.warnings += train.description.warnings(guard.train_key)
    if val and data.val_path:
        guard.warnings += val.description.warnings(guard.val_key)
    whole = train
    if data.val_fraction:
        train, val = held_out(train, data.val_fraction)
    elif val and val.labelled and not is_published_split(cfg, train):
        train = guard.without_shared(train, val) if train.labelled else guard.pool(train, val)
    unguarded = None if train is whole else whole
    train = images_in_use(train, cfg, labelled_only)
    bank = None
    if val and len(val.classes) > 1 and not train.labelled and not labelled_only:
        bank, val = _bank_and_queries(val)
    elif val and not (train.labelled and val.labelled):
        log.warning("Validation is off, because it needs validation images in two classes or more.")
        val = None
    elif val:
        match_classes(val, train, "data.val_path", "data.train_path")
    if data.num_classes and train.labelled and data.num_classes < len(train.classes):
        raise ConfigError(
            f"data.num_classes is {data.num_classes}, but there are {len(train.classes)} classes. "
            "Leave the key out: it is found from the data."
        )
    stats = replace(
        image_stats(cfg, train),
        num_classes=len(train.classes),
        num_images=len(train),
        only_knn=bank is not None,
    )
    mixture = None
    if data.weights and data.train_path:
        mixture = Mixture.of(train, list(map(str, listed(data.train_path))), data.weights)
    return Dataset(train, val, stats, bank, guard, unguarded, mixture)


def image_stats(cfg: Config, train: Source) -> DatasetStats:
    """A known data set's published statistics, or else those that a sample shows."""
    published = PUBLISHED.get(cfg.data.dataset) if cfg.data.channels in (AUTO, 3) else None
    return published or measure_images(train, decoder_for(cfg))


def is_published_split(cfg: Config, train: Source) -> bool:
    """Those stay as they are. But a recipe's `data.dataset` may stand beside anyone's images."""
    stats = PUBLISHED.get(cfg.data.dataset)
    return builtin.is_download(cfg.data) or (stats is not None and len(train) == stats.num_images)


def val_key(cfg: Config, given: Given) -> str:
    if cfg.data.val_fraction:
        return "data.val_fraction"
    return "data.val_path" if cfg.data.val_path or given[1] is not None else "data.val_split"


def images_in_use(train: Source, cfg: Config, labelled_only: bool) -> Source:
    """Of `train`, what `labelled_only` and `data.fraction` leave."""
    if labelled_only and train.labelled and (train.labels == NO_LABEL).any():
        train = Subset(train, np.flatnonzero(train.labels != NO_LABEL))
    if cfg.data.fraction:
        train = Subset(train, share_of_each_class(train, cfg.data.fraction, "fraction"))
    return train


def held_out(whole: Source, share: float) -> tuple[Source, Source | None]:
    """The training images and the validation images."""
    held = holdout.held_units(whole, share)
    if not len(held):
        log.warning(
            "data.val_fraction is ignored, because validation needs a class with two different "
            "images or groups."
        )
        return whole, None
    return holdout.parted(whole, held)


def _bank_and_queries(labelled: Source) -> tuple[Source | None, Source | None]:
    """An image must find neither itself, nor a copy, nor a member of its group in the bank."""
    units = identity.units(labelled)
    if np.array_equal(units, np.arange(len(labelled))):
        return labelled, labelled
    held = holdout.held_units(labelled, 0.5, units)
    if not len(held):
        log.warning("Validation is off, because it needs a class with two different groups.")
        return None, None
    return holdout.parted(labelled, held)


def match_classes(val: Source, train: Source, val_key: str, train_key: str) -> None:
    """Number the validation classes as the training classes of the same name are."""
    if unknown := sorted(set(val.classes) - set(train.classes)):
        raise DataError(
            f"{val_key} has classes that {train_key} lacks: {', '.join(unknown[:5])}. "
            "Classes are matched by name."
        )
    val.labels = val.labels_in(train.classes)
    val.classes = train.classes


def is_at_hand(cfg: Config) -> bool:
    """Whether `open_dataset` would find the user's own images, with nothing to download."""
    path = cfg.data.train_path
    there = isinstance(path, list) or bool(path and may_match(path))
    return there and not builtin.is_download(cfg.data)


def assumed_stats(cfg: Config) -> DatasetStats:
    """For building a method apart from a run: from the images, where they are at hand."""
    if cfg.data.num_classes is None and is_at_hand(cfg):
        return _open(cfg).stats
    return PUBLISHED.get(cfg.data.dataset, UNSEEN)
