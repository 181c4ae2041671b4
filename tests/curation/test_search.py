"""The search for each image's neighbours."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import solo
from solo.curation import search
from tests.support import photo, saved_backbone


def clusters(count, size, width=16):
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(count, width, generator=generator).repeat_interleave(size, 0)
    return F.normalize(centres + 0.1 * torch.randn(centres.shape, generator=generator))


@pytest.fixture
def searched_on(monkeypatch):
    """The kind of device of each block of queries."""
    devices = []
    nearest = search.nearest

    def spy(queries, *args):
        devices.append(queries.device.type)
        return nearest(queries, *args)

    monkeypatch.setattr(search, "nearest", spy)
    return devices


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_exact_search_runs_on_the_device_in_blocks(monkeypatch, searched_on, device):
    monkeypatch.setattr(search, "_QUERIES_ON_THE_DEVICE", 700)
    if device == "cuda":  # a GPU goes on where a CPU needs the index
        monkeypatch.setattr(search, "EXACT_UP_TO", 100)
    feats = clusters(300, 6)
    cosines, places = search.nearest_others(feats, 5, torch.device(device))
    assert searched_on == [device] * 3
    wanted = (feats @ feats.T).fill_diagonal_(-1).topk(5)
    torch.testing.assert_close(cosines, wanted.values)
    assert torch.equal(places.sort().values, wanted.indices.sort().values)


@pytest.mark.gpu
def test_curate_on_a_gpu_gives_the_cpus_lists(searched_on):
    Path("photos").mkdir()
    for seed in range(20):
        Image.fromarray(photo(80, 100, seed)).save(f"photos/{seed}.png")
    Image.open("photos/0.png").resize((75, 60)).save("photos/0_small.png")
    model = saved_backbone("model", "small_cnn", 32)
    on_gpu = solo.curate(model, "photos", "gpu", device="cuda", workers=0)
    assert set(searched_on) == {"cuda"}
    on_cpu = solo.curate(model, "photos", "cpu", device="cpu", workers=0)
    assert len(on_gpu.duplicates) == 1
    assert (on_gpu.duplicates, on_gpu.keep) == (on_cpu.duplicates, on_cpu.keep)


def test_the_index_finds_the_exact_neighbours(monkeypatch):
    feats = clusters(300, 6)
    exact_cosines, exact = search.nearest_others(feats, 5)
    monkeypatch.setattr(search, "EXACT_UP_TO", 100)
    cosines, places = search.nearest_others(feats, 5)
    assert (places.sort().values == exact.sort().values).float().mean() > 0.98
    assert (cosines - exact_cosines).abs().mean() < 0.005
