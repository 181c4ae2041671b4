"""A folder of Parquet parts: finishing it, updating it, and reading it."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

import solo
from solo.data.inputs import all_images
from solo.data.sources.options import DEFAULTS
from solo.inference import parts
from solo.inference.features import Extractor
from tests.support import make_folders, photo, saved_backbone


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_backbone(tmp_path_factory.mktemp("model"), "small_cnn")


@pytest.fixture
def computed(monkeypatch):
    """Gives the number of images that have passed through a network since it was last asked."""
    counts = []
    run = Extractor._run
    monkeypatch.setattr(Extractor, "_run", lambda *a: counts.append(len(a[1])) or run(*a))
    monkeypatch.setattr(parts, "_USUAL_FILES", 8)
    monkeypatch.setattr(parts, "_MOST_FILES", 12)
    return lambda: sum(counts.pop() for _ in range(len(counts)))


@pytest.fixture
def photos(tmp_path):
    return make_folders(tmp_path, 60, 12) / "train"


def assert_holds(folder, model, images):
    """What pyarrow reads is what a new .npz file gets."""
    table = pq.read_table(folder).sort_by("paths").to_pydict()
    arrays = np.load(solo.embed(model, images, "fresh.npz"))
    order = np.argsort(arrays["paths"])
    assert table["paths"] == arrays["paths"][order].tolist()
    np.testing.assert_allclose(table["embeddings"], arrays["embeddings"][order], atol=1e-5)
    if "labels" in arrays:
        assert table["label"] == arrays["classes"][arrays["labels"][order]].tolist()


def tar(name, *folders):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w") as archive:
        for folder in folders:
            archive.add(folder, Path(folder).name)


def stop_after(monkeypatch, batches):
    run = Extractor._run
    left = iter(range(batches))

    def stopping(*args):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return run(*args)

    monkeypatch.setattr(Extractor, "_run", stopping)


def test_only_new_and_changed_files_are_computed(model, photos, computed):
    solo.embed(model, photos, "emb")
    assert computed() == 60
    before = {path.name for path in Path("emb").glob("*.parquet")}
    assert len(before) >= 5
    solo.embed(model, photos, "emb/")
    assert computed() == 0
    (photos / "aardvark").mkdir()  # which gives all other classes a new number
    Image.fromarray(photo(20, 20, 1)).save(photos / "aardvark/new.png")
    Image.fromarray(photo(20, 20, 2)).save(photos / "bee/031.png")
    (photos / "cat/059.png").unlink()
    solo.embed(model, photos, "emb")
    assert computed() == 2
    assert before & {path.name for path in Path("emb").glob("*.parquet")}
    assert [path.name for path in Path("emb").glob("[_.]*")] == ["_embeddings.json"]
    assert_holds("emb", model, photos)


def test_shards_have_a_part_each(model, photos, computed):
    tar("tars/b.tar", photos / "ant", photos / "bee")
    tar("tars/c.tar", "val/ant", "val/cat")
    solo.embed(model, "tars", "emb")
    tar("tars/a.tar", photos / "cat", "val/bee")
    tar("tars/c.tar", "val/cat", "val/bee")
    computed()
    solo.embed(model, "tars", "emb")
    assert computed() == 24 + 8
    assert [path.name[:7] for path in sorted(Path("emb").glob("*.parquet"))] == [
        f"part-{stem}-" for stem in "abc"
    ]
    assert_holds("emb", model, "tars")


def test_a_pack_is_updated_and_its_lists_read_back(model, photos, computed):
    solo.pack(photos, "pack", shard_size=20, workers=1)
    solo.embed(model, "pack", "emb", patches=True)
    Image.fromarray(photo(20, 20, 1)).save(photos / "cat/059.png")
    solo.pack(photos, "pack", shard_size=20, workers=1)
    solo.pack("val", "more", workers=1)
    packs = ["more", "pack"]
    computed()
    solo.embed(model, packs, "emb", patches=True)
    assert computed() == 20 + 12 and len(list(Path("emb").glob("*.parquet"))) == 4
    kept = solo.curate(model, "emb", "curated").keep
    assert computed() == 0
    listed = all_images("curated/keep.csv", DEFAULTS)
    assert [listed.name(n) for n in range(len(listed))] == kept and listed.read(0).ndim == 3
    assert_holds("emb", model, packs)
    patches = np.load(solo.embed(model, packs, "p.npz", patches=True))["patches"]
    stored = pq.read_table("emb").sort_by("paths")["patches"].to_pylist()
    np.testing.assert_allclose(stored, patches, atol=1e-5)


def test_an_interrupted_job_is_refused_until_it_is_finished(model, photos, computed, monkeypatch):
    whole = pq.read_table(solo.embed(model, photos, "whole"))
    computed()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 3)
        solo.embed(model, photos, "emb")
    done = computed()
    for place in ("emb", "emb/*.parquet"):
        with pytest.raises(solo.DataError, match="emb is not finished"):
            solo.search(model, place, photos / "ant/000.png")
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pq.read_table("emb")
    solo.embed(model, photos, "emb")
    assert 0 < done == 60 - computed()
    assert pq.read_table("emb").equals(whole)
    next(Path("emb").glob("*.parquet")).unlink()
    with pytest.raises(solo.DataError, match="lacks part-"):
        solo.curate(model, "emb", "curated")


def test_an_interrupted_update_shows_no_stale_row_and_loses_none(
    model, photos, computed, monkeypatch
):
    solo.embed(model, photos, "emb")
    changed = [photos / "ant/000.png", photos / "cat/059.png"]
    for seed, path in enumerate(changed):
        Image.fromarray(photo(20, 20, seed)).save(path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 1)
        solo.embed(model, photos, "emb")
    paths = pq.read_table(list(Path("emb").glob("*.parquet")))["paths"].to_pylist()
    assert str(changed[1]) not in paths and len(set(paths)) == len(paths)
    computed()
    solo.embed(model, photos, "emb")
    assert computed() == 1
    assert_holds("emb", model, photos)


def test_new_labels_need_no_network_and_absent_files_are_tried_again(model, photos, computed):
    names = sorted(photos.rglob("*.png"))

    def write_table(label):
        rows = (f"{name},{label}{n % 2}" for n, name in enumerate(names))
        Path("list.csv").write_text("\n".join(["path,label", *rows]))

    write_table("old")
    names[30].rename("away.png")
    solo.embed(model, "list.csv", "emb")
    assert computed() == 59 == len(pq.read_table("emb"))
    write_table("new")
    Path("away.png").rename(names[30])
    solo.embed(model, "list.csv", "emb")
    assert computed() == 1
    assert_holds("emb", model, "list.csv")


def test_a_slip_in_the_command_removes_nothing(model, photos):
    solo.embed(model, photos, "emb")
    before = {path: path.read_bytes() for path in Path("emb").iterdir()}
    for images, options, said in (
        (photos, {"size": 24}, "another model or size"),
        (photos, {"patches": True}, "without --patches"),
        ("val", {}, "features of other images"),
    ):
        with pytest.raises(solo.ConfigError, match=said):
            solo.embed(model, images, "emb", **options)
    assert before == {path: path.read_bytes() for path in Path("emb").iterdir()}
    with pytest.raises(solo.ConfigError, match="is not empty"):
        solo.embed(model, photos, "val")
    manifest = Path("emb/_embeddings.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(solo.DataError, match="format version 2"):
        solo.search(model, "emb", photos / "ant/000.png")


def test_files_and_folders_are_read_together(model, photos, computed):
    stored = [solo.embed(model, photos / c, o) for c, o in (("ant", "a"), ("bee", "b.npz"))]
    stored.append(solo.embed(model, photos / "cat", "c.parquet"))
    query = photos / "bee/004.png"
    expected = solo.search(model, photos, query, k=60)
    computed()
    found = solo.search(model, stored, query, k=60)
    assert dict(found) == pytest.approx(dict(expected), abs=1e-5) and computed() == 1
    assert solo.curate(model, stored, "x").keep == solo.curate(model, photos, "y").keep
    other = solo.embed(model, "val", "other", size=24)
    for attempt in (
        lambda: solo.search(model, [*stored, other], query),
        lambda: solo.curate(model, [*stored, other], "z"),
        lambda: solo.evaluate(model, stored, other),
    ):
        with pytest.raises(solo.DataError, match="other comes from another model or size"):
            attempt()
    shutil.copy(next(other.glob("*.parquet")), next(Path("a").glob("*.parquet")))
    with pytest.raises(solo.DataError, match="than the rest of its folder"):
        solo.search(model, "a", query)


def test_evaluate_takes_embeddings_and_guards_them(model, photos, computed):
    expected = solo.evaluate(model, photos, "val", "all")
    train, val = solo.embed(model, photos, "train.parquet"), solo.embed(model, "val", "of-val")
    computed()
    found = solo.evaluate(model, train, val, "all", out="compared")
    assert computed() == 0 and found.models == [model]
    assert found.score(model).value == expected.score(model).value > 50
    assert solo.predict("compared", "val", "labels.csv").exists()
    for folder in (photos, "val"):
        shutil.rmtree(folder)
    leaky = solo.evaluate(model, [train, val], val, "all", out="leaky")
    assert (leaky.train_images, leaky.val_images) == (60, 12)
    assert "12 of the 12 validation images" in " ".join(leaky.warnings)


def test_embeddings_that_lost_a_column_of_patients_are_not_scored(model, photos):
    names = sorted(photos.rglob("*.png"))
    rows = (f"{name},{name.parent.name},p{n % 20}" for n, name in enumerate(names))
    Path("list.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    for out in ("emb", "emb.npz"):
        with pytest.raises(solo.ConfigError, match="--group-column patient_id"):
            solo.evaluate(model, solo.embed(model, "list.csv", out), "val")
    solo.embed(model, "list.csv", "emb", group_column="patient_id")
    assert len(set(pq.read_table("emb")["group"].to_pylist())) == 20


def test_every_tool_takes_a_dataset(model, photos, computed):
    train, val = ImageFolder(photos), ImageFolder("val")
    pairs = [train[n] for n in range(len(train))]
    files = np.load(solo.embed(model, photos, "files.npz"))
    for dataset in (pairs, train):
        arrays = np.load(solo.embed(model, dataset, "dataset.npz"))
        np.testing.assert_array_equal(arrays["embeddings"], files["embeddings"])
        np.testing.assert_array_equal(arrays["labels"], files["labels"])
    assert arrays["paths"].tolist() == files["paths"].tolist()
    assert solo.check(pairs)["splits"]["train"]["images"] == len(train)
    packed = np.load(solo.embed(model, solo.pack(pairs, "packed"), "packed.npz"))
    np.testing.assert_array_equal(packed["embeddings"], files["embeddings"])
    assert solo.knn(model, train, val)["acc1"] == solo.knn(model, photos, "val")["acc1"]
    assert solo.search(model, train, train.samples[7][0])[0].path == train.samples[7][0]
    evaluation = solo.evaluate(model, train, val, "all", out="compared", unlabelled=pairs, size=8)
    assert (evaluation.train_images, evaluation.val_images) == (60, 12)
    with solo.predict("compared", val, "labels.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 12
    kept = solo.curate(model, train, "curated", val=val).keep
    assert len(all_images("curated/keep.csv", DEFAULTS)) == len(kept) > 50
    solo.embed(model, pairs, "emb")
    pairs[9] = pairs[8]
    computed()
    solo.embed(model, pairs, "emb")
    assert computed() == 1


@pytest.mark.matrix
def test_everything_may_be_in_a_bucket(model, tmp_path, bucket, computed):
    photos = make_folders(tmp_path, 18, 6) / "train"
    model = bucket.put_folder(model, "model")
    url, val = bucket.put_folder(photos, "photos"), bucket.put_folder("val", "val")
    assert str(solo.embed(model, url, f"{bucket}/emb")) == f"{bucket}/emb"
    bucket.put("photos/bee/004.png", Path("val/cat/002.png").read_bytes())
    computed()
    solo.embed(model, url, f"{bucket}/emb")
    assert computed() == 1
    assert not [key for key in bucket.keys() if key.endswith((".old", ".txt"))]  # noqa: SIM118
    stored = solo.embed(model, val, f"{bucket}/val.npz")
    matches = solo.search(model, [f"{bucket}/emb", stored], f"{val}/cat/002.png", k=2)
    assert {match.path for match in matches} == {f"{url}/bee/004.png", f"{val}/cat/002.png"}
    kept = solo.curate(model, f"{bucket}/emb", f"{bucket}/curated").keep
    listed = all_images(f"{bucket}/curated/keep.csv", DEFAULTS)
    assert [listed.name(n) for n in range(len(listed))] == kept and kept[0].startswith(url)
    solo.evaluate(model, f"{bucket}/emb", val, "all", out=f"{bucket}/compared")
    solo.predict(f"{bucket}/compared", val, f"{bucket}/labels.csv")
    assert len(all_images(f"{bucket}/labels.csv", DEFAULTS)) == 6
