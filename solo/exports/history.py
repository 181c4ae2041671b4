"""How a model came to be, for its card: the data, recipe and scores of each stage.

A card is published, so nothing is copied wholesale. Only numbers and single words get in.
"""

import contextlib
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from solo import checkpoints, run_files, storage
from solo.backbones import hub
from solo.backbones.spec import Hints
from solo.backbones.store import read_model
from solo.config import files
from solo.config.convert import convert, is_under, leaves
from solo.config.schema import FINETUNE
from solo.config.tasks import trains_classifier
from solo.errors import SoloError, StorageError, without_logging
from solo.eval.alarms import headlines
from solo.eval.findings import SCORE_TITLES, score_text
from solo.serialization import read_json, read_object, write_json

FILE = "history.json"  # beside a predictor, which has no run folder
FORMAT_VERSION = 1

_BLOCKS = ("backbone", "augmentations", "optimizer", "scheduler")
_SINGLE = ("seed", "max_epochs", "max_steps", "gradient_clip_val", "precision")
_PRETRAINING = ("method", "method_kwargs", "momentum", *_BLOCKS, "view_schedule", *_SINGLE)
_CLASSIFIER = ("finetune", "probe", "label_smoothing", "mixup", "cutmix", *_BLOCKS, *_SINGLE)
_FINE_TUNING = ("task", "method_kwargs", "label_smoothing", *_BLOCKS, *_SINGLE)
_PLACES = re.compile(r".*(weights|teacher|path|file|dir|folder|root|url|user|token|key)")
_ACCURACIES = {
    "val_knn_acc1": "kNN accuracy",
    "val_knn_balanced_acc": "Balanced kNN accuracy",
    "val_acc1": "Linear accuracy",
    "val_balanced_acc": "Balanced linear accuracy",
}
_BASELINES = {"untrained": "an untrained network", "pixels": "raw pixels"}
_NOT_RECORDED = "not recorded"


@dataclass
class Stage:
    """A run, or the fitting of a head. `scores` has rows of a metric, its value and baselines."""

    title: str
    facts: dict[str, str]
    scores: list[list[str]]
    recipe: dict[str, Any] = field(default_factory=dict)
    base_model: str | None = None  # the weights on the Hub that it started from


def of_model(model: Any) -> list[Stage]:
    """The stages of a MODEL, the earliest first, as far as its files still tell them."""
    model = getattr(model, "loaded_from", model)
    if not isinstance(model, str | os.PathLike):
        return []
    try:
        return _stages(storage.as_path(storage.real_path(storage.as_path(model))), set())
    except StorageError:
        raise
    except (SoloError, KeyError, TypeError, ValueError, AttributeError):
        return []  # the weights are whole without it, and the card says what it lacks


def of_evaluation(results: dict[str, Any]) -> Stage:
    """From the results.json of `solo evaluate`. It names no other model, since those are paths."""
    most = results["results"][-1]["shots"]
    by_model = {r["model"]: r["metrics"] for r in results["results"] if r["shots"] == most}
    scores = []
    for metric, own in by_model[results["best"]].items():
        others = {
            words: by_model[name][metric]["score"]
            for name, words in _BASELINES.items()
            if name in by_model
        }
        others["guessing"] = results.get("guessing", {}).get(metric)
        if own["score"] is not None:
            value = f"{own['score']:.4g}"
            if None not in (own["low"], own["high"]):
                value += f" (95% interval {own['low']:.4g} to {own['high']:.4g})"
            scores.append([metric, value, _baselines(others, "{:.4g}")])
    facts = {
        "Task": str(_word(results["task"])),
        "Training images": _count(results["train_images"]),
        "Validation images": _count(results["val_images"]),
        "Labels for each class in the scores": str(_word(most)),
    }
    if (rivals := len(by_model.keys() - _BASELINES.keys())) > 1:
        facts["Chosen"] = f"as the best of {rivals} models on these validation images"
    recipe = {"command": "solo evaluate", "backbone": "frozen", "head": "linear"}
    return Stage("The head", facts, scores, recipe)


