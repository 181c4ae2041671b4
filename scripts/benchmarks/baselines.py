"""What solo is measured against. In here `solo` means solo-learn: this runs in the peers' Python.

`task["config"]` is a resolved config of ours, as plain values.
"""

import importlib.util
import inspect
import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from PIL import Image, ImageFilter
from torch.utils.data import default_collate
from torchvision import transforms as T

from benchmarks.race import StepTimer, Task, report, take_turns

Transform = Callable[[Image.Image], Any]


def _peer(module: str, sign: str) -> Any:
    """Import `module`, or leave the race if the package that has `sign` is not installed."""
    try:
        found = importlib.util.find_spec(sign)
    except ModuleNotFoundError:
        found = None
    if not found:
        report(None)
    return import_module(module)


def _time_views(task: Task, transform: Callable[[dict[str, Any]], Transform]) -> None:
    views = task["config"]["augmentations"]
    each = [transform(view) for view in views for _ in range(view["num_crops"])]

    def read(path: str) -> Image.Image:
        return Image.open(path).convert("RGB")

    decoded = {path: read(path) for path in task["files"]} if task["in_memory"] else {}

    def work() -> int:
        for start in range(0, len(task["files"]), task["batch"]):
            images = (
                decoded.get(p) or read(p) for p in task["files"][start : start + task["batch"]]
            )
            default_collate([[make(image) for make in each] for image in images])
        return len(task["files"])

    take_turns(work)


def torchvision_views(task: Task) -> None:
    """The usual Pillow and torchvision pipeline."""
    data = task["config"]["data"]

    def transform(view: dict[str, Any]) -> Transform:
        jitter, blur, crop = dict(view["color_jitter"]), view["gaussian_blur"], view["rrc"]

        def blurred(image: Image.Image) -> Image.Image:
            sigma = random.uniform(blur["min_sigma"], blur["max_sigma"])
            return image.filter(ImageFilter.GaussianBlur(sigma))

        optional = [
            T.RandomApply(p=jitter.pop("prob"), transforms=[T.ColorJitter(**jitter)]),
            T.RandomGrayscale(view["grayscale"]["prob"]),
            T.RandomApply([blurred], blur["prob"]),
            T.RandomSolarize(128, view["solarization"]["prob"]),
            T.RandomHorizontalFlip(view["horizontal_flip"]["prob"]),
        ]
        scale, bicubic = (
            (crop["crop_min_scale"], crop["crop_max_scale"]),
            T.InterpolationMode.BICUBIC,
        )
        first = T.RandomResizedCrop(view["crop_size"], scale, interpolation=bicubic)
        last = T.ToTensor(), T.Normalize(data["mean"], data["std"])
        return T.Compose([first, *(step for step in optional if step.p), *last])

    _time_views(task, transform)


def _solo_learn_transform(view: dict[str, Any]) -> Transform:
    loader = _peer("solo.data.pretrain_dataloader", "solo.args")
    return loader.build_transform_pipeline(
        "custom", import_module("omegaconf").OmegaConf.create(view)
    )


def solo_learn_views(task: Task) -> None:
    _time_views(task, _solo_learn_transform)


def lightly_views(task: Task) -> None:
    """Its DINO view takes every setting that a BYOL view has."""
    module = _peer("lightly.transforms.dino_transform", "lightly")

    def transform(view: dict[str, Any]) -> Transform:
        jitter, crop = view["color_jitter"], view["rrc"]
        return module.DINOViewTransform(
            crop_size=view["crop_size"],
            crop_scale=(crop["crop_min_scale"], crop["crop_max_scale"]),
            cj_prob=jitter["prob"],
            cj_strength=1.0,
            cj_bright=jitter["brightness"],
            cj_contrast=jitter["contrast"],
            cj_sat=jitter["saturation"],
            cj_hue=jitter["hue"],
            random_gray_scale=view["grayscale"]["prob"],
            gaussian_blur=view["gaussian_blur"]["prob"],
            solarization_prob=view["solarization"]["prob"],
            hf_prob=view["horizontal_flip"]["prob"],
        )

    _time_views(task, transform)


def solo_learn_training(task: Task) -> None:
    """Its method, loader and Trainer, wired as its main_pretrain.py wires them."""
    import torch
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    loaders = _peer("solo.data.pretrain_dataloader", "solo.args")
    ours, timer = task["config"], StepTimer(task)
    optimizer = {
        k: ours["optimizer"][k] for k in ("name", "lr", "classifier_lr", "weight_decay", "kwargs")
    }
    # Ours has options for other papers' variants of LARS, which are no more work.
    known = inspect.signature(import_module("solo.utils.lars").LARS).parameters
    optimizer["kwargs"] = {k: v for k, v in optimizer["kwargs"].items() if k in known}
    values = {
        "method": ours["method"],
        "method_kwargs": {
            k: int(v) if k.endswith("epochs") else v for k, v in ours["method_kwargs"].items()
        },
        "momentum": ours["momentum"] or {},
        "backbone": {key: ours["backbone"][key] for key in ("name", "kwargs")},
        "optimizer": {**optimizer, "batch_size": task["batch"]},
        "scheduler": {"name": "warmup_cosine"},
        "data": {"dataset": "custom", "num_classes": ours["data"]["num_classes"]},
        "max_epochs": 1000,
    }
    values["data"] |= {"num_large_crops": 2, "num_small_crops": 0}
    cfg = import_module("omegaconf").OmegaConf.create(values)
    method = import_module("solo.methods").METHODS[cfg.method]
    if "depth" in cfg.backbone.kwargs:  # its own constructor fixes that
        vit = partial(import_module("timm").create_model, "vit_tiny_patch16_224", num_classes=0)
        method._BACKBONES["vit_tiny"] = lambda _, **kwargs: vit(**kwargs)
    model = method(cfg)
    if ours["backbone"]["stem"] == "cifar":  # ours, which is cheaper than its own with padding 2
        for net in (model.backbone, getattr(model, "momentum_backbone", model.backbone)):
            net.conv1, net.maxpool = (
                torch.nn.Conv2d(3, 64, 3, padding=1, bias=False),
                torch.nn.Identity(),
            )
    views = [
        loaders.NCropAugmentation(_solo_learn_transform(v), v["num_crops"])
        for v in ours["augmentations"]
    ]
    transform = loaders.FullTransformPipeline(views)
    dataset = loaders.prepare_datasets(
        "custom", transform, train_data_path=ours["data"]["train_path"]
    )
    Trainer(
        devices=1,
        max_epochs=1000,
        precision=ours["precision"],
        callbacks=[LambdaCallback(on_train_batch_end=lambda *_: timer())],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(
        model.to(memory_format=torch.channels_last),
        loaders.prepare_dataloader(dataset, task["batch"], task["peer_workers"]),
    )
