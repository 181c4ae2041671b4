"""The tables of docs/reference/methods.md, from the methods' classes."""

import re
from typing import Any

from solo.methods import METHODS

from .config_keys import meanings, shown


def shipped_methods() -> list[str]:
    return sorted(name for name, cls in METHODS.items() if cls.__module__.startswith("solo."))


def _method_row(name: str) -> str:
    method = METHODS[name]
    needs = method.needs
    views = method.defaults.get("augmentations", "symmetric")
    requirements = {
        "a ViT": needs.vit,
        "a pretrained teacher": needs.frozen_teacher,
        "labels": needs.labels,
        f"exactly {needs.views} views": needs.max_views,
    }
    cells = [
        f"[`{name}`](#{name})",
        re.findall(r"\(([^()]*\d{4})\)", " ".join(method.__doc__.split()))[-1],
        f"`{views}`" if isinstance(views, str) else _crops(views),
        "yes" if needs.teacher else "no",
        ", ".join(text for text, required in requirements.items() if required),
    ]
    return f"| {' | '.join(cells)} |"


def _crops(views: list[dict[str, Any]]) -> str:
    count = sum(view.get("num_crops", 1) for view in views)
    return "one crop" if count == 1 else f"{count} views"


def _method_options(name: str) -> str:
    options = METHODS[name].Config
    defaults = options()
    lines = [f"### {name}", "", "| Option | Default | Meaning |", "| --- | --- | --- |"]
    for key, meaning in meanings(options).items():
        lines.append(f"| `{key}` | `{shown(getattr(defaults, key))}` | {meaning} |")
    return "\n".join(lines)


def _filled(page: str, part: str, text: str) -> str:
    """`page` with `text` between the two markers of `part`."""
    start = f"<!-- `make reference` writes {part} from here -->"
    end = "<!-- to here -->"
    before, rest = page.split(start)
    _, after = rest.split(end, maxsplit=1)
    return f"{before}{start}\n\n{text}\n\n{end}{after}"


def methods_page(page: str) -> str:
    """`page` with its tables renewed."""
    header = "| Method | Paper | Views | EMA teacher | Needs |\n| --- | --- | --- | --- | --- |"
    table = "\n".join([header, *map(_method_row, shipped_methods())])
    options = "\n\n".join(map(_method_options, shipped_methods()))
    page = _filled(page, "the table", table)
    return _filled(page, "the options", options)
