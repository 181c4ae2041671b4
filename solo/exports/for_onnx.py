"""An ONNX graph, which takes normalised images or else does the preprocessing itself."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from solo.backbones.spec import BackboneSpec, Stored
from solo.backbones.store import EXPORTED, describe
from solo.errors import ConfigError, extra
from solo.exports import image_check
from solo.exports.equivalence import Written, difference, gap, random_images
from solo.exports.onnx_preprocessing import INPUTS, Ending, add_preprocessing, pixels_in_words

FORMAT = "onnx"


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


class FinalAnswer(NamedTuple):
    """An output that follows from a head's logits, in a graph that takes pixels."""

    words: str  # a sentence on it
    ending: Ending
    # How far it is off, from one image's true logits, the image's shape and the graph's output.
    gap: Callable[[Tensor, tuple[int, ...], np.ndarray], float]


def to_onnx(
    net: nn.Module,
    stored: Stored,
    path: Path,
    about: dict[str, Any] | None = None,
    preprocess: bool = False,
    about_head: str = "",
    answer: FinalAnswer | None = None,
) -> Written:
    """Write the graph, with the model's description in its metadata.

    Args:
        about: a head's entries for the metadata. `net` then returns the features and the logits.
        preprocess: the graph takes the pixels of one image of any size.
        about_head: sentences on the logits, for the advice and the metadata.
        answer: a third output, with `preprocess`.
    """
    spec = stored.spec
    outputs = ["features"] if about is None else ["features", "logits"]
    called = _Called(net, preprocess and spec.fit == "tiles").eval()
    usage = (
        f"It does all of its preprocessing itself, and gives `features` (1, D). It takes "
        f"{pixels_in_words(spec)}.{about_head}{f' {answer.words}' if answer else ''}"
    )
    save_traced(called, stored, outputs, path, about or {}, usage if preprocess else "")
    first_part = add_preprocessing(path, spec, answer and answer.ending) if preprocess else None
    session = session_of(path)

    def ours(images: Tensor) -> Tensor:
        return called(images) if about is None else called(images)[-1]

    def compare(images: Tensor, pixels: np.ndarray) -> float:
        given = dict(zip([*outputs, "answer"], run_on(session, pixels), strict=False))
        true = ours(images)
        gaps = [difference(true, torch.from_numpy(given[outputs[-1]]))]
        gaps += [answer.gap(true[0], pixels.shape, given["answer"])] if answer else []
        return float(np.max(gaps))

    if first_part:
        return gap_from_pixels(first_part, spec, compare), usage
    description = json.loads(session.get_modelmeta().custom_metadata_map[EXPORTED])
    image_check.check_description(FORMAT, spec, description)
    found = gap(ours, lambda x: session.run(outputs[-1:], {"images": x.numpy()})[0], spec)
    return found, (
        "It maps such `images` (batch, C, H, W) to `features` (batch, D). With --preprocess it "
        f"takes an image's pixels as they are.{about_head}"
    )


def save_traced(
    net: nn.Module,
    stored: Stored,
    outputs: list[str],
    path: Path,
    about: dict[str, Any],
    usage: str,
) -> None:
    """A graph from normalised `images` to `outputs`. Its metadata has `about`'s values as JSON."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        extra(module, "onnx", "--format onnx")
    program = traced(net, stored.spec, outputs)
    for key, value in {EXPORTED: describe(stored), **about}.items():
        program.model.metadata_props[key] = json.dumps(value)
    if usage:
        program.model.metadata_props["usage"] = usage
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)  # beyond 2 GB, with the weights in a second file


def session_of(model: Path | bytes) -> Any:
    runtime = extra("onnxruntime", "onnx", "--format onnx")
    return runtime.InferenceSession(model, providers=["CPUExecutionProvider"])


def run_on(session: Any, pixels: np.ndarray) -> list[np.ndarray]:
    return list(session.run(None, {INPUTS[pixels.dtype.name]: pixels}))


def traced(net: nn.Module, spec: BackboneSpec, outputs: list[str]) -> Any:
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


@torch.no_grad()
def gap_from_pixels(
    first_part: bytes, spec: BackboneSpec, compare: Callable[[Tensor, np.ndarray], float]
) -> float:
    """Check a graph's `first_part` on image files. Returns the largest that `compare` gives for
    the network's input and the pixels from which it was made."""
    alone = session_of(first_part)
    gaps = []

    def follow(_: Path, pixels: np.ndarray) -> np.ndarray:
        [views] = run_on(alone, pixels)
        gaps.append(compare(torch.from_numpy(views), pixels))
        return views

    image_check.check_input(FORMAT, spec, follow)
    return float(np.max(gaps))
