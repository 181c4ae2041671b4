"""Lists, archives, packs and Datasets must give what the folder of the same images gives."""

import csv
import io
import json
import os
import shutil
import tarfile
import unicodedata
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import solo
from solo import DataError
from solo.cli import main
from solo.curation import pack_shard
from solo.data.sources.locate import open_images
from tests.data.test_sources import opened, put
from tests.support import assert_same_run, make_folders, on_ranks, photo, tiny
from tests.train.test_resume import stop_after

NAMES = ["ant/a 1.png", "ant/é,;.png", "bee/猫.png", "bee/x/y.png"]


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(NAMES):
        (tmp_path / "pics" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo(8, 9, seed)).save(tmp_path / "pics" / name)
    return Path("pics")


def contents(paths):
    source = open_images(paths, "IMAGES")
    return sorted(
        (source.classes[source.label(i)] if source.labelled else "", source.read(i).tobytes())
        for i in range(len(source))
    )


def table(rows, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(rows)
    return out.getvalue()


ROWS = [(f"pics/{name}", name[:3]) for name in NAMES]


@pytest.mark.parametrize(
    "content",
    [
        table(ROWS).encode(),
        table(
            [("My images",), (), ("Path", "Label"), *ROWS[:2], ("", ""), *ROWS[2:], ()], ";"
        ).encode("utf-8-sig"),
        table(
            [("id", "class", "file", "size"), *((i, c, p, 9) for i, (p, c) in enumerate(ROWS))],
            "\t",
        ).encode("utf-16"),
        ("sep=;\n" + table([(p.replace("/", "\\"), f" {c} ") for p, c in ROWS], ";")).encode(),
        "".join(f"{p} {c}\n" for p, c in ROWS).encode(),
    ],
    ids=range(5),
)
def test_lists_as_they_are_saved(folder, content):
    Path("list.csv").write_bytes(content)
    assert contents("list.csv") == contents(folder)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.sampled_from(NAMES),
            # Only one name has a separator, or the cells might be lists of labels.
            st.text('ab"é', min_size=1, max_size=4) | st.just('a, "b"; é'),
        ),
        min_size=1,
        unique_by=lambda row: row[0],
    ),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_any_table_reads_back(folder, rows, delimiter, header):
    Path("pics/list.csv").write_text(
        table([("path", "label")] * header + rows, delimiter), newline=""
    )
    source = open_images("pics/list.csv", "IMAGES")
    found = [
        (os.path.relpath(source.name(i), "pics"), source.classes[source.label(i)])
        for i in range(len(source))
    ]
    assert found == rows


def test_a_list_of_paths_alone(folder):
    Path("list.txt").write_text("\r\n".join(str((folder / name).absolute()) for name in NAMES))
    assert contents("list.txt") == sorted(("", pixels) for _, pixels in contents(folder))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"nothing.png\n", "names no image that exists"),
        (b"pics/bee/x/y.png,a\nTotal,1\n", "line 2: 'Total'"),
        (b"pics/bee/x/y.png\n\xe9.png", "line 2: not UTF-8"),
    ],
)
def test_an_unclear_list_is_explained(folder, content, message):
    Path("list.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        open_images("list.csv", "IMAGES")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_of_a_folder(folder, kind):
    put(folder, "__MACOSX/ant/._a.png")
    path = shutil.make_archive("all", kind, ".", "pics")
    assert contents(path) == contents(folder)
    os.truncate(path, os.path.getsize(path) // 3)
    with pytest.raises(DataError, match=f"all.{kind}"):
        open_images(path, "IMAGES")


def test_a_damaged_member_of_a_zip_is_noticed(folder):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.bmp", b"BM" + b"pixels" * 9)
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"pixels", b"pixelz", 1))
    with pytest.raises(DataError, match="checksum"):
        contents("a.zip")


@pytest.mark.parametrize("pattern", ["shards", "shards/*.tar", "shards/s-{00..01}.tar"])
def test_webdataset_shards(folder, pattern):
    os.mkdir("shards")
    for shard in (0, 1):
        with tarfile.open(f"shards/s-0{shard}.tar", "w") as archive:
            for i in (2 * shard, 2 * shard + 1):
                Path("label").write_text(f"{NAMES[i][:3]}\n")
                archive.add("label", f"{i}.cls")
                archive.add(folder / NAMES[i], f"{i}.input.png")
    assert contents(pattern) == contents(folder)


