"""For docs/reference/results.md: `adapt` beside released weights and other ways to spend the time.

Each SET is a folder with train/CLASS/ and val/CLASS/. No model sees a label in training. A probe is
then fitted as by `solo evaluate`, on 20 draws of 5 labels a class and on all labels. The same
command finishes an interrupted table, and several can share one `--out`. Everything runs on one
core, and the times are those of the CPU.
"""

import argparse
import json
import resource
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import solo
from solo.backbones.families import adapter_for
from solo.checkpoints import fingerprint
from solo.data.sources.base import Source
from solo.data.sources.options import ReadOptions
from solo.eval.intervals import Estimate
from solo.evaluation.draws import draw_labels
from solo.evaluation.labelled import open_task
from solo.evaluation.tasks.base import SplitFeatures
from solo.inference.features import Extractor

RELEASED = {"dinov2": "facebook/dinov2-small", "resnet18": "timm/resnet18.a1_in1k"}
_RESNET = f"backbone.weights={RELEASED['resnet18']}"
_CHEAP = ["augmentations.2.num_crops=2", "backbone.train_last_blocks=4", "max_steps=25"]
_SMALL = ["backbone.name=small_cnn", "augmentations.0.crop_size=32", "max_steps=600"]
# Name -> (the released model that it is compared with, recipe, overrides).
RUNS = {
    "adapt": ("dinov2", "adapt", []),
    "adapt-short": ("dinov2", "adapt", ["data.fraction=0.2", "report.enabled=false"]),
    "continue": ("dinov2", "continue/dinov2", _CHEAP),
    "fast": ("dinov2", "fast", _SMALL),
    "adapt-resnet18": ("resnet18", "adapt", [_RESNET]),
    "distill-resnet18": ("resnet18", "distill/adapted", []),
}
MODELS = [*RUNS, "lightly"]
_DEFAULT_SEED = 5


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Bench:
    """One set of images, at one size."""

    def __init__(self, images: Path, size: int, out: Path, peer_python: str | None) -> None:
        self.images = images
        self.size = size
        self.peer_python = peer_python
        self.folder = out / f"{images.name}-{size}"
        self.folder.mkdir(parents=True, exist_ok=True)
        kind, train, val = open_task(images / "train", images / "val", None, ReadOptions(), [])
        self.task = kind(train, val, [])

    def measure(self, name: str, seed: int = _DEFAULT_SEED) -> dict[str, Any]:
        path = self.folder / f"{name}-{seed}.json"
        if not path.exists():
            result = self._released(name) if name in RELEASED else self._trained(name, seed)
            path.write_text(json.dumps({"model": name, **result}))
        return json.loads(path.read_text())

    def _released(self, name: str) -> dict[str, Any]:
        """Its seconds are those of one forward pass over the training images."""
        extractor = Extractor(RELEASED[name], size=self.size, batch_size=16, resizer="pillow")
        start = cpu_seconds()
        train = self._features(extractor, self.task.train, "train")
        seconds = cpu_seconds() - start
        return {"seconds": seconds, **self._scores(extractor, train)}

    def _trained(self, name: str, seed: int) -> dict[str, Any]:
        versus = RUNS[name][0] if name in RUNS else "dinov2"
        self.measure(versus)
        run = self.folder / f"{name}-{seed}"
        shutil.rmtree(run, ignore_errors=True)  # so that the time is that of a whole run
        options: dict[str, Any] = {}
        overrides = [f"data.train_path={self.images / 'train'}", "data.no_labels=true"]
        overrides += [f"run_dir={run}", f"seed={seed}", f"augmentations.0.crop_size={self.size}"]
        if name in ("distill-resnet18", "lightly"):
            adapted = self.measure("adapt", seed)
        if name == "distill-resnet18":
            overrides.append(f"method_kwargs.teacher={self.folder / f'adapt-{seed}'}")
        start = cpu_seconds()
        if name == "lightly":
            run = self._lightly(run, adapted["seconds"], seed)
            options = {"size": 32, "backbone": "torchvision/resnet18", "fit": "whole"}
        else:
            solo.pretrain(RUNS[name][1], [*overrides, *RUNS[name][2], "accelerator=cpu"])
        result = {"versus": versus, "seconds": cpu_seconds() - start}
        if name != "lightly":
            result["mix"] = json.loads((run / "summary.json").read_text()).get("weight_mix")
        extractor = Extractor(run, batch_size=16, resizer="pillow", **options)
        return result | self._scores(extractor, self._features(extractor, self.task.train, "train"))

    def _lightly(self, folder: Path, seconds: float, seed: int) -> Path:
        if not self.peer_python:
            raise SystemExit("The model `lightly` needs --peer-python.")
        folder.mkdir()
        weights = folder / "resnet18.pt"
        script = Path(__file__).with_name("benchmarks") / "lightly_simclr.py"
        words = [self.peer_python, script, self.images / "train", weights, seconds, seed]
        subprocess.run(list(map(str, words)), check=True)
        return weights

    @torch.no_grad()
    def _features(self, extractor: Extractor, source: Source, side: str) -> torch.Tensor:
        """Models that differ only in their last block share what comes before it."""
        adapter = adapter_for(extractor.net)
        if not adapter.can_split():
            return extractor.table(source, side)[1]
        depth = len(adapter.blocks()) - 1
        tensors = extractor.net.state_dict(keep_vars=True)
        last = next(adapter.blocks()[-1].parameters())
        count = [tensor is last for tensor in tensors.values()].index(True)
        digest = fingerprint({n: t.detach() for n, t in list(tensors.items())[:count]})
        path = self.folder / f"{side}-{extractor.spec.fit}-{digest[:12]}.pt"
        if path.exists():
            hidden = torch.load(path, weights_only=True)
        else:
            batches = extractor.images(source, np.arange(len(source)))
            hidden = [adapter.trunk(images, depth) for _, images in batches]
            torch.save(hidden, path)
        shape = extractor.spec.input_shape
        return torch.cat([adapter.tokens_after(each, depth, shape).pooled for each in hidden])

    def _scores(self, extractor: Extractor, train: torch.Tensor) -> dict[str, Any]:
        """For each number of labels, the accuracy's (draws, 1 + blocks) jackknife replicates."""
        task = self.task
        features = SplitFeatures(train, self._features(extractor, task.val, "val"), train.device)
        few = draw_labels(list(task.members.values()), task.groups, 5, 20)
        scores: dict[str, Any] = {"drawn_share": few.share, "step": task.step(task.metrics[0])}
        for shots, draws in {"5": few.rows, "all": [np.arange(len(train))]}.items():
            trials = (task.trial(features, rows)[0] for rows in draws)
            scores[shots] = [trial[task.metrics[0]].tolist() for trial in trials]
        return scores