def save(folder: Path, stages: list[Stage]) -> None:
    content = {"format_version": FORMAT_VERSION, "stages": [asdict(stage) for stage in stages]}
    write_json(folder / FILE, content)


def _stages(path: Path, visited: set[Path]) -> list[Stage]:
    if path.name == "model.safetensors":
        path = path.parent
    if storage.is_file(path / FILE):
        stages: list[Stage] = convert(read_json(path / FILE, FORMAT_VERSION)["stages"], list[Stage])
        return stages
    if path.name == "best" and storage.is_file(path.with_name("results.json")):
        return [of_evaluation(read_object(path.with_name("results.json")))]
    run = path.parent if path.name == "backbone" or path.suffix == ".ckpt" else path
    if run in visited or not storage.is_file(run / run_files.CONFIG):
        return []
    config = files.read_stored(run / run_files.CONFIG)
    summary = run_files.read_summary(run)
    step = summary.get("step")
    if path.suffix == ".ckpt" or (path == run and not summary):
        checkpoint = checkpoints.read_outline(run / run_files.LAST if path == run else path)
        manifest = read_object(run / run_files.MANIFEST)
        if checkpoint.get("run", {}).get("run_id") != manifest["run_id"]:  # it was put there
            return []
        step = checkpoint["global_step"]
    earlier = []
    if start := _unchanged_start(run, config):
        earlier = _stages(start, visited | {run})
    return [*earlier, _of_run(run, config, summary, step)]


def _unchanged_start(run: Path, config: dict[str, Any]) -> Path | None:
    """Where the run's starting weights are, if that place still holds those very weights."""
    start = config["backbone"].get("weights")
    if not start or not (storage.is_url(start) or os.path.isabs(start)):
        return None
    with contextlib.suppress(SoloError, KeyError), without_logging():
        then = read_object(run / run_files.MANIFEST)["inputs"]["backbone.weights"]
        for network in (None, "teacher", "student"):
            if checkpoints.fingerprint(read_model(start, Hints(network=network)).weights) == then:
                return storage.as_path(start)
    return None


def _of_run(run: Path, config: dict[str, Any], summary: dict[str, Any], step: int | None) -> Stage:
    """`step` is that of the exported weights, which a checkpoint may hold from before the end."""
    is_classifier = trains_classifier(config["method"])
    data = config["data"]
    start = config["backbone"].get("weights")
    base_model = start and not start.startswith(("/", ".", "~", "$")) and hub.repository(start)
    side = summary.get("image_side")
    facts = {
        "Data set": _word(data["dataset"]) if data["dataset"] != "custom" else None,
        "Training images": _count(summary.get("train_images")),
        "Classes": _count(data["num_classes"]) if data["num_classes"] else "no labels",
        "Image size": side and f"{side:,} pixels on the shorter side (the median)",
        "Validation images": summary.get("val_images") and _count(summary["val_images"]),
        "Started from": base_model or ("pretrained weights" if start else "random weights"),
        "Forked": config.get("fork_from") and _fork(run),
        "Warning": ". ".join(headlines(summary.get("warnings", []))),
        "Steps": _count(step),
        "Scored network": _word((config.get("momentum") or {}).get("network")),
    }
    stated = {name: str(text) for name, text in facts.items() if text}
    if config["method"] == FINETUNE:
        task = str(_word(config["task"]))
        stated = {"Task": task, **stated, "Scored with": "the head that this run trained"}
        if task == "regression":
            stated = {name.replace("Classes", "Targets"): text for name, text in stated.items()}
        scores = _scores_of_task(run, summary, step)
        recipe = _recipe(config, _FINE_TUNING)
        return Stage("Fine-tuning", stated, scores, recipe, base_model or None)
    measured = summary
    if step != summary.get("step"):
        curves = run_files.read_curves(run)
        at_step = {name: dict(curves.get(name, ())).get(step or -1) for name in _ACCURACIES}
        measured = {k: v for k, v in summary.items() if k.startswith(("initial_", "val_"))}
        measured |= at_step
    title = "Pretraining"
    if is_classifier:
        title = "Fine-tuning" if config.get("finetune") else "The head"
    recipe = _recipe(config, _CLASSIFIER if is_classifier else _PRETRAINING)
    return Stage(title, stated, _scores(measured, is_classifier), recipe, base_model or None)


