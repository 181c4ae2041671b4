"""Filling a page's template. All text reaches the page through its escaping."""

import re
from pathlib import Path
from typing import Any

import jinja2

from solo import storage
from solo.version import __version__


def shareable(text: object) -> str:
    """`text` with only the last two parts of each absolute path."""
    return re.sub(r"""(?<![^\s'"=\[(])(?:/[^\s'"/]+)+((?:/[^\s'"/]+){2})""", r"…\1", str(text))


def write_page(path: Path, template: str, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("solo.reports", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shareable"] = shareable
    page = environment.get_template(template).render(version=__version__, **content)
    storage.write_text(path, page)
