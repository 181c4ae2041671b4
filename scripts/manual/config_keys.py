"""docs/reference/keys.md, from the config's dataclasses.

A key's meaning is the comment above its field, or beside it.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from solo.config import schema
from solo.config.fields import MAX_REPEATS, MAX_SIDE, MAX_SIZE
from solo.config.hints import block_in, describe, keys_of
from solo.tasks.finetuning.model import FineTuner

_HEADER = "| Key | Default | Takes | Meaning |\n| --- | --- | --- | --- |"
# Limits that no real run comes near would only clutter the tables.
_FAR_LIMIT = re.compile(f" and at most ({MAX_SIZE:,}|{MAX_REPEATS:,}|{MAX_SIDE:,})")
_FIELD = re.compile(
    r"(?P<above>(?:^ +# .*\n)*)^ +(?P<name>\w+): [^#\n]*(?:# (?P<beside>.*))?$", re.M
)


def meanings(cls: type) -> dict[str, str]:
    """Each key's comment. A field that overrides another without a comment keeps its meaning.

    A comment's links start in docs/. Those of the result start in docs/reference/.
    """
    found = dict.fromkeys(keys_of(cls), "")
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for field in _FIELD.finditer(inspect.getsource(base)):
            text = field["beside"] or " ".join(field["above"].replace("# ", "").split())
            if text and field["name"] in found:
                found[field["name"]] = text.replace("](", "](../").replace("../reference/", "")
    return found


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _block(kind: Any) -> type | None:
    """The dataclass of a key that holds a block, or a list of blocks."""
    return block_in(get_args(kind)[0] if get_origin(kind) is list else kind)


def _rows(cls: type, prefix: str = "", introduction: str = "") -> Iterator[str]:
    """A row for each key. The meaning of a nested block introduces its first key."""
    comments = meanings(cls)
    defaults = cls("MODULE:CLASS") if cls is schema.Callback else cls()
    for name, kind in keys_of(cls).items():
        block = _block(kind)
        if block is None:
            default = shown(getattr(defaults, name))
            takes = _FAR_LIMIT.sub("", describe(kind))
            meaning = f"{introduction} {comments[name]}".strip()
            introduction = ""
            yield f"| `{prefix}{name}` | `{default}` | {takes} | {meaning} |"
        elif cls is not schema.Config:  # whose blocks get sections of their own
            yield from _rows(block, f"{prefix}{name}.", comments[name])


def _table(cls: type, prefix: str = "") -> str:
    return "\n".join([_HEADER, *_rows(cls, prefix)])


def keys_page() -> str:
    paragraphs = [
        "# Config keys",
        "Set a key in a YAML file, or on the command line as in `optimizer.lr=1e-3`. Each\n"
        "[method](methods.md) changes some of these defaults, and `--dry-run` prints the values\n"
        "that a run would use. [Configs](../config.md#auto) explains `auto`.",
        "<!-- `make reference` writes this page from solo/config/schema.py. -->",
        "## Top level",
        _table(schema.Config),
    ]
    comments = meanings(schema.Config)
    for name, kind in keys_of(schema.Config).items():
        block = _block(kind)
        if block:
            prefix = f"{name}.N." if get_origin(kind) is list else f"{name}."
            paragraphs += [f"## {name}", comments[name], _table(block, prefix)]
    for block in dict.fromkeys(schema.OPTIMIZER_OPTIONS.values()):
        names = [name for name, options in schema.OPTIMIZER_OPTIONS.items() if options is block]
        paragraphs += [f"## optimizer.kwargs of {' and '.join(names)}", _table(block)]
    paragraphs += [
        "## method_kwargs of solo finetune",
        "These are for [fine-tuning](../finetuning.md). Each pretraining method has\n"
        "[its own](methods.md#options).",
        _table(FineTuner.Config, "method_kwargs."),
    ]
    return "\n\n".join(paragraphs) + "\n"
