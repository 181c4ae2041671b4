"""Winograd's convolution against torch's direct one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from solo.nn import winograd


def with_gradients(function, inputs, parameters=()):
    output = function(*inputs)
    grad = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, [*inputs, *parameters], grad)


def direct(images, weight):
    return F.conv2d(images, weight, padding=1)


@given(*[st.integers(1, 3)] * 3, st.integers(1, 13), st.integers(1, 13), st.booleans())
def test_it_is_the_same_function(batch, inputs, outputs, height, width, channels_last):
    torch.manual_seed(0)
    tensors = [torch.randn(batch, inputs, height, width), torch.randn(outputs, inputs, 3, 3)]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors = [t.to(torch.float64, memory_format=layout).requires_grad_() for t in tensors]
    torch.testing.assert_close(
        with_gradients(winograd.convolve, tensors),
        with_gradients(direct, tensors),
        rtol=0,
        atol=1e-11,
    )


def test_it_has_a_second_derivative_and_tells_the_compiler_its_strides():
    shapes = (2, 2, 3, 5), (1, 2, 3, 3)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(winograd.convolve, tensors, fast_mode=True)
    images, weight = torch.randn(2, 3, 5, 6), torch.randn(4, 3, 3, 3)
    torch.library.opcheck(winograd.convolve, (images, weight), test_utils="test_faketensor")
    arguments = direct(images, weight), images, weight
    torch.library.opcheck(winograd._gradients, arguments, test_utils="test_faketensor")


def test_a_layer_differs_by_float32s_rounding_and_only_while_it_trains_in_the_block():
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 128, 3, padding=1)
    images = torch.randn(8, 128, 7, 8).relu().requires_grad_()
    before, double = layer(images), copy.deepcopy(layer).double()
    exact = with_gradients(lambda x: double(x.double()).float(), [images], double.parameters())
    with winograd.winograd_convolutions(layer):
        ours = with_gradients(layer, [images], layer.parameters())
        assert not torch.equal(ours[0], before)
        with torch.autocast("cpu"):
            assert layer(images[:, :, :4, :4].repeat(4, 1, 1, 1)).dtype == torch.bfloat16
        assert torch.equal(layer.eval()(images), before)
    assert type(layer) is nn.Conv2d
    for found, expected in zip(ours, exact, strict=True):
        assert (found - expected).norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize(
    "change",
    [
        {"kernel_size": (3, 1)},
        {"stride": 2},
        {"padding": 0},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
    ],
    ids=str,
)
def test_other_convolutions_stay_as_they_are(change):
    layer = nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1} | change)
    with winograd.winograd_convolutions(layer):
        assert type(layer) is nn.Conv2d
