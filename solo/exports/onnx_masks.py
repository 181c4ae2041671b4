"""An ONNX graph from an image's pixels to its mask. The nodes follow `inference/tiling.py`.

Sides and positions are float64 scalars, so that they round as numpy's do.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from solo import rng, storage
from solo.backbones.spec import BackboneSpec, Stored
from solo.config.blocks.views import shape_in_words
from solo.data.augment.normalise import Normaliser
from solo.data.decode.formats import Samples
from solo.exports import onnx_preprocessing as preprocessing
from solo.exports.equivalence import Written, gap
from solo.exports.for_onnx import FinalAnswer, run_on, save_traced, session_of
from solo.exports.image_check import at_depth
from solo.exports.onnx_operators import CONDITION, COUNTER, DOUBLE, FLOAT, INT64, Operators, Type
from solo.inference import tiling
from solo.inference.model_input import ModelInput
from solo.inference.predictor import Outputs

_PILLOWS_ONE = float(1 << 22)  # it resizes 8-bit images with whole weights, of which this is 1
_STRIP = 64.0  # rows of a mask that are made at a time
_LOGITS: Type = FLOAT, [None] * 4  # (tiles, classes, rows, columns)
# The images of the check, in tiles: within one, a little over one, and several.
_CHECKED = ((0.3, 0.45), (1.1, 0.8), (1.6, 2.3))
_LONGEST_CHECKED = 2048  # pixels


def masks_to_onnx(network: nn.Module, stored: Stored, outputs: Outputs, path: Path) -> Written:
    """The file is compared with `solo predict`. On made-up images a network may see one class
    everywhere, so it is also compared by itself, and the other nodes around a stand-in."""
    assert outputs.dense
    spec, scale, table = stored.spec, outputs.dense.scale, outputs.mask_table()
    usage = (
        f"It takes {preprocessing.pixels_in_words(spec)}. {_mask_in_words(table)} It resizes the "
        f"image by {scale:g}, and runs one tile of {shape_in_words(spec.size)} at a time."
    )
    save_traced(network, stored, ["logits"], path, outputs.for_metadata() | {"scale": scale}, usage)
    import onnx

    alone = session_of(path)
    gaps = [gap(network, lambda images: alone.run(None, {"images": images.numpy()})[0], spec, (1,))]
    model = onnx.load(path, "protobuf", load_external_data=False)
    op = Operators(onnx)
    stand_in = _stand_in(op, model, spec, len(table))
    alone = session_of(stand_in.SerializeToString())
    for each in (model, stand_in):
        _put_in_loops(op, each.graph, spec, scale, table)
    storage.write_bytes(path, model.SerializeToString())

    def run_stand_in(images: Tensor) -> Tensor:
        return torch.from_numpy(alone.run(None, {"images": images.numpy()})[0])

    for graph, net in ((stand_in.SerializeToString(), run_stand_in), (path, network)):
        gaps += _gaps_to_predict(session_of(graph), net, spec, scale, table)
    return float(np.max(gaps)), usage


def mask_of_probe(spec: BackboneSpec, outputs: Outputs) -> FinalAnswer:
    """From `logits` that cover the whole image."""
    table = outputs.mask_table()

    def ending(op: Operators) -> dict[str, Type]:
        size = preprocessing.image_size(op, spec)
        sides = op.Gather(size, 0), op.Gather(size, 1)
        logits = op.Squeeze("logits", [0])
        down, across = (
            _bilinear(op, op.Div(_centres(op, side), side), _side(op, logits, axis))
            for axis, side in enumerate(sides, 1)
        )
        return _mask(op, _values(op, logits, down, across, table), table)

    def off_by(logits: Tensor, shape: tuple[int, ...], given: np.ndarray) -> float:
        return _mask_gap(given, table, lambda watch: tiling.mask_of(logits, shape, watch))

    return FinalAnswer(_mask_in_words(table), ending, off_by)


def _mask_in_words(table: np.ndarray) -> str:
    shape = "(height, width)" if table.ndim == 1 else "(height, width, 3)"
    return (
        f"It gives `mask` {shape}, as the PNG of `solo predict`. Its metadata has the names of the "
        "`classes`, and the `mask_values` that stand for them."
    )


class _Axis(NamedTuple):
    """One side of the image."""

    length: str
    resized: str
    tile: float
    tiles: str  # their number


class _Window(NamedTuple):
    """The image's pixels from which one tile is made, along one axis."""

    first: str
    stop: str
    weights: str  # (tile, those pixels)


