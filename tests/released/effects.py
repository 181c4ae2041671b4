"""For each released config key, a value that must change what a tiny run does.

An entry is `KEY=VALUE`, and after it any overrides without which the key has nothing to act on.
"""

import contextlib
import functools
import io
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback

import solo
from solo import checkpoints, distributed
from solo.errors import SoloError
from tests.extensions import tiny_cnn
from tests.support import checkpoint, make_folders, rows, saved_backbone, tiny

_VIEW = "augmentations.0"
_LINEAR = "method=linear"
_KNN = "knn_eval.enabled=true"
_VIT = ("backbone.name=vit_tiny", "backbone.kwargs={patch_size: 8, embed_dim: 6, depth: 2}")
_RESNET = ("backbone.name=resnet18", "backbone.kwargs={channels: [2, 2, 2, 4], layers: [1,1,1,1]}")
_LOCAL_VIEWS = "augmentations=[{num_crops: 1}, {num_crops: 1}, {num_crops: 1, relative_size: 0.5}]"
_BROKEN = "data.train_path=../broken"
_WANDB = "wandb.enabled=true"

_OF_WEIGHTS = [
    "method=simclr",
    "method_kwargs={pred_hidden_dim: 5}",
    "backbone.name=small_cnn",
    ("backbone.kwargs={depth: 1}", *_VIT),
    ("backbone.stem=standard", *_RESNET),
    "backbone.weights=../model",
    "backbone.frozen_share=0.5",
    ("backbone.train_last_blocks=1", *_VIT),
    "momentum.base_tau=0.5",
    ("momentum.final_tau=0.5", "momentum.base_tau=0.3"),
    "data.dataset=imagenet100",
    ("data.train_path=../val", "data.val_path=null"),
    ("data.val_fraction=0.3", "data.val_path=null"),
    "data.no_labels=true",
    "data.fraction=0.7",
    "data.channels=1",
    "data.mean=[0.1, 0.1, 0.1]",
    "data.std=[0.9, 0.9, 0.9]",
    "data.executor=device",
    f"{_VIEW}.rrc.enabled=false",
    f"{_VIEW}.rrc.crop_min_scale=0.9",
    f"{_VIEW}.rrc.crop_max_scale=0.5",
    f"{_VIEW}.color_jitter.prob=0.1",
    f"{_VIEW}.color_jitter.brightness=0.1",
    f"{_VIEW}.color_jitter.contrast=0.1",
    f"{_VIEW}.color_jitter.saturation=0.9",
    f"{_VIEW}.color_jitter.hue=0.4",
    f"{_VIEW}.grayscale.prob=1",
    f"{_VIEW}.gaussian_blur.prob=1",
    f"{_VIEW}.gaussian_blur.min_sigma=1",
    f"{_VIEW}.gaussian_blur.max_sigma=0.5",
    f"{_VIEW}.solarization.prob=1",
    f"{_VIEW}.equalization.prob=1",
    f"{_VIEW}.horizontal_flip.prob=1",
    f"{_VIEW}.vertical_flip.prob=1",
    f"{_VIEW}.rotate90.prob=1",
    f"{_VIEW}.rand_augment=rand-m9-mstd0.5-inc1",
    f"{_VIEW}.crop_size=12",
    f"{_VIEW}.num_crops=3",
    ("augmentations.2.relative_size=0.75", _LOCAL_VIEWS),
    "optimizer.name=adamw",
    "optimizer.global_batch_size=6",
    "optimizer.batch_size=6",
    "optimizer.lr=0.1",
    ("optimizer.lr_grid=[0.5, 2]", _LINEAR),
    "optimizer.lr_scaling=sqrt",
    "optimizer.classifier_lr=0.7",
    "optimizer.scale_classifier_lr=true",
    "optimizer.weight_decay=0.1",
    "optimizer.final_weight_decay=0.1",
    ("optimizer.layer_decay=0.5", *_VIT),
    "optimizer.exclude_bias_n_norm_wd=true",
    "optimizer.kwargs={momentum: 0.5}",
    "scheduler.name=exponential",
    "scheduler.warmup_epochs=1",
    ("scheduler.warmup_start_lr=0.001", "scheduler.warmup_epochs=1"),
    "scheduler.min_lr=0.001",
    ("scheduler.lr_decay_steps=[1]", "scheduler.name=step", "scheduler.lr_decay_steps=[5]"),
    ("scheduler.gamma=0.5", "scheduler.name=exponential"),
    "scheduler.interval=epoch",
    "seed=6",
    ("max_epochs=2", "max_steps=null", "max_epochs=1"),
    "max_steps=2",
    "accumulate_grad_batches=2",
    "gradient_clip_val=0.001",
    ("gradient_clip_algorithm=value", "gradient_clip_val=0.001"),
    "precision=32-true",
    ("finetune=true", _LINEAR),
    ("precompute=true", _LINEAR),
    ("label_smoothing=0.2", _LINEAR),
    ("mixup=0.8", _LINEAR),
    ("cutmix=1.0", _LINEAR),
    ("auto_augment=true", _LINEAR),
]
# The part of `outcome` that must change -> the entries
_ENTRIES = {
    "weights": _OF_WEIGHTS,
    "metrics": [
        "data.val_path=null",
        "knn_eval.enabled=true",
        ("knn_eval.k=1", _KNN),
        ("knn_eval.temperature=1e-4", _KNN),
        ("knn_eval.distance_func=euclidean", _KNN),
        "log_every_n_steps=3",
        "check_val_every_n_epoch=2",
        "val_check_interval=1",
    ],
    "folder": ["name=other", "run_dir=other", "checkpoint.dir=other"],
    "files": [
        ("checkpoint.enabled=false", "checkpoint.keep_prev=true"),
        ("checkpoint.frequency=2", "checkpoint.keep_prev=true"),
        ("checkpoint.every_n_steps=1", "checkpoint.keep_prev=true"),
        "checkpoint.keep_prev=true",
        "tensorboard.enabled=true",
        "report.enabled=true",
    ],
    "passes": [
        ("backbone.grad_checkpointing=true", *_VIT),
        ("optimizer.micro_batch_size=4", *_VIT),
        "performance.disable_channel_last=true",
    ],
    "process": [
        "data.num_workers=1",
        ("data.worker_start_method=spawn", "data.num_workers=1"),
        "deterministic=true",
        "compile=true",
        "distributed_timeout=7",
    ],
    "wandb": [
        _WANDB,
        ("wandb.project=other", _WANDB),
        ("wandb.entity=other", _WANDB),
        ("wandb.group=other", _WANDB),
        ("wandb.offline=true", _WANDB),
    ],
    "progress": ["enable_progress_bar=true"],
    "error": [
        "imports=[tests.extensions, no_such_module]",
        "data.num_classes=2",
        "data.max_pixels=10",
        ("data.max_skipped=0", _BROKEN),
    ],
}
# These take several processes, a GPU or stored files. The named tests have them.
ELSEWHERE = {
    "tests/train/test_launchers.py": ["accelerator", "devices", "num_nodes"],
    "tests/train/test_layout.py": ["strategy", "sync_batchnorm"],
    "tests/backbones/test_solo_learn.py": ["pretrain_method"],
    "tests/train/test_folder.py": ["auto_resume.enabled"],
}
WITHOUT_EFFECT = ["data.format"]  # as the manual says


