"""A pack reads back as the collection that it was made from."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

import solo
from solo.data import pretrain_batches
from solo.data.regions import regions_of
from solo.data.sources.targets import Masks
from tests.data.scenes import lay_out, opened, save, scene, splits_of
from tests.support import tiny

CELLS = {
    "classes": st.sampled_from(["", "ant", "+ve", "red apple", "é", "10", "9"]),
    "multilabel": st.sampled_from(["", "a", "a|b", "c|b"]),
    "numbers": st.sampled_from(["", "0.5", "-3.25", "1e6"]),
    "masks": st.sampled_from(["", *(f"m/{n}.png" for n in range(4))]),
}


def meaning(source):
    targets = source.targets
    found = {
        "images": [source.stored(index) for index in range(len(source))],
        "classes": (source.classes, source.labels.tolist()),
        "groups": source.group_numbers().tolist(),
        "splits": splits_of(source),
    }
    if isinstance(targets, Masks):
        masks = {n: targets.read(n).tobytes() for n in np.flatnonzero(targets.known).tolist()}
        return found | {"masks": masks, "values": targets.stated_values}
    return found | {"targets": targets and (targets.kind, targets.names, str(targets.values))}


@st.composite
def tables(draw):
    kind = draw(st.sampled_from(sorted(CELLS)))
    splits = st.sampled_from(["train", "val", "test", ""])
    row = st.tuples(CELLS[kind], st.sampled_from(["", "p", "q"]), splits)
    first = draw(CELLS[kind].filter(bool))
    return kind, [(first, "p", "train"), (first, "q", "val"), *draw(st.lists(row, max_size=5))]


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    max_examples=20,
    phases=[Phase.generate],  # shrinking would pack for minutes
)
@given(tables(), st.integers(1, 4))
def test_any_collection_reads_back(table, shard_size):
    kind, rows = table
    shutil.rmtree("pack", ignore_errors=True)
    for n in range(7):
        for folder, content in zip("im", scene(n, 8), strict=True):
            save(f"{folder}/{n}.png", content)
    with open("t.csv", "w", newline="") as file:
        header = ["path", "mask" if kind == "masks" else "label", "patient", "split"]
        csv.writer(file).writerows(
            [header, *((f"i/{n}.png", *rest) for n, rest in enumerate(rows))]
        )
    options = {"mask_values": "1-2=disc"} if kind == "masks" else {"label_type": kind}
    options["group_column"] = "patient"
    solo.pack("t.csv", "pack", shard_size=shard_size, workers=1, **options)
    assert meaning(opened("pack")) == meaning(opened("t.csv", **options))


def test_detcon_finds_the_masks_in_a_pack_and_so_does_webdataset():
    lay_out("{s}/c{s}/{n}.png", "{s}/c{s}/{n}_mask.png")
    solo.pack("set", "pack", shard_size=4)
    regions = []
    for path in ("set", "pack"):
        data = {"train_path": path, "num_classes": None}
        config = tiny(None, "detcon", data=data, optimizer={"global_batch_size": 4})
        regions.append(next(pretrain_batches(config)).geometry.regions)
    assert regions[0].max() == 2 and torch.equal(*regions)
    assert meaning(opened("pack/*.tar"))["masks"] == meaning(opened("set"))["masks"]


def test_packing_again_takes_changed_masks_and_adds_them_to_an_older_pack():
    lay_out("images/{n}.png", "masks/{n}.png")
    solo.pack("set", "pack")
    for path in Path("pack").glob(".solo*"):  # as a pack without masks was written
        path.unlink()
    for path in Path("pack").glob("*.json"):
        stored = json.loads(path.read_text()) | {"format_version": 1}
        stored = {k: v for k, v in stored.items() if k not in ("masks", "mask_values", "digest")}
        path.write_text(json.dumps(stored))
    assert opened("pack").targets is None
    solo.pack("set", "pack")
    save("set/masks/003.png", scene(50)[1])
    solo.pack("set", "pack")
    assert np.array_equal(opened("pack").targets.read(3), scene(50)[1])


@pytest.mark.parametrize("form", ["grey", "palette", "colour", "tagged"])
def test_a_shrunk_mask_keeps_its_values(form):
    pixels, classes = scene(0, 16)
    large = classes.repeat(3, 0).repeat(3, 1)
    mask = {
        "colour": np.array([(0, 0, 0), (9, 0, 0), (0, 200, 0)], np.uint8)[large],
        "tagged": np.array([0, 1, -77], np.float32)[large],
    }.get(form, 50 * large)
    mask = Image.fromarray(mask)
    if form == "palette":
        mask.putpalette(bytes(range(256)) * 3)
    save("set/images/0.png", pixels.repeat(3, 0).repeat(3, 1))
    save(f"set/masks/0.{'tif' if form == 'tagged' else 'png'}", mask, tiffinfo={42113: "-77"})
    before, after = (opened(p).targets.open(0) for p in ("set", solo.pack("set", "pack", size=16)))
    assert np.array_equal(after.values, before.values[::3, ::3])
    assert np.array_equal(after.palette, before.palette) and after.nodata == before.nodata


def test_regions_follow_the_values_meaning():
    pixels, classes = scene(0, 64)
    save("set/images/0.png", pixels)
    save("set/masks/0.jpg", np.uint8(255) * (classes > 0))
    assert regions_of(opened("set"), np.arange(1)).max() == 1
    Path("set/masks/0.jpg").unlink()
    save("set/masks/0.png", classes)
    assert regions_of(opened("set"), np.arange(1)).max() == 2
    assert regions_of(opened("set", mask_values="1-2=disc"), np.arange(1)).max() == 1


def test_a_pack_refuses_another_reading_than_its_own():
    lay_out("images/{n}.png", "masks_a/{n}.png", "masks_b/{n}.png")
    solo.pack("set", "pack", masks="masks_a/")
    assert np.array_equal(opened("pack", masks="masks_a/").targets.read(0), scene(0)[1])
    with pytest.raises(solo.ConfigError, match=r"not packed with this data\.masks"):
        opened("pack", masks="masks_b/")
