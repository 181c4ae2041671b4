"""An ONNX graph takes an image's pixels, and gives the answer of `solo predict`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import solo
from solo.backbones import BackboneSpec
from solo.cli import main
from solo.errors import TrainingError
from solo.exports import for_onnx, onnx_boxes, onnx_masks
from solo.exports.onnx_operators import Operators
from solo.exports.onnx_preprocessing import INPUTS, with_preprocessing
from solo.inference import dense, tiling
from solo.inference.predictor import Outputs
from tests.exports.test_export_inputs import predictor
from tests.inference.dense_predictors import (
    CORNERS,
    NAMES,
    dense_predictor,
    numbers,
    read_rows,
    write_pictures,
)
from tests.support import photo
from tests.test_docs import blocks

MATRIX = pytest.mark.matrix
EMPTY = onnx.helper.make_model(
    onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10
)
SPEC = BackboneSpec("small_cnn", {}, "standard", 16, 1.0, [0.4] * 3, [0.3] * 3, input_width=24)
COLOURS = [[0, 0, 0], [255, 0, 9], [1, 2, 3]]
# The second has one band and a range for deep files.
KINDS = [
    {"fed": {"eight_bit": True}},
    pytest.param({"vit": True, "channels": 1, "fed": {"value_range": [100, 4000]}}, marks=MATRIX),
]


def pictures_for(kind):
    pictures = write_pictures()
    if kind.get("channels") != 1:
        return pictures
    greys = []
    for number, pixels in enumerate(pictures):
        Path(f"pictures/{number}.png").unlink()
        grey = [pixels, pixels * np.uint16(17), pixels * np.float32(16.3)][number % 3][..., 0]
        tifffile.imwrite(f"pictures/{number}.tif", grey)
        greys.append(np.ascontiguousarray(grey[..., None]))
    return greys


def exported(model, *flags):
    """A function from pixels to the graph's outputs by name, and the graph's metadata."""
    assert main(["export", model, "--format=onnx", "--out=model.onnx", *flags]) == 0
    onnx.checker.check_model("model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")
    names = [output.name for output in session.get_outputs()]

    def run(pixels):
        return dict(zip(names, session.run(None, {INPUTS[pixels.dtype.name]: pixels}), strict=True))

    return run, session.get_modelmeta().custom_metadata_map


def as_in_the_manual(output):
    """The variables of its lines that read this output, for pictures/1.png."""
    opening, *others = (code for kind, code in blocks("docs/predicting.md") if kind == "python")
    [lines] = [code for code in others if f'"{output}"' in code]
    exec(opening.replace("photo.jpg", "pictures/1.png") + lines, scope := {})
    return scope


@pytest.mark.parametrize("kind", KINDS)
def test_masks(kind):
    values = COLOURS if kind.get("vit") else [[7], [0], [2000]]
    model, _ = dense_predictor("segmentation", mask_values=values, **kind)
    pictures = pictures_for(kind)
    solo.predict(model, "pictures", "masks", scale=0.7)
    run, metadata = exported(model, "--scale=0.7")
    assert json.loads(metadata["classes"]) == NAMES and "`mask`" in metadata["usage"]
    assert json.loads(metadata["mask_values"]) == np.squeeze(values).tolist()
    for number, pixels in enumerate(pictures):
        ours, theirs = np.array(Image.open(f"masks/{number}.png")), run(pixels)["mask"]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours == theirs).mean() > 0.999
    assert len(np.unique(run(pictures[1])["mask"])) >= 3
    if not kind.get("vit"):
        assert as_in_the_manual("mask")["value_of"]["cat"] == 2000


@pytest.mark.parametrize("kind", KINDS)
def test_boxes(kind):
    model, _ = dense_predictor("detection", **kind)
    pictures = pictures_for(kind)
    rows = read_rows(solo.predict(model, "pictures", "p.csv", min_confidence=0))
    best = {row["path"]: float(row["confidence"]) for row in rows[::-1]}
    least = sum(sorted(best.values())[:2]) / 2  # which leaves one image without a box
    run, metadata = exported(model, f"--min-confidence={least}", "--preprocess")
    assert json.loads(metadata["min_confidence"]) == least
    counts = []
    for number, pixels in enumerate(pictures):
        own = [r for r in rows if Path(r["path"]).stem == str(number)]
        own = [row for row in own if float(row["confidence"]) >= least]
        found = run(pixels)
        assert [NAMES[n] for n in found["labels"]] == [row["label"].lstrip("'") for row in own]
        np.testing.assert_allclose(found["boxes"], numbers(own, CORNERS), atol=0.05)
        np.testing.assert_allclose(found["scores"], numbers(own, ["confidence"])[:, 0], atol=2e-3)
        chances = numbers(own, [f"p_{name}" for name in NAMES])
        np.testing.assert_allclose(found["probabilities"], chances, atol=2e-3)
        counts.append(len(own))
    assert min(counts) == 0 and max(counts) > 0
    if not kind.get("vit"):
        assert len(as_in_the_manual("boxes")["found"]) == counts[1]


@MATRIX
@pytest.mark.parametrize("task", ["classes", "multilabel", "segmentation"])
def test_a_linear_head_also_gives_its_answer(task):
    model = predictor(task=task, fit="tiles" if task == "classes" else "whole", resizer="pillow")
    pictures = write_pictures()
    run, _ = exported(model, "--preprocess")
    found = [run(pixels) for pixels in pictures]
    assert list(found[0])[:2] == ["features", "logits"]
    if task == "segmentation":
        solo.predict(model, "pictures", "masks")
        for number, own in enumerate(found):
            assert (own["mask"] == Image.open(f"masks/{number}.png")).mean() > 0.995
    else:
        rows = read_rows(solo.predict(model, "pictures", "p.csv"))
        chances = np.concatenate([own["probabilities"] for own in found])
        np.testing.assert_allclose(chances, numbers(rows, ["p_ant", "p_bee", "p_cat"]), atol=2e-3)
        scope = as_in_the_manual("probabilities")
        assert rows[1]["label"] == (
            scope["label"] if task == "classes" else "|".join(scope["labels"])
        )
        assert list(as_in_the_manual("logits")["targets"]) == ["ant", "bee", "cat"]


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.1, 0.37, 0.5, 1.0, 1.5, 30.0]))
def test_the_graphs_tiles_are_predicts_at_any_size_and_scale(height, width, scale):
    pixels = photo(height, width) if scale < 30 else photo(height % 3 + 1, width % 3 + 1)
    op, table = Operators(onnx), np.arange(5, dtype=np.uint8)
    model = onnx_masks._stand_in(op, EMPTY, SPEC, len(table))
    network = for_onnx.session_of(model.SerializeToString())
    onnx_masks._put_in_loops(op, model.graph, SPEC, scale, table)
    [mask] = for_onnx.run_on(for_onnx.session_of(model.SerializeToString()), pixels)

    def run(tiles):
        images = (tiles.permute(0, 3, 1, 2) / 255 - 0.4) / 0.3
        return torch.from_numpy(network.run(None, {"images": images.numpy()})[0])

    def predict(watch):
        return tiling.segment(pixels, scale, (16, 24), run, 1, watch)

    assert onnx_masks._mask_gap(mask, table, predict) < 1e-4


@pytest.mark.parametrize(("classes", "most", "threshold"), [(1, 500, 0), (3, 2, 0.3), (80, 100, 1)])
def test_the_check_of_boxes_forgives_ties_and_nothing_else(classes, most, threshold):
    described = dense.DenseSpec([], 32, max_boxes=most)
    outputs = Outputs("detection", ["a"] * classes, dense=described, threshold=threshold)
    corners, chances = onnx_boxes._made_up(classes)
    chances = chances.round(decimals=2)
    op, spec = Operators(onnx), replace(SPEC, fit="whole")
    model = onnx_boxes._stand_in(op, EMPTY, (corners, chances))
    op.nodes = []
    with_preprocessing(op, model, spec, lambda op: onnx_boxes._boxes(op, spec, outputs))
    found = for_onnx.run_on(for_onnx.session_of(model.SerializeToString()), photo(30, 50))
    ours = dense.detections(corners[0], chances[0], most, (30, 50))
    np.testing.assert_allclose(found[0], ours.corners[ours.confidences >= threshold], atol=1e-4)
    assert len(found[0]) > 1

    def gap(given, noise=0.0):
        moved = chances + noise * torch.arange(chances.numel()).view_as(chances).sin()
        return onnx_boxes._gap(given, corners, moved, outputs, (30, 50))

    assert gap(found, noise=1e-5) < 1e-3
    wrong = [[found[0] + 0.2, *found[1:]], [each[[0, 0]] for each in found]]
    wrong += [[each[:0] for each in found]] * (threshold < 1)
    assert all(gap(given) > 1e-3 for given in wrong)


@MATRIX
@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_a_wrong_graph_is_refused_though_its_head_finds_nothing(task, monkeypatch):
    model, network = dense_predictor(task, threshold=0.97 if task == "detection" else None)
    if task == "segmentation":
        state = network.head.state_dict() | {"logits.bias": torch.tensor([99.0, 0, 0])}
        safetensors.torch.save_file(state, "run/head.safetensors")
        monkeypatch.setattr(onnx_masks, "_centres", lambda op, length: op.Range(0.0, length, 1.0))
    else:
        monkeypatch.setattr(
            Operators, "top", lambda op, values, _, top=Operators.top: top(op, values, 1)
        )
    with pytest.raises(TrainingError, match="differs from the source"):
        solo.export(model, "onnx", "model.onnx")
    assert not Path("model.onnx").exists()
