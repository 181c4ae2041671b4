"""Classes of uneven size: when they count as such, and what follows for losses and scores."""

import numpy as np

_UNEVEN_ABOVE = 1.5  # the largest class, as a multiple of the smallest


def is_uneven(counts: np.ndarray) -> bool:
    """From the number of images in each class. Classes without any do not count."""
    return bool(counts.max() > _UNEVEN_ABOVE * counts[counts > 0].min())


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Weights under which all classes count alike in a loss. Their mean over the images is 1."""
    return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)


def balanced_accuracy(labels: np.ndarray, hits: np.ndarray) -> float:
    """The mean of the classes' accuracies, in percent, from whether each image was right."""
    counts = np.bincount(labels)
    return 100 * float(np.mean(np.bincount(labels, hits)[counts > 0] / counts[counts > 0]))


def guessing(labels: np.ndarray) -> tuple[float, float]:
    """The accuracy and the balanced accuracy of always naming the largest class, in percent."""
    counts = np.bincount(labels)
    return 100 * float(counts.max() / counts.sum()), 100 / int(np.count_nonzero(counts))
