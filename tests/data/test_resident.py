"""Validation's views, which are kept between passes. `scripts/measure_memory.py` has the peak."""

import numpy as np
import pytest
import torch

from solo.data import resident
from solo.data.augment.views import Centred
from solo.data.decode.decoder import Decoder
from solo.data.loader import Pipeline
from solo.data.sources.base import ArraySource, Chain


def source(dtype, count=10):
    pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3)).astype(dtype)
    return ArraySource("images", pixels, np.arange(count) % 2, ["a", "b"])


def two_passes(images, device="cpu"):
    pipeline = Pipeline([0.5] * 3, [0.2] * 3, Decoder(3), device=torch.device(device))
    first, second = (
        [
            (b.indexes, b.views[0], b.targets)
            for b in pipeline.validation(images, Centred(8, 1.0), 4)
        ]
        for _ in range(2)
    )
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    return list(pipeline._kept.values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_all_batches_are_kept_in_one_block(device):
    [kept] = two_passes(source(np.uint8), device)
    blocks = [batch.views[0].untyped_storage() for batch in kept.batches]
    assert len(blocks) == 3 and len({block.data_ptr() for block in blocks}) == 1
    assert blocks[0].nbytes() == kept.nbytes == 10 * 8 * 8 * 3


def test_views_that_turn_out_too_large_or_of_two_types_are_read_again(monkeypatch):
    assert not two_passes(Chain([source(np.uint8, 4), source(np.uint16)]))
    monkeypatch.setattr(resident, "RESIDENT_EVALUATION_BYTES", 10 * 8 * 8 * 3)
    assert not two_passes(source(np.uint16))
