"""`solo finetune` on boxes, beside a plain torchvision loop with the same detector and steps.

IMAGES has VOC's layout, with ImageSets/Main/train.txt and val.txt. Each side is a process on one
core, and its CPU seconds include starting, loading and one validation. pycocotools scores both.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import math
import os
import resource
import subprocess
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import timm
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms import v2

WEIGHTS = "resnet18.a1_in1k"
_CHANNELS = 128
_BACKBONE_LR = 5e-4  # solo's are 4.7e-4 and 9.4e-4, by layer

Box = tuple[str, list[float]]


def read_split(root: Path, split: str) -> dict[Path, list[Box]]:
    found = {}
    for stem in (root / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        boxes = []
        for each in ElementTree.parse(root / "Annotations" / f"{stem}.xml").findall("object"):
            sides = ("xmin", "ymin", "xmax", "ymax")
            corners = [float(each.findtext(f"bndbox/{side}", "")) for side in sides]
            if corners[0] < corners[2] and corners[1] < corners[3]:
                boxes.append((each.findtext("name", ""), corners))
        found[root / "JPEGImages" / f"{stem}.jpg"] = boxes
    return found


class _Backbone(nn.Module):
    out_channels = _CHANNELS

    def __init__(self) -> None:
        super().__init__()
        body: Any = timm.create_model(WEIGHTS, True, features_only=True, out_indices=(2, 3, 4))
        self.body: nn.Module = body
        extra = LastLevelP6P7(_CHANNELS, _CHANNELS)
        widths = body.feature_info.channels()
        self.fpn = FeaturePyramidNetwork(widths, _CHANNELS, extra, partial(nn.GroupNorm, 32))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict(zip("345", self.body(images), strict=True)))


def plain_loop(root: Path, run: Path, out: Path) -> None:
    """With the input size, batch, steps, views and head's learning rate of solo's `run`."""
    cfg = yaml.safe_load((run / "config.yaml").read_text())
    size, steps = cfg["augmentations"][0]["crop_size"], cfg["max_steps"]
    batch_size = cfg["optimizer"]["global_batch_size"]
    head_lr = 1e-2 * math.sqrt(batch_size / 256)
    train = read_split(root, "train")
    names = sorted({name for boxes in train.values() for name, _ in boxes})
    torch.manual_seed(cfg["seed"])
    head = FCOSHead(_CHANNELS, 1, len(names), num_convs=2)
    nn.init.constant_(head.regression_head.bbox_reg.bias, 2)
    backbone = _Backbone()
    model = FCOS(backbone, len(names), head=head, score_thresh=0.05, fixed_size=size[::-1])
    model.to(memory_format=torch.channels_last)
    groups = [
        {"params": backbone.body.parameters(), "lr": _BACKBONE_LR},
        {"params": [*backbone.fpn.parameters(), *head.parameters()], "lr": head_lr},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / (0.05 * steps), (1 + math.cos(math.pi * t / steps)) / 2)
    )
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    augment = v2.Compose(
        [
            v2.RandomResizedCrop(size, scale=(0.6, 1), ratio=(1.15, 1.55)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.2, 0.2, 0.1, 0.02)], 0.8),
            v2.SanitizeBoundingBoxes(),
            *to_float,
        ]
    )

    def sample(path: Path) -> tuple[Tensor, dict[str, Tensor]]:
        image = Image.open(path).convert("RGB")
        corners = torch.tensor([corners for _, corners in train[path]]).view(-1, 4)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        labels = torch.tensor([names.index(name) for name, _ in train[path]], dtype=torch.int64)
        return augment(image, {"boxes": boxes, "labels": labels})

    paths: Any = list(train)
    loader = torch.utils.data.DataLoader(paths, batch_size, True, drop_last=True, collate_fn=list)
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        images, targets = zip(*map(sample, batch), strict=True)
        torch.stack([*model(list(images), list(targets)).values()]).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    model.eval()
    with out.open("w", newline="") as file, torch.no_grad():
        table = csv.writer(file)
        table.writerow(["path", "label", "confidence", "xmin", "ymin", "xmax", "ymax"])
        for path in read_split(root, "val"):
            [found] = model([v2.Compose(to_float)(Image.open(path).convert("RGB"))])
            columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
            for label, score, corners in zip(*columns, strict=True):
                table.writerow([path, names[label], score, *corners])


def coco_scores(truth: dict[Path, list[Box]], predictions: Path) -> tuple[float, float]:
    """mAP and mAP50 of a table of boxes, in percent."""
    ids = {path.name: number for number, path in enumerate(truth)}
    names = sorted({name for boxes in truth.values() for name, _ in boxes})

    def entry(path: Any, name: str, corners: list[float], **more: Any) -> dict[str, Any]:
        left, top, right, bottom = corners
        box = [left, top, right - left, bottom - top]
        place = {"image_id": ids[Path(path).name], "category_id": names.index(name)}
        return place | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0} | more

    boxes = [(path, *box) for path, own in truth.items() for box in own]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": number} for number in ids.values()],
        "categories": [{"id": number} for number in range(len(names))],
        "annotations": [entry(*box, id=number) for number, box in enumerate(boxes, 1)],
    }
    found = []
    for row in csv.DictReader(predictions.read_text().splitlines()):
        corners = [float(row[side]) for side in ("xmin", "ymin", "xmax", "ymax")]
        found.append(entry(row["path"], row["label"], corners, score=float(row["confidence"])))
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0], 100 * evaluation.stats[1]


def cpu_seconds_of(*words: Any) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *map(str, words)], check=True, env=environment)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    run = args.out / "run"
    if args.plain:
        return plain_loop(args.images, run, args.out / "plain.csv")
    args.out.mkdir(parents=True)
    keys = [f"backbone.weights=timm/{WEIGHTS}", f"data.train_path={args.images}"]
    keys += [f"max_steps={args.steps}", f"check_val_every_n_epoch={args.steps}", f"run_dir={run}"]
    ours = cpu_seconds_of("-m", "solo", "finetune", *keys, "report.enabled=false")
    theirs = cpu_seconds_of(__file__, args.images, "--out", args.out, "--plain")
    flags = ["--split=val", "--min-confidence=0", "--out", args.out / "solo.csv"]
    cpu_seconds_of("-m", "solo", "predict", run, args.images, *flags)
    truth = read_split(args.images, "val")
    print("| | mAP | mAP50 | CPU seconds |\n| --- | --- | --- | --- |")
    for name, seconds in (("solo", ours), ("plain", theirs)):
        both = coco_scores(truth, args.out / f"{name}.csv")
        print(f"| {name} | {both[0]:.1f} | {both[1]:.1f} | {seconds:.0f} |")
    summary = json.loads((run / "summary.json").read_text())
    print(f"The run's own scores: {summary['val_map']:.1f} and {summary['val_map50']:.1f}.")
    print(f"solo has {theirs / ours:.2f} times the plain loop's speed.")


if __name__ == "__main__":
    main()
