"""Linear evaluation and fine-tuning."""

import csv
import json
from pathlib import Path
from unittest import mock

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
from tests.support import BACKBONES, assert_same_run, checkpoint, saved_backbone, tiny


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


def test_a_rate_of_the_users_own_outlasts_the_grid():
    tuned = model(finetune=True, optimizer={"lr": 1e-3})
    tuned.scale_rate(tuned.backbone.norm, 0.5)
    rates = {p: g["initial_lr"] for g in tuned.prepare(9).param_groups for p in g["params"]}
    assert rates[tuned.backbone.norm.weight] == pytest.approx(5e-4)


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


def evaluated(images, *overrides):
    model = "model" if Path("model").exists() else saved_backbone("model", "small_cnn")
    config = {
        key: tiny(images)[key] for key in ("data", "precision", "report", "enable_progress_bar")
    }
    config |= {"pretrained_feature_extractor": model, "max_steps": 6, "log_every_n_steps": 1}
    config |= {"optimizer": {"global_batch_size": 32}}
    config |= {"augmentations": [{"rrc": {"enabled": False}}], "accelerator": "cpu"}
    run = solo.linear(config, ["data.fit=center", *overrides])
    return run, json.loads((run / "summary.json").read_text())


def test_each_rate_of_the_grid_trains_as_it_would_alone(images):
    run, summary = evaluated(images, "optimizer.lr=[1e-7, 30]")
    for number, rate in enumerate((1e-7, 30)):
        alone, its = evaluated(images, f"optimizer.lr={rate}")
        ours = checkpoint(run)["state_dict"][f"classifier.{number}.weight"]
        torch.testing.assert_close(ours, checkpoint(alone)["state_dict"]["classifier.weight"])
        assert summary[f"val_acc1_lr_{rate:g}"] == its["val_acc1"]
    assert summary["val_acc1"] == summary[f"val_acc1_lr_{summary['best_lr']:g}"]


def test_the_best_rate_stands_for_all():
    grid, labels = model(optimizer={"lr": [1, 2, 3]}), torch.arange(4)
    grid.prepare(6)
    grid.classifier[1].weight.data[:, :4] = torch.eye(4)
    feats = torch.eye(12)[[0, 1, 2, 0]]
    grid.validation_step((feats, labels))
    metrics = grid.validation_metrics()
    assert (metrics["best_lr"], metrics["val_acc1"], metrics["val_acc1_lr_3"]) == (2, 75, 25)
    assert grid.tally.per_class == [(1, 1), (1, 1), (1, 1), (0, 1)]
    assert grid(feats)["logits"].argmax(1).tolist() == [0, 1, 2, 0]


def test_precomputing_gives_the_same_run_from_one_pass(images):
    from solo.backbones.cnns import SmallCNN

    streamed, _ = evaluated(images)
    with mock.patch.object(
        SmallCNN, "forward_head", autospec=True, side_effect=SmallCNN.forward_head
    ) as head:
        run, summary = evaluated(images, "precompute=true")
    assert sum(len(call.args[1]) for call in head.call_args_list if len(call.args[1]) > 1) == 141
    assert_same_run(run, streamed)
    assert len([name for name in summary if name.startswith("val_acc1_lr_")]) == 7
    _, *classes = csv.reader((run / "per_class.csv").read_text().splitlines())
    assert [row[:2] for row in classes] == [["ant", "4"], ["bee", "4"], ["cat", "3"]]
    assert sum(int(n) * float(acc) for _, n, acc in classes) / 11 == pytest.approx(
        summary["val_acc1"]
    )


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["finetune=true", "precompute=true"], "cannot go with finetune"),
        (["finetune=true", "optimizer.lr=[1, 2]"], "solo sweep"),
        (["optimizer.lr=[1, 1]"], "each once"),
    ],
)
def test_mistakes(overrides, said):
    with pytest.raises(solo.ConfigError, match=said):
        solo.load_config("linear/cifar10", overrides)


def test_a_rate_on_the_command_line_replaces_a_recipes_grid():
    assert len(solo.load_config("linear/cifar10").optimizer.lr_grid) > 1
    assert solo.load_config("linear/cifar10", ["optimizer.lr=0.7"]).optimizer.lr_grid is None
