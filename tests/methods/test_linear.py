"""Linear evaluation and fine-tuning."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import solo
from solo.data.dataset import open_dataset
from solo.methods import LinearModel
from solo.optim.plateau import Plateau
from tests.methods.test_own_loops import trainer
from tests.support import BACKBONES, checkpoint, tiny


def model(**changes):
    views = [{"crop_size": 16}]
    return LinearModel(
        {
            "backbone": BACKBONES["vit"],
            "data": {"num_classes": 4},
            "augmentations": views,
            **changes,
        }
    )


def test_solo_learns_constructor_and_batches():
    backbone = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    cfg = {"data": {"num_classes": 3}, "optimizer": {"batch_size": 9, "lr": 9}, "max_steps": 6}
    labels = torch.arange(9) % 3
    data = DataLoader(
        TensorDataset(torch.eye(3)[labels, :, None, None].expand(9, 3, 4, 4), labels), 9
    )
    (fitting := trainer()).fit(LinearModel(backbone, cfg=cfg), data, data)
    assert fitting.callback_metrics["val_acc1"] == 100


def test_layer_decay():
    tuned = model(finetune=True, optimizer={"lr": 1e-3, "layer_decay": 0.5})
    rates = {p: g["initial_lr"] for g in tuned.prepare(9).param_groups for p in g["params"]}
    net = tuned.backbone
    layers = tuned.classifier, net.blocks[1].mlp.fc1, net.blocks[0].mlp.fc1, net.patch_embed.proj
    assert [rates[layer.weight] for layer in layers] == pytest.approx([1e-3, 1e-3, 5e-4, 2.5e-4])


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_images_and_labels_are_mixed_alike_with_their_neighbour(kind):
    mixing, labels, shares = model(**{kind: 1.0}), torch.arange(4), set()
    for mixing.clock.step in range(5):
        images, soft = mixing._mixed(labels.float().view(4, 1, 1, 1).repeat(1, 3, 16, 16), labels)
        torch.testing.assert_close(images.mean((1, 2, 3)), soft @ labels.float())
        assert not soft[:2, 2:].any()
        shares.add(soft[0, 0].item())
    assert len(shares) == 5


def test_label_smoothing():
    smoothing = model(label_smoothing=0.2, optimizer={"lr": 0.1})
    torch.nn.init.normal_(smoothing.classifier.weight)
    images, labels = torch.randn(4, 3, 16, 16), torch.arange(4)
    log_p = F.log_softmax(smoothing(images)["logits"], 1)
    expected = -(0.8 * log_p.diagonal().mean() + 0.2 * log_p.mean())
    torch.testing.assert_close(smoothing.training_step((images, labels)), expected)


def test_fine_tuning_moves_the_backbone_and_randaugment_the_views(images):
    pretrained = solo.pretrain(tiny(images, "mae", "vit"))
    options = [f"pretrained_feature_extractor={pretrained}", "finetune=true", "max_steps=3"]
    runs = (
        pretrained,
        *(
            solo.linear(tiny(images, "mae", "vit"), [*options, f"auto_augment={on}"])
            for on in ("false", "true")
        ),
    )
    weights = [checkpoint(run)["state_dict"]["backbone.blocks.0.mlp.fc1.weight"] for run in runs]
    assert len(torch.stack(weights).unique(dim=0)) == 3


def test_a_fraction_keeps_the_classes_balanced(images):
    small, large = (
        open_dataset(solo.load_config(tiny(images, data={"fraction": f}))).train for f in (0.1, 0.5)
    )
    assert np.bincount(small.labels).tolist() == [4, 4, 4] and len(large) == 66
    assert set(small.indexes) < set(large.indexes)


def test_plateau_is_torchs():
    ours, optimizer = Plateau(), torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for loss in [3, 2, *[2] * 12, 1, *[1.5] * 30]:
        state, ours = ours.state_dict(), Plateau()
        ours.load_state_dict(state)
        ours.observe(loss)
        theirs.step(loss)
        assert ours.factor == pytest.approx(optimizer.param_groups[0]["lr"])
    assert ours.factor == pytest.approx(1e-3)
