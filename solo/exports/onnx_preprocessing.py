"""The nodes that take an ONNX graph from an image's pixels to the network's input.

They follow `data/preprocess.py`. Each pair of numbers is (down, across).
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from solo import storage
from solo.backbones.spec import BackboneSpec
from solo.data.preprocess import MOST_TILES
from solo.exports.equivalence import knows_deep_images
from solo.exports.onnx_operators import CONDITION, COUNTER, DOUBLE, FLOAT, INT64, Operators, Type
from solo.inference.model_input import ModelInput

# The graph's input for each type of pixels. The type says what the values mean, so none is cast.
INPUTS = {"uint8": "image", "uint16": "image_uint16", "float32": "image_float32"}
_IMAGE_AXES = [2, 3]

VIEWS: Type = FLOAT, [None] * 4
_PAIR: Type = DOUBLE, [2]

# Records nodes that follow a network's, and returns the types of the outputs that they add.
Ending = Callable[[Operators], dict[str, Type]]


def pixels_in_words(spec: BackboneSpec) -> str:
    pixels = f"one upright image's pixels (height, width, {len(spec.mean)})"
    if not knows_deep_images(spec):
        return f"`image`, {pixels} as uint8"
    return (
        f"{pixels}, unscaled, in the one input for the file's type: `image` if it is 8-bit, "
        "`image_uint16` if it is unsigned 16-bit, and else `image_float32`. Read deep files with "
        "tifffile or OpenCV, since Pillow cuts or clips their values to make RGB. Repeat a grey "
        "band, keep colours in RGB order, and fill any missing values with their band's mean"
    )


def add_preprocessing(path: Path, spec: BackboneSpec, ending: Ending | None = None) -> bytes:
    """Put nodes from `image` to `images` before the graph's own, and those of `ending` after them.

    Returns a model of the first alone.
    """
    import onnx

    model = onnx.load(path, "protobuf", load_external_data=False)
    alone = with_preprocessing(Operators(onnx), model, spec, ending)
    storage.write_bytes(path, model.SerializeToString())
    return alone


def with_preprocessing(
    op: Operators, model: Any, spec: BackboneSpec, ending: Ending | None
) -> bytes:
    """As `add_preprocessing`, for a model in memory."""

    def views(depth: str, pixels: str) -> str:
        rounds = depth == "uint8" and spec.resizer == "pillow"
        return levels(op, spec, depth, pixels, lambda values: _views(op, spec, values, rounds))

    images = normalised(op, spec, of_given_pixels(op, spec, views, VIEWS), "images")
    inputs = pixel_inputs(op, spec)
    helper = op.onnx.helper
    first = helper.make_graph(op.nodes, "preprocessing", inputs, op.typed([images], [VIEWS]))
    op.nodes += model.graph.node
    added = ending(op) if ending else {}
    op.replace_nodes(model.graph, inputs)
    model.graph.output.extend(op.typed(list(added), list(added.values())))
    versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    return helper.make_model(first, **versions).SerializeToString()


def pixel_inputs(op: Operators, spec: BackboneSpec) -> list[Any]:
    """The graph's inputs, of which the caller gives one."""
    helper = op.onnx.helper
    is_deep = knows_deep_images(spec)
    inputs = []
    for depth in depths_of(spec):
        kind = helper.make_tensor_type_proto(
            op.number_of(np.dtype(depth)), ["height", "width", len(spec.mean)]
        )
        kind = helper.make_optional_type_proto(kind) if is_deep else kind
        inputs.append(helper.make_value_info(INPUTS[depth], kind))
    return inputs


def depths_of(spec: BackboneSpec) -> list[str]:
    return list(INPUTS) if knows_deep_images(spec) else ["uint8"]


def of_given_pixels(
    op: Operators, spec: BackboneSpec, body: Callable[[str, str], str], kind: Type
) -> str:
    """`body` of the depth and the pixels of the first input that has a value."""

    def first_given(depth: str, *others: str) -> str:
        if not others:
            return body(depth, op.OptionalGetElement(INPUTS[depth]))
        return op.If(
            op.OptionalHasElement(INPUTS[depth]),
            then_branch=op.subgraph(lambda: [first_given(depth)], [], [kind]),
            else_branch=op.subgraph(lambda: [first_given(*others)], [], [kind]),
        )

    return first_given(*INPUTS) if knows_deep_images(spec) else body("uint8", INPUTS["uint8"])


def image_size(op: Operators, spec: BackboneSpec) -> str:
    return of_given_pixels(
        op, spec, lambda _, pixels: op.Cast(op.Shape(pixels, end=2), to=DOUBLE), _PAIR
    )


def normalised(op: Operators, spec: BackboneSpec, views: str, output: str) -> str:
    mean, std = (np.float32(255 * np.reshape(each, (-1, 1, 1))) for each in (spec.mean, spec.std))
    return op.Div(op.Sub(views, mean), std, output=output)


def levels(
    op: Operators, spec: BackboneSpec, depth: str, pixels: str, views: Callable[[str], str]
) -> str:
    """The `views` of (H, W, C) `pixels` of this depth, with black at 0 and white at 255."""
    values = op.Cast(pixels, to=FLOAT)
    if depth == "uint8":
        return _as_8_bits(op, views(values))
    if spec.value_range:
        black, white = spec.value_range
        gain = np.float32(255 / (white - black))
        values = _clipped(op, op.Mul(op.Sub(values, np.float32(black)), gain))
    elif depth == "uint16":
        values = op.Div(values, np.float32(257))
    else:
        return views(op.Mul(values, np.float32(255)))
    return _clipped(op, views(values))


