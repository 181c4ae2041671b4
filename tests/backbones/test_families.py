"""The adapter's protocol, over one small member of each family."""

import copy

import pytest
import timm
import torch
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from solo import ConfigError
from solo.backbones import BackboneSpec, build_backbone
from solo.backbones.build import timm_arguments
from solo.backbones.families import ViTAdapter, adapter_for, vit_adapter_for
from solo.nn.positions import RESIZINGS, resize_positions, sincos
from solo.nn.tokens import Tokens, take
from solo.nn.vit import PatchPredictor

TINY = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8}
VITS = {
    "vit": ("vit_tiny", {"reg_tokens": 2}),
    "vit-avg": ("vit_tiny", {"global_pool": "avg", "class_token": False}),
    "vit-avgmax": ("vit_tiny", {"global_pool": "avgmax", "pool_include_prefix": True}),
    "vit-map": ("vit_tiny", {"global_pool": "map"}),
    "eva02": ("eva02_tiny_patch14_224", {}),
    "dinov3": ("vit_small_patch16_dinov3", {"reg_tokens": 3, "init_values": 1.0}),
    "mixed-rope": ("vit_small_patch16_rope_mixed_ape_224", {"init_values": 1.0}),
}
NETS = VITS | {"distilled": ("deit_tiny_distilled_patch16_224", {})}
close = torch.testing.assert_close


def spec(name, **kwargs):
    return BackboneSpec(name, kwargs, "standard", 32, 1.0, [0.5] * 3, [0.5] * 3)


def spec_of(kind):
    name, kwargs = NETS[kind]
    return spec(name, **TINY, **kwargs)


def network(kind):
    torch.manual_seed(0)
    net = build_backbone(spec_of(kind)).double().eval()
    for name, param in net.named_parameters():
        if "attn" in name:  # so that attention is far from uniform, and positions matter
            nn.init.normal_(param, std=0.3)
    return net


def pictures(height=32, width=48):
    return torch.randn(2, 3, height, width, dtype=torch.float64)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.names.add(op.__name__)
        self.dtypes.add(getattr(result, "dtype", None))
        return result


def pooling_sequential():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("make", "grid", "is_vit"),
    [
        (lambda: network("vit"), (4, 8), True),
        (lambda: network("dinov3"), (4, 8), True),
        (lambda: network("distilled"), (4, 8), False),
        (lambda: build_backbone(spec("small_cnn")), (4, 8), False),
        (lambda: build_backbone(spec("test_resnet")), (1, 2), False),
        (pooling_sequential, (8, 16), False),
    ],
)
def test_every_family_gives_features_tokens_and_structure(make, grid, is_vit):
    net, images = make().double().train(), pictures(32, 64)
    before = copy.deepcopy(net.state_dict())
    adapter = adapter_for(net)
    assert adapter.grid(images) == grid and net.training
    close(net.state_dict(), before)
    tokens = adapter.tokens(images)
    close(tokens.pooled, adapter.features(images))
    assert tokens.patches.shape[1] == grid[0] * grid[1]
    assert isinstance(adapter, ViTAdapter) == is_vit

    layers = adapter.layers()
    last = max(layers.values())
    groups = param_groups_layer_decay(net, layer_decay=0.5)
    expected = {param: group["lr_scale"] for group in groups for param in group["params"]}
    assert {p: 0.5 ** (last - layers[name]) for name, p in net.named_parameters()} == expected


def test_what_a_family_cannot_do_is_said():
    with pytest.raises(ConfigError, match="Patch features need"):
        adapter_for(nn.Flatten()).tokens(pictures())
    with pytest.raises(ConfigError, match="needs a vision transformer"):
        vit_adapter_for(pooling_sequential())


def test_structure_of_a_vit():
    net = network("eva02")
    vit = vit_adapter_for(net)
    assert (vit.patch_size, vit.width, vit.blocks()) == (8, 32, list(net.blocks))
    assert {"cls_token", "pos_embed", "patch_embed.proj.bias"} <= vit.no_weight_decay()
    assert "patch_embed.proj.weight" not in vit.no_weight_decay()
    weights = vit.attention(pictures())
    assert weights.shape == (2, 24) and weights.min() > 0 and weights.sum(1).max() < 1


