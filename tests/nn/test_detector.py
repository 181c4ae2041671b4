"""The pyramid on any backbone, and FCOS beside torchvision's own."""

import pytest
import torch
from torch import nn
from torchvision.models.detection.fcos import FCOS

from solo import rng
from solo.backbones import BackboneSpec, build_backbone
from solo.backbones.levels import find_levels
from solo.errors import ConfigError
from solo.inference.dense import DenseNetwork, DenseSpec
from solo.losses.fcos import fcos_loss_sums
from solo.nn.detector import BACKGROUND, IGNORED, Assignment, Detector, Predictions
from solo.nn.mask_decoder import MaskDecoder
from solo.nn.pyramid import Level

SHAPE = (160, 224)
NO_BOXES = torch.zeros(0, 4)


def random_boxes(count, seed):
    generator = torch.Generator().manual_seed(seed)
    sides = torch.tensor(SHAPE[::-1])
    points = (torch.rand(count, 2, 2, generator=generator) * sides).sort(1).values
    return points.flatten(1), torch.randint(3, (count,), generator=generator)


def detector():
    with rng.seeded("detector"):
        return Detector([Level(-1, 4, (5, 7))] * 3, SHAPE, 3, 32, 1)


def test_the_loss_and_its_gradient_are_torchvisions():
    ours = detector()
    assign = Assignment(SHAPE)
    each = [random_boxes(count, seed) for seed, count in enumerate([6, 0, 1, 12])]
    labels, distances = map(torch.stack, zip(*(assign(*b, NO_BOXES) for b in each), strict=True))
    found = ours([torch.randn(4, 35, 4)] * 3)
    sums = fcos_loss_sums(found, labels, distances)

    ours.out_channels = 32
    reference = FCOS(ours, 3, head=ours.fcos).compute_loss(
        [{"boxes": corners, "labels": classes} for corners, classes in each],
        {
            "cls_logits": found.logits,
            "bbox_regression": found.distances,
            "bbox_ctrness": found.centreness[..., None],
        },
        [assign.anchors] * 4,
        assign.locations.per_level,
    )
    count = (labels >= 0).sum()
    assert count > 50
    terms = torch.stack(list(sums.values())) / count
    wanted = torch.stack(list(reference.values()))
    torch.testing.assert_close(terms, wanted)
    params = list(ours.parameters())
    gradients = [torch.autograd.grad(t.sum(), params, retain_graph=True) for t in (terms, wanted)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("seed", range(5))
def test_the_targets_decode_to_their_boxes(seed):
    corners, classes = random_boxes(5, seed)
    labels, distances = Assignment(SHAPE)(corners, classes, NO_BOXES)
    blank = torch.zeros(1, len(labels))
    decoded = detector().decode(Predictions(blank[..., None], distances[None], blank))[0][0]
    pixels = decoded[labels >= 0] * torch.tensor(SHAPE[::-1]).repeat(2)
    gaps, nearest = (pixels[:, None] - corners).abs().amax(2).min(1)
    assert len(gaps) and gaps.max() < 1e-3
    assert torch.equal(classes[nearest], labels[labels >= 0])


def test_no_answer_inside_a_crowd_is_wrong():
    assign = Assignment(SHAPE)
    box, crowd = torch.tensor([[10.0, 10, 40, 40]]), torch.tensor([[0.0, 0, 100, 80]])
    labels, distances = assign(box, torch.tensor([2]), crowd)
    inside = (assign.locations.centres < crowd[0, 2:]).all(1)
    assert set(labels[inside].tolist()) == {2, IGNORED}
    assert set(labels[~inside].tolist()) == {BACKGROUND}
    logits = torch.zeros(1, len(labels), 3, requires_grad=True)
    found = Predictions(logits, torch.ones(1, len(labels), 4), torch.zeros(1, len(labels)))
    fcos_loss_sums(found, labels[None], distances[None])["class_loss"].backward()
    assert torch.equal(logits.grad[0].any(1), labels != IGNORED)


def backbone(name, size=64, **kwargs):
    return build_backbone(BackboneSpec(name, kwargs, "standard", size, 1.0, [0.5] * 3, [0.2] * 3))


@pytest.mark.parametrize(
    ("name", "kwargs", "layers", "sides"),
    [
        ("resnet18", {}, [1, 3, 5, -1], [16, 8, 4, 2]),
        ("torchvision/resnet18", {}, [1, 3, 5, -1], [16, 8, 4, 2]),
        ("convnext_atto", {}, [0, 1, 2, -1], [16, 8, 4, 2]),
        ("vit_tiny", {"depth": 8, "embed_dim": 12}, [1, 3, 5, -1], [4] * 4),
        pytest.param("swin_tiny", {}, [0, 1, 2, -1], [16, 8, 4, 2], marks=pytest.mark.matrix),
        pytest.param(
            "efficientnet_b0", {}, [2, 4, 10, -1], [16, 8, 4, 2], marks=pytest.mark.matrix
        ),
    ],
)
def test_a_pyramid_reads_the_last_map_of_each_stride(name, kwargs, layers, sides):
    net = backbone(name, **kwargs)
    levels = find_levels(net, 3, (64, 64), MaskDecoder.strides)
    assert [level.layer for level in levels] == layers
    assert [level.grid for level in levels] == [(side, side) for side in sides]
    network = DenseNetwork(net, "segmentation", DenseSpec(layers, 32), (3, 64, 64), 5)
    logits = network(torch.randn(2, 3, 64, 64))
    assert logits.shape == (2, 5, 16, 16)
    logits.sum().backward()  # DDP would wait for a parameter without a gradient
    assert [n for n, p in network.head.named_parameters() if p.grad is None] == []


def test_a_network_without_maps_is_refused():
    net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 96 * 96, 4))
    with pytest.raises(ConfigError, match="feature maps or patch tokens"):
        find_levels(net, 3, (96, 96), Detector.strides)
