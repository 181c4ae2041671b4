"""`solo check` and `solo pack`."""

import argparse
import json
from pathlib import Path
from typing import Any

from solo.config import load_config
from solo.errors import ConfigError

IMAGES = "a folder, a list, an archive or a pattern"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "check", help="show what a data set holds and what is wrong with it"
    )
    parser.add_argument("images", metavar="IMAGES", help=IMAGES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for --config")
    parser.add_argument("--val", metavar="IMAGES", help="validation images, to find shared ones")
    parser.add_argument("--config", "-c", metavar="C", help="also draw a sheet of its views")
    parser.add_argument("--out", type=Path, default="views.png", help="the sheet (views.png)")
    parser.add_argument("--json", action="store_true", help="print all findings as JSON")
    parser.set_defaults(run=_check)

    parser = commands.add_parser("pack", help="write shards for fast reading")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=IMAGES)
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the shards")
    parser.add_argument("--size", type=int, help="shrink the shorter side to this many pixels")
    parser.add_argument("--shard-size", type=int, default=2000, help="images in a shard (2000)")
    parser.add_argument("--workers", type=int, help="shards written at a time (one for each core)")
    parser.set_defaults(run=_pack)


def _check(args: argparse.Namespace) -> None:
    if args.overrides and not args.config:
        raise ConfigError(
            f"{args.overrides[0]}: overrides need --config, and validation images --val."
        )
    cfg = load_config(args.config, args.overrides) if args.config else None
    from solo.tools import checking

    report = checking.check(args.images, args.val)
    if cfg:
        data, split = cfg.data, Path(args.images, "train")
        data.train_path = (
            str(split) if len(report["splits"]) > 1 and split.is_dir() else args.images
        )
        data.dataset, data.val_path = "custom", None
        checking.draw_views(cfg, args.out)
    print(json.dumps(report, indent=2) if args.json else checking.as_text(report))
    if cfg and not args.json:
        print(f"Augmented views: {args.out}")


def _pack(args: argparse.Namespace) -> None:
    from solo.tools import pack

    folder = pack(args.images, args.out, args.size, args.shard_size, args.workers)
    print(f"Packed into {folder}. Give that folder as data.train_path.")