def test_solo_learns_hdf5(folder):
    with pytest.importorskip("h5py").File("a.h5", "w") as file:
        for i, name in enumerate(NAMES):
            file[f"{name[:3]}/{i}.png"] = np.fromfile(folder / name, np.uint8)
    assert contents("a.h5") == contents(folder)
    config = {
        "data": {"train_path": "a.h5", "format": "h5", "num_workers": 1},
        "optimizer": {"batch_size": 4},
    }
    assert next(solo.data.pretrain_batches(config)).targets.sum() == 2


def test_parquet_is_read_as_its_pack_is(folder):
    import pyarrow as pa
    import pyarrow.parquet

    cells = [{"bytes": (folder / name).read_bytes(), "path": name} for name in NAMES]
    info = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["bee", "ant"]}}}})}
    pyarrow.parquet.write_table(
        pa.table({"image": cells, "label": [1, 1, 0, 0]}, metadata=info),
        "a.parquet",
        row_group_size=3,
    )
    assert main(["pack", "a.parquet", "--out", "packed", "--shard-size", "2"]) == 0
    assert contents("a.parquet") == contents(folder)
    assert contents("packed") == contents(folder)


def test_several_roots(folder):
    shutil.copytree("pics/bee", "more/bee")
    shutil.move("pics/ant", "more/ant")
    cfg = solo.load_config(None, ["data.train_path=[pics, more]"])
    assert opened(train_path=cfg.data.train_path).train.labels.tolist() == [1, 1, 0, 0, 1, 1]


def test_links_litter_and_names(tmp_path):
    accented = unicodedata.normalize("NFD", "café")
    put(
        tmp_path,
        f"train/{accented}/a.png",
        "train/b/IM0001",
        "train/loose.png",
        "train/b/Thumbs.db",
        "far/a.png",
    )
    os.makedirs("val/café")
    Image.fromarray(photo(8, 9, 1)).save("val/café/a.png")
    for name, target in {"b/up": "../..", "b/self": "self", "c": "../far", "b/again": "."}.items():
        os.symlink(target, f"train/{name}")
    dataset = opened(train_path="train", val_path="val")
    assert (dataset.train.classes, dataset.train.labels.tolist()) == (
        ["b", "c", "café"],
        [0, 1, 2, -1],
    )
    assert dataset.val.labels.tolist() == [2]


def test_a_folder_of_splits_is_not_taken_for_classes(images):
    dataset = opened(train_path=images)
    assert (len(dataset.train), len(dataset.val)) == (130, 11)
    assert dataset.train.classes == ["ant", "bee", "cat"]
    assert len(opened(train_path=images, no_labels=True).train) == 130


def test_val_fraction(images):
    dataset = opened(train_path=images / "train", val_fraction=0.2)
    assert np.bincount(dataset.val.labels).tolist() == [9, 9, 9]
    assert sorted([*dataset.train.indexes, *dataset.val.indexes]) == list(range(130))


def test_a_pack_trains_as_its_folder_does_and_is_webdataset(images):
    solo.pack(images / "train", "packed", shard_size=50, workers=2)
    with tarfile.open("packed/shard-000002.tar") as archive:
        assert archive.getnames()[:3] == ["000000100.png", "000000100.cls", "000000100.json"]
        assert archive.extractfile("000000100.cls").read() == b"2"
    config = tiny(images, data={"train_path": "packed", "num_workers": 1})
    stop_after(3, config)
    assert_same_run(solo.pretrain(config), solo.pretrain(tiny(images)), 0)


