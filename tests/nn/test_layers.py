import copy

import pytest
import torch
from timm.layers import BatchNormAct2d, DropPath
from torch import nn

from solo import distributed
from solo.nn import sync_batchnorm
from solo.nn.dropout import drop_layers, key_dropout, keyed
from tests.support import on_ranks


def batch_norm_gaps():
    """Against torch's BatchNorm on the whole batch, with 1 row on one rank and 4 on the other."""
    gaps = []
    for layer, shape in (
        (nn.BatchNorm1d(3), (5, 3)),
        (nn.BatchNorm2d(3, affine=False, momentum=None), (5, 3, 2, 4)),
        (nn.BatchNorm2d(3, track_running_stats=False), (5, 3, 2, 4)),
        (BatchNormAct2d(3), (5, 3, 2, 4)),
    ):
        torch.manual_seed(0)
        for p in layer.double().parameters():
            nn.init.normal_(p)
        synced = copy.deepcopy(layer)
        sync_batchnorm(synced)
        x, weights = (torch.randn(shape).double() + 3).requires_grad_(), torch.randn(shape)
        own = slice(0, 1) if distributed.rank() == 0 else slice(1, 5)
        ours, theirs = synced(x[own]), layer(x)
        our_grads = torch.autograd.grad((ours * weights[own]).sum(), [x, *synced.parameters()])
        their_grads = torch.autograd.grad((theirs * weights).sum(), [x, *layer.parameters()])
        pairs = zip(
            [ours, *map(distributed.all_sum, our_grads), *synced.buffers()],
            [theirs[own], *their_grads, *layer.buffers()],
            strict=True,
        )
        gaps += [(a - b).abs().max().item() for a, b in pairs]
    labels = torch.tensor([-1, 2**62 + 1]) + distributed.rank()
    return gaps, distributed.gather_labelled(torch.ones(2, 3), labels)[1].tolist()


@pytest.mark.matrix
def test_across_ranks():
    gaps, labels = on_ranks(2, batch_norm_gaps)
    assert max(gaps) < 1e-12
    assert labels == [-1, 2**62 + 1, 0, 2**62 + 2]


@pytest.mark.parametrize("layer", [DropPath(0.25), nn.Dropout(0.25)])
def test_masks_follow_the_sample_and_keep_the_mean(layer):
    net = nn.Sequential(layer, copy.deepcopy(layer))
    key_dropout(net)
    keys, x = torch.arange(8000), torch.ones(8000, 3)
    with keyed(drop_layers(net), keys):
        first, both = net[0](x), net(x)
    with keyed(drop_layers(net), keys[5:9].flip(0)):
        assert torch.equal(net(x[:4]), both[5:9].flip(0))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    assert (both == 0).float().mean() == pytest.approx(1 - 0.75**2, abs=0.015)
    assert both.mean() == pytest.approx(1, abs=0.03)
    assert torch.equal(first[:, 0], first[:, 1]) == isinstance(layer, DropPath)
    assert torch.equal(net.eval()(x), x)
