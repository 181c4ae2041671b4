"""From the `data` block to sources, and to the facts that settle `auto`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from solo import distributed
from solo.batch import NO_LABEL
from solo.config import Config
from solo.config.auto import PUBLISHED, UNSEEN, Facts
from solo.config.fields import AUTO
from solo.data.decode.decoder import Decoder
from solo.data.sources import builtin
from solo.data.sources.base import Source, Subset, share_of_each_class
from solo.data.sources.locate import holds_splits, open_images
from solo.data.sources.torch_datasets import TorchImages
from solo.data.statistics import survey
from solo.errors import ConfigError, DataError, log
from solo.files import may_match

Given = tuple[Any, Any]  # a caller's own training and validation Datasets, or None for each


@dataclass
class Dataset:
    train: Source
    val: Source | None
    facts: Facts


def decoder_for(cfg: Config) -> Decoder:
    return Decoder(
        None if cfg.data.channels == AUTO else int(cfg.data.channels), cfg.data.max_pixels
    )


def open_dataset(cfg: Config, given: Given = (None, None), labelled_only: bool = False) -> Dataset:
    """Every rank gets the same sources: rank 0 lists the files, and downloads first.

    `labelled_only` leaves out the training images that have no label.
    """
    open_here = functools.partial(_open, cfg, given, labelled_only)
    in_memory = any(own is not None for own in given) or cfg.data.dataset == "sample"
    if in_memory or builtin.is_download(cfg.data):
        first: list[Dataset] = []
        distributed.on_first_rank(lambda: first.append(open_here()))
        return first[0] if first else open_here()
    return distributed.on_first_rank(open_here)


def _sources(cfg: Config, given: Given, labelled_only: bool) -> tuple[Source, Source | None]:
    data = cfg.data
    for own, key in zip(given, ("train_path", "val_path"), strict=True):
        if own is not None and (getattr(data, key) or data.dataset != "custom"):
            raise ConfigError(f"A Dataset was given, so leave out data.{key} and data.dataset.")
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
    train = _users(given[0], data.train_path, "data.train_path")
    val = _users(given[1], data.val_path, "data.val_path")
    if train is None:
        raise ConfigError(
            "data.train_path is not set. Give a folder of images, or try data.dataset=sample."
        )
    if holds_splits(train) and not data.no_labels:
        raise ConfigError(
            f"data.train_path holds {', '.join(train.classes)}, which look like splits. "
            "Point data.train_path at train/ and data.val_path at val/, or set data.no_labels=true "
            "to train on all of them."
        )
    return train, val


def _users(dataset: Any, paths: str | list[str] | None, key: str) -> Source | None:
    if dataset is not None:
        return TorchImages(dataset)
    return open_images(paths, key) if paths else None


def _open(cfg: Config, given: Given = (None, None), labelled_only: bool = False) -> Dataset:
    data = cfg.data
    train, val = _sources(cfg, given, labelled_only)
    if data.no_labels or len(train.classes) < 2:
        train.drop_labels()
    if data.val_fraction:
        train, val = _split(train, data.val_fraction)
    if labelled_only and train.labelled and (train.labels == NO_LABEL).any():
        train = Subset(train, np.flatnonzero(train.labels != NO_LABEL))
    if data.fraction:
        train = Subset(train, share_of_each_class(train, data.fraction, "fraction"))
    if val and not (train.labelled and val.labelled):
        log.warning("Validation is off, because it needs labels on both sets of images.")
        val = None
    if val:
        match_classes(val, train, "data.val_path", "data.train_path")
    if data.num_classes and train.labelled and data.num_classes < len(train.classes):
        raise ConfigError(
            f"data.num_classes is {data.num_classes}, but there are {len(train.classes)} classes. "
            "Leave the key out: it is found from the data."
        )
    facts = PUBLISHED.get(data.dataset) if data.channels in (AUTO, 3) else None
    facts = facts or survey(train, decoder_for(cfg))
    return Dataset(
        train, val, replace(facts, num_classes=len(train.classes), num_images=len(train))
    )


def _split(whole: Source, share: float) -> tuple[Source, Source | None]:
    """Hold out `share` of each class that has two images or more. The rest stays for training."""
    held = share_of_each_class(whole, share, "validation")
    labels = whole.labels[held]
    spare = np.bincount(whole.labels + 1)[labels + 1] > np.bincount(labels + 1)[labels + 1]
    held = held[(labels != NO_LABEL) & spare]
    if not len(held):
        log.warning("data.val_fraction is ignored, because validation needs labelled images.")
        return whole, None
    return Subset(whole, np.setdiff1d(np.arange(len(whole)), held)), Subset(whole, held)


def match_classes(val: Source, train: Source, val_key: str, train_key: str) -> None:
    """Number the validation classes as the training classes of the same name are."""
    if unknown := sorted(set(val.classes) - set(train.classes)):
        raise DataError(
            f"{val_key} has classes that {train_key} lacks: {', '.join(unknown[:5])}. "
            "Classes are matched by name."
        )
    val.labels, val.classes = val.labels_in(train.classes), train.classes


def is_at_hand(cfg: Config) -> bool:
    """Whether `open_dataset` would find the user's own images, with nothing to download."""
    path = cfg.data.train_path
    there = isinstance(path, list) or bool(path and may_match(path))
    return there and not builtin.is_download(cfg.data)


def assumed_facts(cfg: Config) -> Facts:
    """For building a method apart from a run: from the images, where they are at hand."""
    if cfg.data.num_classes is None and is_at_hand(cfg):
        return _open(cfg).facts
    return PUBLISHED.get(cfg.data.dataset, UNSEEN)
