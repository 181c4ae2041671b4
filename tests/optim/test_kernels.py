"""LARS and clipping launch a number of GPU kernels that does not grow with the model."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scripts.benchmarks.counting import Counts, as_if_cuda
from solo.optim import LARS, scaling
from solo.optim.clipping import clip


def kernels(work, layers):
    params = []
    for width in range(2, 2 + layers):
        weight = torch.empty(width, 4, 3, 3, device="meta", memory_format=torch.channels_last)
        params += [weight, torch.empty(width, device="meta")]
    for param in params:
        param.grad = torch.empty_like(param)
    with as_if_cuda():
        step = work(params)
        step()
        with Counts() as counts:
            step()
    assert not counts.waits
    return counts.kernels.total()


@pytest.mark.parametrize(
    "work",
    [
        lambda params: LARS(params, 0.1, momentum=0.9, weight_decay=0.1).step,
        lambda params: lambda: clip(params, 1.0, "each"),
        lambda params: lambda: clip(params, 1.0, "norm"),
        lambda params: lambda: clip(params, 1.0, "value"),
    ],
    ids=["lars", "each", "norm", "value"],
)
def test_more_tensors_take_no_more_kernels(work):
    assert kernels(work, layers=20) == kernels(work, layers=2) <= 20


@given(st.lists(st.lists(st.integers(0, 12), max_size=3), min_size=1, max_size=6), st.booleans())
def test_the_gpus_way_of_scaling_gives_the_same_bits(shapes, transposed):
    tensors = [torch.randn(shape) for shape in shapes]
    if transposed:
        tensors = [tensor.transpose(0, -1) for tensor in tensors]
    factors = torch.randn(len(tensors))
    expected = [tensor * factor for tensor, factor in zip(tensors, factors, strict=True)]
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.object(scaling, "_MOST_ROWS", 3),
    ):
        scaling.scale_each(tensors, factors)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