def table(out: Path) -> str:
    """Means over seeds. An interval is paired, and covers the images and the draws of labels."""
    rows = [
        "| Set | Model | Seconds | Passes | Mix | 5 labels | Gain | By seed | All labels | Gain |",
        "|" + " --- |" * 10,
    ]
    for folder in sorted(path for path in out.iterdir() if path.is_dir()):
        results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
        by_name = {n: [r for r in results if r["model"] == n] for n in [*RELEASED, *MODELS]}
        for name, seeds in by_name.items():
            if seeds:
                released = by_name[seeds[0].get("versus", name)][0]
                rows.append(f"| {' | '.join([folder.name, name, *_cells(seeds, released)])} |")
    return "\n".join(rows)


def _cells(seeds: list[dict[str, Any]], released: dict[str, Any]) -> list[str]:
    seconds = np.mean([seed["seconds"] for seed in seeds])
    mixes = {f"{seed['mix']:g}" for seed in seeds if seed.get("mix") is not None}
    cells = [f"{seconds:.0f}", f"{seconds / released['seconds']:.1f}", ", ".join(sorted(mixes))]
    for shots in ("5", "all"):
        each = np.array([seed[shots] for seed in seeds])
        drawn = released["drawn_share"] if shots == "5" else 1.0
        gain = Estimate.of(each.mean(0) - np.array(released[shots]), released["step"], drawn)
        value, low, high = (100 * v for v in vars(gain.difference_interval()).values())
        cells.append(f"{100 * each[:, :, 0].mean():.1f}")
        cells.append("" if seeds[0] is released else f"{value:+.1f} [{low:+.1f}, {high:+.1f}]")
        if shots == "5":
            scores = [f"{100 * score:.1f}" for score in each[:, :, 0].mean(1)]
            cells.append(", ".join(scores) if len(seeds) > 1 else "")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", type=Path, metavar="SET")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[_DEFAULT_SEED])
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--peer-python", help="a Python that has lightly")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for images in args.sets:
        bench = Bench(images.absolute(), args.size, args.out.absolute(), args.peer_python)
        for name in args.models:
            for seed in args.seeds:
                bench.measure(name, seed)
    print(table(args.out))


if __name__ == "__main__":
    main()
