"""One table of results as CSV, Markdown, LaTeX or plain text. A user's text stays text in each."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from solo import storage
from solo.reports.paths import shortener
from solo.serialization import write_csv
from solo.terminal import printable

SUFFIXES = (".csv", ".md", ".tex")

# An underscore inside a word starts no emphasis, and so stays readable.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "{}$&#%_"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # the row above would take them as its options
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


@dataclass(frozen=True)
class Score:
    """A measured number, with its standard deviation or its (low, high) interval."""

    value: float
    deviation: float | None = None
    interval: tuple[float, float] | None = None

    @classmethod
    def mean_of(cls, values: Sequence[float]) -> Self:
        """The mean of finite `values`, with the sample's deviation if there are several."""
        return cls(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)


Cell = Score | str | int | float | None


@dataclass(frozen=True)
class Column:
    """`best` says which of its scores is bold. By default `decimals` gives about four digits."""

    title: str
    best: Literal["highest", "lowest"] | None = None
    decimals: int | None = None


@dataclass(frozen=True)
class _Style:
    text: Callable[[str], str]
    number: Callable[[str], str] = str
    bold: str = "{}"
    plus_minus: str = "±"
    missing: str = ""


@dataclass
class Table:
    """Rows of cells, one for each column. `notes` are sentences that go below it, but in CSV.

    Example:
        >>> columns = [Column("method"), Column("accuracy", "highest", decimals=1)]
        >>> table = Table(columns, [["dino", Score.mean_of([70, 72])], ["byol", Score(68.04)]])
        >>> print(table.markdown(), end="")
        | method | accuracy |
        | --- | ---: |
        | dino | **71.0** ± 1.4 |
        | byol | 68.0 |
    """

    columns: list[Column]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """In the format of the path's ending, which is one of `SUFFIXES`."""
        if path.suffix.lower() == ".csv":
            write_csv(path, self.csv_rows())
        else:
            shared = self._without_paths()
            render = {".md": shared.markdown, ".tex": shared.latex}[path.suffix.lower()]
            storage.write_text(path, render())

    def csv_rows(self) -> list[list[Any]]:
        """The header, then unrounded rows. Scores add NAME_std, or NAME_low and NAME_high."""
        columns: list[list[Any]] = []
        for column, cells in self._by_column():
            name = column.title
            columns.append([name, *(c.value if isinstance(c, Score) else c for c in cells)])
            deviations = [c.deviation if isinstance(c, Score) else None for c in cells]
            intervals = [c.interval if isinstance(c, Score) else None for c in cells]
            if any(deviation is not None for deviation in deviations):
                columns.append([f"{name}_std", *deviations])
            for end, word in enumerate(("low", "high") if any(intervals) else ()):
                columns.append([f"{name}_{word}", *(i[end] if i else None for i in intervals)])
        return [list(row) for row in zip(*columns, strict=True)]

    def text(self) -> str:
        """Aligned, for a terminal."""
        cells = self._cells(_Style(printable))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, *map(printable, self.notes)])

    def markdown(self) -> str:
        header, *rows = self._cells(_Style(markdown_text, bold="**{}**", missing="–"))
        rule = ["---:" if is_number else "---" for is_number in self._numeric()]
        lines = [f"| {' | '.join(row)} |\n" for row in (header, rule, *rows)]
        return "".join([*lines, *(f"\n{markdown_text(note)}\n" for note in self.notes)])

    def latex(self) -> str:
        """A `tabular` to `\\input` in a `table` of one's own. The notes become comments."""
        style = _Style(latex_text, _latex_number, r"\textbf{{{}}}", r"$\pm$", "--")
        header, *rows = (f"{' & '.join(row)} \\\\" for row in self._cells(style))
        alignment = "".join("r" if is_number else "l" for is_number in self._numeric())
        lines = [f"% {latex_text(note)}" for note in self.notes]
        lines += [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignment}}}"]
        lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join(lines) + "\n"

    def _without_paths(self) -> "Table":
        """For a file that is made to be published."""
        texts = [cell for row in self.rows for cell in row if isinstance(cell, str)]
        shorten = shortener([*texts, *self.notes, *(column.title for column in self.columns)])
        return Table(
            [replace(column, title=shorten(column.title)) for column in self.columns],
            [[shorten(c) if isinstance(c, str) else c for c in row] for row in self.rows],
            list(map(shorten, self.notes)),
        )

    def _by_column(self) -> list[tuple[Column, list[Cell]]]:
        return [(column, [row[n] for row in self.rows]) for n, column in enumerate(self.columns)]

    def _numeric(self) -> list[bool]:
        return [not any(isinstance(c, str) for c in cells) for _, cells in self._by_column()]

    def _cells(self, style: _Style) -> list[tuple[str, ...]]:
        columns = [_formatted(column, cells, style) for column, cells in self._by_column()]
        return list(zip(*columns, strict=True))


def markdown_text(text: str) -> str:
    """`text` on one line, as Markdown shows it literally."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def latex_text(text: str) -> str:
    """`text` on one line, as LaTeX sets it literally. `--` and `''` stay two signs."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(_LATEX))


def _latex_number(number: str) -> str:
    return re.sub(r"^-", "$-$", number)


def _formatted(column: Column, cells: list[Cell], style: _Style) -> list[str]:
    """A column's title and cells. Scores that tie with the best, as they are shown, are bold."""
    values = [c.value for c in cells if isinstance(c, Score) and math.isfinite(c.value)]
    decimals = _decimals(values) if column.decimals is None else column.decimals

    def number(value: float) -> str:
        is_far_off = abs(value) >= 1e7 or (column.decimals is None and 0 < abs(value) < 1e-4)
        return style.number(format(value, ".2e" if is_far_off else f"z.{decimals}f"))

    best = None
    if column.best and values[1:]:
        best = number(max(values) if column.best == "highest" else min(values))

    def shown(cell: Cell) -> str:
        if cell is None:
            return style.missing
        if not isinstance(cell, Score):
            return style.text(cell) if isinstance(cell, str) else style.number(str(cell))
        text = style.bold.format(best) if number(cell.value) == best else number(cell.value)
        if cell.deviation is not None:
            text += f" {style.plus_minus} {number(cell.deviation)}"
        if cell.interval:
            text += f" ({', '.join(map(number, cell.interval))})"
        return text

    return [style.text(column.title), *map(shown, cells)]


def _decimals(values: list[float]) -> int:
    smallest = min((abs(value) for value in values if value), default=10.0)
    return min(max(3 - math.floor(math.log10(smallest)), 0), 5)
