"""`solo evaluate`, `solo benchmark`, `solo predict` and `solo curate`."""

import argparse
import json
from typing import Any

import solo
from solo.cli.images import IMAGES
from solo.cli.models import add_max_skipped, model_command, model_options
from solo.terminal import say

_TASKS = ("classes", "multilabel", "regression", "retrieval", "segmentation", "detection")


def add_commands(commands: Any) -> None:
    summary = "compare models on your task, with few labels and with all, or trained predictors"
    parser = model_command(commands, "evaluate", _evaluate, summary, nargs="+")
    add = parser.add_argument
    explanation = "the labelled images to learn from; without it, each MODEL is a PREDICTOR"
    add("--train", metavar="IMAGES", help=explanation)
    add("--val", metavar="IMAGES", help="the labelled images to score on")
    add("--unlabelled", metavar="IMAGES", help="more images, to which labels are propagated")
    add("--shots", metavar="N,...", help="labels for each class (1,5,20,all)")
    _add_scoring(parser, (*_TASKS, "anomaly"))
    explanation = "for anomalies: the class without defects; may be repeated"
    add("--good-label", metavar="NAME", action="append", help=explanation)
    explanation = "for anomalies: the share of good images that may be flagged (0.05)"
    add("--false-alarms", type=float, metavar="SHARE", help=explanation)
    explanation = "for anomalies: the most good patches to keep (10000)"
    add("--bank-size", type=int, metavar="N", help=explanation)
    add("--out", metavar="DIR", help="a folder for report.html and the best model with its head")

    summary = "score models, or all checkpoints of runs, on several data sets"
    model = {"nargs": "+", "help": "a run, checkpoint, export or hub name; NAME=MODEL names it"}
    parser = model_command(commands, "benchmark", _benchmark, summary, **model)
    add = parser.add_argument
    several: Any = {"nargs": "+", "action": "extend", "metavar": "NAME=IMAGES"}
    explanation = "labelled images with a training and a validation split; NAME= is optional"
    add("--data", "--train", required=True, help=explanation, **several)
    add("--val", help="the validation images of a data set that does not hold them", **several)
    explanation = "score every checkpoint that each run has kept, and plot them by step"
    add("--checkpoints", action="store_true", help=explanation)
    add("--shots", default="all", metavar="N", help="labels for each class (all)")
    _add_scoring(parser, _TASKS[:-1])
    add("--out", metavar="DIR", required=True, help="a folder for the tables and the figures")

    model = {
        "metavar": "PREDICTOR",
        "help": "a run of `solo finetune` or `solo linear`, or DIR/best of `solo evaluate`",
    }
    parser = model_command(commands, "predict", _predict, "label new images", **model)
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=IMAGES)
    parser.add_argument(
        "--out", metavar="PATH", required=True, help="a .csv, or a folder for masks"
    )

    summary = "find near-duplicates, outliers and the images to label next"
    add = model_command(commands, "curate", _curate, summary).add_argument
    add("images", metavar="IMAGES", nargs="+", help=f"{IMAGES}; or embeddings")
    add("--out", metavar="DIR", required=True, help="a folder for the lists and report.html")
    explanation = "how many diverse images to list in pick.csv (a tenth, and at most 100)"
    add("--pick", type=int, metavar="N", help=explanation)
    add("--val", metavar="IMAGES", help="validation images, to find copies that leak into them")
    explanation = "the correlation of edges from which two images may be copies (0.85)"
    add("--threshold", type=float, help=explanation)


def _add_scoring(parser: argparse.ArgumentParser, tasks: tuple[str, ...]) -> None:
    add = parser.add_argument
    add("--draws", type=int, help="draws of the labels (20; 5 for segmentation)")
    add("--task", choices=tasks, help="default: it follows from the targets")
    explanation = "a mask value or class that is neither learned nor scored; may be repeated"
    add("--ignore-label", type=_integer, metavar="N", action="append", help=explanation)
    add_max_skipped(parser)
    add("--json", action="store_true", help="print the result as JSON")


def _integer(text: str) -> int:
    """Also 0xRRGGBB, for a colour."""
    return int(text, 16 if text.lower().startswith("0x") else 10)


def _evaluate(args: argparse.Namespace) -> None:
    names = ("shots", "task", "ignore_label", "out", "draws", "unlabelled", "max_skipped")
    for_anomalies = ("good_label", "false_alarms", "bank_size")
    own = {name: getattr(args, name) for name in (*names, *for_anomalies)}
    evaluation = solo.evaluate(args.model, args.train, args.val, **own, **model_options(args))
    say(json.dumps(evaluation.as_json(), indent=2) if args.json else evaluation)


def _benchmark(args: argparse.Namespace) -> None:
    names = ("val", "checkpoints", "shots", "draws", "task", "ignore_label", "max_skipped")
    own = {name: getattr(args, name) for name in names}
    result = solo.benchmark(args.model, args.data, args.out, **own, **model_options(args))
    say(json.dumps(result.as_json(), indent=2) if args.json else result)


def _predict(args: argparse.Namespace) -> None:
    say(f"Predictions: {solo.predict(args.model, args.images, args.out, **model_options(args))}")


def _curate(args: argparse.Namespace) -> None:
    own = {name: getattr(args, name) for name in ("pick", "val", "threshold")}
    say(solo.curate(args.model, args.images, args.out, **own, **model_options(args)))
