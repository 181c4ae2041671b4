"""`solo evaluate --task anomaly` beside anomalib's PatchCore, on the magnetic tiles.

TILES has the published layout, MT_KIND/Imgs/expN_num_NUMBER.jpg. Images whose numbers are close
show one tile. Half of the good tiles train. The other tiles are dealt to `dev`, on which solo's
defaults were chosen, and to `test`. Each side is a process on one core, with its own defaults. Its
CPU seconds include starting, and solo's also its two baselines and the pixels' AUROC.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

_SAME_TILE = 100  # the largest step between the numbers of its exposures
_GOOD = "MT_Free"
# Large pages spare the peer most page faults, of which each pass of its coreset has thousands.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "THP_MEM_ALLOC_ENABLE": "1"}

Tile = list[Path]


def tiles_in(root: Path) -> list[Tile]:
    tiles: list[Tile] = []
    for folder in sorted(root.glob("MT_*/Imgs")):
        last = None
        for number, path in sorted((int(p.stem.split("_")[-1]), p) for p in folder.glob("*.jpg")):
            if last is None or number - last > _SAME_TILE:
                tiles.append([])
            tiles[-1].append(path)
            last = number
    return tiles


def write_split(root: Path, folder: Path, part: str, train_tiles: int | None) -> None:
    parts: dict[str, list[Tile]] = {"train": [], "dev": [], "test": []}
    for number, tile in enumerate(tiles_in(root)):
        turns = ["train", "dev", "train", "test"] if tile[0].parts[-3] == _GOOD else ["dev", "test"]
        parts[turns[number % len(turns)]].append(tile)
    train = sorted(random.Random(0).sample(parts["train"], train_tiles or len(parts["train"])))
    for name, tiles in (("train", train), ("val", parts[part])):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["path", "label", "mask", "tile"])
            for tile in tiles:
                table.writerows([p, p.parts[-3], p.with_suffix(".png"), tile[0].stem] for p in tile)


def run_peer(folder: Path, backbone: str) -> None:
    """In the peer's Python: Patchcore with its own preprocessing, and without a Trainer's cost."""
    import torch
    from anomalib.data.utils import read_image
    from anomalib.models import Patchcore
    from sklearn.metrics import roc_auc_score

    torch.manual_seed(0)
    module = Patchcore(backbone=backbone)
    scores: list[float] = []
    for name in ("train", "val"):
        with (folder / f"{name}.csv").open() as file:
            rows = list(csv.DictReader(file))
        module.model.train(name == "train")
        module.model.feature_extractor.eval()
        for start in range(0, len(rows), 8):
            images = [read_image(row["path"], as_tensor=True) for row in rows[start : start + 8]]
            with torch.no_grad():
                output = module.model(torch.stack([*map(module.pre_processor.transform, images)]))
            scores += output.pred_score.tolist() if name == "val" else []
        if name == "train":
            module.fit()
    print(json.dumps({"AUROC": roc_auc_score([r["label"] != _GOOD for r in rows], scores)}))


def timed(command: list[str], timeout: float) -> tuple[str, float]:
    """Its output, and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    env = os.environ | _ENVIRONMENT
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tiles", type=Path, metavar="TILES")
    add("--model", default="timm/resnet18.a1_in1k", help="for the peer, a ResNet of timm's")
    add("--size", help="solo's input size, if not the model's own")
    add("--peer-python", help="a Python that has anomalib; without it, solo runs alone")
    add("--part", choices=("dev", "test"), default="test", help="the tiles to score")
    add("--train-tiles", type=int, help="fewer of them; the peer's time grows with their square")
    add("--timeout", type=float, default=3600, help="seconds for each side")
    add("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        return run_peer(args.tiles, args.model.removeprefix("timm/"))
    with tempfile.TemporaryDirectory() as scratch:
        write_split(args.tiles.resolve(), Path(scratch), args.part, args.train_tiles)
        command = [sys.executable, "-m", "solo", "evaluate", args.model, "--task", "anomaly"]
        command += ["--train", f"{scratch}/train.csv", "--val", f"{scratch}/val.csv"]
        command += ["--good-label", _GOOD, "--group-column", "tile", "--workers", "0"]
        command += ["--size", args.size] if args.size else []
        text, ours = timed(command, args.timeout)
        print(f"{text}solo: {ours:.0f} CPU seconds", flush=True)
        if args.peer_python:
            # -P, since this folder has files with the names of libraries.
            command = [
                args.peer_python,
                "-P",
                __file__,
                scratch,
                "--as-peer",
                "--model",
                args.model,
            ]
            text, theirs = timed(command, args.timeout)
            auroc = json.loads(text.splitlines()[-1])["AUROC"]
            print(f"anomalib: AUROC {auroc:.3f}, {theirs:.0f} CPU seconds")
            print(f"solo takes {ours / theirs:.2f} of anomalib's time")


if __name__ == "__main__":
    main()
