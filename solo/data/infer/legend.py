"""The text of `data.mask_values`, and the codes that stand for the values of masks."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from solo.data.decode.masks import GAP
from solo.errors import ConfigError

__all__ = ["COLOUR", "IGNORE", "KEY", "Legend", "name_of", "stored_value"]

KEY = "data.mask_values (--mask-values)"
COLOUR = 1 << 32  # marks a code as a colour, which lies in its three lowest bytes
IGNORE = "ignore"
_ALL_OTHERS = "*"
_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})", re.IGNORECASE)
_RANGE = re.compile(r"(-?\d{1,10})(?:\s*-\s*(-?\d{1,10}))?")


class Entry(NamedTuple):
    low: int
    high: int
    name: str


@dataclass(frozen=True)
class Legend:
    """Each entry gives a range of codes a class's name, or `IGNORE`."""

    entries: tuple[Entry, ...] = ()
    others: str = ""  # the name for the codes that no entry has; "" leaves them to the usual rules

    @classmethod
    def parse(cls, text: str) -> "Legend":
        """From text such as `0=road,1-3=car,#ff0000=sign,*=ignore`."""
        entries: list[Entry] = []
        others = ""
        for item in filter(str.strip, text.strip().strip("{}").split(",")):
            values, *rest = (part.strip(" '\"") for part in re.split("[=:]", item, maxsplit=1))
            name = "".join(rest)
            name = IGNORE if name.lower() in (IGNORE, "ignored", "void") else name
            span = _span(values)
            if not name or not (span or values == _ALL_OTHERS):
                raise ConfigError(
                    f"{KEY}: cannot read {item.strip()[:40]!r}. Write VALUE=NAME, with commas "
                    "between, as in 0=road,1-3=car,#ff0000=sign,255=ignore."
                )
            if span is None:
                others = name
            elif any(span[0] <= entry.high and entry.low <= span[1] for entry in entries):
                raise ConfigError(f"{KEY} names the value {values} twice.")
            else:
                entries.append(Entry(*span, name))
        return cls(tuple(entries), others)

    @property
    def colours(self) -> np.ndarray:
        return np.array([entry.low for entry in self.entries if entry.low >= COLOUR], np.int64)

    def name(self, code: int) -> str:
        """The empty text for a code that it says nothing of."""
        named = (entry.name for entry in self.entries if entry.low <= code <= entry.high)
        return next(named, IGNORE if code == GAP else self.others)


def _span(values: str) -> tuple[int, int] | None:
    if colour := _HEX.fullmatch(values):
        return (int(colour[1], 16) + COLOUR,) * 2
    if numbers := _RANGE.fullmatch(values):
        low, high = int(numbers[1]), int(numbers[2] or numbers[1])
        return (low, high) if GAP < low <= high < -GAP else None
    return None


def colour_codes(colours: np.ndarray) -> np.ndarray:
    """(..., 3) to (...)."""
    return colours.astype(np.int64) @ np.array([1 << 16, 1 << 8, 1]) + COLOUR


def stored_value(code: int) -> list[int]:
    """What a mask file holds for `code`: one value, or red, green and blue."""
    return list((code - COLOUR).to_bytes(3)) if code >= COLOUR else [code]


def name_of(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)
