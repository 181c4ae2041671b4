"""The memory of masks for a large image, and whether an ONNX graph gives `solo predict`'s answers.

    python scripts/measure_predictions.py memory --sides 1500 5000 --classes 100
    python scripts/measure_predictions.py onnx RUN camvid/val/images --count 12

`memory` takes a ResNet-18 with random weights, and needs Linux. Its baselines are the image's own
bytes, and the logits of all pixels. `onnx` reads each file with Pillow, and uses onnxruntime alone.
"""

import argparse
import csv
import ctypes
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

import solo
from solo.backbones import BackboneSpec, build_backbone
from solo.backbones.levels import find_levels
from solo.backbones.spec import Stored
from solo.inference.dense import DenseNetwork, DenseSpec
from solo.inference.predictor import Outputs, Predictor, save_predictor
from solo.nn.mask_decoder import MaskDecoder

TILE = 224
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def cost(work: Callable[[], Any]) -> str:
    ctypes.CDLL(None).malloc_trim(0)  # or what was freed earlier would hide the growth
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = megabytes("VmRSS"), time.process_time()
    work()
    return f"{megabytes('VmHWM') - before:,.0f} MB in {time.process_time() - started:.0f} CPU s"


def session_of(graph: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options)


def random_decoder(folder: Path, classes: int, scale: float) -> None:
    spec = BackboneSpec("resnet18", {}, "standard", TILE, 1.0, [0.5] * 3, [0.25] * 3)
    backbone = build_backbone(spec).eval()
    levels = find_levels(backbone, 3, (TILE, TILE), MaskDecoder.strides)
    dense = DenseSpec([level.layer for level in levels], 64, scale=scale)
    network = DenseNetwork(backbone, "segmentation", dense, (3, TILE, TILE), classes)
    names = [str(number) for number in range(classes)]
    outputs = Outputs("segmentation", names, input_shape=[TILE, TILE], dense=dense)
    save_predictor(
        folder, Stored(spec, backbone.state_dict()), Predictor(None, outputs, None, network)
    )


def memory(args: argparse.Namespace, folder: Path) -> None:
    random_decoder(folder / "run", args.classes, args.scale)
    graph = solo.export(folder / "run", "onnx", folder / "model.onnx").path
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8))
    for side in (TILE, *args.sides):  # the first pays for imports
        grain.resize((side, side)).save(path := folder / f"{side}.jpg")
        pixels = np.asarray(Image.open(path))
        session = session_of(graph)  # a new one, since each keeps its memory
        predict = partial(solo.predict, folder / "run", path, folder / "masks", device="cpu")
        costs = {
            "predict": cost(predict),
            "ONNX": cost(partial(session.run, None, {"image": pixels})),
        }
        if args.probabilities:
            costs["predict --probabilities"] = cost(partial(predict, probabilities=True))
        print(
            f"{side:,} px: the image has {pixels.nbytes / 1e6:,.0f} MB, and all its logits would "
            f"have {side**2 * args.classes * 4 / 1e6:,.0f}. {costs}"
        )


def onnx(args: argparse.Namespace, folder: Path) -> None:
    print(exported := solo.export(args.run, "onnx", folder / "model.onnx"))
    session = session_of(exported.path)
    metadata = session.get_modelmeta().custom_metadata_map
    paths = sorted(args.images.absolute().iterdir())[: args.count]
    images = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    answers = [session.run(None, {"image": np.asarray(image)}) for image in images]
    if json.loads(metadata["task"]) == "segmentation":
        masks = solo.predict(args.run, paths, folder / "masks")
        pairs = zip(paths, answers, strict=True)
        same = [mask == Image.open(masks / f"{path.stem}.png") for path, [mask] in pairs]
        different = sum(int((~each).sum()) for each in same)
        print(f"{different:,} of {sum(each.size for each in same):,} values in the masks differ.")
        return
    with solo.predict(args.run, paths, folder / "boxes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    names = np.array(json.loads(metadata["classes"]))
    gaps = []
    for row in rows:  # each to its nearest, since two of nearly one confidence may change places
        boxes, labels, scores, _ = answers[paths.index(Path(row["path"]))]
        off = np.abs(np.c_[boxes, scores] - [float(row[key]) for key in (*CORNERS, "confidence")])
        alike = off[names[labels] == row["label"]]
        gaps.append(min(alike.tolist(), key=max, default=[np.inf] * 5))
    *corners, confidence = np.max([[0.0] * 5, *gaps], axis=0)
    print(
        f"predict gives {len(rows)} boxes, and the graph {sum(len(each[0]) for each in answers)}. "
        f"Corners differ by at most {max(corners):.3f} px, and confidences by {confidence:.1e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("memory")
    command.add_argument("--sides", type=int, nargs="+", default=[1500, 5000])
    command.add_argument("--classes", type=int, default=100)
    command.add_argument("--scale", type=float, default=0.5)
    command.add_argument("--probabilities", action="store_true")
    command.set_defaults(measure=memory)
    command = commands.add_parser("onnx")
    command.add_argument("run")
    command.add_argument("images", type=Path)
    command.add_argument("--count", type=int, default=12)
    command.set_defaults(measure=onnx)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.measure(args, Path(scratch))


if __name__ == "__main__":
    main()
