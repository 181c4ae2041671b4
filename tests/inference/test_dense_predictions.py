"""`solo predict` for masks and boxes."""

import shutil
import tracemalloc
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import nms

import solo
from solo import storage
from solo.cli import main
from solo.data.augment.supervised import working_shape
from solo.data.inputs import all_images
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, DataError, warnings_once
from solo.eval.findings import Mistake
from solo.inference import tiling
from solo.inference.answers import open_predictor
from solo.reports.mistakes import answers_again
from solo.tasks.finetuning.model import FineTuner
from tests.inference.dense_predictors import (
    CORNERS,
    NAMES,
    dense_predictor,
    numbers,
    read_rows,
    write_pictures,
)
from tests.inference.test_devices import on_helpers
from tests.shapes import TASKS, tiny_finetuning, write_shapes
from tests.support import photo

MATRIX = pytest.mark.matrix
SCALES = st.sampled_from([0.1, 0.37, 0.5, 1.0, 1.5, 3.0])
CHANCES = [f"p_{name}" for name in NAMES]


def normalised(pixels):
    return (torch.tensor(np.array(pixels)).permute(2, 0, 1)[None] / 255 - 0.4) / 0.3


@given(st.integers(1, 90), st.integers(1, 90), SCALES)
def test_tiles_are_those_of_the_resized_image_and_each_pixel_has_one(height, width, scale):
    pixels = photo(height, width)
    [(rows, columns)] = working_shape(np.array([[height, width]]), scale, (16, 24)).tolist()
    across = Image.fromarray(pixels).resize((columns, height), Image.Resampling.BICUBIC)
    whole = np.asarray(across.resize((columns, rows), Image.Resampling.BICUBIC)).astype(int)
    seen, answered = [], np.zeros((height, width), int)

    def run(tiles):
        seen.extend(tiles.numpy())
        return torch.zeros(len(tiles), 2, 4, 6)

    def watch(top, left, logits):
        answered[top : top + logits.shape[1], left : left + logits.shape[2]] += 1

    tiling.segment(pixels, scale, (16, 24), run, 5, watch)
    for tile, (y, x) in zip(seen, tiling.tiles_of(pixels.shape, scale, (16, 24)), strict=True):
        assert np.abs(tile - whole[y.start : y.start + 16, x.start : x.start + 24]).max() <= 2
    assert (answered == 1).all()


@pytest.mark.parametrize("shape", [(100, 150), (150, 41), (33, 200)])
def test_tiles_that_disagree_fade_into_each_other(shape, monkeypatch):
    monkeypatch.setattr(tiling, "_LOGITS_AT_A_TIME", 100)
    tiles = tiling.tiles_of(shape, 1.0, (32, 40))
    answers = (torch.tensor([y.number, x.number]).float() for y, x in tiles)
    blended = torch.full((2, *shape), torch.nan)

    def run(batch):
        return torch.stack([next(answers) for _ in batch])[..., None, None].expand(-1, 2, 8, 10)

    def watch(top, left, logits):
        blended[:, top : top + logits.shape[1], left : left + logits.shape[2]] = logits

    tiling.segment(photo(*shape), 1.0, (32, 40), run, 3, watch)
    for axis, (own, side) in enumerate(zip(blended, (32, 40), strict=True)):
        assert own.diff(dim=1 - axis).abs().max() < 1e-5
        assert -1e-5 < own.diff(dim=axis).min() <= own.diff(dim=axis).max() < 4.001 / side
        assert (own[0, 0], own[-1, -1]) == (0, tiles[-1][axis].number)


@pytest.mark.parametrize("shape", [(40, 900), (900, 40)])
def test_a_long_image_keeps_the_logits_of_only_a_few_tiles(shape, monkeypatch):
    alive, counts = weakref.WeakValueDictionary(), []

    def fill(mask, block, *_):
        alive[len(counts)] = block[1][1]
        counts.append(len(alive))

    monkeypatch.setattr(tiling, "_fill", fill)
    tiling.segment(photo(*shape), 1.0, (32, 32), lambda tiles: tiles.permute(0, 3, 1, 2), 2)
    assert len(counts) > 70 and max(counts) == 4


