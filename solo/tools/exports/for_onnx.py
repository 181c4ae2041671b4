"""An ONNX graph, which takes normalised images or else does the preprocessing itself."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from solo.backbones.spec import BackboneSpec, Stored
from solo.backbones.store import EXPORTED, describe
from solo.data.augment.views import MOST_TILES
from solo.errors import ConfigError, extra
from solo.tools.exports import following
from solo.tools.exports.comparing import Written, difference, gap, random_images
from solo.tools.model_input import ModelInput

FORMAT = "onnx"

Run = Callable[[np.ndarray], np.ndarray]

# These are in ONNX's text syntax. They follow `preprocess.py`, and each pair is (down, across).
_PLANES = """
    values = Cast<to = 1>(image)
    {levels}
    channels_first = Transpose<perm = [2, 0, 1]>(levels)
    planes = Unsqueeze(channels_first, first_axis)
    sides = Shape<end = 2>(image)
    size = Cast<to = 11>(sides)
    in_units = Div(size, unit)
    largest = ReduceMin(in_units)
"""
_WINDOW = """
    raised = Sub(values, black)
    stretched = Mul(raised, gain)
    levels = Clip(stretched, darkest, brightest)
"""
_VIEW = """
    corner_end = Add(corner, extent)
    starts = Cast<to = 7>(corner)
    ends = Cast<to = 7>(corner_end)
    box = Slice(planes, starts, ends, image_axes)
    {name} = Resize<mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1>(
        box, , , view_shape
    )
"""
_WHOLE = """
    extent = Identity(size)
    corner = Sub(size, size)
"""
_CENTRE = """
    largest_box = Mul(largest, unit)
    share_of_box = Mul(largest_box, share)
    rounded_box = Round(share_of_box)
    extent = Max(rounded_box, one)
    margins = Sub(size, extent)
    margin = Div(margins, two)
    corner = Round(margin)
"""
_TILES = """
    side = Min(largest, tile_size)
    tile = Mul(side, unit)
    rounded_tile = Round(tile)
    first_extent = Max(rounded_tile, one)
    extent = Loop(, always, first_extent) <
        body = growing (int64 attempt, bool going, double[2] tried)
            => (bool too_many, double[2] next) {{
            tried_ratios = Div(size, tried)
            tried_counts = Ceil(tried_ratios)
            tried_count = ReduceProd<keepdims = 0>(tried_counts)
            too_many = Greater(tried_count, most_tiles)
            grown = Mul(tried, growth)
            rounded_up = Ceil(grown)
            larger = Min(rounded_up, size)
            next = Where(too_many, larger, tried)
        }}
    >
    ratios = Div(size, extent)
    counts = Ceil(ratios)
    gaps = Sub(counts, one)
    divisors = Max(gaps, one)
    room = Sub(size, extent)
    steps = Div(room, divisors)
    whole_counts = Cast<to = 7>(counts)
    count = ReduceProd<keepdims = 0>(whole_counts)
    across = Gather(whole_counts, second_axis)
    stacked = Loop(count, always) <
        body = tiling (int64 number, bool on) => (bool still_on, float[1, ?, ?, ?] view) {{
            still_on = Identity(on)
            row = Div(number, across)
            column = Mod(number, across)
            whole_place = Concat<axis = 0>(row, column)
            place = Cast<to = 11>(whole_place)
            offset = Mul(place, steps)
            corner = Round(offset)
            {view}
        }}
    >
    views = Squeeze(stacked, second_axis)
"""


class _Called(nn.Module):
    """The exporter would trace the `forward` of the network's class, and not that of the object."""

    def __init__(self, net: nn.Module, averages_tiles: bool) -> None:
        super().__init__()
        self.net = net
        self.averages_tiles = averages_tiles

    def forward(self, images: Tensor) -> Any:
        outputs = self.net(images)
        if self.averages_tiles:
            return tree_map(lambda rows: rows.mean(0, keepdim=True), outputs)
        return outputs


def to_onnx(
    net: nn.Module,
    stored: Stored,
    path: Path,
    classes: list[str] | None = None,
    preprocess: bool = False,
) -> Written:
    """Write the graph, with the model's description in its metadata.

    Args:
        classes: the names of a head's outputs. `net` then returns the features and the logits.
        preprocess: the graph takes the pixels of one image of any size.
    """
    for module in ("onnx", "onnxscript"):
        extra(module, "onnx", "--format onnx")
    runtime = extra("onnxruntime", "onnx", "--format onnx")
    spec = stored.spec
    outputs = ["features"] if classes is None else ["features", "logits"]
    called = _Called(net, preprocess and spec.fit == "tiles").eval()
    program = _traced(called, spec, outputs)
    program.model.metadata_props[EXPORTED] = json.dumps(describe(stored))
    if classes is not None:
        program.model.metadata_props["classes"] = json.dumps(classes)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)  # beyond 2 GB, with the weights in a second file
    first_part = _add_preprocessing(path, spec) if preprocess else None
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def ours(images: Tensor) -> Tensor:
        return called(images) if classes is None else called(images)[-1]

    if first_part:
        alone = runtime.InferenceSession(first_part, providers=["CPUExecutionProvider"])
        found = _gap_from_pixels(
            ours,
            lambda pixels: session.run(outputs[-1:], {"image": pixels})[0],
            lambda pixels: alone.run(None, {"image": pixels})[0],
            spec,
        )
        takes = f"one image's pixels, `image` (height, width, C), as {_pixels_in_words(spec)}"
        return found, f"It does all of that itself. It maps {takes}, to `features` (1, D)."
    description = json.loads(session.get_modelmeta().custom_metadata_map[EXPORTED])
    following.check_description(FORMAT, spec, description)
    found = gap(ours, lambda x: session.run(outputs[-1:], {"images": x.numpy()})[0], spec)
    return found, (
        "It maps such `images` (batch, C, H, W) to `features` (batch, D). With --preprocess it "
        "takes an image's pixels as they are."
    )


