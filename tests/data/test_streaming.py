"""Training's batches from a bucket: the same as from a disk, for few requests and a small cache."""

import contextlib
import io
import itertools
import os
import pickle
import shutil
import tarfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import solo
from solo import storage
from solo.data import pretrain_batches
from solo.data.guard import Guard
from solo.data.order import TrainOrder, Window
from solo.data.prefetch import Prefetcher, each
from solo.data.sources import large_arrays
from solo.data.sources.base import Subset
from solo.errors import StorageError
from solo.storage import cache
from tests.data.scenes import opened
from tests.support import assert_same_run, tiny

COUNT = 10_240


def noise(seed):
    out = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
    Image.fromarray(pixels).save(out, "BMP")
    return out.getvalue()


def write_tar(path, numbers):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in numbers:
            info = tarfile.TarInfo(f"{'ab'[number % 2]}/{number * 7919 % 100_003:06}.bmp")
            info.size = len(content := noise(number))
            archive.addfile(info, io.BytesIO(content))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_tar(folder / "all.tar", range(COUNT))
    return solo.pack(folder / "all.tar", folder / "pack", shard_size=1024, workers=1)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_tar(folder / "all.tar", range(400))
    solo.pack(folder / "all.tar", folder / "pack", shard_size=150, workers=1)
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SOLO_CACHE_DIR", str(tmp_path / "cache"))


def bytes_below(folder, pattern="*"):
    sizes = 0
    for path in Path(folder).rglob(pattern):
        sizes += path.stat().st_size if path.is_file() else 0
    return sizes


@pytest.mark.matrix
def test_two_nodes_with_small_caches_fetch_each_block_about_once(large, bucket, monkeypatch):
    url, local = bucket.put_folder(large, "pack"), opened(large)
    total = bytes_below(large, "*.tar")
    monkeypatch.setenv("SOLO_CACHE_GB", f"{total / 10e9:.9f}")
    order = TrainOrder(0, COUNT, 32, range(COUNT // 32), ranks=2, window=Window.over(local, 512))
    for rank in range(2):
        monkeypatch.setenv("SOLO_CACHE_DIR", f"node-{rank}")
        source = opened(url)
        for job in Prefetcher(source, replace(order, rank=rank)):
            assert all(source.stored(n) == local.stored(n) for n in job.indexes.tolist())
        assert total / 20 < bytes_below(f"node-{rank}") <= total / 10
    requests = bucket.requests()
    assert sum(request.sent for request in requests) < 1.15 * total
    assert len(requests) < COUNT / 80


def test_a_full_shuffle_of_more_than_the_cache_fetches_only_its_images(
    large, bucket, monkeypatch, caplog
):
    source = opened(bucket.put_folder(large, "pack"))
    monkeypatch.setenv("SOLO_CACHE_GB", "0.004")
    bucket.requests()
    for job in Prefetcher(source, TrainOrder(0, COUNT, 16, range(3))):
        assert all(len(source.stored(n)) == len(noise(0)) for n in job.indexes.tolist())
    assert [request.sent for request in bucket.requests()] == [len(noise(0))] * 48
    assert "data.shuffle_window" in caplog.text


def test_a_pass_takes_blocks_and_a_sample_single_images(large, bucket, monkeypatch):
    source = opened(bucket.put_folder(large, "pack"))
    # Room for the pass. In a cache of a few blocks, one that arrives early may go before its use.
    monkeypatch.setenv("SOLO_CACHE_GB", "0.012")
    for rows, expected in ((np.arange(2048), 16), (np.arange(4096, COUNT, 500), 13)):
        bucket.requests()
        assert all(source.stored(index) for index in each(source, rows))
        assert len(bucket.requests()) == expected


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("pack", {"shuffle_window": 100, "num_workers": 1}),
        ("pack", {"cache_gb": 0.0001, "num_workers": 1}),
        ("all.tar", {"shuffle_window": 100}),
    ],
)
def test_batches_are_those_of_the_disk_though_requests_fail(small, bucket, name, data, monkeypatch):
    monkeypatch.setenv("SOLO_CACHE_GB", str(data.get("cache_gb", 1)))
    url = bucket.put_folder(small, "set")
    bucket.misbehave(share=0.05, seed=2)
    found = []
    for path in (f"{small}/{name}", f"{url}/{name}"):
        keys = {"train_path": path, "num_classes": None, "fraction": 0.2, **data}
        config = tiny(None, "simclr", data=keys, optimizer={"global_batch_size": 16})
        batches = itertools.islice(pretrain_batches(config, epoch=1), 3)
        found.append([(batch.indexes, batch.targets, *batch.views) for batch in batches])
    for ours, theirs in zip(*found, strict=True):
        assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("change", ["other bytes", "removed"])
def test_a_shard_that_changes_is_an_error_and_no_unreadable_image(small, bucket, in_bucket, change):
    shutil.copytree(small / "pack", "pack")
    source = opened(bucket.put_folder("pack", "pack") if in_bucket else "pack")
    shard = Path("pack/shard-000001.tar")
    if change == "removed":
        bucket.delete(str(shard)) if in_bucket else shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[::-1])
        bucket.put(str(shard), shard.read_bytes())
    assert source.stored(0)
    with pytest.raises(StorageError, match=r"shard-000001\.tar has (changed|been removed)"):
        [source.stored(index) for index in each(source, [150])]


