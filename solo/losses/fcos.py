"""FCOS's loss, as torchvision has it, but with fixed shapes and with ignored locations."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from solo.nn.detector import IGNORED, Predictions


def fcos_loss_sums(found: Predictions, labels: Tensor, distances: Tensor) -> dict[str, Tensor]:
    """The three terms, each summed over the locations. Divide them by those that have a box.

    Args:
        labels, distances: (B, L) and (B, L, 4), as `Assignment` gives them.
    """
    classes = torch.arange(found.logits.shape[2], device=labels.device)
    wanted = (labels[..., None] == classes).to(found.logits.dtype)
    focal = sigmoid_focal_loss(found.logits, wanted).sum(2)
    distances = distances.to(found.distances.dtype)
    before, after = distances.chunk(2, dim=2)
    centreness = (before.minimum(after) / before.maximum(after)).prod(2).sqrt()
    centring = F.binary_cross_entropy_with_logits(found.centreness, centreness, reduction="none")
    has_box = labels >= 0
    return {
        "class_loss": (focal * (labels != IGNORED)).sum(),
        "box_loss": ((1 - _generalised_iou(found.distances, distances)) * has_box).sum(),
        "centreness_loss": (centring * has_box).sum(),
    }


def _generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """Of two boxes around one point. torchvision's indexes by a mask, and so waits for a GPU."""
    shared = _area(first.minimum(second))
    union = _area(first) + _area(second) - shared
    hull = _area(first.maximum(second))
    return shared / union - (hull - union) / hull


def _area(distances: Tensor) -> Tensor:
    left, top, right, bottom = distances.unbind(-1)
    return (left + right) * (top + bottom)
