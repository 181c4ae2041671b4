"""Reading other masks as those were read on which a predictor was trained."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from solo.data.infer.description import some
from solo.data.infer.legend import IGNORE, KEY, Entry, Legend, colour_codes, name_of
from solo.data.infer.mask_values import IGNORED, MaskValues, Survey, read_values
from solo.errors import DataError


@dataclass(frozen=True)
class TrainedClasses:
    """What a predictor of masks has stored of its classes."""

    names: list[str]
    codes: list[int]  # with which its masks show each
    stated: str  # its `data.mask_values`

    @classmethod
    def of(
        cls, names: list[str], mask_values: list[list[int]] | None, stated: str | None
    ) -> "TrainedClasses":
        codes = [v[0] if len(v) == 1 else int(colour_codes(np.array(v))) for v in mask_values or ()]
        return cls(names, codes, stated or "")

    def named_by(self, stated: str) -> "TrainedClasses":
        """Classes that only their value has named take the name that `stated` gives that value."""
        legend = Legend.parse(stated)
        used = {entry.name for entry in legend.entries}
        names = [
            new if name == name_of(code) and name not in used and new not in ("", IGNORE) else name
            for name, code in zip(self.names, self.codes, strict=True)
            for new in [legend.name(code)]
        ]
        return replace(self, names=names)

    def read(
        self, surveys: Sequence[Survey], stated: str = "", ignored: Sequence[int] = ()
    ) -> MaskValues:
        """What the values of these masks mean. `stated` and `ignored` come before the stored.

        Other masks may lead to other guesses, such as that 255 is no class. Then the predictor's
        own values are stated too.
        """
        stored = Legend.parse(self.stated)
        if any(each.names for each in surveys):
            stored, notes = self._for_polygons(read_values(surveys, stated, ignored), stored)
            values = read_values(surveys, over(stated, text_of(stored)), ignored)
            return replace(values, notes=values.notes + notes)
        legend = _layered(Legend.parse(stated), stored)
        with contextlib.suppress(DataError):
            guessed = read_values(surveys, text_of(legend), ignored)
            if not self.unknown(guessed) and not self._loses_a_class(surveys, guessed, legend):
                return guessed
        used = {entry.name for entry in legend.entries}
        # A name may hold a comma, so its number stands for it.
        names = {f"output {n}": name for n, name in enumerate(self.names) if name not in used}
        own = (Entry(code, code, f"output {n}") for n, code in enumerate(self.codes))
        legend = _layered(legend, Legend(tuple(entry for entry in own if entry.name in names)))
        values = read_values(surveys, text_of(legend), ignored)
        found = [names.get(name, name) for name in values.names]
        each = zip(values.names, found, map(name_of, values.codes), strict=True)
        assumed = [f"{v}={name}" for label, name, v in each if label in names and name != v]
        return replace(values, names=found, notes=values.notes + _read_as(assumed))

    def _for_polygons(self, values: MaskValues, stored: Legend) -> tuple[Legend, list[str]]:
        """Polygons name their classes, and each file numbers them in its own way. So what is
        `stored` of a number holds only for a class that the predictor does not know by name."""
        unknown = [
            p for p in zip(values.names, values.codes, strict=True) if p[0] not in self.names
        ]
        renamed = {
            name: Entry(code, code, new) for name, code in unknown if (new := stored.name(code))
        }
        assumed = [f"{name}={entry.name}" for name, entry in renamed.items()]
        return Legend(tuple(renamed.values())), _read_as(assumed)

    def unknown(self, values: MaskValues) -> list[str]:
        """The values that nothing has named, and that are no class of the predictor."""
        bare = zip(values.names, map(name_of, values.codes), strict=True)
        return [name for name, value in bare if name == value and name not in self.names]

    def _loses_a_class(self, surveys: Sequence[Survey], values: MaskValues, legend: Legend) -> bool:
        left_out = (s.codes[t == IGNORED] for s, t in zip(surveys, values.tables, strict=True))
        lost = np.intersect1d(np.concatenate(list(left_out)), self.codes).tolist()
        return not all(map(legend.name, lost))


def _read_as(assumed: list[str]) -> list[str]:
    text = f"The masks are read as the predictor's own: {some(assumed, 5)}. {KEY} can change that."
    return [text] * bool(assumed)


def _layered(first: Legend, second: Legend) -> Legend:
    """`first`, and of `second` the values and the classes of which that says nothing."""
    if first.others:
        return first
    used = {entry.name for entry in first.entries} - {IGNORE}
    entries = list(first.entries)
    for entry in second.entries:
        low = entry.low
        for taken in sorted(first.entries) if entry.name not in used else ():
            if low < taken.low <= entry.high:
                entries.append(Entry(low, taken.low - 1, entry.name))
            if taken.low <= entry.high:
                low = max(low, taken.high + 1)
        if entry.name not in used and low <= entry.high:
            entries.append(Entry(low, entry.high, entry.name))
    return Legend(tuple(entries), second.others)


def over(first: str, second: str) -> str:
    """One text of `data.mask_values` from two, of which the first prevails."""
    return text_of(_layered(Legend.parse(first), Legend.parse(second)))


def with_ignored(stated: str, codes: Sequence[int]) -> str:
    """The text of `data.mask_values` that also ignores `codes`."""
    return over(",".join(f"{name_of(code)}={IGNORE}" for code in sorted(set(codes))), stated)


def text_of(legend: Legend) -> str:
    items = [
        f"{name_of(low)}={name}" if low == high else f"{low}-{high}={name}"
        for low, high, name in legend.entries
    ]
    return ",".join(items + [f"*={legend.others}"] * bool(legend.others))