def test_the_cache_keeps_what_was_used_last_and_survives_being_emptied(bucket, monkeypatch):
    content = os.urandom(100_000)
    file = storage.Pinned.of(bucket.put("a", content))
    monkeypatch.setenv("SOLO_CACHE_GB", "0.000035")
    for number in (0, 1, 2, 0, 3):
        file.fetch((number * 10_000, 10_000))
    file.fetch((0, 100_000))  # which cannot fit
    bucket.requests()
    for number, requests in ((0, 0), (3, 0), (1, 1)):
        block = (number * 10_000, 10_000)
        assert file.read((block[0] + 5, 9), [block]) == content[block[0] + 5 :][:9]
        assert len(bucket.requests()) == requests
    Path(cache.Piece(file.path, file.status.changed, 0, 10_000).file()).write_bytes(b"cut")
    assert file.read((0, 10_000)) == content[:10_000]
    shutil.rmtree("cache")
    file.fetch((0, 10))
    assert file.read((0, 10)) == content[:10]


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_large_pack_reads_its_index_as_needed_and_is_sent_without_it(
    small, bucket, in_bucket, monkeypatch, caplog
):
    whole = opened(small / "pack")
    shutil.copytree(small / "pack", "by-shards", ignore=shutil.ignore_patterns("index"))
    assert opened("by-shards").fingerprint() == whole.fingerprint()
    assert np.array_equal(opened("by-shards").blocks().starts, whole.blocks().starts)
    monkeypatch.setattr(large_arrays, "LARGE", 70)
    monkeypatch.setattr(large_arrays, "_PAGE_BYTES", 1600)
    sent = pickle.dumps(opened(bucket.put_folder(small / "pack", "p") if in_bucket else whole.path))
    assert whole.labels.tobytes()[:800] not in sent and len(sent) < 3000
    lazy = pickle.loads(sent)
    assert lazy.fingerprint() == whole.fingerprint()
    for index in each(lazy, [399, 0, 149, 150]):
        assert lazy.stored(index) == whole.stored(index)
        assert Path(lazy.name(index)).parts[-2:] == Path(whole.name(index)).parts[-2:]
    write_tar("val.tar", [7, 1000, 1001, 388])
    kept = Guard().without_shared(lazy, opened("val.tar"))
    assert isinstance(kept, Subset) and "2 of the 4 validation images" in caplog.text
    gone = np.setdiff1d(np.arange(400), kept.indexes)
    assert {whole.stored(index) for index in gone.tolist()} == {noise(7), noise(388)}


def test_packing_into_a_bucket_goes_on_after_a_stop(small, bucket, monkeypatch):
    monkeypatch.setattr("solo.curation.pack_shard._SHARDS_PER_RECORD", 2)
    source, out = bucket.put("all.tar", (small / "all.tar").read_bytes()), f"{bucket}/pack"
    bucket.misbehave(deny=True, methods=["PUT"], keys="shard-000002")
    with pytest.raises(StorageError):
        solo.pack(source, out, shard_size=150, workers=1)
    with pytest.raises(solo.DataError, match="lacks shard-000002"):
        opened(out)
    bucket.misbehave()
    bucket.requests()
    assert str(solo.pack(source, out, shard_size=150, workers=1)) == out
    written = [r.key for r in bucket.requests() if r.method == "PUT" and r.key.endswith(".tar")]
    assert written == ["pack/shard-000002.tar"]
    assert opened(out).fingerprint() == opened(small / "pack").fingerprint()
    assert "pack/.shards-1.solo-record" in bucket.keys()  # noqa: SIM118


def test_a_damaged_index_is_refused_and_can_be_written_again(small):
    shutil.copytree(small / "pack", "pack")
    Path("pack/index/places").write_bytes(bytes(64))
    with pytest.raises(solo.DataError, match=r"index is damaged.*Remove that folder"):
        opened("pack")
    shutil.rmtree("pack/index")
    solo.pack(small / "all.tar", "pack", shard_size=150)
    assert opened("pack").shards()[2][1] == 100


def test_copies_in_tars_are_found_from_their_index(small, bucket, monkeypatch):
    monkeypatch.setenv("SOLO_CACHE_GB", "0.0001")
    train = opened(bucket.put("all.tar", (small / "all.tar").read_bytes()))
    write_tar("val.tar", [7, 1000])  # of the same length as every training image
    bucket.requests()
    assert len(Guard(by_pixels=False).without_shared(train, opened("val.tar"))) == 399
    assert [request.sent for request in bucket.requests()] == [len(noise(7))]


def test_a_fork_waits_for_the_fetches_that_are_under_way(small, bucket):
    source = opened(bucket.put_folder(small / "pack", "pack"))
    busy, started = [], threading.Event()

    def fetch(index, with_block):
        busy.append(index)
        if index:
            started.set()
            time.sleep(0.5)
        busy.remove(index)

    source.fetch = fetch
    with contextlib.closing(each(source, [0] * 48 + [399])) as fetched:
        next(fetched)
        assert started.wait(10)
        if not (child := os.fork()):
            os._exit(len(busy))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.matrix
def test_loose_files_and_parquet_in_a_bucket_train_the_weights_of_the_disk(images, bucket):
    files = opened(images / "train")
    rows = {
        "image": [{"bytes": files.stored(n), "path": None} for n in range(len(files))],
        "label": [files.classes[label] for label in files.labels],
    }
    pyarrow.parquet.write_table(pyarrow.table(rows), "a.parquet", row_group_size=50)
    expected = solo.pretrain(tiny(images))
    urls = [
        bucket.put_folder(images / "train", "loose"),
        bucket.put("a.parquet", Path("a.parquet").read_bytes()),
    ]
    for number, url in enumerate(urls):
        config = tiny(images, data={"train_path": url, "num_workers": 1}, run_dir=f"run-{number}")
        assert_same_run(solo.pretrain(config), expected, 0)
