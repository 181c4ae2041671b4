"""`solo pretrain`, `solo linear` and `solo verify`."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from solo.config import Config
from solo.config.tasks import PRETRAIN, TASKS
from solo.errors import ConfigError
from solo.train import api, verify
from solo.train.estimates.api import estimate_config


def add_commands(commands: Any) -> None:
    for task, entry in TASKS.items():
        parser = _command(commands, task, entry.summary)
        explanation = "print the resolved config and the derived figures, and train nothing"
        parser.add_argument("--dry-run", action="store_true", help=explanation)
        explanation = "print the memory and the time that the run would take, and write nothing"
        parser.add_argument("--estimate", action="store_true", help=explanation)
        parser.set_defaults(run=_train, task=task)
    parser = _command(commands, "verify", "check that one device and several give the same result")
    parser.add_argument("--steps", type=int, default=3, help="how many to compare (3)")
    parser.set_defaults(run=_verify)


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--config", "-c", metavar="C", help="a YAML file, or a recipe's name")
    parser.add_argument("--config-path", metavar="DIR", help="the folder of --config-name")
    parser.add_argument("--config-name", metavar="NAME", help="a YAML file in --config-path")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in seed=1")
    return parser


def _source(args: argparse.Namespace) -> str | None:
    if args.config and (args.config_path or args.config_name):
        raise ConfigError("Give either --config, or --config-path with --config-name.")
    if args.config_path and not args.config_name:
        raise ConfigError("--config-path needs --config-name.")
    if not (args.config or args.config_name or args.overrides):
        raise ConfigError("Give a config, as in --config quickstart. See `solo list recipes`.")
    return args.config or (
        args.config_name and os.path.join(args.config_path or "", args.config_name)
    )


def _train(args: argparse.Namespace) -> None:
    cfg = api.config_for(args.task, _source(args), args.overrides)
    if args.estimate:
        estimate = estimate_config(cfg)
        if _is_first_process():
            print(estimate)
        return
    if args.dry_run:
        from solo.train.overview import dry_run

        print(dry_run(cfg), end="")
        return
    folder = api.launch(cfg)
    if args.task == PRETRAIN and _is_first_process():
        print(_next_steps(cfg, folder))


def _is_first_process() -> bool:
    """A launcher runs the command once for each rank or node."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))


def _next_steps(cfg: Config, folder: Path) -> str:
    beside = Path(sys.executable).with_name("solo")
    program = "solo" if shutil.which("solo") == str(beside) else _short(beside)
    program = shlex.quote(program) if beside.exists() else f"{shlex.quote(sys.executable)} -m solo"
    data = cfg.data
    tips = {}
    evaluate = ["linear", f"pretrained_feature_extractor={_short(folder)}"]
    if data.dataset == "sample":
        tips["Evaluate it"] = [*evaluate, "--config", "linear/quickstart"]
        tips["Try another method"] = ["pretrain", "--config", "quickstart", "method=byol"]
        tips["Train on your own images"] = ["pretrain", "method=dino", "data.train_path=FOLDER"]
    elif data.val_path or data.val_fraction or data.dataset != "custom":
        keys = ("dataset", "train_path", "val_path", "val_fraction")
        tips["Evaluate it"] = evaluate + [
            f"data.{k}={getattr(data, k)}" for k in keys if getattr(data, k)
        ]
    if data.train_path and isinstance(data.train_path, str) and data.dataset == "custom":
        tips["Embed images"] = ["embed", _short(folder), data.train_path, "--out", "features.npz"]
    tips["Export it"] = ["export", _short(folder), "--format", "onnx", "--out", "backbone.onnx"]
    lines = [f"  {label}:\n    {program} {shlex.join(words)}" for label, words in tips.items()]
    load = f"  Use it in Python:\n    backbone = solo.load_backbone({_short(folder)!r})"
    return "\n".join(["", "Next:", *lines, load])


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _verify(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise ConfigError(f"--steps must be at least 1, not {args.steps}.")
    verdict = verify(_source(args), args.overrides, args.steps)
    print(verdict)
    return 0 if verdict else 1
