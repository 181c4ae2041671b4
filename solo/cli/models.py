"""The commands that take a MODEL: `knn`, `embed`, `search` and `export`."""

import argparse
import json
from typing import Any

import solo
from solo.cli.images import IMAGES
from solo.config.registry import run_imports
from solo.files import printable

_RUNNING = ("device", "batch_size", "workers", "size", "precision")


def add_imports(parser: Any) -> None:
    explanation = "a Python file or module that registers your own backbone"
    parser.add_argument("--imports", metavar="PY", action="append", default=[], help=explanation)


def import_extensions(args: argparse.Namespace) -> None:
    run_imports(args.imports)


def _command(commands: Any, name: str, run: Any, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a run, checkpoint, export or hub name")
    group = parser.add_argument_group("the model")
    networks = group.add_mutually_exclusive_group()
    for network in ("teacher", "student"):
        how: Any = {"dest": "network", "action": "store_const", "const": network}
        networks.add_argument(f"--{network}", help=f"take the {network}'s weights", **how)
    group.add_argument("--backbone", metavar="NAME", help="for weights that do not show it")
    group.add_argument("--method", metavar="NAME", help="for solo-learn's, without args.json")
    add_imports(group)
    if name != "export":
        group.add_argument("--size", type=int, help="pixels; default: the model's own")
        group.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (auto)")
        group.add_argument("--batch-size", type=int, default=128, help="images at a time (128)")
        group.add_argument("--workers", type=int, help="processes that read images (auto)")
        precisions = "32-true, bf16-mixed, 16-mixed or auto (32-true)"
        group.add_argument("--precision", default="32-true", help=precisions)
    parser.set_defaults(run=run)
    return parser


def add_commands(commands: Any) -> None:
    parser = _command(commands, "knn", _knn, "weighted kNN accuracy")
    parser.add_argument("--train", metavar="IMAGES", required=True, help="the labelled bank")
    parser.add_argument("--val", metavar="IMAGES", required=True, help="the images to classify")
    parser.add_argument("--k", type=int, default=20, help="neighbours that vote (20)")
    parser.add_argument("--temperature", type=float, default=0.07, help="of the votes (0.07)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    parser = _command(commands, "embed", _embed, "write the features of images to a file")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=IMAGES)
    parser.add_argument("--out", metavar="FILE", required=True, help="a .npz or .parquet file")
    parser.add_argument("--patches", action="store_true", help="also each patch's features")

    parser = _command(commands, "search", _search, "list the images nearest to one")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=f"{IMAGES}; or embed's .npz")
    parser.add_argument("--query", metavar="IMG", required=True, help="the image to look for")
    parser.add_argument("--k", type=int, default=10, help="how many to list (10)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    parser = _command(commands, "export", _export, "hand the backbone to other tools")
    formats = ("timm", "onnx", "torchvision", "detectron2")
    parser.add_argument("--format", choices=formats, default="timm", help="(timm)")
    parser.add_argument("--out", metavar="PATH", required=True, help="a folder for timm, or a file")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    import_extensions(args)
    return {k: getattr(args, k) for k in ("network", "backbone", "method", *_RUNNING) if k in args}


def _knn(args: argparse.Namespace) -> None:
    options = _options(args)
    found = solo.knn(args.model, args.train, args.val, args.k, args.temperature, **options)
    print(
        json.dumps(found, indent=2)
        if args.json
        else f"kNN accuracy: {found['acc1']:.2f}% top-1, {found['acc5']:.2f}% top-5 (k = {args.k}, "
        f"{found['val_images']} images against {found['train_images']})."
    )


def _embed(args: argparse.Namespace) -> None:
    options = _options(args)
    print(f"Embeddings: {solo.embed(args.model, args.images, args.out, args.patches, **options)}")


def _search(args: argparse.Namespace) -> None:
    options = _options(args)
    found = solo.search(args.model, args.images, args.query, args.k, **options)
    if args.json:
        print(json.dumps([match._asdict() for match in found], indent=2))
    else:
        print("\n".join(f"{match.similarity:.4f}  {printable(match.path)}" for match in found))


def _export(args: argparse.Namespace) -> None:
    options = _options(args)
    print(solo.export(args.model, args.format, args.out, **options))
