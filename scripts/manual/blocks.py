"""A Markdown page as its prose and its blocks of code."""

import re
from dataclasses import dataclass

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
_SAVE_AS = re.compile(r"[Ss]ave\s+(?:this|it)\b[^`]*?\bas\s+`([\w./-]+)`")


@dataclass(frozen=True)
class Block:
    language: str  # "markdown" for the prose between two blocks of code
    text: str
    file: str | None = None  # the name under which the paragraph above says to save it


def split(page: str) -> list[Block]:
    *parts, end = _FENCED.split(page)
    blocks = []
    for prose, language, code in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        named = _SAVE_AS.search(prose.strip().rpartition("\n\n")[2])
        blocks += [Block("markdown", prose), Block(language, code, named[1] if named else None)]
    return [block for block in [*blocks, Block("markdown", end)] if block.text.strip()]


def escaped(text: str) -> str:
    """Plain text with `code` in it, as Markdown that shows the same."""
    parts = re.split(r"(`[^`]*`)", text)
    for index in range(0, len(parts), 2):
        parts[index] = re.sub(r"\*|(?<=\])\(", r"\\\g<0>", parts[index]).replace("<", "&lt;")
    return "".join(parts)
