"""Small files of our own in solo-learn's dialect."""

import logging
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

import solo
from solo import ConfigError, load_config
from solo.cli import main
from tests.support import checkpoint

HEADER = """
defaults:
  - _self_
  - augmentations: mild.yaml
  - wandb: private.yaml
  - override hydra/hydra_logging: disabled
hydra: {output_subdir: null, run: {dir: .}}
"""
BODY = """
name: "mine"
method: "simsiam"
backbone: {name: "resnet18"}
method_kwargs: {proj_hidden_dim: 16, proj_output_dim: 16, pred_hidden_dim: 8, temperature: 0.2}
momentum: {base_tau: 0.99}
data: {dataset: cifar10, train_path: "./datasets", format: "dali", num_workers: 0, fraction: -1}
dali: {encode_indexes_into_labels: True}
augmentations: [{crop_size: 99}]
optimizer: {name: "sgd", batch_size: 16, lr: 0.5, classifier_lr: 0.1, weight_decay: 1e-5}
scheduler: {name: "warmup_cosine"}
max_epochs: 1000
devices: [0, 1]
accelerator: "gpu"
strategy: "ddp"
precision: 16
"""


@pytest.fixture(autouse=True)
def recipe(_in_empty_folder):
    grey = "{enabled: True, prob: 0.2}"
    files = {
        "a.yaml": HEADER + BODY,
        "augmentations/mild.yaml": f"- {{crop_size: 8, num_crops: 2, grayscale: {grey}}}",
        "augmentations/other.yaml": "- {crop_size: 24, num_crops: 2, mean: [0.1, 0.2, 0.3]}",
        "wandb/private.yaml": "{enabled: False, entity: None}",
    }
    for name, text in files.items():
        Path("recipes", name).parent.mkdir(exist_ok=True)
        Path("recipes", name).write_text(text)


def test_it_stays_the_same_experiment(caplog):
    cfg = load_config(
        "recipes/a.yaml", ["++seed=1", "+accumulate_grad_batches=2", "~data.fraction"]
    )
    assert (cfg.augmentations[0].crop_size, cfg.wandb.entity, cfg.precision) == (
        8,
        None,
        "16-mixed",
    )
    assert (cfg.scheduler.warmup_epochs, cfg.scheduler.warmup_start_lr) == (10, 6e-5)
    assert cfg.optimizer.scale_classifier_lr and cfg.optimizer.exclude_bias_n_norm_wd is False
    assert (cfg.backbone.stem, cfg.knn_eval.distance_func) == ("cifar_padded", "euclidean")
    [warning] = caplog.get_records("call")
    assert all(
        key in warning.message for key in ("dali", "momentum", "temperature", "grayscale.enabled")
    )
    assert load_config(cfg) == cfg


def test_groups_and_normalisation():
    cfg = load_config("recipes/a.yaml", ["augmentations=other", "data.dataset=custom"])
    assert (cfg.augmentations[0].crop_size, cfg.backbone.stem) == (24, "standard")
    assert (cfg.data.mean, cfg.data.std) == ([0.1, 0.2, 0.3], [0.229, 0.224, 0.225])


@pytest.mark.parametrize(("method", "kwargs"), [("mocov3", {"num_heads": 12}), ("byol", {})])
def test_heads_of_small_vits(method, kwargs):
    overrides = [f"method={method}", "backbone.name=vit_small", "~method_kwargs"]
    assert load_config("recipes/a.yaml", overrides).backbone.kwargs == kwargs


def test_other_mistakes_are_still_errors():
    with pytest.raises(ConfigError, match=r"optimizer\.lr\?"):
        load_config("recipes/a.yaml", ["optimizer.lrr=1"])


def test_resume_from_checkpoint_forks():
    assert load_config("recipes/a.yaml", ["resume_from_checkpoint=a.ckpt"]).fork_from == "a.ckpt"


@pytest.mark.matrix
def test_it_trains_and_is_evaluated(images):
    Path("recipes/linear.yaml").write_text(
        "hydra: {}\npretrained_feature_extractor: None\npretrain_method: simsiam\n"
        "backbone: {name: resnet18}\ndata: {dataset: custom, augmentations: {crop_size: 8}}\n"
        "optimizer: {name: sgd, batch_size: 16, lr: 0.1, weight_decay: 0}\n"
        "scheduler: {name: step, lr_decay_steps: [60, 80]}"
    )
    here = f"data.train_path={images}/train data.val_path={images}/val"
    here += " max_steps=2 devices=1 accelerator=cpu precision=32"
    assert (
        main(f"pretrain --config-path recipes --config-name a.yaml run_dir=a {here}".split()) == 0
    )
    assert (
        main(f"linear -c recipes/linear pretrained_feature_extractor=a run_dir=b {here}".split())
        == 0
    )
    assert checkpoint("b")["backbone_spec"] == checkpoint("a")["backbone_spec"]


def test_a_config_from_its_parser_is_not_scaled_again(caplog):
    caplog.set_level(logging.WARNING)
    cfg = OmegaConf.create(
        {
            "method": "byol",
            "backbone": {"name": "small_cnn"},
            "method_kwargs": {"proj_hidden_dim": 8},
            "data": {
                "dataset": "custom",
                "train_path": ".",
                "num_classes": 7,
                "num_large_crops": 2,
                "num_small_crops": 0,
            },
            "optimizer": {"name": "lars", "batch_size": 32, "lr": 0.3, "classifier_lr": 0.1},
            "momentum": {"classifier": False},
            "strategy": None,
            "resume_from_checkpoint": None,
        }
    )
    model = solo.methods.METHODS["byol"](cfg)
    assert {g["initial_lr"] for g in model.prepare(5).param_groups} == {0.3, 0.1}
    assert model(torch.randn(2, 3, 9, 9))["logits"].shape == (2, 7) and not caplog.text
