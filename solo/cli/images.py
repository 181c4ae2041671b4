"""`solo check` and `solo pack`."""

import argparse
import json
from dataclasses import replace
from typing import Any

from solo.api import load_config
from solo.errors import ConfigError, log
from solo.terminal import say

IMAGES = "a folder, a table, an archive, an array or a pattern"

READ_OPTIONS = {
    "root": ("DIR", "the folder in which a table's relative paths start"),
    "path_column": ("NAME", "a table's column of paths or ids"),
    "label_column": ("NAME", "a table's column of labels; for several, repeat it or use commas"),
    "label_type": ("TYPE", "classes, multilabel, numbers or none (auto)"),
    "missing_labels": ("MARKS", "the cells that mark a missing label, such as NA,-1; or empty"),
    "empty_labels": ("MEANING", "an empty cell among labels, or no mask: absent or unknown"),
    "label_separator": ("TEXT", "what stands between the labels in a cell, such as ';'"),
    "decimal_mark": ("MARK", "point or comma, for numbers such as 12,500"),
    "group_column": ("NAME", "a table's column of patients, videos or other groups, or none"),
    "split_column": ("NAME", "a table's column of splits, or none"),
    "masks": ("PATTERN", "where an image's mask is, such as 'masks/{name}.png'; or none"),
    "mask_values": ("MAP", "what the masks' values mean, such as 0=road,1=car,255=ignore"),
    "boxes": ("PATH", "the annotations, if they are not found unaided (repeat it); or none"),
    "box_format": ("FORMAT", "xyxy, xywh or cxcywh, where the boxes' format is in doubt"),
    "split": ("NAME", "which split of a collection that holds several, or all"),
    "val_split": ("NAME", "which split of the validation images (val, or else test)"),
}


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that takes IMAGES."""
    group = parser.add_argument_group("reading the images")
    for name, (metavar, explanation) in READ_OPTIONS.items():
        action = "append" if name in ("label_column", "boxes") else "store"
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, metavar=metavar, action=action, help=explanation)


def read_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those flags that were given, as keyword arguments."""
    return {name: value for name in READ_OPTIONS if (value := getattr(args, name, None))}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "check", help="show what a data set holds and what is wrong with it"
    )
    parser.add_argument("images", metavar="IMAGES", help=IMAGES)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for --config")
    parser.add_argument("--val", metavar="IMAGES", help="validation images, to find shared ones")
    parser.add_argument("--config", "-c", metavar="C", help="also draw a sheet of its views")
    parser.add_argument(
        "--out", help="the sheet of boxes or masks (annotations.png), or with --config (views.png)"
    )
    parser.add_argument("--json", action="store_true", help="print all findings as JSON")
    add_read_options(parser)
    parser.set_defaults(run=_check)

    parser = commands.add_parser("pack", help="write shards for fast reading")
    parser.add_argument("images", metavar="IMAGES", nargs="+", help=IMAGES)
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the shards")
    parser.add_argument("--size", type=int, help="shrink the shorter side to this many pixels")
    parser.add_argument("--shard-size", type=int, default=2000, help="images in a shard (2000)")
    parser.add_argument("--workers", type=int, help="shards written at a time (one for each core)")
    parser.add_argument("--fps", type=float, help="take this many frames a second from videos")
    add_read_options(parser)
    parser.set_defaults(run=_pack)


def _check(args: argparse.Namespace) -> None:
    if args.overrides and not args.config:
        raise ConfigError(
            f"{args.overrides[0]}: overrides need --config, and validation images --val."
        )
    cfg = load_config(args.config, args.overrides) if args.config else None
    from solo.curation import check, sheets

    report, sources = check.examine(args.images, args.val, read_options(args))
    drawn = {}
    if picture := sheets.annotated(sources):
        drawn["boxes" if "boxes" in report else "masks"] = picture
    if cfg:
        cfg.data = replace(cfg.data, **read_options(args))
        cfg.data.dataset = "custom"
        cfg.data.train_path = args.images
        cfg.data.val_path = None
        drawn["augmented views"] = check.views(cfg)
    pictures = list(drawn.values())
    if drawn and (args.out or cfg):
        report["sheet"] = check.save_sheet(pictures, args.out or "views.png", [args.images])
    elif drawn:
        report |= check.offer_sheet(pictures, [args.images, *filter(None, [args.val])])
    elif args.out:
        log.warning(f"{args.out} is not drawn: there are no boxes, no masks and no --config.")
    say(json.dumps(report, indent=2) if args.json else check.as_text(report))
    if "sheet" in report and not args.json:
        say(f"{' and '.join(drawn).capitalize()}: {report['sheet']}")


def _pack(args: argparse.Namespace) -> None:
    from solo.curation.pack import pack

    options = read_options(args) | {"fps": args.fps}
    folder = pack(args.images, args.out, args.size, args.shard_size, args.workers, **options)
    say(f"Packed into {folder}. Give that folder as data.train_path.")
