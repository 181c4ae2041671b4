"""`data.weights`: drawing from each of several training paths at a share of its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from solo import rng
from solo.config.schema import Config
from solo.config.tasks import trains_classifier
from solo.data.sources.base import Source, Subset
from solo.errors import ConfigError
from solo.storage import listed


def check_weights(cfg: Config) -> None:
    """Raise if `data.weights` does not fit the other keys."""
    data = cfg.data
    if data.weights is None:
        return
    paths = len(listed(data.train_path)) if data.train_path else 0
    if paths < 2:
        raise ConfigError(
            "data.weights needs a list of two paths or more in data.train_path, and a pattern "
            "counts as one. Add a path, or leave data.weights out."
        )
    if len(data.weights) != paths:
        raise ConfigError(
            f"data.weights needs one number for each of the {paths} paths in data.train_path, "
            f"and has {len(data.weights)}."
        )
    if data.shuffle_window:
        other = "data.shuffle_window, which reads each block of images once in an epoch"
    elif any(vars(kind).get("method_name") == "deepclusterv2" for kind in cfg.method_class.__mro__):
        other = f"method={cfg.method}, which needs each image's cluster from the epoch before"
    elif trains_classifier(cfg.method):
        other = f"method={cfg.method}, which weighs its classes by their numbers of images"
    else:
        return
    raise ConfigError(f"data.weights cannot be used with {other}. Leave one of them out.")


@dataclass(frozen=True)
class Mixture:
    """Each path is an endless stream of passes over its images, each in a new order.

    Every global batch takes its share from each stream, so a stream's position follows from the
    number of the step.

    Args:
        paths: as the user named them.
        starts: where each path's images begin among the training images, and where the last end.
        weights: one for each path.
        images: the training images in the order of the paths, unless they have that order.
    """

    paths: Sequence[str]
    starts: Sequence[int]
    weights: Sequence[Fraction]
    images: np.ndarray | None = None

    @classmethod
    def of_classes(cls, labels: np.ndarray) -> "Mixture":
        """Draws each class equally often, as if it were a path."""
        classes, counts = np.unique(labels, return_counts=True)
        starts = [0, *np.cumsum(counts).tolist()]
        by_class = np.argsort(labels, kind="stable")
        return cls([*map(str, classes)], starts, [Fraction(1)] * len(classes), by_class)

    @classmethod
    def of(cls, train: Source, paths: Sequence[str], weights: Sequence[float]) -> "Mixture":
        starts = _path_starts(train).tolist()
        for path, size in zip(paths, np.diff(starts), strict=True):
            if not size:
                raise ConfigError(
                    f"data.weights gives {path} a share, but no training image is from there. "
                    "Take it out of data.train_path and data.weights."
                )
        return cls(paths, starts, [Fraction(str(weight)) for weight in weights])

    def lines(self) -> Iterator[str]:
        """Each path's share, for people."""
        sizes = np.diff(self.starts).tolist()
        for path, size, weight in zip(self.paths, sizes, self.weights, strict=True):
            share = float(weight / sum(self.weights))
            yield (
                f"{100 * share:.3g}% of the draws from {path} ({size} images, each "
                f"{share * self.starts[-1] / size:.3g} times in an epoch)"
            )

    def batches(self, seed: int, batch_size: int, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """The (steps, batch_size) images of these steps of a run, and the pass of each draw."""
        drawn = self._drawn(np.arange(steps.start, steps.stop + 1).astype(object) * batch_size)
        found = []
        for number, (start, stop) in enumerate(itertools.pairwise(self.starts)):
            first, last = drawn[number, [0, -1]].tolist()
            images = start + _stream(rng.key(seed, "path", number), stop - start, first, last)
            its_steps = np.repeat(np.array(steps), np.diff(drawn[number]))
            found.append([images, np.arange(first, last) // (stop - start), its_steps])
        images, passes, of_step = (np.concatenate(column) for column in zip(*found, strict=True))
        places = np.argsort(of_step, kind="stable").reshape(len(steps), batch_size)
        # Shuffled within each batch, so that every rank and every accumulated part gets the mix.
        keys = rng.split(rng.key(seed, "mix"), np.array(steps))[:, None]
        places = np.take_along_axis(places, rng.split(keys, np.arange(batch_size)).argsort(1), 1)
        images = images if self.images is None else self.images[images]
        return images[places], passes[places]

    def _drawn(self, totals: np.ndarray) -> np.ndarray:
        """(paths, totals): how many of so many first draws are each path's.

        Each path takes its share of what those before it have left, so no count ever falls.
        `totals` holds Python's integers, which keep this exact.
        """
        counts = []
        left = sum(self.weights, Fraction(0))
        for weight in self.weights:
            share, left = weight / left, left - weight
            counts.append(totals * share.numerator // share.denominator)
            totals = totals - counts[-1]
        return np.array(counts, np.int64)


def _stream(key: int, size: int, first: int, last: int) -> np.ndarray:
    """The draws from `first` to `last` of one shuffle of `size` images after another."""
    if first == last:
        return np.zeros(0, np.int64)
    passes = np.arange(first // size, (last - 1) // size + 1)
    keys = rng.split(key, passes)
    if len(passes) > 2:  # of few images, and so all at once
        orders = rng.split(keys[:, None], np.arange(size)).argsort(1)
        return orders.ravel()[first % size :][: last - first]
    return np.concatenate(
        [
            rng.permutation_slice(own, size, max(first - begin, 0), min(last - begin, size))
            for own, begin in zip(keys.tolist(), (passes * size).tolist(), strict=True)
        ]
    )


def _path_starts(source: Source) -> np.ndarray:
    """Splits, fractions and the guard take images away, and keep the order of the rest."""
    if source.path_starts is not None:
        return source.path_starts
    assert isinstance(source, Subset) and (source.indexes[1:] > source.indexes[:-1]).all()
    return np.searchsorted(source.indexes, _path_starts(source.whole))