def _put_in_loops(
    op: Operators, graph: Any, spec: BackboneSpec, scale: float, table: np.ndarray
) -> None:
    """Make a graph from `images` to `logits` run for each tile. Its weights stay where they are.

    A loop goes over the rows of tiles, and hands the logits of each to the next.
    """
    op.nodes = []
    down, across = _axes(op, preprocessing.image_size(op, spec), spec.input_shape, scale)

    def logits_of(row: str) -> str:
        y = _window(op, down, row)

        def step(column: str, condition: str) -> list[str]:
            x = _window(op, across, op.Cast(column, to=DOUBLE))
            preprocessing.normalised(op, spec, _cut(op, spec, y, x), "images")
            op.nodes += graph.node
            return [op.Identity(condition), op.Squeeze("logits", [0])]

        body = op.subgraph(step, [COUNTER, CONDITION], [CONDITION, (FLOAT, [None] * 3)])
        return op.Loop(op.Cast(across.tiles, to=INT64), True, body=body)  # which stacks them

    def row_of_tiles(number: str, condition: str, so_far: str, above: str) -> list[str]:
        row = op.Cast(number, to=DOUBLE)
        logits = logits_of(row)
        ys = _blending(op, down, row, _side(op, logits, 2))

        def tile(column: str) -> str:
            xs = _blending(op, across, column, _side(op, logits, 3))
            return _values(op, _block(op, above, logits, column), ys, xs, table)

        empty = _no_values(op, op.Shape(ys, end=1), [0], table)
        part = op.joined(across.tiles, tile, empty, _part_type(op, table), axis=1)
        return [op.Identity(condition), op.Concat(so_far, part, axis=0), op.Identity(logits)]

    carried = [CONDITION, _part_type(op, table), _LOGITS]
    body = op.subgraph(row_of_tiles, [COUNTER, *carried], carried)
    empty = _no_values(op, [0], _as_side(op, across.length), table)
    zeros = op.ConstantOfShape(op.Concat(_as_side(op, across.tiles), [1, 1, 1], axis=0))
    whole = op.Loop(op.Cast(down.tiles, to=INT64), True, empty, zeros, body=body)
    op.nodes[-1].output.append(f"{whole}/logits")  # a Loop must name all that it carries
    mask = _mask(op, whole, table)
    op.replace_nodes(graph, preprocessing.pixel_inputs(op, spec))
    del graph.output[:], graph.value_info[:]
    graph.output.extend(op.typed(list(mask), list(mask.values())))


def _axes(op: Operators, size: str, shape: tuple[int, int], scale: float) -> Iterator[_Axis]:
    tile = np.array(shape, float)
    filling = op.Min(op.ReduceMax(op.Div(tile, size)), 1.0)
    resized = op.Max(op.Round(op.Mul(size, op.Max(filling, float(scale)))), tile)
    counts = op.Add(op.Ceil(op.Div(op.Sub(resized, tile), tile * (1 - tiling.OVERLAP))), 1.0)
    for axis, side in enumerate(tile.tolist()):
        yield _Axis(op.Gather(size, axis), op.Gather(resized, axis), side, op.Gather(counts, axis))


def _start(op: Operators, axis: _Axis, number: str) -> str:
    """Where that tile begins in the resized image."""
    steps = op.Max(op.Sub(axis.tiles, 1.0), 1.0)
    return op.Floor(op.Div(op.Mul(number, op.Sub(axis.resized, axis.tile)), steps))


def _window(op: Operators, axis: _Axis, number: str) -> _Window:
    length, resized, tile, _ = axis
    start, step = _start(op, axis, number), op.Div(length, resized)
    begin, end = op.Mul(step, start), op.Min(op.Mul(step, op.Add(start, tile)), length)
    reach = op.Add(op.Mul(op.Max(step, 1.0), float(tiling.BICUBIC_REACH)), 1.0)
    first = op.Floor(op.Max(op.Sub(begin, reach), 0.0))
    stop = op.Min(op.Floor(op.Add(end, reach)), length)
    weights = _bicubic(op, op.Sub(stop, first), op.Sub(begin, first), op.Sub(end, first), tile)
    return _Window(first, stop, weights)


def _blending(op: Operators, axis: _Axis, number: str, cells: str) -> str:
    """The (pixels, 2 × cells) weights of a `tiling.Span`: for each pixel that it owns, those of the
    logits of the tile before, and then those of its own."""
    length, resized, tile, count = axis
    fade = tile * tiling.OVERLAP
    before, start, after = (_start(op, axis, op.Add(number, step)) for step in (-1.0, 0.0, 1.0))

    def fade_start(first: str, second: str) -> str:
        return op.Div(op.Add(op.Add(first, second), tile - fade), 2.0)

    begin = op.Where(op.Less(number, 1.0), -fade, fade_start(before, start))
    end = op.Where(op.Less(op.Add(number, 1.0), count), fade_start(start, after), resized)
    centres = op.Div(op.Mul(_centres(op, length), resized), length)
    owned = op.Compress(centres, op.And(op.GreaterOrEqual(centres, begin), op.Less(centres, end)))
    own = op.Unsqueeze(op.Min(op.Div(op.Sub(owned, begin), fade), 1.0), [1])
    halves = (
        op.Mul(_bilinear(op, op.Div(op.Sub(owned, first), tile), cells), op.Cast(share, to=FLOAT))
        for first, share in ((before, op.Sub(1.0, own)), (start, own))
    )
    return op.Concat(*halves, axis=1)