def entries():
    """Key -> (the part that changes, the override, its context)"""
    found = {}
    for part, listed in _ENTRIES.items():
        for entry in listed:
            override, *context = [entry] if isinstance(entry, str) else entry
            key = override.partition("=")[0].replace("augmentations.2", _VIEW)
            found[key] = part, override, tuple(context)
    return found


def make_inputs(root):
    """What the entries find in `..`. The classes of val/ are mixed up, so that kNN has doubts."""
    make_folders(root, train=18, val=30)
    for path in sorted(root.glob("val/*/*.png"))[::2]:
        path.rename(root / "val" / "ant" / path.name)
    make_folders(root / "more", train=18, val=0)
    (root / "more" / "train").rename(root / "broken")
    for name in ("a", "b"):  # an epoch may leave one out
        (root / "broken" / "ant" / f"{name}.png").write_bytes(b"")
    saved_backbone(root / "model", tiny_cnn.__name__)
    return root


class _Watcher(Callback):
    def __init__(self):
        self.passes = []  # through the backbone's innermost layers, and how their input lies
        self.process = None

    def on_train_start(self, trainer, model):
        def note(layer, inputs):
            self.passes.append((inputs[0].shape, inputs[0].stride()))

        for layer in model.backbone.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                layer.register_forward_pre_hook(note)

    def on_train_batch_start(self, *_):
        workers = [type(child).__name__ for child in multiprocessing.active_children()]
        self.process = self.process or (workers, torch.are_deterministic_algorithms_enabled())


@contextlib.contextmanager
def _instead_of_wandb():
    stand_in = mock.MagicMock()
    stand_in.setup().settings.mode = "online"
    stand_in.init.return_value.dir = "wandb/files"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", stand_in)
        yield stand_in


def _where_to(arguments):
    return [arguments.get(name) for name in ("project", "entity", "group", "mode")]


@functools.cache
def outcome(root, *overrides):
    """Of three steps across an epoch's end, in a new folder in `root`."""
    config = tiny(root, "byol", max_steps=3, optimizer={"global_batch_size": 8})
    config["method_kwargs"] = {"proj_hidden_dim": 8, "proj_output_dim": 8}
    train = solo.pretrain
    if _LINEAR in overrides:
        train = solo.linear
        del config["method"], config["method_kwargs"], config["augmentations"]
        config["backbone"] = {"weights": "../model"}
    watcher = _Watcher()
    with (
        contextlib.redirect_stderr(io.StringIO()) as errors,
        contextlib.redirect_stdout(io.StringIO()) as printed,
        _instead_of_wandb() as wandb,
        mock.patch.object(distributed, "process_group", wraps=distributed.process_group) as group,
        contextlib.chdir(tempfile.mkdtemp(dir=root)),
        mock.patch("torch.compile", side_effect=lambda function, **_: function) as compiled,
    ):
        try:
            run = train(config, overrides, callbacks=watcher)
        except SoloError as error:
            return {"error": str(error)}
        finally:
            torch.use_deterministic_algorithms(False)
        return {
            "weights": checkpoints.fingerprint(checkpoint(run)["state_dict"]),
            "metrics": rows(run),
            "folder": os.path.relpath(run).rpartition("-")[0],  # without the digest of its keys
            "files": sorted(path.name for path in Path(run).iterdir()),
            "passes": watcher.passes,
            "process": (watcher.process, compiled.called, group.call_args),
            "wandb": [_where_to(call.kwargs) for call in wandb.init.call_args_list],
            "progress": "3/3" in printed.getvalue() + errors.getvalue(),
            "error": None,
        }
