"""Accuracy against training time, of the `fast` recipes beside each method's defaults.

It prints tables and a plot for docs/reference/results.md. Each finished run is kept in --out,
so the same command goes on after a stop.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from benchmarks.plot import accuracy_against_time
from lightning.pytorch import Callback
from results import evaluated

import solo
from solo import run_files, storage
from solo.config import Config
from solo.serialization import write_json

CNN = ("backbone.name=small_cnn",)
RESNET = ("backbone.name=resnet18", "backbone.kwargs.channels=[16,32,64,128]")
VIT = ("backbone.name=vit_tiny", "backbone.kwargs.embed_dim=96", "backbone.kwargs.depth=3")
AT_32_PX = ("augmentations.0.crop_size=32",)
_TIMED_STEPS = 40


@dataclass(frozen=True)
class Trial:
    label: str
    recipe: str | None  # None: the defaults of the method that `overrides` name
    steps: int
    overrides: tuple[str, ...]
    seeds: int = 1
    linear: bool = False  # whether the first seed also gets a linear evaluation


def defaults(method: str, steps: int, *overrides: str, seeds: int = 1) -> Trial:
    overrides = (f"method={method}", "optimizer.global_batch_size=128", *overrides)
    return Trial(f"{method} defaults", None, steps, overrides, seeds)


def fast(recipe: str, steps: int, *overrides: str, seeds: int = 1) -> Trial:
    return Trial(recipe, recipe, steps, overrides, seeds)


def with_linear(trial: Trial) -> Trial:
    return replace(trial, linear=True)


def without(part: str, *overrides: str) -> Trial:
    return replace(fast("fast", 70, *CNN, *overrides), label=f"without {part}")


SECTIONS: dict[str, list[Trial]] = {
    "headline": [
        with_linear(fast("fast/simclr", 70, *CNN, seeds=3)),
        fast("fast/simclr", 600, *CNN, seeds=3),
        with_linear(fast("fast/simclr", 3200, *CNN)),
        with_linear(defaults("simclr", 600, *CNN, seeds=3)),
        with_linear(defaults("simclr", 2400, *CNN)),
        fast("fast/byol", 180, *CNN),
        fast("fast/byol", 1200, *CNN),
        defaults("byol", 600, *CNN),
        defaults("byol", 2400, *CNN),
        fast("fast/dino", 180, *CNN),
        fast("fast/dino", 1200, *CNN),
        defaults("dino", 600, *CNN),
        defaults("dino", 2400, *CNN),
    ],
    "parts": [
        with_linear(fast("fast", 70, *CNN)),
        without("Muon", "optimizer.name=adamw"),
        without("the whitening layer", "backbone.whitening_layer=false"),
        with_linear(without("the loss on the features", "method_kwargs.feature_loss_weight=0")),
        without("small views", "view_schedule=[]"),
        without(
            "the rate and decay by length", "optimizer.lr=0.004", "optimizer.weight_decay=0.05"
        ),
        without("small heads", "method_kwargs.proj_hidden_dim=2048"),
        without("linear decay", "scheduler.name=warmup_cosine"),
    ],
    "resnet": [defaults("simclr", 200, *RESNET), fast("fast", 70, *RESNET)],
    "vit": [defaults("simclr", 200, *VIT), fast("fast", 70, *VIT)],
    "dinov2": [fast("fast/dinov2", 1000, *VIT)],
    "small": [
        defaults("simclr", 200, *CNN, *AT_32_PX, seeds=3),
        fast("fast", 70, *CNN, *AT_32_PX, seeds=3),
    ],
    "resnet18": [defaults("simclr", 2400), fast("fast", 250), fast("fast", 600)],
}


class Stopwatch(Callback):
    """From the first step to the last: a GPU's time on the clock, or a CPU's time over threads."""

    started: float | None = None
    seconds = 0.0

    def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
        if self.started is None:
            self.started = _now(model.device)

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        if self.started is not None and model.step == model.length.total_steps:
            self.seconds = _now(model.device) - self.started


def _now(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def trained(trial: Trial, seed: int, data: list[str], folder: Path) -> tuple[Path, float]:
    """The run's folder, and its seconds of training."""
    watch = Stopwatch()
    quiet = ["report.enabled=false", "enable_progress_bar=false", "checkpoint.enabled=false"]
    quiet += ["val_check_interval=1000000", "devices=1", "compile=false"]
    own = [f"max_steps={trial.steps}", f"seed={seed}", f"run_dir={folder / str(time.time_ns())}"]
    with contextlib.redirect_stdout(sys.stderr):
        run = solo.pretrain(trial.recipe, [*trial.overrides, *quiet, *own, *data], callbacks=watch)
    return run, watch.seconds