@pytest.mark.parametrize("scale", [0.5, 1.2])
def test_tiles_put_each_region_where_it_is_and_hold_no_copy_of_the_image(scale):
    truth = np.random.default_rng(0).integers(3, size=(7, 9)).repeat(60, 0).repeat(60, 1)
    pixels = (np.eye(3)[truth] * 65535).astype(np.uint16)
    tracemalloc.start()
    mask = tiling.segment(pixels, scale, (32, 40), lambda tiles: tiles.permute(0, 3, 1, 2), 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (mask == truth).mean() > 0.999 and mask.dtype == np.uint8
    assert peak < pixels.nbytes / 2


@pytest.mark.parametrize(
    "values", [[[7], [0], [200]], [[7], [0], [2000]], [[0, 0, 0], [255, 0, 9], [1, 2, 3]]]
)
def test_masks_have_the_training_values_and_probabilities(values, monkeypatch):
    model, network = dense_predictor("segmentation", mask_values=values)
    pictures = write_pictures()
    Path("pictures/broken.png").write_bytes(b"no image")
    monkeypatch.setattr("solo.inference.predict._PIXELS_AT_A_TIME", 500)
    monkeypatch.setattr(tiling, "_LOGITS_AT_A_TIME", 500)
    with warnings_once() as warnings:
        assert main(["predict", model, "pictures", "--out=masks", "--probabilities"]) == 0
    assert len(warnings) == 1 and "broken.png" in warnings[0]
    assert not list(Path("masks").glob("broken*"))
    table = np.array(values).squeeze()
    for number, pixels in enumerate(pictures):
        mask, chances = np.array(Image.open(f"masks/{number}.png")), np.load(f"masks/{number}.npy")
        assert chances.shape == (*pixels.shape[:2], 3)
        np.testing.assert_allclose(chances.sum(2), 1, atol=2e-3)
        is_clear = np.diff(np.sort(chances))[..., -1] > 0
        np.testing.assert_array_equal(mask[is_clear], table[chances.argmax(2)][is_clear])
    logits = F.interpolate(network(normalised(pictures[0])), 32, mode="bilinear")[0].detach()
    assert len(logits.argmax(0).unique()) > 1
    np.testing.assert_array_equal(Image.open("masks/0.png"), table[logits.argmax(0)])
    np.testing.assert_allclose(
        np.load("masks/0.npy"), logits.softmax(0).permute(1, 2, 0), atol=1e-3
    )


def test_the_worst_images_get_no_warning_of_their_own_about_their_size():
    model, _ = dense_predictor("segmentation")
    write_pictures([(40, 40)])
    predictor = replace(open_predictor(model), trained_side=400)
    source = all_images("pictures", ReadOptions())
    with warnings_once() as warnings:
        assert list(answers_again(predictor, source, [Mistake(0, "", "")])) == [0]
        assert not warnings
        list(predictor.answers(source, "--val"))
    assert "shorter side" in warnings[0]


def test_boxes_are_in_the_upright_images_pixels(capsys):
    model, network = dense_predictor("detection")
    [pixels] = write_pictures([(60, 90)])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save("pictures/0.png", exif=exif)
    rows = read_rows(solo.predict(model, "pictures", "p.csv"))
    assert list(rows[0]) == ["path", "label", "confidence", *CORNERS, *CHANCES]
    assert f"{len(rows)} boxes: those with a confidence of 0.2 or more" in capsys.readouterr().err

    resized = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC)
    corners, chances = (values[0].detach() for values in network(normalised(resized)))
    corners = corners * torch.tensor([90, 60, 90, 60])
    expected = [
        [float(own[place]), *corners[place].tolist(), *chances[place].tolist()]
        for own in chances.T
        for place in nms(corners, own, 0.6)
        if own[place] >= 0.2
    ]
    found = numbers(rows, ["confidence", *CORNERS, *CHANCES])
    np.testing.assert_allclose(found, sorted(expected, reverse=True)[:12], atol=2e-3)
    assert all(row[f"p_{row['label'].lstrip(chr(39))}"] == row["confidence"] for row in rows)


def test_the_threshold_and_a_table_of_boxes_as_images(capsys):
    model, _ = dense_predictor("detection", threshold=0.5)
    write_pictures()
    every = read_rows(solo.predict(model, "pictures", "all.csv", min_confidence=0))
    rows = read_rows(solo.predict(model, "all.csv", "p.csv"))
    assert 0 < len(rows) < len(every)
    sure = [row for row in every if float(row["confidence"]) >= 0.5]
    np.testing.assert_allclose(numbers(rows, CORNERS), numbers(sure, CORNERS), atol=2e-3)
    assert main(["predict", model, "pictures", "--out=p.csv", "--min-confidence=1"]) == 0
    assert "6 of the 6 images have none" in capsys.readouterr().err
    assert read_rows("p.csv") == [] and "xmin" in Path("p.csv").read_text()


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_options_that_do_not_fit_the_head_are_refused(task):
    model, _ = dense_predictor(task)
    own, other = ("scale", "min_confidence")[:: 1 if task == "segmentation" else -1]
    wrong = [{"size": 64}, {"fit": "tiles"}, {"fit": "center"}, {"tile_size": 9}, {"layer": 0}]
    for option in [*wrong, {other: 0.5}, {own: -1}, {own: float("nan")}, {own: 65}]:
        with pytest.raises(ConfigError, match=next(iter(option)).replace("_", "-")):
            solo.predict(model, "pictures", "p.csv", **option)


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_answers_that_are_not_finite_are_refused(task):
    model, _ = dense_predictor(task)
    write_pictures([(8, 8)])
    out = "p.csv" if task == "detection" else "masks"
    with pytest.raises(solo.ConfigError, match="--out must"):
        solo.predict(model, "pictures", "masks" if task == "detection" else "p.csv")
    tensors = safetensors.torch.load_file("run/head.safetensors")
    tensors = {name: tensor.sign() * 1e38 for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, "run/head.safetensors")
    with pytest.raises(DataError, match=r"not finite .* for \S*0\.png"):
        solo.predict(model, "pictures", out)
    tensors = {name: tensor * torch.nan for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, "run/head.safetensors")
    with pytest.raises(DataError, match=r"head\.safetensors holds NaN"):
        solo.predict(model, "pictures", out)
    assert not Path(out).exists()


