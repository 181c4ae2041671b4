"""From the `data` block to sources, and to the facts that settle `auto`."""

import os
from dataclasses import dataclass, replace

import numpy as np

from solo import distributed, rng
from solo.backbones.configured import read_configured
from solo.batch import NO_LABEL
from solo.config import Config
from solo.config.auto import PUBLISHED, UNSEEN, Facts, fit_to_images
from solo.config.fields import AUTO
from solo.config.schema import LINEAR
from solo.data import builtin
from solo.data.folders import EXTENSIONS, FolderSource
from solo.data.sources import Source, Subset, share_of_each_class
from solo.errors import ConfigError, DataError, log

_DOWNLOADED = ("cifar10", "cifar100", "stl10")
_SURVEYED = 256


@dataclass
class Dataset:
    train: Source
    val: Source | None
    facts: Facts


def open_dataset(cfg: Config) -> Dataset:
    """Every rank gets the same sources: rank 0 lists the folders, and downloads first."""
    if cfg.data.dataset == "sample" or _is_download(cfg):
        first: list[Dataset] = []
        distributed.on_first_rank(lambda: first.append(_open(cfg)))
        return first[0] if first else _open(cfg)
    return distributed.on_first_rank(lambda: _open(cfg))


def _is_download(cfg: Config) -> bool:
    """`dataset: cifar10` means torchvision's files, unless `train_path` holds images."""
    if cfg.data.dataset not in _DOWNLOADED:
        return False
    root = cfg.data.train_path or builtin.DEFAULT_ROOT
    if not cfg.data.train_path or not os.path.isdir(root):
        return True
    if any(name.startswith(("cifar-10", "stl10_binary")) for name in os.listdir(root)):
        return True
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if any(name.lower().endswith(EXTENSIONS) for name in names):
            return False
        if folder != root:
            subfolders.clear()
    return True


def _open(cfg: Config) -> Dataset:
    data = cfg.data
    train: Source
    val: Source | None
    if data.dataset == "sample":
        if data.train_path or data.val_path:
            raise ConfigError(
                "data.dataset is sample, the images that ship with solo, but data.train_path or "
                "data.val_path is given. To train on that folder, add data.dataset=custom."
            )
        train, val = builtin.sample(train=True), builtin.sample(train=False)
    elif _is_download(cfg):
        root = data.train_path or builtin.DEFAULT_ROOT
        train = builtin.from_torchvision(data.dataset, root, True, cfg.method != LINEAR)
        val = builtin.from_torchvision(data.dataset, root, False, False)
    elif not data.train_path:
        raise ConfigError(
            "data.train_path is not set. Give a folder of images, or try data.dataset=sample."
        )
    else:
        train = FolderSource(os.path.abspath(data.train_path), "data.train_path")
        val = None
        if data.val_path:
            val = FolderSource(os.path.abspath(data.val_path), "data.val_path")

    if data.no_labels or len(train.classes) < 2:
        train.drop_labels()
    if cfg.method == LINEAR and train.labelled and (train.labels == NO_LABEL).any():
        train = Subset(train, np.flatnonzero(train.labels != NO_LABEL))
    if data.fraction:
        train = Subset(train, share_of_each_class(train, data.fraction))
    if val and not (train.labelled and val.labelled):
        log.warning("Validation is off, because it needs class folders in both data paths.")
        val = None
    if val:
        _match_classes(val, train)
    if data.num_classes and train.labelled and data.num_classes < len(train.classes):
        raise ConfigError(
            f"data.num_classes is {data.num_classes}, but there are {len(train.classes)} classes. "
            "Leave the key out: it is found from the data."
        )
    facts = PUBLISHED.get(data.dataset) or _survey(train)
    return Dataset(
        train, val, replace(facts, num_classes=len(train.classes), num_images=len(train))
    )


def _match_classes(val: Source, train: Source) -> None:
    """Number the validation classes as the training classes of the same name are."""
    numbers = {name: number for number, name in enumerate(train.classes)}
    unknown = [name for name in val.classes if name not in numbers]
    if unknown:
        raise DataError(
            f"data.val_path has classes that data.train_path lacks: {', '.join(unknown[:5])}. "
            "Classes are matched by name."
        )
    table = np.array([*(numbers[name] for name in val.classes), NO_LABEL], np.int32)
    val.labels, val.classes = table[val.labels], train.classes


def _survey(source: Source) -> Facts:
    """Sizes and colours of a fixed sample of the images."""
    sides, moments = [], []
    for index in rng.permutation(rng.key("survey"), len(source))[:_SURVEYED]:
        picture = source.open(index)
        sides.append(min(picture.height, picture.width))
        pixels, _ = picture.decode(sides[-1] / 64)
        stride = max(1, min(pixels.shape[:2]) // 64)
        values = pixels[::stride, ::stride].reshape(-1, pixels.shape[2]) / 255
        moments.append((values.mean(0), np.square(values).mean(0)))
    mean, square = np.mean(moments, axis=0)
    std = np.sqrt(np.maximum(square - mean**2, 1e-4))
    return Facts(int(np.median(sides)), mean.round(3).tolist(), std.round(3).tolist(), 0)


def is_at_hand(cfg: Config) -> bool:
    """Whether `open_dataset` would find folders of images, with nothing to download."""
    path = cfg.data.train_path
    return bool(path and os.path.isdir(path) and not _is_download(cfg))


def assumed_facts(cfg: Config) -> Facts:
    """For building a method apart from a run: from the images, where they are at hand."""
    if cfg.data.num_classes is None and is_at_hand(cfg):
        return _open(cfg).facts
    return PUBLISHED.get(cfg.data.dataset, UNSEEN)


def is_fitted(cfg: Config) -> bool:
    data = cfg.data
    views = [
        (v.crop_size, v.rrc.crop_min_scale, v.gaussian_blur.max_sigma) for v in cfg.augmentations
    ]
    return data.num_classes is not None and AUTO not in (data.mean, data.std, *sum(views, ()))


def fit_to_data(cfg: Config, facts: Facts) -> Config:
    """Settle what depends on the images. Stored weights bring their size and normalisation."""
    if not cfg.backbone.weights:
        return fit_to_images(cfg, facts)
    spec, _ = read_configured(cfg)
    return fit_to_images(cfg, replace(facts, mean=spec.mean, std=spec.std), spec.input_size)