def _block(op: Operators, above: str, logits: str, column: str) -> str:
    """The (classes, 2 × rows, 2 × columns) logits of a tile and its neighbours above and to the
    left. One that it lacks gets no weight, so any values may stand for it."""

    def one_above_the_other(number: str) -> str:
        own, upper = (op.Gather(row, op.Cast(number, to=INT64)) for row in (logits, above))
        return op.Concat(op.Expand(upper, op.Shape(own)), own, axis=1)

    left = op.Max(op.Sub(column, 1.0), 0.0)
    return op.Concat(one_above_the_other(left), one_above_the_other(column), axis=2)


def _centres(op: Operators, length: str) -> str:
    return op.Add(op.Range(0.0, length, 1.0), 0.5)


def _bicubic(op: Operators, length: str, begin: str, end: str, side: float) -> str:
    """Pillow's (side, length) weights for the part of a line from `begin` to `end`.

    ONNX's Resize cannot antialias a part whose ends lie between pixels.
    """
    begin, end = op.Cast(begin, to=FLOAT), op.Cast(end, to=FLOAT)  # as Pillow holds them
    step = op.Div(op.Cast(op.Sub(end, begin), to=DOUBLE), side)
    wanted = op.Add(op.Cast(begin, to=DOUBLE), op.Mul(np.arange(side)[:, None] + 0.5, step))
    x = op.Min(op.Abs(op.Div(op.Sub(_centres(op, length), wanted), op.Max(step, 1.0))), 2.0)
    near = op.Add(op.Mul(op.Sub(op.Mul(x, 1.5), 2.5), op.Mul(x, x)), 1.0)
    far = op.Mul(op.Sub(op.Mul(op.Add(op.Mul(op.Sub(x, 5.0), x), 8.0), x), 4.0), -0.5)
    weights = op.Where(op.Less(x, 1.0), near, far)
    return op.Div(weights, op.ReduceSum(weights, [1]))


def _cut(op: Operators, spec: BackboneSpec, y: _Window, x: _Window) -> str:
    """One (1, C, height, width) tile, with values from 0 to 255."""

    def pair(down: str, across: str) -> str:
        return op.Concat(_as_side(op, down), _as_side(op, across), axis=0)

    def of(depth: str, pixels: str) -> str:
        def resized_rows(planes: str, weights: str) -> str:
            """And transposed, so that the next call resizes the columns."""
            if depth == "uint8":
                weights = op.Round(op.Mul(weights, _PILLOWS_ONE))
            planes = op.MatMul(planes, op.Transpose(weights))
            if depth == "uint8":
                planes = op.Floor(op.Div(op.Add(planes, _PILLOWS_ONE / 2), _PILLOWS_ONE))
                planes = op.Clip(planes, 0.0, 255.0)
            return op.Transpose(planes, perm=[0, 2, 1])

        def view(values: str) -> str:
            planes = op.Cast(op.Transpose(values, perm=[2, 0, 1]), to=DOUBLE)
            planes = resized_rows(resized_rows(planes, x.weights), y.weights)
            return op.Unsqueeze(op.Cast(planes, to=FLOAT), [0])

        window = op.Slice(pixels, pair(y.first, x.first), pair(y.stop, x.stop), [0, 1])
        return preprocessing.levels(op, spec, depth, window, view)

    return preprocessing.of_given_pixels(op, spec, of, preprocessing.VIEWS)


def _as_side(op: Operators, scalar: str) -> str:
    return op.Unsqueeze(op.Cast(scalar, to=INT64), [0])


def _side(op: Operators, values: str, axis: int) -> str:
    return op.Cast(op.Gather(op.Shape(values), axis), to=DOUBLE)


def _bilinear(op: Operators, places: str, count: str) -> str:
    """The (places, count) weights of a line of logits, at these fractions of its length."""
    cells = op.Clip(op.Sub(op.Mul(places, count), 0.5), 0.0, op.Sub(count, 1.0))
    distances = op.Abs(op.Sub(op.Unsqueeze(cells, [1]), op.Range(0.0, count, 1.0)))
    return op.Relu(op.Cast(op.Sub(1.0, distances), to=FLOAT))


