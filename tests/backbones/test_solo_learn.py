"""Checkpoints in solo-learn's layout, made from torchvision's and timm's networks."""

import collections
import functools
import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torchvision.models.resnet import BasicBlock

from solo import DataError, load_backbone

pytestmark = pytest.mark.slow


def save(net, args=None, name="run-ep=0.ckpt", **extra):
    state = {f"backbone.{k}": v for k, v in net.state_dict().items()}
    state |= {f"momentum_backbone.{k}": v * 0 for k, v in net.state_dict().items()}
    torch.save({"state_dict": state, **extra}, name)
    if args:
        Path("args.json").write_text(json.dumps(args))
    return name


def assert_same_features(ours, theirs, size):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(ours(images), theirs.eval()(images), atol=1e-5, rtol=0)


@pytest.fixture
def resnet():
    net = torchvision.models.resnet18()
    net.conv1 = torch.nn.Conv2d(3, 64, 3, padding=2, bias=False)
    net.maxpool = net.fc = torch.nn.Identity()
    return net


def test_a_cifar_resnet(resnet, caplog):
    ours = load_backbone(save(resnet))
    assert_same_features(ours, resnet, 32)
    assert load_backbone("run-ep=0.ckpt", backbone="resnet18").spec == ours.spec
    assert ours.spec.input_size == 32 and "normalisation is assumed" in caplog.text


def test_a_run_folder_gives_its_newest_checkpoint(resnet):
    save(torchvision.models.resnet18(), name="run-ep=9.ckpt")
    save(
        resnet,
        {"backbone": {"name": "resnet18"}, "data": {"dataset": "cifar100"}},
        "run-ep=10.ckpt",
    )
    ours = load_backbone(".")
    assert_same_features(ours, resnet, 32)
    assert ours.spec.mean[0] == 0.5071


@pytest.mark.parametrize(("method", "heads"), [("dino", 3), ("mocov3", 12)])
def test_a_small_vit_is_never_guessed(method, heads):
    net = timm.create_model(
        "vit_tiny_patch16_224", num_classes=0, img_size=16, patch_size=4, num_heads=heads
    )
    with pytest.raises(DataError, match="pretrain_method"):
        load_backbone(save(net))
    assert_same_features(load_backbone("run-ep=0.ckpt", method), net, 16)
    assert_same_features(
        load_backbone(save(net, {"method": method, "backbone": {"name": "vit_tiny"}})), net, 16
    )


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "convnext_tiny", "resnet50"])
def test_architectures_from_their_tensors(name):
    net = timm.create_model(name, num_classes=0)
    assert_same_features(load_backbone(save(net)), net, 224)


def test_what_does_not_fit_is_an_error(resnet):
    with pytest.raises(DataError, match="none of solo-learn's"):
        load_backbone(save(torch.nn.Linear(2, 2)))
    with pytest.raises(DataError, match="unexpected"):
        load_backbone(save(torchvision.models.ResNet(BasicBlock, [2, 2, 3, 2])))
    with pytest.raises(DataError, match="says resnet50"):
        load_backbone(save(resnet, {"backbone": {"name": "resnet50"}}))


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_other_objects_are_neither_run_nor_in_the_way(resnet):
    others = [
        Trap(),
        functools.partial(open, "sprung"),
        collections.defaultdict(dict, a={}),
        Path("a"),
    ]
    assert_same_features(load_backbone(save(resnet, lr_schedulers=others)), resnet, 32)
    assert not Path("sprung").exists()
