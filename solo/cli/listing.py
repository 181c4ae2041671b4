"""`solo list`."""

import argparse
from typing import Any

from solo.config.files import recipe_names
from solo.config.registry import method_names


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("list", help="show the methods, recipes or backbones")
    parser.add_argument("what", choices=["methods", "recipes", "backbones"])
    parser.set_defaults(run=_list)


def _list(args: argparse.Namespace) -> None:
    if args.what == "backbones":
        from solo.backbones import backbone_names

        names = backbone_names()
    else:
        names = method_names() if args.what == "methods" else recipe_names()
    print("\n".join(names))