def test_an_interrupted_pack_is_refused_and_then_finished(folder):
    encode = pack_shard.image_file
    failing = mock.patch.object(
        pack_shard, "image_file", lambda s, i, size: encode(s, i, size) if i < 3 else 1 / 0
    )
    with failing, pytest.raises(ZeroDivisionError):
        solo.pack(folder, "packed", shard_size=2, workers=1)
    with pytest.raises(DataError, match="to finish it"):
        contents("packed")
    first = Path("packed/shard-000000.tar").stat().st_mtime_ns
    assert contents(solo.pack(folder, "packed", shard_size=2)) == contents(folder)
    assert Path("packed/shard-000000.tar").stat().st_mtime_ns == first
    for out in ("packed", "pics"):
        with pytest.raises(solo.SoloError, match="another --out"):
            solo.pack(folder, out)


def test_packing_shrinks_and_keeps_the_depth():
    os.mkdir("in")
    Image.fromarray(photo(40, 80)).save("in/a.jpg")
    np.save("in/b.npy", np.full((60, 30, 5), 40001, np.uint16))
    Path("in/c.png").touch()
    source = open_images(solo.pack("in", "out", size=20), "")
    assert len(source) == 2 and source.read(0).shape == (20, 40, 3)
    assert np.array_equal(source.read(1), np.full((40, 20, 5), 40001))
    assert "c.png" in Path("out/skipped_images.csv").read_text()


@pytest.mark.parametrize("transform", [None, np.asarray, torchvision.transforms.PILToTensor()])
def test_a_torch_dataset_trains_as_its_folder_does(images, transform):
    train, val = (
        torchvision.datasets.ImageFolder(images / split, transform) for split in ("train", "val")
    )
    config = tiny(images, data={"train_path": None, "val_path": None})
    assert_same_run(
        solo.pretrain(config, dataset=train, val_dataset=val), solo.pretrain(tiny(images)), 0
    )


def test_a_dataset_that_augments_is_refused(images):
    torch.manual_seed(0)
    random = torchvision.datasets.ImageFolder(
        images / "train", torchvision.transforms.RandomCrop(8)
    )
    with pytest.raises(DataError, match="random transform"):
        solo.data.pretrain_batches({}, dataset=random)


@pytest.fixture
def damaged(tmp_path):
    root = make_folders(tmp_path / "data")
    (root / "train/ant/000.png").write_bytes(b"")
    os.truncate(root / "train/bee/001.png", 200)
    Image.fromarray(photo(64, 64)).save(root / "train/cat/002.png", "JPEG")
    os.truncate(root / "train/cat/002.png", 900)
    (root / "val/ant/000.png").write_text("<html>")
    return root


@pytest.mark.matrix
def test_unreadable_images_are_replaced_alike_and_listed(damaged):
    config = tiny(damaged, max_steps=8, log_every_n_steps=4)
    stop_after(5, config)
    one = solo.pretrain(config)
    two = on_ranks(2, solo.pretrain, config, [f"run_dir={damaged}/two", "data.num_workers=1"])
    assert_same_run(one, two)
    for run in (one, two):
        summary = json.loads((run / "summary.json").read_text())
        assert summary["skipped_images"] == 4 and summary["val_acc1"] % 10 == 0
        assert (run / "skipped_images.csv").read_text().count("00") >= 4
    with pytest.raises(DataError, match=r"data\.max_skipped"):
        solo.pretrain(config, ["data.max_skipped=0.01", "seed=1"])


def test_check(damaged, capsys):
    shutil.copy(damaged / "train/ant/003.png", damaged / "train/ant/twin.png")
    Image.open(damaged / "train/bee/004.png").save(damaged / "val/bee/leak.bmp")
    assert main(["check", str(damaged), "--json", "--config", "quickstart"]) == 0
    report = json.loads(capsys.readouterr().out)
    train = report["splits"]["train"]
    assert (train["images"], train["classes"]["ant"], len(train["unreadable"])) == (131, 45, 3)
    assert (train["modes"], train["sizes"]["median"]) == ({"PNG RGB": 128}, "20×24")
    assert len(report["duplicates"]) == 2
    assert [[Path(name).name for name in group] for group in report["shared"]] == [
        ["004.png", "leak.bmp"]
    ]
    assert np.asarray(Image.open("views.png")).std() > 20
    assert main(["check", str(damaged / "train"), "--val", str(damaged / "val")]) == 0
    assert "shared by training and validation: 1" in capsys.readouterr().out
