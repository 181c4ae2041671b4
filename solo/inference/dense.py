"""The networks that `solo finetune` trains for masks and for boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor, nn
from torchvision.ops import batched_nms

from solo.backbones.families import adapter_for
from solo.backbones.levels import level_at, patches_of
from solo.config.blocks.views import Shape
from solo.nn.detector import Detector
from solo.nn.mask_decoder import MaskDecoder
from solo.nn.pyramid import Level

DenseTask = Literal["segmentation", "detection"]

LEAST_CONFIDENCE = 0.05  # of the boxes that a score counts
NMS_IOU = 0.6
CANDIDATES_FOR_EACH_BOX = 30  # before non-maximum suppression


@dataclass(frozen=True)
class DenseSpec:
    """What it takes to rebuild a head, beside the backbone and the number of classes."""

    layers: list[int]  # the blocks that it reads
    channels: int
    convs: int = 0  # of a detector
    max_boxes: int = 0  # that a detector gives for one image
    scale: float = 1.0  # by which an image is resized before it is cut into tiles, for masks


def new_head(
    task: DenseTask, spec: DenseSpec, levels: Sequence[Level], shape: Shape, classes: int
) -> MaskDecoder | Detector:
    if task == "segmentation":
        return MaskDecoder(levels, shape, classes, spec.channels)
    return Detector(levels, shape, classes, spec.channels, spec.convs)


class DenseNetwork(nn.Module):
    """A backbone with its head, for normalised (B, C, H, W) images of one size.

    It gives (B, classes, rows, columns) logits for masks, and `Detector.decode`'s pair for boxes.
    """

    def __init__(
        self,
        backbone: nn.Module,
        task: DenseTask,
        spec: DenseSpec,
        input_shape: tuple[int, int, int],
        classes: int,
    ) -> None:
        super().__init__()
        channels, height, width = input_shape
        levels = [level_at(backbone, channels, (height, width), layer) for layer in spec.layers]
        self.backbone = backbone
        self.head = new_head(task, spec, levels, (height, width), classes)
        self.layers = spec.layers

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        found = self.head(patches_of(adapter_for(self.backbone), images, self.layers))
        return self.head.decode(found) if isinstance(self.head, Detector) else found


class Detections(NamedTuple):
    """Those of one image, the most confident first."""

    corners: np.ndarray  # (M, 4) xmin, ymin, xmax and ymax, in the image's pixels
    classes: np.ndarray  # (M,)
    confidences: np.ndarray  # (M,)
    chances: np.ndarray  # (M, classes) the confidence of every class for that box
    shape: Shape  # the image's height and width


def detections(corners: Tensor, chances: Tensor, max_boxes: int, shape: Shape) -> Detections:
    """Non-maximum suppression within each class, of one image's rows of `Detector.decode`."""
    has_area = (corners[:, 2:] > corners[:, :2]).all(1, keepdim=True)
    scores = (chances * has_area).flatten()
    best = (scores > LEAST_CONFIDENCE).nonzero()[:, 0]
    # Of equal scores the first wins, as in ONNX. `topk` leaves their order to the device.
    best = best[scores[best].argsort(descending=True, stable=True)]
    best = best[: CANDIDATES_FOR_EACH_BOX * max_boxes]
    scores = scores[best]
    places, classes = best // chances.shape[1], best % chances.shape[1]
    kept = batched_nms(corners[places].double(), scores.double(), classes, NMS_IOU)
    kept = kept.sort().values[:max_boxes]  # it leaves the order of equal scores to the device too
    found = corners[places[kept]], classes[kept], scores[kept], chances[places[kept]]
    fractions, *others = (values.cpu().numpy() for values in found)
    return Detections(fractions * np.tile(shape[::-1], 2), others[0], others[1], others[2], shape)