def _values(op: Operators, logits: str, down: str, across: str, table: np.ndarray) -> str:
    """A (height, width, bands) part of a mask, from (classes, rows, columns) `logits` and the
    weights `down` (height, rows) and `across` (width, columns)."""
    columns = op.Transpose(across)

    def strip(number: str) -> str:
        top, bottom = (_as_side(op, op.Mul(op.Add(number, n), _STRIP)) for n in (0.0, 1.0))
        rows = op.MatMul(op.Slice(down, top, bottom, [0]), logits)
        best = op.ArgMax(op.MatMul(rows, columns), axis=0, keepdims=0)
        return op.Gather(table.reshape(len(table), -1), best)

    strips = op.Ceil(op.Div(_side(op, down, 0), _STRIP))
    empty = _no_values(op, [0], op.Shape(across, end=1), table)
    return op.joined(strips, strip, empty, _part_type(op, table), axis=0)


def _part_type(op: Operators, table: np.ndarray) -> Type:
    return op.number_of(table.dtype), [None] * 3


def _no_values(op: Operators, height: Any, width: Any, table: np.ndarray) -> str:
    shape = op.Concat(height, width, [table[0].size], axis=0)
    return op.ConstantOfShape(shape, value=op.onnx.numpy_helper.from_array(table.ravel()[:1]))


def _mask(op: Operators, whole: str, table: np.ndarray) -> dict[str, Type]:
    """The output `mask`, from its (height, width, bands) values."""
    if table.ndim == 1:
        op.Squeeze(whole, [2], output="mask")
    else:
        op.Identity(whole, output="mask")
    return {"mask": (op.number_of(table.dtype), ["height", "width", *table.shape[1:]])}


def _stand_in(op: Operators, model: Any, spec: BackboneSpec, classes: int) -> Any:
    """In the place of `model`, one that sees all classes in noise, at a stride of 4."""
    with rng.seeded("export", "stand-in"):
        weights = torch.randn(classes, len(spec.mean), 4, 4).numpy()
    op.nodes = []
    edges = weights - weights.mean((2, 3), keepdims=True)
    op.Conv("images", edges, strides=[4, 4], auto_pad="SAME_UPPER", output="logits")
    ends = op.typed(["images", "logits"], [preprocessing.VIEWS] * 2)
    graph = op.onnx.helper.make_graph(op.nodes, "stand-in", ends[:1], ends[1:])
    versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    return op.onnx.helper.make_model(graph, **versions)


@torch.no_grad()
def _gaps_to_predict(
    session: Any,
    net: Callable[[Tensor], Tensor],
    spec: BackboneSpec,
    scale: float,
    table: np.ndarray,
) -> Iterator[float]:
    """For an image of each checked size, which take turns at the depths that the model knows."""
    normalise = Normaliser.of(spec.mean, spec.std, torch.device("cpu"), torch.float32)
    decoder = replace(ModelInput.of(spec).decoder(), nodata=None)
    tile = spec.input_shape

    def run(tiles: Tensor) -> Tensor:
        return net(normalise(tiles).permute(0, 3, 1, 2))

    def gap_of(pixels: np.ndarray) -> float:
        decoded = decoder.fitted(Samples(pixels, False, "array"), "an image")
        [given] = run_on(session, pixels)
        return _mask_gap(given, table, lambda w: tiling.segment(decoded, scale, tile, run, 1, w))

    for tiles, depth in zip(_CHECKED[::-1], itertools.cycle(preprocessing.depths_of(spec))):
        shape = np.clip(np.multiply(tiles, tile) / scale, 1, _LONGEST_CHECKED).astype(int)
        ys, xs = ((np.arange(side) * min(scale, 1)).astype(int) for side in shape)
        with rng.seeded("export", "masks"):
            grains = torch.randint(256, (ys[-1] + 1, xs[-1] + 1, len(spec.mean)), dtype=torch.uint8)
        noise = np.ascontiguousarray(grains.numpy()[ys][:, xs])  # which shrinking leaves noise
        yield gap_of(at_depth(noise, depth, spec))


def _mask_gap(
    given: np.ndarray, table: np.ndarray, predict: Callable[[tiling.Watcher], np.ndarray]
) -> float:
    """How far any pixel's `given` class lies below its best, as a share of the largest logit.

    So a near tie may fall either way, and one wrong pixel is enough to fail.
    """
    losses, largest = [0.0], [1e-12]
    values = table.reshape(len(table), 1, 1, -1)

    def watch(top: int, left: int, logits: Tensor) -> None:
        part = np.atleast_3d(given)[top : top + logits.shape[1], left : left + logits.shape[2]]
        if part.shape != (*logits.shape[1:], values.shape[3]):
            losses.append(np.inf)
            return
        chosen = logits.where(torch.from_numpy((part == values).all(3)), -torch.inf).amax(0)
        losses.append(float((logits.amax(0) - chosen).max()))
        largest.append(float(logits.abs().max()))

    shape = predict(watch).shape
    is_alike = (given.shape, given.dtype) == ((*shape, *table.shape[1:]), table.dtype)
    return float(np.max(losses) / max(largest)) if is_alike else np.inf
