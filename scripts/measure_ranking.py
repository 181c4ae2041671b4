"""For docs/reference/results.md: how well RankMe and LiDAR rank a sweep, against linear accuracy.

Each finished run's figures are computed from its last checkpoint, on the images that it trained on,
as at the end of a run. Its accuracy is that of `solo evaluate`'s probe on the frozen backbone.
`effective_rank`, of the run's last batch, is the baseline. With `--out`, the same command measures
only the runs that are not in that file yet.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

import solo
from solo import rng, run_files
from solo.backbones.families import adapter_for
from solo.data.dataset import open_dataset
from solo.data.sources.base import Source, Subset
from solo.data.sources.options import ReadOptions
from solo.evaluation.labelled import open_task
from solo.evaluation.probe import Examples, fit_probe
from solo.inference.features import Extractor
from solo.train.ranking import measure_ranks

FIGURES = ("lidar", "rankme", "effective_rank")
RESAMPLES = 2000


class Probe:
    """Linear accuracy. The images are decoded once for all runs that take the same input."""

    def __init__(self, train: str, val: str, most: int) -> None:
        _, *sources = open_task(train, val, "classes", ReadOptions(), ())
        self.sources = [
            Subset(source, np.sort(rng.permutation(rng.key("probe"), len(source))[:most]))
            for source in sources
        ]
        self.decoded: dict[str, list[list[tuple[np.ndarray, torch.Tensor]]]] = {}

    @torch.no_grad()
    def accuracy(self, run: Path, device: str) -> float:
        extractor = Extractor(run, device=device, workers=0)
        key = repr((extractor.input, extractor.spec.mean, extractor.spec.std))
        if key not in self.decoded:
            batches = [list(extractor.images(s, np.arange(len(s)))) for s in self.sources]
            self.decoded = {key: batches}
        sides = []
        for source, found in zip(self.sources, self.decoded[key], strict=True):
            feats = torch.cat([adapter_for(extractor.net).features(x).cpu() for _, x in found])
            labels = source.labels[np.concatenate([indexes for indexes, _ in found])]
            sides.append((feats, torch.from_numpy(labels).long()))
        (feats, labels), (val_feats, val_labels) = sides
        classes = len(self.sources[0].classes)
        examples = Examples(feats, labels, torch.ones(len(labels)), classes, "softmax")
        head = fit_probe(examples, np.arange(len(labels)))
        return 100 * float((head(val_feats).argmax(1) == val_labels).double().mean())


_opened: dict[str, Source] = {}


def figures_of(run: Path, overrides: list[str], device: str) -> dict[str, Any]:
    cfg = solo.load_config(run / run_files.CONFIG, overrides)
    if repr(cfg.data) not in _opened:
        _opened[repr(cfg.data)] = open_dataset(cfg).train
    model = cfg.method_class.load_from_checkpoint(run / run_files.LAST, map_location="cpu")
    ranks = measure_ranks(model, _opened[repr(cfg.data)], device, settings=cfg.rank_eval)
    return ranks | {"effective_rank": run_files.final_metrics(run)["effective_rank"]}


def correlation(test: Any, figures: np.ndarray, accuracies: np.ndarray) -> str:
    """With a 95% interval from resampling the runs."""
    draws = np.random.default_rng(0).integers(len(figures), size=(RESAMPLES, len(figures)))
    low, high = np.nanpercentile([test(figures[d], accuracies[d])[0] for d in draws], [2.5, 97.5])
    return f"{test(figures, accuracies)[0]:+.2f} [{low:+.2f}, {high:+.2f}]"


def table(rows: list[dict[str, Any]]) -> str:
    accuracies = np.array([row["accuracy"] for row in rows])
    lines = [
        f"{len(rows)} runs. Linear accuracy: best {accuracies.max():.1f}, mean "
        f"{accuracies.mean():.1f}, worst {accuracies.min():.1f}.\n",
        "| Ranked by | Spearman | Kendall | Accuracy of its first run |",
        "| --- | --- | --- | --- |",
    ]
    for name in FIGURES:
        figures = np.array([row[name] for row in rows])
        of = functools.partial(correlation, figures=figures, accuracies=accuracies)
        picked = accuracies[figures.argmax()]
        lines.append(
            f"| `{name}` | {of(stats.spearmanr)} | {of(stats.kendalltau)} | {picked:.1f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a sweep's folder")
    parser.add_argument("overrides", nargs="*", help="such as rank_eval.features=backbone")
    parser.add_argument("--train", required=True, help="labelled images for the probe")
    parser.add_argument("--val", required=True, help="labelled images to score it on")
    parser.add_argument("--most", type=int, default=4000, help="images of each of those")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="a JSON file for each run's figures")
    args = parser.parse_intermixed_args()
    rows = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    probe = Probe(args.train, args.val, args.most)
    for run in sorted(filter(run_files.is_finished, args.sweep.iterdir())):
        if run.name not in rows:
            row = figures_of(run, args.overrides, args.device)
            rows[run.name] = row | {"accuracy": probe.accuracy(run, args.device)}
            print(f"Measured {run.name}", flush=True)
            if args.out:
                args.out.write_text(json.dumps(rows, indent=2))
    if len(rows) < 3:
        raise SystemExit(f"{args.sweep} has {len(rows)} finished runs, too few to correlate.")
    print(table(list(rows.values())))


if __name__ == "__main__":
    main()
