"""Classes of uneven size: when they count as such, and what follows for losses and scores."""

from typing import Any

import numpy as np

_UNEVEN_ABOVE = 1.5  # the largest class, as a multiple of the smallest


def is_uneven(counts: np.ndarray) -> bool:
    """From the number of images in each class. Classes without any do not count."""
    return bool(counts.max() > _UNEVEN_ABOVE * counts[counts > 0].min())


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Weights under which all classes count alike in a loss. Their mean over the images is 1."""
    return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)


def balanced_accuracy(hits: Any, counts: Any) -> float:
    """The mean accuracy of the classes that have images, in percent, from two (K,) arrays."""
    hits, counts = np.asarray(hits), np.asarray(counts)
    return 100 * float(np.mean(hits[counts > 0] / counts[counts > 0]))
