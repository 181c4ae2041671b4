import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import solo
from solo.data import pretrain_batches
from solo.data.order import TrainOrder, eval_jobs
from tests.support import finish, photo, start, tiny


@given(
    st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.integers(0, 30), st.integers(0, 9)
)
def test_ranks_and_parts_share_out_one_global_batch(parts, ranks, local, extra, first):
    batch = parts * ranks * local
    whole = [job.indexes for job in TrainOrder(1, batch + extra, batch, range(12))][first:]
    shares = [
        list(TrainOrder(1, batch + extra, batch, range(first, 12), parts, r, ranks))
        for r in range(ranks)
    ]
    joined = np.concatenate([job.indexes for part in zip(*shares, strict=True) for job in part])
    assert np.array_equal(joined, np.concatenate(whole))


def test_an_epoch_repeats_no_sample_and_the_next_differs():
    jobs = list(TrainOrder(1, 103, 10, range(20)))
    first, second = (np.concatenate([j.indexes for j in jobs if j.epoch == e]) for e in (0, 1))
    assert len(set(first)) == len(set(second)) == 100
    assert set(first) != set(second)


@given(st.integers(0, 40), st.integers(1, 7), st.integers(1, 5))
def test_evaluation_sees_each_sample_once(size, batch, ranks):
    shares = [eval_jobs(np.arange(size), batch, rank, ranks) for rank in range(ranks)]
    assert sorted(i for jobs in shares for job in jobs for i in job.indexes) == list(range(size))
    assert len({len(jobs) for jobs in shares}) == 1


def by_sample(config, *overrides):
    batches = pretrain_batches(solo.load_config(config, overrides))
    return {
        int(i): torch.cat([v[n].flatten() for v in views])
        for ids, views, _ in batches
        for n, i in enumerate(ids)
    }


@pytest.fixture
def photographs(tmp_path):
    """JPEGs of several sizes, some large enough to be decoded at a reduced scale."""
    (tmp_path / "train").mkdir()
    for i in range(16):
        Image.fromarray(photo(21 + 30 * i, 333, i)).save(
            tmp_path / "train" / f"{i:02}.jpg", quality=95
        )
    return tiny(tmp_path, "dino", data={"val_path": None}, optimizer={"global_batch_size": 8})


@pytest.mark.parametrize("executor", ["workers", "device"])
@pytest.mark.parametrize("change", ["optimizer.global_batch_size=2", "data.num_workers=2"])
def test_pixels_depend_on_neither_batch_nor_workers(photographs, executor, change):
    ours, theirs = (by_sample(photographs, f"data.executor={executor}", *c) for c in ([], [change]))
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


def gaps(ours, theirs):
    """In 8-bit levels, given a standard deviation of 1."""
    return torch.stack([(ours[i] - theirs[i]).abs() for i in ours]) * 255


def test_the_executors_agree_streamed_and_resident(photographs, images):
    for config in (photographs, tiny(images)):
        both = (
            by_sample(config, "data.std=[1,1,1]", f"data.executor={e}")
            for e in ("workers", "device")
        )
        gap = gaps(*both)
        assert 0 < gap.mean() < 0.4 and gap.max() < 2.5


def test_reduced_decoding_stays_close_to_full(photographs, tmp_path):
    reduced = by_sample(photographs, "data.std=[1,1,1]", "data.mean=[0,0,0]")
    for path in (tmp_path / "train").glob("*.jpg"):
        Image.open(path).copy().save(path, "PNG")
    gap = gaps(reduced, by_sample(photographs, "data.std=[1,1,1]", "data.mean=[0,0,0]"))
    assert 0 < gap.mean() < 1.5 and gap.mean(1).max() < 3


def test_views_are_normalised_images_with_their_labels(images):
    plain = [{"rrc": {"enabled": False}, "crop_size": 20, "num_crops": 2}]
    data = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 0.125]}
    indexes, views, targets = next(pretrain_batches(tiny(images, augmentations=plain, data=data)))
    path = sorted((images / "train").rglob("*.png"))[indexes[0]]
    pixels = (np.asarray(Image.open(path))[2:22] / 255 - data["mean"]) / data["std"]
    torch.testing.assert_close(views[0][0], torch.from_numpy(pixels).permute(2, 0, 1))
    assert ["ant", "bee", "cat"][targets[0]] == path.parent.name


def test_a_workers_error_arrives_as_one_line(photographs, tmp_path):
    with pytest.raises(solo.ConfigError, match=r"^rand_augment[^\n]*$"):
        by_sample(
            photographs,
            "data.num_workers=1",
            "data.channels=1",
            "augmentations.0.rand_augment=rand-m9",
        )


def test_too_few_images(images):
    with pytest.raises(solo.ConfigError, match=r"130 training images.*global_batch_size"):
        pretrain_batches(tiny(images, optimizer={"global_batch_size": 256}))


RENDERING = """
import hashlib, numpy as np
from solo.data.augment import draws
from solo.data.augment import kernels

random, digest = np.random.default_rng(0), hashlib.sha256()
for number in range(300):
    [row] = draws.plain_rows(np.array([[24, 20]]), random.uniform(0.3, 1))
    row[draws.BRIGHTNESS : draws.HUE] = random.uniform(0.6, 1.4, 3)
    row[draws.HUE], row[draws.SIGMA] = 0.05, 0.7 * (number % 2)
    out = np.empty((16, 16, 3), np.float32)  # not rounded, so that the last bit shows
    kernels.render(random.integers(0, 256, (24, 20, 3), np.uint8), 1, row, False, out, 1.0)
    digest.update(out.tobytes())
print(digest.hexdigest())
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_kernels_from_the_cache_give_the_pixels_of_fresh_ones(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    fresh, cached = (finish(start(program=("-c", RENDERING), env=env))[0] for _ in range(2))
    assert fresh == cached and any((tmp_path / "cache").rglob("*.nbc"))
