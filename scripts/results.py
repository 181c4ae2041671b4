"""Prints the table of docs/results.md from the finished runs of a sweep."""

import argparse
import contextlib
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.models import register_model
from torch import nn

import solo
from solo import runs
from solo.backbones.spec import Stored
from solo.backbones.store import save_backbone
from solo.checkpoints import fingerprint
from solo.config import Config
from solo.config.convert import plain
from solo.config.experiment import digest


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
        return runs.final_metrics(solo.linear(config))


def stored_once(stored: Stored, scratch: Path) -> Path:
    folder = scratch / f"{digest(plain(stored.spec))[:8]}-{fingerprint(stored.weights)}"
    save_backbone(folder, stored)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="the --out of `solo sweep sweeps/methods`")
    sweep = parser.parse_args().sweep
    (scratch := sweep / "evaluations").mkdir(exist_ok=True)
    print("| Method | Backbone | kNN | Untrained | Linear | Untrained | Images a second |")
    print("| --- " * 7 + "|")
    for run in sorted(filter(runs.is_finished, sweep.iterdir())):
        cfg = solo.load_config(run / runs.CONFIG)
        fresh = solo.methods.METHODS[cfg.method](cfg)
        start = stored_once(Stored(fresh.spec, fresh.backbone.state_dict()), scratch)
        after, before = evaluated(run, cfg, scratch), evaluated(start, cfg, scratch)
        cells = [f"{m[name]:.1f}" for name in ("val_knn_acc1", "val_acc1") for m in (after, before)]
        speed = statistics.median(value for _, value in runs.read_curves(run)["images_per_second"])
        print(f"| `{cfg.method}` | {cfg.backbone.name} | {' | '.join(cells)} | {speed:.0f} |")
    pixels = stored_once(
        Stored(replace(fresh.spec, architecture="raw_pixels", kwargs={}), {}), scratch
    )
    raw = evaluated(pixels, cfg, scratch)
    print(f"| Raw pixels | | {raw['val_knn_acc1']:.1f} | | {raw['val_acc1']:.1f} | | |")


if __name__ == "__main__":
    main()
