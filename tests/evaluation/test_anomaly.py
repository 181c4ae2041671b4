"""`solo evaluate --task anomaly`, and `predict` and `export` with its predictor."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import solo
from solo.data.guard import Guard
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, DataError, SoloError
from solo.evaluation.anomaly.images import open_anomaly_images
from solo.inference import anomaly
from solo.inference.features import Extractor
from tests.support import photo, saved_backbone

VIT = {"patch_size": 4, "embed_dim": 12, "depth": 4}


def part(seed, kind="good"):
    """A greyish surface of one of several shapes, and the mask of its defect."""
    pixels = 100 + photo(40 + 8 * (seed % 3), 48, seed) // 5
    mask = np.zeros(pixels.shape[:2], np.uint8)
    if kind != "good":
        top, left = np.random.default_rng(seed).integers(4, 26, 2)
        mask[top : top + 9, left : left + 9] = 255
        pixels[mask > 0] = (255, 0, 0) if kind == "stain" else (0, 0, 0)
    return pixels, mask


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.fixture(scope="module")
def mvtec(tmp_path_factory):
    root = tmp_path_factory.mktemp("anomaly") / "bottle"
    for number in range(40):
        save(root / f"train/good/{number:03}.png", part(number)[0])
    for start, kind in ((100, "good"), (200, "stain"), (300, "hole")):
        for number in range(8):
            pixels, mask = part(start + number, kind)
            save(root / f"test/{kind}/{number:03}.png", pixels)
            if kind != "good" and (kind, number) != ("hole", 7):
                save(root / f"ground_truth/{kind}/{number:03}_mask.png", mask)
    return root


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    cnn = saved_backbone(folder / "cnn", "small_cnn", 32)
    return cnn, saved_backbone(folder / "vit", "vit_tiny", 32, **VIT)


def evaluate(model, train, val=None, **options):
    usual = {"task": "anomaly", "workers": 0, "bank_size": 256, "device": "cpu"}
    return solo.evaluate(model, train, val, **usual | options)


@pytest.fixture(scope="module")
def compared(mvtec, models):
    return evaluate(list(models), mvtec, mvtec, out=mvtec.parent / "out")


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def predicted(folder, images, out, **options):
    return table(solo.predict(folder, images, out, **{"workers": 0, "device": "cpu"} | options))


def opened(train, val=None, good=(), false_alarms=None, **reading):
    guard = Guard(by_pixels=True)
    given = train, val, ReadOptions(**reading), good, false_alarms, 0.1, {}, guard
    return open_anomaly_images(*given), " ".join(guard.warnings)


def names(side):
    return [Path(side.source.name(index)) for index in range(len(side.source))]


def test_mvtecs_layout_gives_scores_that_predict_repeats(compared, mvtec, models, tmp_path):
    results = json.loads((compared.folder / "results.json").read_text())
    assert (results["task"], results["metric"]) == ("anomaly", "AUROC")
    assert [each["model"] for each in results["results"]] == [*models, "untrained", "pixels"]
    assert len(results["differences"]) == 5 and results["images_without_mask"] == 1
    assert (results["held_out_images"], results["stated_false_alarms"]) == (19, 0.05)
    rows = predicted(compared.folder / "best", mvtec / "test", tmp_path / "new.csv")
    assert list(rows[0])[:3] == ["path", "label", "score"]
    kinds = np.array([Path(row["path"]).parent.name for row in rows])
    scores = np.array([float(row["score"]) for row in rows])
    is_flagged = np.array([row["label"] == "defective" for row in rows])
    assert np.array_equal(is_flagged, scores > results["threshold"])
    score = compared.score(compared.best)
    assert score.value == pytest.approx(roc_auc_score(kinds != "good", scores))
    assert score.low < 0.95 < score.value <= score.high <= 1
    own = results["decisions"][compared.best]
    assert (
        own["bank_size"] == 256
        and own["false_alarms"]["flagged"] == is_flagged[kinds == "good"].sum()
    )
    assert {kind: each["flagged"] for kind, each in own["kinds"].items()} == {
        kind: is_flagged[kinds == kind].sum() for kind in ("hole", "stain")
    }
    stain = rows[list(kinds).index("stain")]
    levels = np.asarray(Image.open(tmp_path / stain["heat_map"]))
    mask = part(200, "stain")[1] > 0
    assert levels.shape == mask.shape and np.median(levels[mask]) > 128 > np.median(levels[~mask])


def test_both_aurocs_equal_scikit_learns_where_defects_are_faint(mvtec, models, tmp_path):
    truths = {}
    for number in range(12):
        pixels, mask = part(500 + number)[0], part(500 + number, "hole")[1] * (number % 2)
        truths[f"{number}.png"] = mask > 0
        save(tmp_path / f"val/images/{number}.png", pixels + 8 * (mask > 0)[..., None].astype("u1"))
        save(tmp_path / f"val/masks/{number}.png", mask)
    found = evaluate(models[0], mvtec / "train/good", tmp_path / "val", out=tmp_path / "out")
    extractor = Extractor(tmp_path / "out/best", workers=0, device="cpu")
    network, grid, _ = anomaly.read_anomaly_predictor(
        tmp_path / "out/best", extractor.net, extractor.spec
    )
    images = opened(mvtec / "train/good", tmp_path / "val")[0].val
    _, patches = anomaly.running(extractor, network).table(images.source, "")
    masks = [truths[path.name] for path in names(images)]
    maps = [
        np.asarray(Image.fromarray(row.view(grid).numpy()).resize(mask.shape[::-1], Image.BILINEAR))
        for row, mask in zip(patches, masks, strict=True)
    ]
    of_pixels = roc_auc_score(*(np.concatenate([*map(np.ravel, each)]) for each in (masks, maps)))
    scores = [float(row["score"]) for row in table(tmp_path / "out/scores.csv")]
    of_images = roc_auc_score([mask.any() for mask in masks], scores)
    ours = [interval.value for interval in found.results[0].scores.values()]
    assert ours == pytest.approx([of_images, of_pixels], abs=1e-4) and max(ours) < 1


def test_the_report_names_each_kind_and_no_absolute_path(compared, mvtec):
    page = (compared.folder / "report.html").read_text()
    assert all(word in page for word in ("stain", "hole", "data:image/jpeg", "no mask"))
    assert str(mvtec.parents[1]) not in page
    assert "Good (false alarms)" in str(compared)


def assert_onnx_equals_predict(best, tmp_path):
    solo.export(best, "onnx", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = [part(7000)[0], part(7001, "stain")[0], np.tile(part(7002, "hole")[0], (2, 5, 1))]
    for number, pixels in enumerate(images):
        save(tmp_path / f"new/{number}.png", pixels)
    rows = predicted(best, tmp_path / "new", tmp_path / "new.csv")
    for row, pixels in zip(rows, images, strict=True):
        score, flag, heat = session.run(["score", "is_defective", "heat_map"], {"image": pixels})
        assert score[0] == pytest.approx(float(row["score"]), rel=0.02)
        assert flag[0] == (row["label"] == "defective")
        assert np.abs(255 * heat - np.asarray(Image.open(tmp_path / row["heat_map"]))).mean() < 1


def test_only_good_images_give_a_predictor_and_its_onnx(mvtec, models, tmp_path):
    found = evaluate(models[0], mvtec / "train/good", out=tmp_path / "out")
    assert not found.results and "only good images" in str(found)
    assert_onnx_equals_predict(tmp_path / "out", tmp_path)  # which stands for its best/
    with pytest.raises(ConfigError, match="--val"):
        evaluate(list(models), mvtec / "train/good", out=tmp_path / "two")


@pytest.mark.matrix
def test_a_vits_layers_and_its_onnx(mvtec, models, tmp_path):
    for layer in (-1, 0, None):
        found = evaluate(models[1], mvtec / "train/good", out=tmp_path / "out", layer=layer)
        assert found.decisions[models[1]].layers == [2 if layer is None else layer]
    assert_onnx_equals_predict(tmp_path / "out/best", tmp_path)


def test_the_threshold_is_the_highest_score_of_nineteen_images_outside_the_bank(
    compared, mvtec, tmp_path
):
    images, _ = opened(mvtec, mvtec)
    assert not set(names(images.bank)) & set(names(images.held_out))
    rows = predicted(compared.folder / "best", names(images.held_out), tmp_path / "held.csv")
    highest = max(float(row["score"]) for row in rows)
    assert compared.decisions[compared.best].threshold == pytest.approx(highest, abs=1e-5)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """No split, a JPEG beside its mask, and two exposures of each tile."""
    root = tmp_path_factory.mktemp("tiles")
    for tile in range(68):
        pixels, mask = part(tile, "good" if tile < 60 else "hole")
        folder = root / ("MT_Free" if tile < 60 else "MT_Hole") / "Imgs"
        for exposure, gain in enumerate((1, 1.4)):
            save(folder / f"exp{exposure}_{tile}.jpg", (gain * pixels).astype("u1"), quality=95)
            save(folder / f"exp{exposure}_{tile}.png", mask)
    return root


def tiles_of(side):
    return {path.stem.split("_")[1] for path in names(side)}


@pytest.mark.parametrize("is_given_twice", [False, True])
def test_a_collection_without_a_split_keeps_exposures_together(tiles, is_given_twice):
    images, _ = opened(tiles, tiles if is_given_twice else None, ["MT_Free"])
    each = [tiles_of(side) for side in (images.bank, images.held_out, images.val)]
    assert [*map(len, each)] == [23, 19, 26] and len(set().union(*each)) == 68
    assert images.val.truth.is_defective.sum() == 16 and images.val.part_count == 26
    with pytest.raises(ConfigError, match="--good-label"):
        opened(tiles, tiles)


def test_copies_and_near_duplicates_of_validation_images_are_left_out(mvtec, tmp_path):
    shutil.copytree(mvtec / "train/good", tmp_path / "good")
    shutil.copy(mvtec / "test/stain/000.png", tmp_path / "good/copy.png")
    save(tmp_path / "good/darker.png", (0.7 * part(100)[0]).astype("u1"))
    (tmp_path / "good/broken.png").write_bytes(b"nothing")
    images, warnings = opened(tmp_path / "good", mvtec / "test")
    used = {path.stem for path in names(images.bank) + names(images.held_out)}
    assert used == {f"{number:03}" for number in range(40)} and images.skipped["--train"] == 1
    assert "near-duplicate" in warnings and "also in --train" in warnings
    assert images.val.source.targets.known.sum() == 15  # ground_truth/ lies beside test/
    images, warnings = opened(tmp_path / "good", mvtec / "test", group_column="none")
    assert "darker" in {path.stem for path in names(images.bank) + names(images.held_out)}
    with pytest.raises(DataError, match="also in --train"):
        opened(mvtec / "test/good", mvtec / "test")


def test_visas_table_with_groups_and_defects_among_the_training_rows(mvtec, tmp_path):
    rows = [["object", "split", "label", "image", "mask", "lot"]]
    for number, path in enumerate(sorted(mvtec.glob("t*/*/*.png"))):
        split, kind = path.parts[-3:-1]
        mask = mvtec / f"ground_truth/{kind}/{path.stem}_mask.png"
        label = "normal" if kind == "good" else "anomaly"
        split = "train" if (kind, path.stem) == ("stain", "000") else split
        lot = f"t{number // 4}" if path.parts[-3] == "train" else f"v{number}"
        rows.append(["bottle", split, label, path, mask if mask.exists() else "", lot])
    with open(tmp_path / "1cls.csv", "w") as file:
        csv.writer(file).writerows(rows)
    images, warnings = opened(tmp_path / "1cls.csv", group_column="lot")
    assert not set(images.bank.source.groups) & set(images.held_out.source.groups)
    assert len(images.val.source) == 23 and images.val.source.targets.known.sum() >= 14
    assert "Only the 40 good images" in " ".join(images.notes)
    assert images.false_alarms == 1 / 6 and "too few" in warnings
    with pytest.raises(ConfigError, match=r"--false-alarms to 0\.167"):
        opened(tmp_path / "1cls.csv", false_alarms=0.05, group_column="lot")


def test_masks_alone_say_which_images_are_good(mvtec, tmp_path):
    for number in range(8):
        pixels, mask = part(600 + number, "hole" if number < 3 else "good")
        save(tmp_path / f"images/{number}.png", pixels)
        if number < 3:
            save(tmp_path / f"masks/{number}.png", mask)
    good = mvtec / "train/good"
    assert opened(good, tmp_path)[0].val.truth.is_defective.sum() == 3
    save(tmp_path / "masks/7.png", mask)  # so a good image would have an empty mask
    with pytest.raises(ConfigError, match="--empty-labels"):
        opened(good, tmp_path)
    assert len(opened(good, tmp_path, empty_labels="unknown")[0].val.source) == 4
    for path in tmp_path.glob("masks/*"):
        save(path, 255 - np.asarray(Image.open(path)))
    truth = opened(good, tmp_path, empty_labels="unknown", mask_values="255=good,0=hole")[
        0
    ].val.truth
    assert truth.is_defective.tolist() == [True, True, True, False]


@pytest.mark.matrix
def test_long_16_bit_images_keep_their_shape_and_scale(models, tmp_path):
    def strip(seed, kind="good"):
        return np.tile(part(3 * seed, kind)[0][..., 0], (1, 2))[:, :90].astype(np.uint16) * 16

    for number in range(12):
        save(tmp_path / f"good/{number}.png", strip(number))
    found = evaluate(models[0], tmp_path / "good", out=tmp_path / "out", value_range=(0, 4080))
    assert found.inputs[models[0]]["input_width"] == 72
    save(tmp_path / "new/a.png", strip(50, "hole"))
    [row] = predicted(tmp_path / "out", tmp_path / "new", tmp_path / "new.csv")
    session = onnxruntime.InferenceSession(
        solo.export(tmp_path / "out/best", "onnx", tmp_path / "a.onnx").path
    )
    given = {"image_uint16": np.dstack([strip(50, "hole")] * 3)}
    score, heat = session.run(["score", "heat_map"], given)
    assert score[0] == pytest.approx(float(row["score"]), rel=0.02)
    assert row["label"] == "defective" and heat.shape == (40, 90)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_alarms": 5}, "--false-alarms"),
        ({"bank_size": 0}, "--bank-size"),
        ({"fit": "center"}, "whole image"),
        ({"layer": 99}, "--layer"),
        ({"shots": 5}, "--shots"),
        ({"good_label": "stain,hole"}, "--good-label"),
    ],
)
def test_mistakes_are_named(mvtec, models, options, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(models[0], mvtec, mvtec, **options)


def test_what_a_stored_predictor_refuses(compared, mvtec, tmp_path):
    best = Path(shutil.copytree(compared.folder / "best", tmp_path / "best"))
    with pytest.raises(ConfigError, match="--size"):
        solo.predict(best, mvtec / "test", tmp_path / "a.csv", size=64)
    with pytest.raises(ConfigError, match="outside that folder"):
        solo.predict(best, mvtec / "test", mvtec / "test/a.csv")
    with pytest.raises(ConfigError, match="--format onnx"):
        solo.export(best, "state_dict", tmp_path / "a.pt")
    assert solo.load_backbone(best)(torch.zeros(1, 3, 32, 32)).dim() == 2
    description = json.loads((best / "anomaly.json").read_text())
    for change, message in (({"format_version": 2}, "Upgrade"), ({"layers": [0, 0, 0]}, "bank")):
        (best / "anomaly.json").write_text(json.dumps(description | change))
        with pytest.raises(SoloError, match=message):
            solo.predict(best, mvtec / "test", tmp_path / "a.csv")
    assert not list(tmp_path.glob("a*"))


@pytest.mark.gpu
def test_on_a_gpu(compared, mvtec, tmp_path):
    found = evaluate(compared.best, mvtec, mvtec, out=tmp_path / "out", device="cuda")
    assert found.score(found.best).value > 0.95
    ours, theirs = (
        [
            float(r["score"])
            for r in predicted(tmp_path / "out", mvtec / "test", tmp_path / "a.csv", device=d)
        ]
        for d in ("cuda", "cpu")
    )
    assert ours == pytest.approx(theirs, rel=0.05)


@pytest.mark.matrix
def test_two_processes_in_a_bucket_give_the_same(mvtec, models, bucket, tmp_path):
    alone = evaluate(models[0], mvtec, mvtec, out=tmp_path / "out")
    bucket.put_folder(mvtec, "bottle")
    both = evaluate(models[0], f"{bucket}/bottle", out=f"{bucket}/out", devices=2)
    assert (both.results, both.decisions) == (alone.results, alone.decisions)
    assert (
        bucket.get("out/best/bank.safetensors")
        == (tmp_path / "out/best/bank.safetensors").read_bytes()
    )
    solo.predict(f"{bucket}/out", f"{bucket}/bottle/test", f"{bucket}/new.csv", workers=0)
    assert {"new.csv", "new_heatmaps/stain_000.png"} <= set(bucket.keys())
