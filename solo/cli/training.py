"""`solo pretrain`, `solo linear`, `solo finetune` and `solo verify`."""

import argparse
import os
from typing import Any

from solo import api, terminal
from solo.cli.next_steps import next_steps
from solo.config.overrides import multirun_points
from solo.config.schema import FINETUNE, LINEAR, Config
from solo.config.tasks import PRETRAIN, TASKS
from solo.errors import ConfigError
from solo.terminal import say
from solo.train.start import launch


def add_commands(commands: Any) -> None:
    for task, entry in TASKS.items():
        parser = _command(commands, task, entry.summary)
        explanation = "print the resolved config and the derived figures, and train nothing"
        parser.add_argument("--dry-run", action="store_true", help=explanation)
        explanation = "print the memory and the time that the run would take, and write nothing"
        parser.add_argument("--estimate", action="store_true", help=explanation)
        explanation = "train each combination of values, as in seed=1,2, one after another"
        parser.add_argument("--multirun", "-m", action="store_true", help=explanation)
        if task == LINEAR:
            explanation = "classify the features of this block, as probe.layer=N does"
            parser.add_argument("--layer", type=int, metavar="N", help=explanation)
        parser.set_defaults(run=_train, task=task, layer=None)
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
    if args.layer is not None:
        args.overrides.append(f"probe.layer={args.layer}")
    points = multirun_points(args.overrides) if args.multirun else [args.overrides]
    configs = [api.config_for(args.task, _source(args), overrides) for overrides in points]
    if len(configs) > 1 and len({cfg.run_dir for cfg in configs} - {None}) == 1:
        raise ConfigError(
            "With --multirun, each run needs a folder: set checkpoint.dir, not run_dir."
        )
    for number, (cfg, overrides) in enumerate(zip(configs, points, strict=True), 1):
        if args.multirun and _is_first_process():
            say(f"Run {number} of {len(configs)}: {terminal.command(overrides)}")
        _train_one(cfg, args)


def _train_one(cfg: Config, args: argparse.Namespace) -> None:
    if args.estimate:
        estimate = api.estimate_config(cfg)
        if _is_first_process():
            say(estimate)
        return
    if args.dry_run:
        from solo.train.overview import dry_run

        say(dry_run(cfg), end="")
        return
    folder = launch(cfg)
    if args.task in (PRETRAIN, FINETUNE, LINEAR) and _is_first_process():
        say(next_steps(cfg, folder))


def _is_first_process() -> bool:
    """A launcher runs the command once for each rank or node."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))


def _verify(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise ConfigError(f"--steps must be at least 1, not {args.steps}.")
    verdict = api.verify(_source(args), args.overrides, args.steps)
    say(verdict)
    return 0 if verdict else 1
