"""Prints the figures of each method in docs/reference/results.md, from a finished sweep."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.models import register_model
from torch import nn

import solo
from solo import run_files
from solo.backbones.spec import Stored
from solo.backbones.store import read_model, save_backbone
from solo.checkpoints import fingerprint
from solo.config import Config
from solo.config.convert import plain
from solo.config.dump import digest


@register_model
def raw_pixels(**_: Any) -> nn.Module:
    return nn.Flatten()


def evaluated(model: Path, cfg: Config, scratch: Path) -> dict[str, float]:
    """kNN and linear accuracy. A second call finds the finished run."""
    data = {key: getattr(cfg.data, key) for key in ("dataset", "train_path", "val_path")}
    config: dict[str, Any] = {"pretrained_feature_extractor": str(model), "data": data}
    config |= {"precompute": True, "devices": 1, "report": {"enabled": False}}
    config |= {"checkpoint": {"enabled": False, "dir": str(scratch)}, "log_every_n_steps": 500}
    config |= {"knn_eval": {"enabled": True}, "val_check_interval": 10**9}
    with contextlib.redirect_stdout(sys.stderr):
        return run_files.final_metrics(solo.linear(config))


def stored_once(stored: Stored, scratch: Path) -> Path:
    folder = scratch / f"{digest(plain(stored.spec))[:8]}-{fingerprint(stored.weights)}"
    save_backbone(folder, stored)
    return folder


def untrained(cfg: Config, scratch: Path) -> Path:
    fresh = solo.methods.METHODS[cfg.method](cfg)
    return stored_once(Stored(fresh.spec, fresh.backbone.state_dict()), scratch)


def raw(run: Path, scratch: Path) -> Path:
    spec = replace(read_model(run).spec, architecture="raw_pixels", kwargs={})
    return stored_once(Stored(spec, {}), scratch)


def images_a_second(cfg: Config) -> float:
    """Timed here and alone, since the points of a sweep may have shared the machine."""
    short = ["max_steps=20", "log_every_n_steps=4", "check_val_every_n_epoch=0"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        run = solo.pretrain(cfg, [*short, "report.enabled=false", f"run_dir={folder}/run"])
        return statistics.median(v for _, v in run_files.read_curves(run)["images_per_second"][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="the --out of `solo sweep sweeps/methods`")
    sweep = parser.parse_args().sweep
    (scratch := sweep / "evaluations").mkdir(exist_ok=True)
    finished = filter(run_files.is_finished, sweep.iterdir())
    configs = {run: solo.load_config(run / run_files.CONFIG) for run in finished}
    if not configs:
        parser.error(f"{sweep} holds no finished run")
    print("| Method | Backbone | kNN | Untrained | Linear | Untrained | Images a second |")
    print("| --- " * 7 + "|")
    for run, cfg in sorted(configs.items(), key=lambda item: item[1].method):
        after, before = (evaluated(m, cfg, scratch) for m in (run, untrained(cfg, scratch)))
        cells = [f"{m[name]:.1f}" for name in ("val_knn_acc1", "val_acc1") for m in (after, before)]
        cells.append(f"{images_a_second(cfg):.0f}")
        print(f"| `{cfg.method}` | {cfg.backbone.name} | {' | '.join(cells)} |", flush=True)
    pixels = evaluated(raw(run, scratch), cfg, scratch)
    print(f"| Raw pixels | | {pixels['val_knn_acc1']:.1f} | | {pixels['val_acc1']:.1f} | | |")


if __name__ == "__main__":
    main()
