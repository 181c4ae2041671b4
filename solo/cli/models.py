"""The commands that take a MODEL: `knn`, `embed`, `search` and `export`."""

import argparse
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import solo
from solo.cli.images import IMAGES, add_read_options, read_options
from solo.config.imports import run_imports
from solo.terminal import printable, say

_MODEL = ("network", "backbone", "method")
_RUNNING = ("device", "batch_size", "workers", "size", "precision", "layer")
_INPUT = ("fit", "tile_size", "value_range", "nodata", "resizer")
_ANSWERS = ("min_confidence", "scale", "probabilities")
_FIT = "how much of an image it sees; default: the model's own, or else whole"
_FORMATS = ("timm", "transformers", "onnx", "torchvision", "detectron2", "state_dict")


def add_imports(parser: Any) -> None:
    explanation = "a Python file or module that registers your own backbone"
    parser.add_argument("--imports", metavar="PY", action="append", default=[], help=explanation)


def add_max_skipped(parser: Any) -> None:
    explanation = "the largest share of either side's images that may be unreadable (0.1)"
    parser.add_argument("--max-skipped", type=float, default=0.1, metavar="SHARE", help=explanation)


def _size(text: str) -> list[int]:
    try:
        return [int(side) for side in re.split("[x×,]", text)]
    except ValueError:
        raise argparse.ArgumentTypeError("give pixels, as in 224 or 128x512") from None


