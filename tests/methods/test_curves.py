"""Stored loss curves, so that no change to the mathematics goes unnoticed. `make curves` renews."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from solo import rng
from solo.batch import Batch, Geometry
from tests.support import ALL_METHODS, build, take_step

STORED = Path(__file__).with_name("curves.json")


def noise(like, *name):
    """From our own generator, which unlike torch's gives the same in every release."""
    values = rng.uniform(torch.tensor([rng.key(*name)]), like.numel()).view(like.shape)
    return 2 * values.double() - 1


def set_weights_to_noise(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim > 1:
                tensor.copy_(noise(tensor, name) * tensor.shape[-1] ** -0.5)
            elif tensor.is_floating_point():
                tensor.copy_(name.endswith(("weight", "var")) + 0.1 * noise(tensor, name))


def crops(views, step):
    """A different part of a square image for each view and sample."""
    geometry = Geometry.of_whole_images(views)
    sizes = (400 + 300 * noise(geometry.boxes, "boxes", step)).int()
    return replace(geometry, boxes=sizes, image_sizes=torch.full_like(geometry.image_sizes, 1400))


def curve(method):
    model = build(method, optimizer={"lr": 0.5}).double()
    set_weights_to_noise(model)
    optimizer = model.prepare(8, 2)
    losses = []
    sizes = [view.crop_size for view in model.cfg.augmentations for _ in range(view.count)]
    for step in range(8):
        indexes = torch.arange(32) + 32 * (step % 2)
        views = [noise(torch.empty(32, 3, s, s), step, v) for v, s in enumerate(sizes)]
        take_step(model, optimizer, Batch(indexes, views, indexes % 3, crops(views, step)))
        losses.append(float(f"{model.step_log.reduce().metrics['train_loss']:.10g}"))
    return losses


@pytest.mark.parametrize("method", ALL_METHODS)
def test_the_loss_curve_is_the_stored_one(method):
    stored = json.loads(STORED.read_text())
    if os.environ.get("SOLO_RENEW_CURVES"):
        stored[method] = curve(method)
        rows = (f'  "{name}": {json.dumps(stored[name])}' for name in sorted(stored))
        STORED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    assert curve(method) == pytest.approx(stored[method], rel=1e-6)