def _fork(run: Path) -> str:
    """Without the old values, which may be paths."""
    fork = read_object(run / run_files.MANIFEST).get("fork")
    if not fork:
        return "from another run"
    changed = [key for key in fork["changed"] if re.fullmatch(r"[\w.]+", key)]
    others = f"other values of {', '.join(changed)}" if changed else "the same keys"
    return f"at step {fork['step']:,}, from a run with {others}"


def _scores_of_task(run: Path, summary: dict[str, Any], step: int | None) -> list[list[str]]:
    """Of `solo finetune`, whose summary has intervals for its last step alone."""
    measured = summary
    if step != summary.get("step"):
        curves = run_files.read_curves(run)
        measured = {key: dict(curves.get(key, ())).get(step or -1) for key in SCORE_TITLES}
    rows = []
    for key, title in SCORE_TITLES.items():
        if measured.get(key) is None:
            continue
        value = score_text(key, measured[key])
        if None not in (ends := measured.get(f"{key}_interval") or [None]):
            value += " (95% interval {} to {})".format(*(score_text(key, end) for end in ends))
        guess = summary.get("guessing", {}).get(key)
        baseline = _NOT_RECORDED if guess is None else f"guessing: {score_text(key, guess)}"
        rows.append([title, value, baseline])
    return rows


def _scores(summary: dict[str, Any], is_classifier: bool) -> list[list[str]]:
    rows = []
    # Labels of the validation images chose the mix, so only this measure is free of that choice.
    if mixed := summary.get("weight_mix_measure"):
        others = {"before training": mixed["before"], "guessing": mixed.get("guessing")}
        name = "Balanced kNN accuracy" if "balanced" in mixed["name"].lower() else "kNN accuracy"
        value = mixed["after" if summary.get("weight_mix") else "before"]
        return [[name, f"{value:.1f}%", _baselines(others, "{:.1f}%")]]
    for metric, name in _ACCURACIES.items():
        guess = "val_chance_balanced_acc" if "balanced" in metric else "val_majority_acc1"
        others = {
            "before training": summary.get(f"initial_{metric}"),
            "guessing": summary.get(guess),
        }
        if "knn" not in metric:
            name = name if is_classifier else f"{name} (online probe)"
        if summary.get(metric) is not None:
            rows.append([name, f"{summary[metric]:.1f}%", _baselines(others, "{:.1f}%")])
    for metric, name in (("rankme", "RankMe"), ("lidar", "LiDAR")):
        if summary.get(metric) is not None:
            rows.append([name, f"{summary[metric]:.1f}", "1 if all images look alike to it"])
    return rows


def _recipe(config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """As dotted keys, without augmentations that are off."""
    values = {key: value for key, value in leaves(config) if is_under(key, *keys)}
    off = [
        key.removesuffix(".prob") for key, v in values.items() if key.endswith(".prob") and not v
    ]
    return {
        key: value
        for key, value in values.items()
        if _word(value) is not None and re.fullmatch(r"[\w.]+", key) and not is_under(key, *off)
        if not (isinstance(value, str) and _PLACES.fullmatch(key.rstrip(".0123456789")))
    }


def _word(value: Any) -> Any:
    """A number, a flag or one word. None for other text, which may be a path or a secret."""
    is_word = isinstance(value, str) and re.fullmatch(r"[\w-]{1,40}", value, re.ASCII)
    return value if is_word or isinstance(value, int | float) else None


def _count(number: int | None) -> str:
    return _NOT_RECORDED if number is None else f"{int(number):,}"


def _baselines(values: dict[str, float | None], style: str) -> str:
    known = [f"{name}: {style.format(v)}" for name, v in values.items() if v is not None]
    return "; ".join(known) or _NOT_RECORDED
