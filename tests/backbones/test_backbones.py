import json
import os

import pytest
import timm
import torch
import torchvision

from solo import ConfigError, DataError, load_backbone, load_config
from solo.backbones import BackboneSpec, build_backbone
from solo.backbones.build import feature_width
from solo.backbones.encoder import blocks
from solo.backbones.families.timm_network import ALIASES
from solo.backbones.spec import Stored
from solo.backbones.store import save_backbone
from solo.methods import SimCLR


def spec(name, size=32, stem="standard", **kwargs):
    return BackboneSpec(name, kwargs, stem, size, 1.0, [0.5] * 3, [0.5] * 3)


def test_small_cnn():
    convolutions = [
        m for m in build_backbone(spec("small_cnn")).modules() if isinstance(m, torch.nn.Conv2d)
    ]
    found = [(c.out_channels, c.stride[0], c.kernel_size) for c in convolutions]
    assert found == [(32, 1, (3, 3)), (64, 2, (3, 3)), (128, 2, (3, 3)), (256, 2, (3, 3))]


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("resnet18", 512),
        ("vit_tiny", 192),
        ("swin_tiny", 768),
        ("poolformer_s12", 512),
        ("convnext_tiny", 768),
        ("wide_resnet28w2", 128),
        ("mobilenetv3_small_050", 1024),  # wider than its num_features
    ],
)
def test_backbones_take_large_and_small_crops(name, width):
    with torch.device("meta"):
        net = build_backbone(spec(name, 224))
        assert feature_width(net, spec(name, 224), {224, 96}) == width
    assert len(blocks(net)) >= 4


def test_solo_learns_names_exist():
    assert all(map(timm.is_model, ALIASES.values()))


def test_resnet_is_torchvisions():
    ours, theirs = build_backbone(spec("resnet18")).eval(), torchvision.models.resnet18().eval()
    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours(images), theirs(images))
    assert ours.layer1[0].bn2.weight.eq(1).all()


@pytest.mark.parametrize(("dataset", "kernel", "side"), [("cifar10", 3, 4), ("imagenet", 7, 1)])
def test_the_stem_follows_the_images(dataset, kernel, side):
    net = SimCLR(load_config({"data": {"dataset": dataset}})).backbone.eval()
    assert net.conv1.kernel_size[0] == kernel
    assert net.forward_features(torch.zeros(1, 3, 32, 32)).shape[-1] == side


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backbone.name=resnet81"], "backbone.name.*resnet"),
        (["backbone.kwargs.widht=3"], "backbone.kwargs.*widht"),
        (["backbone.stem=cifar"], "backbone.stem"),
        (["backbone.name=vit_tiny", "augmentations.0.crop_size=30"], "crop_size of 30"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(ConfigError, match=message):
        SimCLR(load_config("quickstart", overrides))


def test_stored_backbones_load_whole_or_not_at_all(tmp_path):
    net, images = build_backbone(spec("small_cnn")).eval(), torch.randn(2, 3, 32, 32)
    save_backbone(tmp_path, Stored(spec("small_cnn"), net.state_dict()))
    assert torch.equal(load_backbone(tmp_path)(images), net(images))
    save_backbone(tmp_path, Stored(spec("small_cnn"), dict(list(net.state_dict().items())[1:])))
    with pytest.raises(DataError, match=r"1 missing \(blocks.0.conv.weight"):
        load_backbone(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(DataError, match="Upgrade"):
        load_backbone(tmp_path)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_checkpoint_is_never_unpickled(tmp_path):
    torch.save({"format_version": 1, "state_dict": Trap()}, "a.ckpt")
    with pytest.raises(DataError, match="does not unpickle"):
        load_backbone("a.ckpt")
    assert not (tmp_path / "sprung").exists()