@functools.cache
def seconds_a_step(recipe: str | None, overrides: tuple[str, ...], data: tuple[str, ...]) -> float:
    """Of a short run, which spends the same fraction of its steps at each size as a long one."""
    with tempfile.TemporaryDirectory() as scratch:
        for steps in (3, _TIMED_STEPS):  # the first run warms the kernels up
            short = Trial("", recipe, steps, overrides)
            _, seconds = trained(short, 0, [*data, "check_val_every_n_epoch=0"], Path(scratch))
    return seconds / _TIMED_STEPS


def measured(trial: Trial, seed: int, data: list[str], folder: Path) -> dict[str, float]:
    """The seconds of training, and the kNN and linear accuracy."""
    if not (folder / "result.json").exists():
        run, seconds = trained(trial, seed, data, folder)
        cfg = solo.load_config(run / run_files.CONFIG)
        result = {"seconds": seconds, "knn": knn_accuracy(run, cfg)}
        if trial.linear and seed == 0:
            result["linear"] = evaluated(run, cfg, folder)["val_acc1"]
        write_json(folder / "result.json", result)
    return json.loads((folder / "result.json").read_bytes())


def knn_accuracy(run: Path, cfg: Config) -> float:
    if cfg.knn_eval.enabled:
        return run_files.final_metrics(run)["val_knn_acc1"]
    assert cfg.data.train_path and cfg.data.val_path
    return solo.knn(run, cfg.data.train_path, cfg.data.val_path, precision="auto")["acc1"]


def section_rows(name: str, data: list[str], out: Path, retime: bool) -> Iterator[dict[str, Any]]:
    for trial in SECTIONS[name]:
        stem = f"{trial.label}-{trial.steps}".replace("/", "-").replace(" ", "-")
        seeds = [measured(trial, s, data, out / name / f"{stem}-{s}") for s in range(trial.seeds)]
        means = {key: statistics.fmean(seed[key] for seed in seeds) for key in ("seconds", "knn")}
        if retime:
            means["seconds"] = trial.steps * seconds_a_step(trial.recipe, trial.overrides, (*data,))
        yield seeds[0] | means | {"trial": trial, "by_seed": [seed["knn"] for seed in seeds]}


def print_section(name: str, data: list[str], out: Path, retime: bool) -> None:
    print(f"\n{name}\n\n| Run | Steps | Seconds | kNN | By seed | Linear |\n{'| --- ' * 6}|")
    curves: dict[str, list[tuple[float, float]]] = {}
    for row in section_rows(name, data, out, retime):
        trial = row["trial"]
        by_seed = ", ".join(f"{knn:.1f}" for knn in row["by_seed"] if trial.seeds > 1)
        linear = f"{row['linear']:.1f}" if trial.linear else ""
        cells = f"{row['seconds']:.0f} | {row['knn']:.1f} | {by_seed} | {linear}"
        print(f"| {trial.label} | {trial.steps:,} | {cells} |", flush=True)
        curves.setdefault(trial.label, []).append((row["seconds"], row["knn"]))
    storage.write_text(out / f"{name}.svg", accuracy_against_time(curves))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="+", metavar="SECTION|KEY=VALUE", help=", ".join(SECTIONS))
    parser.add_argument(
        "--data", help="a folder with train/ and val/ (default: the shipped sample)"
    )
    parser.add_argument("--out", type=Path, help="a folder for the runs (default: a temporary one)")
    parser.add_argument(
        "--retime",
        action="store_true",
        help=f"take the seconds from {_TIMED_STEPS} new steps, if the runs shared their machine",
    )
    args = parser.parse_intermixed_args(argv)
    names = [word for word in args.words if "=" not in word]
    if not set(names) <= SECTIONS.keys():
        parser.error(f"the sections are {', '.join(SECTIONS)}")
    data = ["data.dataset=sample", "knn_eval.enabled=true"]
    if args.data:
        data = [f"data.{part}_path={Path(args.data, part)}" for part in ("train", "val")]
    data += [word for word in args.words if "=" in word]
    print(f"Images: {args.data or 'the shipped sample of Fashion-MNIST'}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            print_section(name, data, args.out or Path(scratch), args.retime)


if __name__ == "__main__":
    main()