@pytest.mark.parametrize(
    "task", [task if task == "segmentation" else pytest.param(task, marks=MATRIX) for task in TASKS]
)
def test_a_runs_answers_are_those_of_its_validation_and_never_stale(task, monkeypatch, capsys):
    root = write_shapes("shapes", task)
    validated = {}

    def step(self, batch, *_, step=FineTuner.validation_step):
        answers = self.objective.answers(self, batch)
        validated.update(zip(batch.indexes.tolist(), answers, strict=False))
        step(self, batch)

    monkeypatch.setattr(FineTuner, "validation_step", step)
    changes = {"method_kwargs": {"scale": 1.3}} if task == "segmentation" else {}
    solo.finetune(tiny_finetuning(root, run_dir="run", precision="32-true", **changes))
    source = all_images(root / "val", ReadOptions().with_label_type("none"))
    answers = dict(open_predictor("run").answers(source, "val"))
    assert answers.keys() == validated.keys() == set(range(7))
    torch.testing.assert_close(answers, validated, atol=1e-4, rtol=1e-4, check_dtype=False)

    if task == "segmentation":
        write_pictures([(120, 130)] * 2)
        with warnings_once() as warnings:
            solo.predict("run", root / "val", "masks")
            solo.predict("run", "pictures", "masks", scale=1.3)
            assert not warnings
            solo.predict("run", "pictures", "masks")
        assert "--scale 0.433" in warnings[0]
        assert main(["export", "run", "--out=timm"]) == 2
        assert "run/backbone" in capsys.readouterr().err
    assert "backbone alone" in str(solo.export("run/last.ckpt", "state_dict", "weights.pt"))
    with pytest.raises(DataError, match=r"has no head .* `solo finetune`"):
        open_predictor("run/last.ckpt")
    for gone in ("summary.json", "run.json", "predictor.json"):  # the first, to make it longer
        Path("run", gone).unlink()
        for command in (open_predictor, lambda run: solo.export(run, "onnx", "model.onnx")):
            with pytest.raises(DataError, match="has not finished"):
                command("run")


def both_tasks(out, images="pictures", **options):
    masks = solo.predict("masks", images, f"{out}/masks", probabilities=True, **options)
    boxes = solo.predict("boxes", images, f"{out}/p.csv", batch_size=2, **options)
    files = {
        name: storage.read_range(masks / name, 0, 1 << 20) for name in storage.glob("[0-9]*", masks)
    }
    assert len(files) == 12
    return files, storage.read_text(boxes).replace(f"{images}/", "").replace(f"{Path.cwd()}/", "")


@pytest.fixture
def on_one_cpu():
    dense_predictor("segmentation", "masks", scale=0.7)
    dense_predictor("detection", "boxes")
    write_pictures()
    Path("pictures/4b.png").write_bytes(b"no image")
    return both_tasks("one", device="cpu")


@MATRIX
def test_two_processes_give_the_same_files(on_one_cpu):
    with warnings_once() as warnings:
        assert on_helpers(2, lambda: both_tasks("two", device="cpu")) == on_one_cpu
    assert len(warnings) == 1 and "4b.png" in warnings[0]


@MATRIX
def test_images_and_answers_in_a_bucket(on_one_cpu, bucket):
    for path in Path("pictures").iterdir():
        storage.write_bytes(storage.as_path(f"{bucket}/{path}"), path.read_bytes())
    shutil.rmtree("pictures")
    assert both_tasks(f"{bucket}/out", f"{bucket}/pictures", device="cpu") == on_one_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=MATRIX)])
def test_on_a_gpu(on_one_cpu, precision):
    both_tasks("gpu", device="cuda", workers=0, precision=precision)
    chances = (np.load(f"{out}/masks/1.npy") for out in ("one", "gpu"))
    np.testing.assert_allclose(*chances, atol=0.05)
    best = (numbers(read_rows(f"{out}/p.csv"), ["confidence"]).max() for out in ("one", "gpu"))
    np.testing.assert_allclose(*best, atol=0.05)