@pytest.mark.parametrize("kind", VITS)
def test_masked_input(kind):
    vit, images = vit_adapter_for(network(kind)), pictures()
    whole = vit.tokens(images)
    # Each patch keeps its position, rotary or not, wherever it stands in the sequence.
    order = torch.rand(2, 24).argsort(1)
    shuffled = vit.visible_tokens(images, order)
    close(shuffled.patches, take(whole.patches, order))
    close(shuffled.pooled, whole.pooled)

    valid = torch.arange(24) < torch.tensor([[7], [12]])
    padded = vit.visible_tokens(images, order, valid)
    for row, count in enumerate((7, 12)):
        alone = vit.visible_tokens(images[row, None], order[row, None, :count])
        close(padded.pooled[row], alone.pooled[0])
        close(padded.patches[row, :count], alone.patches[0])

    mask, token = torch.zeros(2, 24, dtype=torch.bool), torch.randn(32)
    close(vit.masked_tokens(images, mask, token), whole)
    mask[:, 1] = True
    changed = images.clone()
    changed[..., :8, 8:16] = 9
    close(vit.masked_tokens(changed, mask, token), vit.masked_tokens(images, mask, token))


def test_the_predictor_ignores_padding():
    predictor = PatchPredictor(8, 8, 16, 1, 2).double()
    tokens = Tokens(None, torch.randn(2, 1, 8).double(), torch.randn(2, 6, 8).double())
    keep, wanted = torch.randint(12, (2, 6)), torch.randint(12, (2, 3, 4))
    valid = (torch.arange(6) < 4).expand(2, 6), (torch.arange(4) < 3).expand(2, 3, 4)
    padded = predictor(tokens, keep, wanted, (3, 4), *valid)
    fewer = tokens._replace(patches=tokens.patches[:, :4])
    alone = predictor(fewer, keep[:, :4], wanted[..., :3], (3, 4))
    close(padded.unflatten(1, (3, 4))[:, :, :3].flatten(1, 2), alone)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["vit-avg", "eva02"])
def test_the_adapter_traces_as_one_graph(kind):
    net, images = network(kind), pictures()
    keep, valid = torch.randint(24, (2, 9)), (torch.arange(9) < 5).expand(2, 9)

    def run(images):
        return vit_adapter_for(net).visible_tokens(images, keep, valid).pooled

    close(torch.compile(run, backend="eager", fullgraph=True)(images), run(images))


@pytest.mark.parametrize("resizing", RESIZINGS)
@pytest.mark.parametrize("new", [(2, 2), (3, 9), (5, 4), (11, 7)])
def test_the_matrix_resizes_as_interpolation_does(resizing, new):
    positions = torch.randn(35, 6, dtype=torch.float64)
    interpolated = resize_positions(positions, (5, 7), new, resizing)
    multiplied = resize_positions(positions.requires_grad_(), (5, 7), new, resizing)
    close(multiplied, interpolated, rtol=0, atol=1e-13)


def test_autocast_does_not_round_positions():
    positions = torch.randn(16, 6, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        resized = resize_positions(positions, (4, 4), (3, 3), "plain")
    close(resized, resize_positions(positions, (4, 4), (3, 3), "plain"))


@pytest.mark.parametrize("kind", ["vit", "eva02", "mixed-rope", "distilled"])
def test_small_crops_give_timms_features_without_a_bicubic_backward(kind):
    net, images = network(kind).float(), pictures(16, 24).float()
    name, arguments = timm_arguments(spec_of(kind))
    theirs = timm.create_model(name, **arguments).eval()
    theirs.load_state_dict(net.state_dict())
    with Operators() as seen:
        feats = net(images)
        feats.square().sum().backward()
    close(feats, theirs(images), rtol=1e-4, atol=1e-4)
    assert net.pos_embed.grad.any()
    assert not [name for name in seen.names if "bicubic" in name and "backward" in name]
    net.to("meta")(images.to("meta")).sum().backward()


def test_sincos_makes_no_float64_for_a_float32_model():
    with Operators() as seen:
        positions = sincos((3, 5), 16, torch.empty(0))
    assert torch.float64 not in seen.dtypes
    square = sincos(5, 16, torch.empty(0).double())
    close(positions, square[:15].float())
