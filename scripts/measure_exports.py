"""How often an export gives `solo predict`'s label, from image files and its own description.

    python scripts/measure_exports.py MODEL --train steel/train --val steel/val --size 112

Each format is used as its README or its description says, with nothing of solo's but the
free-standing `preprocess.py`. The baseline is the same export behind the usual recipe for ImageNet.
Detectron2's file holds no head, and is left out.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image, ImageOps

import solo
from solo.data.preprocess import prepare

Classify = Callable[[str], str]  # from an image's path to its label


def photo(path: str) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def with_timm(best: Path, out: Path, **instead: Any) -> Classify:
    solo.export(best, "timm", out)
    net: Any = timm.create_model(f"local-dir:{out}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net) | instead)
    names: list[str] = net.eval().pretrained_cfg["label_names"]
    return lambda path: names[net(transform(photo(path))[None]).argmax()]


def with_imagenets_recipe(best: Path, out: Path) -> Classify:
    return with_timm(best, out, crop_mode="center", crop_pct=0.875)


def with_transformers(best: Path, out: Path) -> Classify:
    import transformers

    advice = solo.export(best, "transformers", out).advice
    net = transformers.AutoModel.from_pretrained(out)
    processor = transformers.AutoImageProcessor.from_pretrained(out)
    head = safetensors.torch.load_file(out / "head.safetensors")
    names = json.loads((out / "predictor.json").read_text())["names"]
    call = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in advice else {}

    def classify(path: str) -> str:
        result = net(**processor(photo(path), return_tensors="pt"), **call)
        feats = result.pooler_output if "pooler" in advice else result.last_hidden_state[:, 0]
        return names[(head["weight"] @ feats.flatten() + head["bias"]).argmax()]

    return classify


def with_onnx(best: Path, out: Path, preprocess: bool = False) -> Classify:
    import onnxruntime

    path = solo.export(best, "onnx", out.with_suffix(".onnx"), preprocess=preprocess).path
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    about = session.get_modelmeta().custom_metadata_map
    names, description = json.loads(about["classes"]), json.loads(about["solo"])

    def classify(path: str) -> str:
        if preprocess:
            inputs = {"image": np.asarray(photo(path))}
        else:
            inputs = {"images": prepare(path, description)}
        return names[session.run(["logits"], inputs)[0].mean(0).argmax()]

    return classify


def with_tensors(format: str, best: Path, out: Path) -> Classify:
    exported = solo.export(best, format, out.with_suffix(".pt"))
    about = json.loads(out.with_suffix(".predictor.json").read_text())
    name, count = exported.spec.architecture, len(about["names"])
    net: Any
    if format == "torchvision":
        net = torchvision.models.get_model(name, num_classes=count)
        net.load_state_dict(torch.load(exported.path))
    else:
        backbone: Any = timm.create_model(name, num_classes=0)
        backbone.load_state_dict(torch.load(exported.path))
        net = torch.nn.Sequential(backbone, torch.nn.Linear(backbone.num_features, count))
        net[1].load_state_dict(safetensors.torch.load_file(out.with_suffix(".head.safetensors")))
    net.eval()
    return lambda path: about["names"][
        net(torch.from_numpy(prepare(path, about["input"]))).mean(0).argmax()
    ]


WAYS: dict[str, Callable[[Path, Path], Classify]] = {
    "baseline": with_imagenets_recipe,
    "timm": with_timm,
    "transformers": with_transformers,
    "onnx": with_onnx,
    "onnx-preprocess": lambda best, out: with_onnx(best, out, preprocess=True),
    "torchvision": lambda best, out: with_tensors("torchvision", best, out),
    "state_dict": lambda best, out: with_tensors("state_dict", best, out),
}


def measure(args: argparse.Namespace, fit: str, scratch: Path) -> None:
    running: dict[str, Any] = {"workers": 0, "device": "cpu"}
    fed: dict[str, Any] = {"fit": fit, "size": args.size}
    solo.evaluate(args.model, args.train, args.val, "all", out=scratch / "e", **fed, **running)
    best = scratch / "e" / "best"
    with solo.predict(best, args.val, scratch / "p.csv", **running).open() as file:
        labels = {row["path"]: row["label"] for row in csv.DictReader(file)}
    for way in args.formats:
        try:
            classify = WAYS[way](best, scratch / way)
        except solo.ConfigError:
            print(f"{fit:7} {way:16} refused", flush=True)
            continue
        with torch.no_grad():
            same = sum(classify(path) == label for path, label in labels.items())
        print(f"{fit:7} {way:16} {same} of {len(labels)}: {same / len(labels):.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="one of timm's ResNets, for all formats")
    parser.add_argument("--train", required=True)
    parser.add_argument("--val", required=True, help="image files")
    parser.add_argument("--size", type=int)
    parser.add_argument("--fits", nargs="+", default=["whole", "center", "tiles"])
    parser.add_argument("--formats", nargs="+", choices=WAYS, default=list(WAYS))
    args = parser.parse_args()
    for fit in args.fits:
        with tempfile.TemporaryDirectory() as scratch:
            measure(args, fit, Path(scratch))


if __name__ == "__main__":
    main()