def model_command(
    commands: Any, name: str, run: Any, summary: str, **model: Any
) -> argparse.ArgumentParser:
    """A command that takes a MODEL. `model` changes how that argument is declared."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    usual = {"metavar": "MODEL", "help": "a run, checkpoint, export or hub name"}
    parser.add_argument("model", **usual | model)
    group = parser.add_argument_group("the model")
    networks = group.add_mutually_exclusive_group()
    for network in ("teacher", "student"):
        how: Any = {"dest": "network", "action": "store_const", "const": network}
        networks.add_argument(f"--{network}", help=f"take the {network}'s weights", **how)
    explanation = "for weights that do not show it; MODULE:FUNCTION for a network of your own"
    group.add_argument("--backbone", metavar="NAME", help=explanation)
    group.add_argument("--method", metavar="NAME", help="for solo-learn's, without args.json")
    add_imports(group)
    group.add_argument("--fit", choices=("center", "whole", "tiles"), help=_FIT)
    explanation = "a tile's height in the image's pixels (as large as fits)"
    group.add_argument("--tile-size", type=int, help=explanation)
    if name not in ("export", "predict"):  # a predictor knows its layer
        explanation = "the block whose features to take, from 0; negative from the end (-1)"
        group.add_argument("--layer", type=int, metavar="N", help=explanation)
    else:
        _add_answers(parser.add_argument_group("a predictor's answers"), name)
    if name != "export":
        _add_running(group)
        add_read_options(parser)
    parser.set_defaults(run=run)
    return parser


def _add_answers(group: Any, command: str) -> None:
    """Only those that are given reach `model_options`."""
    add = functools.partial(group.add_argument, default=argparse.SUPPRESS)
    explanation = "of a box; 0 gives all that mAP counts (the threshold that the run chose)"
    add("--min-confidence", type=float, metavar="P", help=explanation)
    explanation = "for masks: resize an image by this before it is cut into tiles (as in training)"
    add("--scale", type=float, metavar="FACTOR", help=explanation)
    if command == "predict":
        explanation = "for masks: also write each pixel's probability of each class, as STEM.npy"
        add("--probabilities", action="store_true", help=explanation)


def _add_running(group: Any) -> None:
    add = group.add_argument
    add("--size", type=_size, help="pixels, or HEIGHTxWIDTH; default: the model's own")
    explanation = "the values that are black and white in images with over 8 bits"
    add("--value-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help=explanation)
    add("--nodata", type=float, help="the value that marks missing pixels")
    add("--device", default="auto", help="cpu, cuda or cuda:N (auto)")
    explanation = "how many GPUs, or CPU processes, on each node; or which GPUs, as in 0,2 (auto)"
    add("--devices", default="auto", metavar="N", help=explanation)
    add("--batch-size", type=int, help="images at a time (128; fewer above 224 px)")
    add("--workers", type=int, help="processes that read images (auto)")
    add("--precision", default="32-true", help="32-true, bf16-mixed, 16-mixed or auto (32-true)")


def add_commands(commands: Any) -> None:
    parser = model_command(commands, "knn", _knn, "weighted kNN accuracy")
    parser.add_argument("--train", metavar="IMAGES", required=True, help="the labelled bank")
    parser.add_argument("--val", metavar="IMAGES", required=True, help="the images to classify")
    parser.add_argument("--k", type=int, default=20, help="neighbours that vote (20)")
    parser.add_argument("--temperature", type=float, default=0.07, help="of the votes (0.07)")
    add_max_skipped(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    parser = model_command(commands, "embed", _embed, "store the features of images")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=IMAGES)
    explanation = "a .npz or .parquet file, or a folder of parts that is brought up to date"
    parser.add_argument("--out", metavar="PATH", required=True, help=explanation)
    parser.add_argument("--patches", action="store_true", help="also each patch's features")
    explanation = "pillow is slower, and gives an export's features for large JPEGs too"
    parser.add_argument("--resizer", choices=("solo", "pillow"), help=explanation)

    parser = model_command(commands, "search", _search, "list the images nearest to one")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=f"{IMAGES}; or embeddings")
    how: Any = {"required": True, "action": "append"}
    parser.add_argument(
        "--query", metavar="IMG", help="an image to look for; may be repeated", **how
    )
    parser.add_argument("--k", type=int, default=10, help="how many to list (10)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    parser = model_command(commands, "export", _export, "hand a model to other tools")
    parser.add_argument("--format", choices=_FORMATS, help="(timm, or onnx if --out ends in .onnx)")
    explanation = "for onnx: the graph takes an image of any size, and resizes and normalises it"
    parser.add_argument("--preprocess", action="store_true", help=explanation)
    parser.add_argument(
        "--out", metavar="PATH", required=True, help="a file, or a folder for timm and transformers"
    )


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    run_imports(args.imports)
    names = (*_MODEL, *_RUNNING, *_INPUT, *_ANSWERS)
    given = {name: getattr(args, name) for name in names if name in args}
    return given | read_options(args)


def _knn(args: argparse.Namespace) -> None:
    options = model_options(args)
    options["max_skipped"] = args.max_skipped
    found = solo.knn(args.model, args.train, args.val, args.k, args.temperature, **options)
    say(json.dumps(found, indent=2) if args.json else "\n".join(_knn_lines(found)))


def _knn_lines(found: dict[str, Any]) -> Iterator[str]:
    if found["is_uneven"]:
        yield (
            f"kNN balanced accuracy: {found['balanced_acc']:.2f}%. Guessing gives "
            f"{found['chance_balanced_acc']:.2f}%."
        )
    yield (
        f"kNN accuracy: {found['acc1']:.2f}% top-1, {found['acc5']:.2f}% top-5 (k = {found['k']}, "
        f"{found['val_images']} images against {found['train_images']})."
    )
    yield f"Guessing the largest class gives {found['majority_acc1']:.2f}%."
    yield from (f"Note: {warning}" for warning in found["warnings"])


def _embed(args: argparse.Namespace) -> None:
    options = model_options(args)
    say(f"Embeddings: {solo.embed(args.model, args.images, args.out, args.patches, **options)}")


def _search(args: argparse.Namespace) -> None:
    options = model_options(args)
    each = solo.search(args.model, args.images, list(args.query), args.k, **options)
    found = list(zip(args.query, each, strict=True))
    if args.json:
        rows = [match._asdict() | {"query": query} for query, matches in found for match in matches]
        say(json.dumps(rows, indent=2))
        return
    for query, matches in found:
        if len(found) > 1:
            say(f"Nearest to {printable(query)}:")
        for match in matches:
            say(f"{match.similarity:.4f}  {printable(match.path)}")


def _export(args: argparse.Namespace) -> None:
    options = model_options(args)
    format = args.format or ("onnx" if args.out.lower().endswith(".onnx") else "timm")
    say(solo.export(args.model, format, args.out, preprocess=args.preprocess, **options))
