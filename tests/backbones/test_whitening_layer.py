"""`backbone.whitening_layer`."""

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import solo
from solo.backbones.whitening_layer import dct_filters
from tests.support import (
    assert_same_run,
    build,
    on_ranks,
    photo,
    pretrain_all,
    saved_backbone,
    tiny,
)
from tests.train.test_resume import stop_after

CNN = {"name": "small_cnn", "whitening_layer": True}


def first_convolution(net):
    return next(layer for layer in net.modules() if isinstance(layer, nn.Conv2d))


@pytest.mark.parametrize("shape", [(3, 3, 3), (1, 3, 3), (3, 7, 7), (3, 2, 5)])
def test_the_filters_are_an_orthonormal_basis_that_starts_with_the_mean(shape):
    basis = dct_filters(*shape).flatten(1)
    torch.testing.assert_close(basis @ basis.T, torch.eye(len(basis)).double())
    assert basis[0].std() < 1e-12


def test_the_filters_follow_the_variance_of_real_images_and_decorrelate_them():
    cfg = solo.load_config("quickstart", ["data.channels=1", "view_schedule=[]"])
    images = next(iter(solo.data.pretrain_batches(cfg))).views[0].double()
    outputs = F.conv2d(images, dct_filters(1, 3, 3)).transpose(0, 1).flatten(1)
    pixels = F.unfold(images, 3).transpose(0, 1).flatten(1)
    others = ~torch.eye(9, dtype=torch.bool)
    assert pixels.corrcoef()[others].min() > 0.7
    assert outputs.corrcoef()[others].abs().mean() < 0.05
    variances = outputs.var(1)
    assert variances[0] > variances[1:3].max() and variances[1:3].min() > variances[3:].max()


@pytest.mark.parametrize(
    ("name", "stem"), [("small_cnn", "auto"), ("resnet18", "standard"), ("resnet18", "cifar")]
)
def test_the_layer_has_each_filter_with_both_signs(name, stem):
    conv = first_convolution(build(backbone=CNN | {"name": name, "stem": stem}).backbone)
    basis = dct_filters(*conv.weight.shape[1:]).flatten(1).float()[: len(conv.weight) // 2]
    cosines = F.normalize(conv.weight.flatten(1)) @ basis.T
    assert cosines[0::2].diagonal().min() > 0.99 and cosines[1::2].diagonal().max() < -0.99
    assert not conv.weight.requires_grad


def test_no_filter_is_blind_to_grey_images():
    conv = first_convolution(build(backbone=CNN).backbone)
    assert conv(torch.randn(8, 1, 16, 16).expand(-1, 3, -1, -1)).std((0, 2, 3)).min() > 3e-3


@pytest.mark.parametrize(
    ("backbone", "data"),
    [
        ({"name": "vit_tiny", "kwargs": {"depth": 1}}, {}),
        ({"name": "poolformer_s12"}, {}),  # no BatchNorm
        ({"name": "convmixer_768_32"}, {}),  # patches, with BatchNorm
        ({"name": "resnet18", "kwargs": {"stem_type": "deep", "stem_width": 8}}, {}),
        ({"name": "small_cnn"}, {"channels": 6}),
    ],
)
def test_other_networks_are_not_affected(backbone, data):
    views = [{"crop_size": 32, "num_crops": 2}]
    plain, asked = (
        build(backbone=backbone | {"whitening_layer": flag}, data=data, augmentations=views)
        for flag in (False, True)
    )
    torch.testing.assert_close(asked.backbone.state_dict(), plain.backbone.state_dict())
    assert first_convolution(asked.backbone).weight.requires_grad


def test_starting_weights_are_not_affected(tmp_path):
    weights = str(saved_backbone(tmp_path / "start", "small_cnn"))
    net = build(backbone=CNN | {"weights": weights}).backbone
    torch.testing.assert_close(net.state_dict(), solo.load_backbone(weights).state_dict())
    assert first_convolution(net).weight.requires_grad


def test_it_stays_fixed_through_a_resumed_run_and_loads_as_an_ordinary_layer(images):
    config = tiny(images, "byol", backbone=CNN, max_steps=3, run_dir="run")
    stop_after(1, config)
    before = build("byol", backbone=CNN).backbone.blocks
    after = solo.load_backbone(solo.pretrain(config)).blocks
    assert torch.equal(after[0].conv.weight, before[0].conv.weight)
    assert not torch.equal(after[1].conv.weight, before[1].conv.weight)
    assert after[0].conv.weight.requires_grad


@pytest.mark.matrix
def test_grey_images_give_one_result_on_any_layout(tmp_path):
    (tmp_path / "grey").mkdir()
    for number in range(32):
        Image.fromarray(photo(20, 20, number)[..., 0]).save(tmp_path / "grey" / f"{number}.png")
    config = tiny(None, backbone=CNN, max_steps=3)
    config["data"] = {"train_path": str(tmp_path / "grey"), "num_workers": 0}
    shared = {s: config | {"strategy": s, "run_dir": str(tmp_path / s)} for s in ("ddp", "fsdp")}
    alone = solo.pretrain(config)
    for run in on_ranks(2, pretrain_all, shared).values():
        assert_same_run(run, alone)
