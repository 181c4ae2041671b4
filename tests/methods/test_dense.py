"""The methods that train patches: what they see, and which places they pair."""

import itertools
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import solo
from solo.methods import METHODS
from solo.nn import masks
from tests.backbones.test_own_networks import LIBRARY_NETWORKS
from tests.support import assert_same_run, build, on_ranks, random_batch, take_step, tiny

grids = st.tuples(st.integers(2, 9), st.integers(2, 9))


def noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@given(grids, st.integers(1, 4), st.floats(0.1, 0.9))
def test_random_blocks_hide_whole_squares(grid, block, ratio):
    down, across = masks.block_grid(grid, block)
    keep, hidden = masks.random_blocks(noise(8, down * across), grid, block, ratio)
    assert (hidden.gather(1, keep) == 0).all() and (hidden == 0).sum() == keep.numel() > 0
    for image in hidden.view(8, *grid):
        squares = [part for row in image.split(block) for part in row.split(block, dim=1)]
        overhangs = bool(grid[0] % block or grid[1] % block)
        assert sum(len(square.unique()) > 1 for square in squares) <= overhangs


@given(grids, st.floats(0.05, 0.95))
def test_a_rolled_block_has_distinct_places_anywhere(grid, share):
    size = grid[0] * grid[1]
    keep = masks.rolled_block(noise(2000, 3), grid, max(int(share * size), 1))
    assert (keep.sort(1).values.diff(dim=1) > 0).all()
    assert keep.unique().tolist() == list(range(size))


def assert_sees_no_later_patch(model):
    batch = random_batch(model.cfg, size=4)
    images = batch.views[0].requires_grad_()
    prefix = (torch.arange(16) < 3).expand(4, -1)
    with (
        mock.patch.object(model, "draw_prefix", return_value=prefix),
        mock.patch("solo.methods.aim.mae_loss_func") as loss,
    ):
        model.compute_loss(replace(batch, views=[images]))
    _, predicted, counted, *_ = loss.call_args.args
    assert torch.equal(counted, ~prefix)
    for place in (3, 4, 15):
        [grad] = torch.autograd.grad(predicted[:, place].square().sum(), images, retain_graph=True)
        touched = torch.nn.functional.max_pool2d(grad.abs().sum((0, 1))[None], 4).flatten() > 0
        assert touched.tolist() == [other < place for other in range(16)]


def test_aim_predicts_from_earlier_patches_alone():
    assert_sees_no_later_patch(build("aim"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision_vit", "dinov3", "registers"])
def test_aim_on_other_families(name):
    config = {k: v for k, v in tiny(None, "aim").items() if k != "backbone"}
    assert_sees_no_later_patch(METHODS["aim"](config, backbone=LIBRARY_NETWORKS[name]()))


def test_simmim_cannot_see_what_it_predicts():
    model = build("simmim")
    batch = random_batch(model.cfg)
    images = batch.views[0].requires_grad_()
    with mock.patch("solo.methods.simmim.simmim_loss_func") as loss:
        model.compute_loss(replace(batch, views=[images]))
    _, predicted, hidden, _ = loss.call_args.args
    [grad] = torch.autograd.grad(predicted.square().sum(), images)
    assert torch.equal(torch.nn.functional.max_pool2d(grad.abs().sum(1), 4).flatten(1) == 0, hidden)
    assert (hidden.sum(1) == 10).all()


def test_capi_predicts_only_hidden_patches():
    model = build("capi")
    keep, wanted = model.draw_mask(torch.zeros(64, 3, 16, 16), (4, 4))
    assert keep.shape == (64, 6) and wanted.shape == (64, 8)
    assert not (keep[:, :, None] == wanted[:, None]).any()


def test_smog_regroups_and_resets_its_teacher():
    model = build("smog")
    optimizer = model.prepare(6)
    is_reset = []
    for step in range(4):
        take_step(model, optimizer, random_batch(model.cfg, seed=step))
        is_reset.append(torch.equal(model.backbone[0].weight, model.momentum_backbone[0].weight))
    assert is_reset == [False, True, False, True]
    torch.testing.assert_close(model.smog_loss_func.groups.norm(dim=1), torch.ones(16))


def masked_images(count=32):
    """Each is white left of a line and black right of it, as its mask says. One has no mask."""
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    rows = ["path,mask"]
    for number in range(count):
        left = np.tile(np.arange(48) < 10 + number % 28, (40, 1)).astype(np.uint8)
        Image.fromarray(255 * left).convert("RGB").save(f"images/{number}.png")
        Image.fromarray(7 + 2 * left).save(f"masks/{number}.png")
        rows.append(f"images/{number}.png,{f'masks/{number}.png' if number else ''}")
    Path("list.csv").write_text("\n".join(rows))
    view = {"crop_size": 16, "num_crops": 2, "horizontal_flip": {"prob": 0.5}}
    data = {"train_path": "list.csv", "label_column": "mask", "num_classes": None}
    return tiny(None, "detcon", data=data) | {"augmentations": [view]}


@pytest.mark.parametrize("executor", ["workers", "device"])
def test_detcons_regions_are_those_of_the_masks(executor):
    cfg = solo.load_config(masked_images(), [f"data.executor={executor}"])
    batch = next(solo.data.pretrain_batches(cfg))
    model = build("detcon")
    has_mask = batch.indexes > 0
    for number, view in enumerate(batch.views):
        regions = model.regions_at(batch.geometry, number, (16, 16))
        is_white = view[:, 0].flatten(1) > (view.max() + view.min()) / 2
        assert (regions == is_white)[has_mask].float().mean() > 0.97
        of_grid = model.regions_at(replace(batch.geometry, regions=None), number, (16, 16))
        assert torch.equal(regions[~has_mask], of_grid[~has_mask])


@pytest.mark.slow
@pytest.mark.matrix
def test_detcon_with_masks_on_two_ranks():
    config = masked_images()
    one = solo.pretrain(config, ["run_dir=one"])
    assert_same_run(on_ranks(2, solo.pretrain, config, ["run_dir=two"]), one)


def test_detcon_pools_the_patches_of_a_region():
    model = build("detcon", "vit", method_kwargs={"num_regions": 40})
    regions, shares = model.draw_regions(random_batch(model.cfg, size=2), 0)
    assert regions.unique().tolist() == [0, 1, 2, 3]
    for image, slot in itertools.product(range(2), range(40)):
        expected = torch.zeros(2, 2, 2, 2)
        row, column = divmod(regions[image, slot].item(), 2)
        expected[row, :, column] = 0.25
        assert torch.equal(shares[image, slot], expected.flatten())


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("vicregl", {"data": {"group_views": 0.5}}, "data.group_views"),
        ("densecl", {"backbone": {"name": "resnet18", "stem": "standard"}}, "needs a feature map"),
        ("pixio", {"method_kwargs": {"mask_block": 4}}, "mask_block"),
        ("capi", {"method_kwargs": {"predictor_dim": 12}}, "predictor_dim"),
    ],
)
def test_what_cannot_work_says_why(method, changes, message):
    with pytest.raises(solo.ConfigError, match=message):
        build(method, **changes)