def _traced(net: nn.Module, spec: BackboneSpec, outputs: list[str]) -> Any:
    chatter = logging.getLogger("torch.onnx")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(chatter.setLevel, chatter.level)
        chatter.setLevel(logging.ERROR)
        try:
            return torch.onnx.export(
                net,
                (random_images(spec, 2),),
                input_names=["images"],
                output_names=outputs,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise ConfigError(
                f"--format onnx cannot express {spec.architecture}: {cause}"
            ) from error


def _takes_floats(spec: BackboneSpec) -> bool:
    """Whether the model learned from images of over 8 bits."""
    return bool(spec.value_range) or (not spec.eight_bit and spec.nodata is not None)


def _pixels_in_words(spec: BackboneSpec) -> str:
    if not _takes_floats(spec):
        return "uint8"
    values = "the file's own values" if spec.value_range else "16-bit values divided by 65,535"
    return f"float32 ({values}, with any missing ones filled by their band's mean)"


def _add_preprocessing(path: Path, spec: BackboneSpec) -> bytes:
    """Put nodes from `image` to `images` before the graph's own. Returns a model of those alone."""
    import onnx

    first = _preprocessing(onnx, spec)
    _rename(first)
    model = onnx.load(path, "protobuf", load_external_data=False)
    nodes = [*first.node, *model.graph.node]
    del model.graph.node[:], model.graph.input[:]
    model.graph.node.extend(nodes)
    model.graph.input.extend(first.input)
    model.graph.initializer.extend(first.initializer)
    path.write_bytes(model.SerializeToString())
    versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    return onnx.helper.make_model(first, **versions).SerializeToString()


def _preprocessing(onnx: Any, spec: BackboneSpec) -> Any:
    seen = ModelInput.of(spec)
    channels = len(spec.mean)
    height, width = seen.shape
    black, white = spec.value_range or (0, 1)
    if not _takes_floats(spec):
        levels = "levels = Identity(values)"
        finish = "clipped = Clip(views, darkest, brightest)\n finished = Round(clipped)"
    elif spec.value_range:
        levels, finish = _WINDOW, "finished = Clip(views, darkest, brightest)"
    else:
        levels, finish = "levels = Mul(values, gain)", "finished = Identity(views)"
    if seen.fit == "tiles":
        views = _TILES.format(view=_VIEW.format(name="view"))
    else:
        views = (_WHOLE if seen.fit == "whole" else _CENTRE) + _VIEW.format(name="views")
    kind = "float" if _takes_floats(spec) else "uint8"
    graph = onnx.parser.parse_graph(f"""
        preprocessing ({kind}[height, width, {channels}] image) => (float[?, ?, ?, ?] images) {{
            {_PLANES.format(levels=levels)}
            {views}
            {finish}
            centred = Sub(finished, mean)
            images = Div(centred, std)
        }}
    """)
    constants = {
        np.int64: {
            "first_axis": [0],
            "second_axis": [1],
            "image_axes": [2, 3],
            "view_shape": [1, channels, height, width],
        },
        np.float64: {
            "unit": [1, width / height],
            "share": seen.crop_pct,
            "tile_size": seen.tile_size or np.inf,
            "most_tiles": MOST_TILES,
            "growth": 1.1,
            "one": 1,
            "two": 2,
        },
        np.float32: {
            "black": black,
            "gain": 255 / (white - black),
            "darkest": 0,
            "brightest": 255,
            "mean": 255 * np.reshape(spec.mean, (-1, 1, 1)),
            "std": 255 * np.reshape(spec.std, (-1, 1, 1)),
        },
        np.bool_: {"always": True},
    }
    used = _names_read_in(graph)
    for dtype, values in constants.items():
        for name in sorted(used.intersection(values)):
            constant = np.array(values[name], dtype)  # type: ignore[index]
            graph.initializer.append(onnx.numpy_helper.from_array(constant, name))
    return graph


def _names_read_in(graph: Any) -> set[str]:
    inner = [_names_read_in(each.g) for node in graph.node for each in node.attribute]
    return {name for node in graph.node for name in node.input}.union(*inner)


def _rename(graph: Any) -> None:
    """Keep the names in the preprocessing apart from the network's, except where they meet."""

    def renamed(name: str) -> str:
        return name if name in ("", "image", "images") else f"preprocess/{name}"

    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:] = [renamed(name) for name in node.input]
        node.output[:] = [renamed(name) for name in node.output]
        for attribute in node.attribute:
            _rename(attribute.g)


@torch.no_grad()
def _gap_from_pixels(
    source: Callable[[Tensor], Tensor], run: Run, preprocess: Run, spec: BackboneSpec
) -> float:
    """As `gap`, but from image files. `preprocess` runs the first part of the graph alone."""
    gaps = []

    def follow(_: Path, pixels: np.ndarray) -> np.ndarray:
        if _takes_floats(spec):
            black, white = spec.value_range or (0, 1)
            pixels = (black + pixels / 255 * (white - black)).astype(np.float32)
        views = preprocess(pixels)
        gaps.append(difference(source(torch.from_numpy(views)), torch.from_numpy(run(pixels))))
        return views

    following.check_input(FORMAT, spec, follow)
    return float(np.max(gaps))
