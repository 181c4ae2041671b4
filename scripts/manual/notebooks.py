"""A tutorial as a Jupyter notebook in docs/notebooks/."""

import json
import re
from pathlib import Path
from typing import Any

from .blocks import Block, split

_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# A kernel may run without its environment being active, and `%%bash` then finds no `solo`.
SETUP = """\
import os
import sysconfig

# So that the shell cells find this environment's `solo` command.
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]"""


def _code(block: Block) -> str | None:
    """The cell that does what a reader does with this block, or None if it is only read."""
    if block.file:
        return f"%%writefile {block.file}\n{block.text}"
    return {"python": block.text, "bash": f"%%bash -e\n{block.text}"}.get(block.language)


def _markdown(block: Block, page: str) -> str:
    if block.language != "markdown":
        return f"```{block.language}\n{block.text}```"
    text = "\n\n".join(part for part in block.text.split("\n\n") if ".ipynb)" not in part)
    return re.sub(r"\]\((?!\w+:)", "](../", text.replace("](#", f"]({page}#"))


def _cell(number: int, kind: str, source: str) -> dict[str, Any]:
    unrun: dict[str, Any] = {"execution_count": None, "outputs": []} if kind == "code" else {}
    lines = source.strip("\n").splitlines(keepends=True)
    return {"cell_type": kind, "id": f"cell-{number}", "metadata": {}, "source": lines} | unrun


def notebook(page: Path) -> str:
    sources = []
    for block in split(page.read_text("utf-8")):
        code = _code(block)
        sources.append(("code", code) if code else ("markdown", _markdown(block, page.name)))
    sources.insert(1, ("code", SETUP))
    cells = [_cell(n, kind, source) for n, (kind, source) in enumerate(sources) if source.strip()]
    whole = {"cells": cells, "metadata": _METADATA, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, indent=1, ensure_ascii=False, sort_keys=True) + "\n"