def _clipped(op: Operators, values: str) -> str:
    return op.Clip(values, np.float32(0), np.float32(255))


def _as_8_bits(op: Operators, values: str) -> str:
    return op.Floor(op.Add(_clipped(op, values), np.float32(0.5)))


def _views(op: Operators, spec: BackboneSpec, values: str, rounds: bool = False) -> str:
    """(views, C, height, width) of (H, W, C) `values`. `rounds` is for Pillow's 8-bit resizing."""
    seen = ModelInput.of(spec)
    shape = np.array(seen.shape)
    planes = op.Unsqueeze(op.Transpose(values, perm=[2, 0, 1]), [0])
    resized = partial(_resized_in_two_passes if rounds else _resized, op, len(spec.mean))
    if spec.fit == "whole":
        return resized(planes, shape)
    size = op.Cast(op.Shape(values, end=2), to=DOUBLE)

    if spec.fit == "center" and spec.resizer == "pillow":  # as timm: resize first, and then crop
        least = np.floor(shape / seen.crop_pct)
        if spec.input_width:
            new_size = op.Round(op.Div(size, op.ReduceMin(op.Div(size, least))))
        else:
            new_size = op.Floor(op.Div(op.Mul(least, size), op.ReduceMin(size)))
        whole = resized(planes, op.Cast(new_size, to=INT64))
        return _central_box(op, whole, new_size, shape.astype(float))

    unit = shape / shape[0]
    largest = op.ReduceMin(op.Div(size, unit))  # the height of the largest box of the input's shape
    if spec.fit == "center":
        extent = op.Max(op.Round(op.Mul(op.Mul(largest, unit), seen.crop_pct)), 1.0)
        return resized(_central_box(op, planes, size, extent), shape)
    height = op.Min(largest, float(seen.tile_size or np.inf))
    extent = _tile_extent(op, size, op.Max(op.Round(op.Mul(height, unit)), 1.0))
    return _tiles(op, size, extent, lambda corner: resized(_box(op, planes, corner, extent), shape))


def _box(op: Operators, planes: str, corner: str, extent: Any) -> str:
    starts, ends = (op.Cast(each, to=INT64) for each in (corner, op.Add(corner, extent)))
    return op.Slice(planes, starts, ends, _IMAGE_AXES)


def _central_box(op: Operators, planes: str, size: str, extent: Any) -> str:
    return _box(op, planes, op.Round(op.Div(op.Sub(size, extent), 2.0)), extent)


def _resized(op: Operators, channels: int, planes: str, size: Any) -> str:
    shape = op.Concat([1, channels], size, axis=0)
    return op.Resize(
        planes, "", "", shape, mode="cubic", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1
    )


def _resized_in_two_passes(op: Operators, channels: int, planes: str, size: Any) -> str:
    """Pillow rounds 8-bit images between its two passes, so their order shows. Version 13 goes
    across first, unless the image loses over twice as many rows as columns."""
    old_size = op.Shape(planes, start=2)
    lost = op.Sub(old_size, size)
    rows, columns = op.Gather(lost, [0]), op.Gather(lost, [1])
    is_down_first = op.Greater(rows, op.Max(op.Mul(columns, 2), 0))
    halfway = op.Where(op.Xor(is_down_first, [False, True]), size, old_size)
    return _resized(op, channels, _as_8_bits(op, _resized(op, channels, planes, halfway)), size)


def _tile_extent(op: Operators, size: str, smallest: str) -> str:
    """Tiles grow until few enough of them cover the image."""

    def grow(_number: str, _condition: str, extent: str) -> list[str]:
        count = op.ReduceProd(op.Ceil(op.Div(size, extent)), keepdims=0)
        too_many = op.Greater(count, float(MOST_TILES))
        return [too_many, op.Where(too_many, op.Min(op.Ceil(op.Mul(extent, 1.1)), size), extent)]

    body = op.subgraph(grow, [COUNTER, CONDITION, _PAIR], [CONDITION, _PAIR])
    return op.Loop("", True, smallest, body=body)


def _tiles(op: Operators, size: str, extent: str, view_at: Callable[[str], str]) -> str:
    """The views of evenly spaced tiles, row by row. `view_at` makes one from a tile's corner."""
    counts = op.Ceil(op.Div(size, extent))
    steps = op.Div(op.Sub(size, extent), op.Max(op.Sub(counts, 1.0), 1.0))
    counts = op.Cast(counts, to=INT64)
    across = op.Gather(counts, [1])

    def tile(number: str, condition: str) -> list[str]:
        place = op.Concat(op.Div(number, across), op.Mod(number, across), axis=0)
        corner = op.Round(op.Mul(op.Cast(place, to=DOUBLE), steps))
        return [op.Identity(condition), view_at(corner)]

    body = op.subgraph(tile, [COUNTER, CONDITION], [CONDITION, VIEWS])
    return op.Squeeze(op.Loop(op.ReduceProd(counts, keepdims=0), True, body=body), [1])
