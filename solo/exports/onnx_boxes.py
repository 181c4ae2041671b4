"""An ONNX graph from an image's pixels to its boxes. The nodes follow `inference/dense.py`."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from solo import rng, storage
from solo.backbones.spec import BackboneSpec, Stored
from solo.exports import onnx_preprocessing as preprocessing
from solo.exports.equivalence import Written, difference, random_images
from solo.exports.for_onnx import gap_from_pixels, run_on, save_traced, session_of
from solo.exports.onnx_operators import FLOAT, INT64, Operators, Type
from solo.inference.dense import CANDIDATES_FOR_EACH_BOX, LEAST_CONFIDENCE, NMS_IOU, detections
from solo.inference.predictor import Outputs

_NETWORKS = ["corners", "chances"]  # the outputs of `Detector.decode`
_NEAR = 1e-3  # two confidences, overlaps or fractions of a side, which may then fall either way
_STAND_IN_PLACES = 300


def boxes_to_onnx(network: nn.Module, stored: Stored, outputs: Outputs, path: Path) -> Written:
    """The file is compared with `solo predict`. On made-up images a network may find nothing, so it
    is also compared by itself, and the other nodes behind a stand-in that finds many boxes."""
    spec = stored.spec
    usage = (
        f"It does all of its preprocessing itself. It takes {preprocessing.pixels_in_words(spec)}. "
        "It gives the rows of `solo predict`, the most confident first: `boxes` (N, 4) as xmin, "
        "ymin, xmax and ymax in the image's pixels, `labels` (N,) as positions in the `classes` of "
        "its metadata, `scores` (N,) and `probabilities` (N, classes). N may be 0. Overlapping "
        f"boxes are suppressed, and those below {_least(outputs):.3g} left out (--min-confidence)."
    )
    save_traced(network, stored, _NETWORKS, path, outputs.for_metadata(), usage)
    import onnx

    images = random_images(spec, 1)
    theirs = map(torch.from_numpy, session_of(path).run(None, {"images": images.numpy()}))
    with torch.no_grad():
        gaps = list(map(difference, network(images), theirs))
    model = onnx.load(path, "protobuf", load_external_data=False)
    op = Operators(onnx)
    made_up = _made_up(len(outputs.names))
    stand_in = _stand_in(op, model, made_up)
    for each in (stand_in, model):
        op.nodes = []
        del each.graph.output[:]
        ending = partial(_boxes, spec=spec, outputs=outputs)
        first_part = preprocessing.with_preprocessing(op, each, spec, ending)
    storage.write_bytes(path, model.SerializeToString())
    session, second = session_of(path), session_of(stand_in.SerializeToString())

    def compare(images: Tensor, pixels: np.ndarray) -> float:
        pairs = ((session, network(images)), (second, made_up))
        found = [
            _gap(run_on(graph, pixels), corners, chances, outputs, pixels.shape)
            for graph, (corners, chances) in pairs
        ]
        return float(np.max(found))

    return float(np.max([*gaps, gap_from_pixels(first_part, spec, compare)])), usage


def _least(outputs: Outputs) -> float:
    return max(outputs.threshold or 0.0, LEAST_CONFIDENCE)


def _boxes(op: Operators, spec: BackboneSpec, outputs: Outputs) -> dict[str, Type]:
    assert outputs.dense
    most, count = outputs.dense.max_boxes, len(outputs.names)
    corners, chances = (op.Squeeze(name, [0]) for name in _NETWORKS)
    sides = op.Sub(op.Gather(corners, [2, 3], axis=1), op.Gather(corners, [0, 1], axis=1))
    has_area = op.Greater(op.ReduceMin(sides, [1]), np.float32(0))
    scores = op.Reshape(op.Mul(chances, op.Cast(has_area, to=FLOAT)), [-1])
    scores, best = op.top(scores, CANDIDATES_FOR_EACH_BOX * most)
    places, classes = op.Div(best, count), op.Mod(best, count)
    by_class = op.Mul(op.Cast(op.Equal(np.arange(count)[:, None], classes), to=FLOAT), scores)
    # A box below the threshold suppresses none above it, so it can go first.
    below = np.nextafter(np.float32(outputs.threshold or 0), np.float32(0))
    selected = op.NonMaxSuppression(
        op.Unsqueeze(op.Gather(corners, places), [0]),
        op.Unsqueeze(by_class, [0]),
        [most],
        np.array([NMS_IOU], np.float32),
        np.array([max(below, LEAST_CONFIDENCE)], np.float32),
    )
    kept = op.Slice(op.Unique(op.Gather(selected, 2, axis=1)), [0], [most])  # Unique sorts
    places = op.Gather(places, kept)
    size = op.Cast(op.Gather(preprocessing.image_size(op, spec), [1, 0, 1, 0]), to=FLOAT)
    op.Mul(op.Gather(corners, places), size, output="boxes")
    op.Gather(classes, kept, output="labels")
    op.Gather(scores, kept, output="scores")
    op.Gather(chances, places, output="probabilities")
    return {
        "boxes": (FLOAT, ["found", 4]),
        "labels": (INT64, ["found"]),
        "scores": (FLOAT, ["found"]),
        "probabilities": (FLOAT, ["found", count]),
    }


def _made_up(classes: int) -> tuple[Tensor, Tensor]:
    """As `Detector.decode`: boxes that crowd each other, of which some have no area."""
    with rng.seeded("export", "stand-in"):
        centres, reach = torch.rand(2, 1, _STAND_IN_PLACES, 2)
        chances = torch.rand(1, _STAND_IN_PLACES, classes) ** classes
    reach = (reach / 2 - 0.02).clamp(min=0)
    corners = torch.cat([centres - reach, centres + reach], dim=2).clamp(0, 1)
    return corners, (1.01 * chances).clamp(max=1)


def _stand_in(op: Operators, model: Any, made_up: tuple[Tensor, Tensor]) -> Any:
    for name, values in zip(_NETWORKS, made_up, strict=True):
        op.Identity(values.numpy(), output=name)
    versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    return op.onnx.helper.make_model(
        op.onnx.helper.make_graph(op.nodes, "stand-in", [], []), **versions
    )


def _gap(
    given: list[np.ndarray],
    corners: Tensor,
    chances: Tensor,
    outputs: Outputs,
    shape: tuple[int, ...],
) -> float:
    """How far the graph's boxes lie from the network's, or infinity if it has kept the wrong ones.

    After a near tie, suppression may go on quite differently. So the two lists are not compared
    row by row: the graph's must be one at which suppression could have arrived.
    """
    assert outputs.dense
    most, corners, chances = outputs.dense.max_boxes, corners[0], chances[0]
    boxes, labels, scores, probabilities = map(torch.from_numpy, given)
    boxes = boxes / torch.tensor(shape[1::-1]).repeat(2)
    candidates = (chances * (corners[:, 2:] > corners[:, :2]).all(1, keepdim=True)).flatten()
    last = candidates.topk(min(CANDIDATES_FOR_EACH_BOX * most, len(candidates))).values[-1]
    least = max(_least(outputs), float(last))
    overlaps = box_iou(boxes, boxes).triu(1) * (labels[:, None] == labels)
    if (
        len(boxes) > most
        or (scores.diff() > 0).any()
        or (scores < least - _NEAR).any()
        or (boxes[:, 2:] < boxes[:, :2]).any()
        or (overlaps > NMS_IOU + _NEAR).any()
    ):
        return np.inf

    ours = detections(corners, chances, most, (1, 1))
    wanted, classes, confidences = (torch.from_numpy(values) for values in ours[:3])
    is_due = confidences > (float(scores[-1]) if len(boxes) == most else least) + _NEAR
    is_due &= (wanted[:, 2:] - wanted[:, :2] > _NEAR).all(1)
    covers = (box_iou(wanted.float(), boxes) > NMS_IOU - _NEAR) & (classes[:, None] == labels)
    if (is_due & ~(covers & (scores > confidences[:, None] - _NEAR)).any(1)).any():
        return np.inf

    rows = torch.cat([corners, chances], dim=1)
    gaps = [(rows - row).abs().amax(1).min() for row in torch.cat([boxes, probabilities], dim=1)]
    gaps += (probabilities.gather(1, labels[:, None])[:, 0] - scores).abs()
    return float(torch.tensor([0.0, *gaps]).max())
