"""Winograd's convolution in a real run."""

from unittest import mock

import pytest

import solo
from solo.nn import winograd
from tests.support import assert_same_run, rows, tiny
from tests.train.test_resume import stop_after

WIDE_RESNET = {"name": "resnet18", "stem": "cifar", "kwargs": {"channels": [8, 8, 128, 8]}}


@pytest.fixture
def convolve(monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as spy:
        yield spy


def config(images, **changes):
    return tiny(images, max_steps=3, **changes) | {"backbone": WIDE_RESNET}


@pytest.mark.slow
def test_it_resumes_exactly_and_trains_as_float64_does_without_it(images, convolve):
    exact = solo.pretrain(config(images), ["run_dir=exact"])
    assert not convolve.called
    single = config(images, precision="32-true")
    whole = solo.pretrain(single, ["run_dir=whole"])
    assert convolve.called
    losses = [
        [row["train_loss"] for row in rows(run) if "train_loss" in row] for run in (whole, exact)
    ]
    assert losses[0][:2] == pytest.approx(losses[1][:2], rel=1e-3)  # later, rounding has grown
    stop_after(2, single, "run_dir=stopped")
    assert_same_run(solo.pretrain(single, ["run_dir=stopped"]), whole, 0)
