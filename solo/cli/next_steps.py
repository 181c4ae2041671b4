"""The commands that a finished run suggests. Each runs as it is printed."""

import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from solo import run_files, terminal
from solo.cli.images import READ_OPTIONS
from solo.config import files as config_files
from solo.config.blocks.data import Data
from solo.config.fields import AUTO
from solo.config.overrides import parse_override
from solo.config.schema import FINETUNE, LINEAR, Config
from solo.serialization import read_object

_OF_TARGETS = ("masks", "mask_values", "boxes", "box_format", "val_split")
_READING_KEYS = [key for key in READ_OPTIONS if key not in _OF_TARGETS]


def next_steps(cfg: Config, folder: Path) -> str:
    data = cfg.data
    run = _short(folder)
    name = read_object(folder / "backbone" / "config.json")["architecture"]
    own = {"backbone": name} if ":" in name else {}
    model = [run, *(f"--backbone={name}" for name in own.values())]
    model += [f"--imports={entry}" for entry in cfg.imports]
    summary = run_files.read_summary(folder)
    outcome = summary.get("verdict_outcome")
    if cfg.method in (FINETUNE, LINEAR):
        return _for_a_predictor(cfg.method, model, folder, summary)
    if summary.get("weight_mix") == 0:
        return "\nNext: use the starting weights, which this run's backbone equals."
    if _has_collapsed(summary):
        return "\nNext: do not use this backbone. Train again with the remedy for its collapse."
    if cfg.backbone.weight_mix == AUTO and outcome != "worse":
        outcome = None  # the run has chosen what to hand over
    tips = _another_run(folder, outcome) | _evaluation(cfg, folder, own)
    if outcome == "worse":
        return "\n".join(["", "Next: do not use this backbone, since it got worse.", *_lines(tips)])
    if outcome == "too close to call" and cfg.backbone.weights:
        advice = "Next: keep the starting weights, since this backbone is not clearly better."
        return "\n".join(["", advice, *_lines(tips)])
    if isinstance(data.train_path, str) and data.dataset == "custom":
        images = [_plain(data.train_path), *_flags(data)]
        tips["Embed images"] = ["embed", *model, *images, "--out", "features.npz"]
    has_onnx = all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript")))
    format, out = ("onnx", "backbone.onnx") if has_onnx else ("state_dict", "backbone.pt")
    tips["Export it"] = ["export", *model, "--format", format, "--out", out]
    arguments = ", ".join([repr(run), *(f"{key}={value!r}" for key, value in own.items())])
    load = f"  Use it in Python:\n    backbone = solo.load_backbone({arguments})"
    return "\n".join(["", "Next:", *_lines(tips), load])


def _for_a_predictor(task: str, model: list[str], folder: Path, summary: dict[str, Any]) -> str:
    if summary.get("verdict_outcome") in ("worse", "too close to call"):
        again = [task, f"--config={_short(folder / run_files.CONFIG)}"]
        tips = {"Train four times as long": [*again, f"max_steps={4 * int(summary['step'])}"]}
        return "\n".join(["", "Next: check the targets with `solo check`.", *_lines(tips)])
    out = "masks" if summary.get("task") == "segmentation" else "predictions.csv"
    tips = {
        "Apply it to your IMAGES": ["predict", model[0], "IMAGES", *model[1:], "--out", out],
        "Export it": ["export", *model, "--format", "onnx", "--out", "model.onnx"],
    }
    return "\n".join(["", "Next:", *_lines(tips)])


def _has_collapsed(summary: dict[str, Any]) -> bool:
    from solo.eval.alarms import headlines

    return bool(headlines(summary.get("warnings", [])))


def _lines(tips: dict[str, list[str]]) -> list[str]:
    return [
        f"  {label}:\n    {_program()} {terminal.command(words)}" for label, words in tips.items()
    ]


def _another_run(folder: Path, outcome: str | None) -> dict[str, list[str]]:
    """What to try if the verdict was not that the run has learned."""
    again = ["pretrain", f"--config={_short(folder / run_files.CONFIG)}"]
    if outcome == "worse":
        rate = config_files.read_stored(folder / run_files.CONFIG)["optimizer"]["lr"]
        return {"Try a tenth of the learning rate": [*again, f"optimizer.lr={rate / 10:g}"]}
    if outcome == "too close to call":
        steps = int(run_files.read_summary(folder)["step"])
        return {"Train four times as long": [*again, f"max_steps={4 * steps}"]}
    return {}


def _evaluation(cfg: Config, folder: Path, own: dict[str, str]) -> dict[str, list[str]]:
    data = cfg.data
    linear = ["linear", _override("pretrained_feature_extractor", _short(folder))]
    if data.dataset == "sample":
        return {
            "Evaluate it": [*linear, "--config", "linear/quickstart"],
            "Try another method": ["pretrain", "--config", "quickstart", "method=byol"],
        }
    summary = run_files.read_summary(folder)
    places = ("dataset", "train_path", "val_path", "val_fraction", "val_split")
    keys = {key: getattr(data, key) for key in places} | _stated(data)
    if "val_acc1" not in summary:  # so there are no labels on both sides
        if "val_knn_acc1" not in summary or not data.val_path:
            return {}
        keys |= {"train_path": data.val_path, "val_path": None, "val_fraction": 0.5}
        keys |= {"split": data.val_split, "val_split": None}
    if data.fit != AUTO:
        keys["fit"] = data.fit
    linear += [_override(f"data.{key}", value) for key, value in keys.items() if value]
    linear += [f"backbone.name={name}" for name in own.values()]
    if cfg.imports:
        linear.append(_override("imports", cfg.imports))
    return {"Evaluate it": linear}


def _stated(data: Data) -> dict[str, Any]:
    values = {key: getattr(data, key) for key in _READING_KEYS}
    return {key: value for key, value in values.items() if value and value != AUTO}


def _override(key: str, value: object) -> str:
    """KEY=VALUE, in quotes if the config would read something else, as for a column `null`."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    if isinstance(value, str) and parse_override(f"{key}={text}").value != value:
        text = f"'{text}'"
    return f"{key}={text}".replace("${", "\\${")


def _flags(data: Data) -> list[str]:
    flags = [] if data.fit == AUTO else [f"--fit={data.fit}"]
    for key, value in _stated(data).items():
        for item in value if isinstance(value, list) else [value]:
            flags.append(f"--{key.replace('_', '-')}={item}")
    return flags


def _program() -> str:
    beside = Path(sys.executable).with_name("solo")
    if not beside.exists():
        return terminal.command([sys.executable, "-m", "solo"])
    return "solo" if shutil.which("solo") == str(beside) else terminal.command([_short(beside)])


def _short(path: Path) -> str:
    return _plain(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def _plain(path: str) -> str:
    """With `./` before a name that could be taken for a flag, a list, a home folder or no value."""
    is_clear = re.match(r"[\w./]", path) and path not in ("null", "None")
    return path if is_clear else f"./{path}"
