"""Writes the parts of the manual that follow from the config's dataclasses: `make reference`."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import solo.methods
from solo.config import schema
from solo.config.convert import describe, keys_of

DOCS = Path(__file__).parents[1] / "docs"
_HEADER = "| Key | Default | Takes | Meaning |\n| --- | --- | --- | --- |"


def _comments(cls: type) -> dict[str, str]:
    """Each field's meaning: the comment lines above it, or the comment beside it."""
    source = "".join(inspect.getsource(base) for base in cls.__mro__[:-1])
    fields = re.findall(r"((?:^ +# .*\n)*)^ +(\w+): [^#\n]*(?:# (.*))?$", source, re.M)
    return {
        name: beside or " ".join(above.replace("# ", "").split()) for above, name, beside in fields
    }


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _block(kind: Any) -> type | None:
    return next(
        (k for k in (kind, *get_args(kind)) if isinstance(k, type) and dataclasses.is_dataclass(k)),
        None,
    )


def _rows(cls: type, prefix: str = "", meaning: str = "") -> Iterator[str]:
    comments, defaults = _comments(cls), cls()
    for name, kind in keys_of(cls).items():
        if block := _block(kind):
            if cls is not schema.Config:
                yield from _rows(block, f"{prefix}{name}.", comments[name])
            continue
        default = _shown(getattr(defaults, name))
        yield f"| `{prefix}{name}` | `{default}` | {describe(kind)} | {comments[name] or meaning} |"


def keys_page() -> str:
    lines = ["# Config keys", "", "`make reference` writes this page from `solo/config/schema.py`."]
    lines += [
        "[Methods](methods.md) change some defaults. [Configs](config.md#auto) explains `auto`."
    ]
    lines += ["", _HEADER, *_rows(schema.Config)]
    for name, kind in keys_of(schema.Config).items():
        if block := _block(kind):
            prefix = f"{name}.N." if block is schema.View else f"{name}."
            about = _comments(schema.Config)[name]
            lines += [
                "",
                f"## {name}",
                "",
                *([about, ""] if about else []),
                _HEADER,
                *_rows(block, prefix),
            ]
    for block in dict.fromkeys(schema.OPTIMIZER_OPTIONS.values()):
        names = " and ".join(n for n, b in schema.OPTIMIZER_OPTIONS.items() if b is block)
        lines += ["", f"## optimizer.kwargs of {names}", "", _HEADER, *_rows(block)]
    return "\n".join(lines) + "\n"


def _method_row(name: str) -> str:
    method = solo.methods.METHODS[name]
    needs, views = method.needs, method.defaults.get("augmentations", "symmetric")
    paper = re.findall(r"\(([^()]*\d{4})\)", method.__doc__ or "")[-1]
    uses = {
        "a ViT": needs.vit,
        "a teacher": needs.teacher,
        "a frozen teacher": needs.frozen_teacher,
    }
    uses |= {"labels": needs.labels, f"exactly {needs.views} views": needs.max_views}
    options = dataclasses.asdict(method.Config())
    cells = [f"`{name}`", paper, f"`{views}`" if isinstance(views, str) else "one crop"]
    cells += [", ".join(text for text, used in uses.items() if used)]
    cells += [", ".join(f"`{key}` {_shown(value)}" for key, value in options.items())]
    return f"| {' | '.join(cells)} |\n"


def pages() -> dict[Path, str]:
    shipped = sorted(n for n, m in solo.methods.METHODS.items() if m.__module__.startswith("solo."))
    table, methods = "".join(map(_method_row, shipped)), (DOCS / "methods.md").read_text()
    head = re.search(r"^\| Method \| Paper .*\n\| --- .*\n", methods, flags=re.M)
    assert head, "docs/methods.md has lost the heading of its table"
    methods = methods[: head.end()] + table + re.sub(r"\A(\|.*\n)*", "", methods[head.end() :])
    return {DOCS / "keys.md": keys_page(), DOCS / "methods.md": methods}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
