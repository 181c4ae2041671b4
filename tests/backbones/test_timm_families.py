"""One small member of each of timm's families takes a step, or says why it cannot."""

import functools

import pytest
import timm
import torch

import solo
from tests.support import random_batch, tiny

_SMALL_FIRST = (
    "test",
    "atto",
    "xxs",
    "pico",
    "nano",
    "tiny",
    "_ti",
    "xs",
    "small",
    "_s",
    "b0",
    "18",
)


def smallest_of(module):
    names = timm.list_models(module=module)
    ranked = (name for word in (*_SMALL_FIRST, "") for name in names if word in name)
    return next(ranked, None)


MEMBERS = list(filter(None, map(smallest_of, timm.list_modules())))


@functools.cache
def size_for(name):
    defaults = timm.get_pretrained_cfg(name)
    return defaults.input_size[-1]


@pytest.mark.matrix
@pytest.mark.parametrize("name", MEMBERS)
def test_a_family_takes_a_step(name):
    """On the meta device, which costs no arithmetic, once the network has run on the CPU."""
    views = [{"crop_size": size_for(name), "num_crops": 2}]
    cfg = tiny(None, "simclr", "cnn", backbone={"name": name}, augmentations=views)
    with torch.device("meta"):
        try:
            count = sum(p.numel() for p in timm.create_model(name).parameters())
        except (NotImplementedError, RuntimeError):  # its constructor computes with tensors
            count = 0
    if count > 40e6:
        pytest.skip("the family has no small member")
    try:
        model = solo.methods.SimCLR(cfg)
    except solo.ConfigError as error:
        assert name in str(error) and str(error).startswith(("backbone", "augmentations"))
        return
    model.to("meta")
    indexes, views, targets = random_batch(model.cfg, 2)
    loss = model.training_step((indexes, [view.to("meta") for view in views], targets.to("meta")))
    loss.backward()
    assert sum(p.grad is not None for p in model.backbone.parameters()) > 10
