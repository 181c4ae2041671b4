"""A resolved config is read-only, and its copies are not."""

import copy
import dataclasses
import pickle

import pytest

from solo.config import load_config
from solo.config.schema import frozen

CHANGES = [
    lambda cfg: setattr(cfg, "seed", 1),
    lambda cfg: setattr(cfg.optimizer, "lr", 1.0),
    lambda cfg: setattr(cfg.augmentations[0].rrc, "enabled", False),
    lambda cfg: setattr(cfg.method_kwargs, "temperature", 1.0),
    lambda cfg: cfg.backbone.kwargs.setdefault("patch_size", 4),
    lambda cfg: cfg.optimizer.kwargs.update(eps=1.0),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_config_refuses_changes_and_its_copies_take_them(change):
    asked = load_config()
    cfg = frozen(asked)
    for read_only in (cfg, frozen(cfg), pickle.loads(pickle.dumps(cfg))):
        with pytest.raises(AttributeError, match="read-only"):
            change(read_only)
        assert read_only == asked
    for writable in (copy.deepcopy(cfg), dataclasses.replace(cfg), load_config(cfg), asked):
        assert writable == cfg
        change(writable)
        assert writable != cfg
    assert cfg == load_config()
