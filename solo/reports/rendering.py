"""Filling a page's template. All text reaches the page escaped, and with its paths shortened."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from solo import storage
from solo.reports.paths import shortener
from solo.version import __version__

_PICTURE = re.compile(r"data:image/\w+;base64,[\w+/=]*")


def write_page(path: Path, template: str, **content: Any) -> None:
    """It is filled twice, since a path's short name depends on the page's other paths."""
    texts: list[str] = []
    change: Callable[[str], object] = texts.append

    def shown(value: Any) -> Any:
        is_markup = hasattr(value, "__html__")  # from a macro, whose values have passed here
        return value if is_markup or _PICTURE.fullmatch(str(value)) else change(str(value))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("solo.reports", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # With a context, Jinja does not call it ahead of time for constants.
        finalize=jinja2.pass_context(lambda _, value: shown(value)),
    )
    page = environment.get_template(template)
    page.render(version=__version__, **content)
    change = shortener(texts)
    storage.write_text(path, page.render(version=__version__, **content))
