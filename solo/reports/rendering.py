"""Filling a page's template. All text reaches the page through its escaping."""

import re
from pathlib import Path
from typing import Any

import jinja2

import solo
from solo import files


def write_page(path: Path, template: str, kind: str = "", **content: Any) -> None:
    """`kind` marks the page as one command's, for `is_page`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("solo.reports", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    marks = {"version": solo.__version__, "kind": f" {kind}" if kind else ""}
    files.write_text(path, environment.get_template(template).render(**marks, **content))


def is_page(path: Path, kind: str = "") -> bool:
    with path.open("rb") as file:
        mark = re.search(rb'<meta name="generator" content="solo \d[^ "]* ?(\w*)"', file.read(2048))
    return bool(mark and mark[1].decode() == kind)
