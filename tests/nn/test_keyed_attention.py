"""Dropout in torch's attention and transformer layers follows the sample."""

import copy

import pytest
import torch
from torch import nn

import solo
from solo import rng
from solo.nn.dropout import KeyedDrop, drop_layers, key_dropout, keyed
from tests.support import assert_same_run, on_ranks, tiny


class Net(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Dropout2d(0.3))
        self.drop = nn.Dropout(0.3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=batch_first)

    def forward(self, images):
        tokens = (
            self.stem(images).flatten(2).permute(*((0, 2, 1) if self.batch_first else (2, 0, 1)))
        )
        return self.layer(self.drop(tokens)).mean(int(self.batch_first))


def seeded(batch_first):
    with rng.seeded("net"):
        return Net(batch_first)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_samples_features_do_not_depend_on_its_batch(batch_first):
    net = solo.methods.SimCLR(tiny(None), backbone=seeded(batch_first)).backbone.double()
    images, keys = torch.randn(4, 3, 16, 16).double(), rng.split(1, torch.arange(4))

    def features(part):
        with keyed(drop_layers(net), keys[part]):
            return net(images[part])

    whole = features(slice(4))
    torch.testing.assert_close(torch.cat([features(slice(2)), features(slice(2, 4))]), whole)
    assert not torch.allclose(whole, net.eval()(images))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 6, "vdim": 6},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
)
@pytest.mark.parametrize("batch", [(5,), ()])
def test_it_is_torchs_attention_with_the_same_mask(monkeypatch, options, batch):
    theirs = nn.MultiheadAttention(8, 2, 0.5, **options).double()
    for param in theirs.parameters():
        nn.init.normal_(param)
    ours = copy.deepcopy(theirs)
    key_dropout(ours)

    def drop(weights, *_, **__):
        return weights * 2 * (torch.arange(weights.numel()) % 3 > 0).view(weights.shape)

    monkeypatch.setattr(nn.functional, "dropout", drop)
    monkeypatch.setattr(KeyedDrop, "forward", lambda _, weights: drop(weights))
    query, memory = torch.randn(5, *batch, 8).double(), torch.randn(5, *batch, ours.kdim).double()
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
    found = []
    for layer in (ours, theirs):
        output, weights = layer(query, memory, memory, attn_mask=mask)
        found.append([output, weights, torch.autograd.grad(output.sum(), [*layer.parameters()])])
    torch.testing.assert_close(*found)
    assert ours.state_dict().keys() == theirs.state_dict().keys()


def test_channel_dropout_drops_whole_channels():
    net = nn.Sequential(nn.Dropout2d(0.25))
    key_dropout(net)
    with keyed(drop_layers(net), rng.split(1, torch.arange(50))):
        maps = net(torch.ones(50, 40, 3, 3)).flatten(2)
    assert (maps == maps[..., :1]).all() and maps.mean() == pytest.approx(1, abs=0.05)
    assert (maps == 0).float().mean() == pytest.approx(0.25, abs=0.04)


def train(images, run_dir):
    return solo.pretrain(tiny(images, max_steps=3, run_dir=run_dir), backbone=seeded(False))


@pytest.mark.matrix
def test_two_ranks_equal_one(images, caplog):
    assert_same_run(train(images, "one"), on_ranks(2, train, images, "two"))
    assert "cannot tie" not in caplog.text
