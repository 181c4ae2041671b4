"""What the recipes' stored curves cannot show: masks, groups, LARS's fine print and the probe."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from solo import rng
from solo.losses import koleo_loss_func
from solo.nn import masks
from solo.optim.lars import LARS
from tests.support import build, random_batch, take_step

BLOCKS = (4, [0.15, 0.2], [0.75, 1.5], [0.85, 1.0])


def test_ijepas_masks_have_the_authors_shapes_and_places():
    """The shapes are all that the authors' sampler gives on a 16×16 grid."""
    shapes = set()
    reached = np.zeros(256, bool)
    for step in range(200):
        context, targets = masks.multiblock(rng.key(step), np.arange(4), 16, *BLOCKS)
        rows, columns = np.divmod(targets[0, 0], 16)
        shapes.add((len(set(rows)), len(set(columns))))
        reached[targets] = True
        for seen, blocks in zip(context, targets, strict=True):
            whole = seen.copy()
            whole[blocks] = True
            assert not seen[blocks].any() and whole.reshape(16, 16)[:15, :15].all()
            assert whole.sum() == 225
    assert shapes == {(5, 7), (6, 6), (6, 7), (7, 6), (8, 6), (9, 6)}
    assert reached.sum() == 225


@pytest.mark.parametrize("side", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("scale", [[0.15, 0.2], [1.0, 1.0]])
def test_an_image_has_its_own_masks_and_some_context_on_any_grid(side, scale):
    blocks = (4, scale, *BLOCKS[2:])
    context, targets = masks.multiblock(7, np.arange(12), side, *blocks)
    later_context, later_targets = masks.multiblock(7, np.arange(5, 12), side, *blocks)
    assert context.any(1).all()
    assert np.array_equal(context[5:], later_context) and np.array_equal(targets[5:], later_targets)


def test_contexts_are_cut_to_the_shortest_of_their_group():
    visible = np.array([[1, 1, 0, 1], [0, 0, 1, 0], [0, 1, 1, 1], [1, 0, 0, 1]], bool)
    found = masks.cut_to_shortest(visible, np.array([3, 3, 4, 4]))
    assert found.tolist() == [[0, -1], [2, -1], [1, 2], [0, 3]]


def test_koleo_looks_within_groups_and_sees_tiny_distances():
    z = 1 + 1e-5 * torch.randn(7, 5, generator=torch.Generator().manual_seed(0)).double()
    distances = []
    for group in F.normalize(z, dim=1).split([3, 4]):
        between = (group[:, None] - group).norm(dim=2).fill_diagonal_(torch.inf)
        distances.append(between.min(1).values)
    found = koleo_loss_func(z, group_size=3, eps_on="distance")
    assert found.item() == pytest.approx(-torch.cat(distances).log().mean().item(), abs=0.005)


def test_lars_can_take_the_norm_after_adding_weight_decay():
    param = torch.nn.Parameter(torch.tensor([[3.0, 0.0]]))
    param.grad = torch.tensor([[0.0, 4.0]])
    LARS([param], lr=1, weight_decay=1, eta=0.5, eps=0, decay_in_norm=True).step()
    # The update (3, 4) is scaled to half the length of the weights.
    torch.testing.assert_close(param.data, torch.tensor([[3 - 0.9, -1.2]]))


def test_the_online_probe_takes_plain_steps_under_lars():
    """From its zero weights, LARS's own steps would hardly move it."""
    probes = []
    for name in ("lars", "sgd"):
        model = build(optimizer={"name": name, "lr": 0.0}).double()
        optimizer = model.prepare(6)
        for _ in range(3):
            take_step(model, optimizer, random_batch(model.cfg, dtype=torch.float64))
        probes.append(model.classifier.weight)
    assert probes[1].norm() > 1e-3
    torch.testing.assert_close(probes[0], probes[1])
