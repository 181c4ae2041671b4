"""Tables that list images: text, CSV and JSON Lines files, with any labels beside the paths."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from solo import storage
from solo.data.boxes.columns import find_box_columns
from solo.data.infer.columns import are_paths, extra_headers, named_column
from solo.data.infer.description import Part, some
from solo.data.infer.listing import has_word, stem_of
from solo.data.infer.looks import Looks
from solo.data.infer.tables import Columns
from solo.data.infer.words import MASK_FILE_WORDS
from solo.data.sources.addresses import WEB_REFUSAL, is_web, origin
from solo.data.sources.base import Source, Subset
from solo.data.sources.columns import annotate
from solo.data.sources.finder import Finder, IdFinder, MemberFinder, nearby_folders, nearby_ids
from solo.data.sources.folders import Files, is_image
from solo.data.sources.list_format import NO_HINTS, Hints, is_hint
from solo.data.sources.options import DEFAULTS, ReadOptions, option
from solo.data.sources.repeats import without_conflicts
from solo.data.sources.table_files import SPACES, Row, rows_of, separators_of
from solo.data.sources.targets import Masks
from solo.data.sources.text import Names, in_chunks, packed, words
from solo.errors import ConfigError, DataError
from solo.progress import activity

SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".jsonl", ".ndjson")
_TRIED_ROWS = 200
_SEARCHED_ROWS = 12  # for ids, each of which takes many tries
_PATH_WORDS = {"path", "file", "filename", "filepath", "image", "img", "id", "name"}

Rows = list[Row]
Opener = Callable[..., Source]  # `locate.open_collection`


class NotAboutImages(DataError):
    """A table in which nothing even looks like an image's name."""


@dataclass(frozen=True)
class Layout:
    """How a table is read."""

    finder: Finder
    separator: str
    column: int  # of the paths
    header: list[str]  # empty if there is none
    first_line: int  # of the first row that names an image


def read_list(path: str, options: ReadOptions = DEFAULTS, opener: Opener | None = None) -> Source:
    """The images that a table lists, with what its other columns say.

    `opener` opens the collection of which a list that solo wrote is a part.
    """
    samples = samples_of(path)
    opened = _hints(samples).whole
    if not (opened and opener):
        options = for_boxes(samples, options)
        return _read(path, find_layout(samples, path, options), options)
    if path in opened.paths:
        raise DataError(f"{path} says that its images are in itself. Write the list again.")
    if any(is_web(place, path) for place in (*opened.paths, *opened.keys.values())):
        raise DataError(f"{path}: {WEB_REFUSAL}.")
    keys: dict[str, Any] = {**opened.keys, "label_type": "none", "split_column": "none"}
    keys.pop("boxes", None)  # they are read for the images that the list names
    whole = opener(list(opened.paths), f"The images of {path}", options=ReadOptions(**keys))
    finder = MemberFinder(map(whole.name, range(len(whole))))
    wanted = _wanted_columns(samples, path, options)
    layout = _best_layout([finder], samples, wanted)
    if not layout:
        raise DataError(f"{path} names no image that is in {some(opened.paths)}.")
    listed = _read(path, layout, options)
    positions = [finder.positions[listed.name(row)] for row in range(len(listed))]
    part = Subset(whole, np.array(positions))
    part.labels, part.classes = listed.labels, listed.classes
    part.groups, part.splits = listed.groups, listed.splits
    part.targets = listed.targets or (part.targets if isinstance(part.targets, Masks) else None)
    part.table = listed.table
    part.description = replace(
        listed.description, masks=whole.description.masks, boxes=whole.description.boxes
    )
    part.opened = opened
    return part


def for_boxes(samples: dict[str, Rows], options: ReadOptions) -> ReadOptions:
    """Where a table's boxes are read, its labels are theirs, and not the images'."""
    columns = find_box_columns(samples) if options.reads_boxes else None
    if not columns:
        return options
    own = None if columns.image is None else str(columns.image + 1)
    path_column = options.path_column or own
    return replace(options, label_type="none", label_column=None, path_column=path_column)


def _read(path: str, layout: Layout, options: ReadOptions) -> Source:
    with activity(f"Reading {path}"):
        reload = functools.partial(_reloaded, path, replace(layout, finder=Finder("")))
        return from_rows(rows_of(path, layout.separator), layout, path, options, reload)


def _hints(samples: dict[str, Rows]) -> Hints:
    found = (Hints.of(cells) for rows in samples.values() for _, cells in rows[:1])
    return next((hints for hints in found if "path_column" in hints.keys), NO_HINTS)


def samples_of(path: str) -> dict[str, Rows]:
    """The first rows under each separator. A wrong one may make a good file look damaged."""
    samples: dict[str, Rows] = {}
    errors = []
    for separator in separators_of(path):
        samples[separator] = []
        try:
            samples[separator] += islice(rows_of(path, separator, _TRIED_ROWS), _TRIED_ROWS)
        except DataError as error:
            errors.append(error)
    if errors and (len(errors) == len(samples) or not _mentions_images(samples)):
        raise errors[0]
    return samples


def _mentions_images(samples: dict[str, Rows]) -> bool:
    return any(is_image(cell) for rows in samples.values() for _, row in rows for cell in row)


def from_rows(
    rows: Iterable[Row],
    layout: Layout,
    path: str,
    options: ReadOptions,
    reload: Callable[[], Columns] | None = None,
) -> Source:
    """As `read_list`, for a table in any format, whose `layout` is from `find_layout`.

    `reload` gives its columns again, so that they need not stay in memory.
    """
    as_written: list[str] = []

    def find_and_keep(cell: str) -> str | None:
        as_written.append(cell)
        return layout.finder.path(cell)

    own_header = _headers(layout.header, max(len(layout.header), layout.column + 1))[layout.column]
    is_extra = extra_headers([own_header], options.extra_columns, path, optional=True)
    find = find_and_keep if is_extra else layout.finder.path
    columns = _columns(_image_rows(rows, layout, path, find), layout.header)
    path_header = list(columns)[layout.column]
    files = Files(layout.finder.root, columns.pop(path_header))
    others = {header: column for header, column in columns.items() if not is_hint(header)}
    options = replace(options, semicolons=layout.separator == ";")
    hints = Hints.of(layout.header)
    paths = {path_header: as_written} if is_extra else None
    annotate(files, others, options, path, Finder(layout.finder.root), hints, reload, paths)
    if not (options.path_column or hints.keys) and _are_masks_of_another(files, others):
        raise ConfigError(
            f"{path}: the files in the column {path_header} look like masks. Set "
            f"{option('path_column')} to the column of the images."
        )
    rivals = [header for header, column in others.items() if are_paths(column)]
    if layout.header or rivals:
        files.describe(images=Part("column", f"the column {path_header}"))
    if rivals and not (isinstance(files.targets, Masks) or options.path_column or hints.keys):
        files.describe(f"For the images in {some(rivals)} instead, set {option('path_column')}.")
    return without_conflicts(files, layout.header, options, path)


def _are_masks_of_another(files: Files, columns: dict[str, Names]) -> bool:
    """Whether `files` are flat, where those in one of the other `columns` are not."""
    rows = np.arange(len(files))
    firsts = Files(files.root, [column[0] for column in columns.values() if are_paths(column)])
    looks = filter(None, map(Looks(firsts).of, range(len(firsts))))
    return any(not look.is_flat for look in looks) and Looks(files).are_flat(rows)


def _reloaded(path: str, layout: Layout) -> Columns:
    """The columns as the file has them, with that of the paths if it has a name of its own."""
    columns = _columns(
        _image_rows(rows_of(path, layout.separator), layout, path, str), layout.header
    )
    path_header = list(columns)[layout.column]
    if path_header.isdecimal() or path_header == "path" or Hints.of(layout.header).keys:
        del columns[path_header]
    return {header: column for header, column in columns.items() if not is_hint(header)}


def _image_rows(
    rows: Iterable[Row], layout: Layout, path: str, find: Callable[[str], str | None]
) -> Iterator[list[str]]:
    """The rows below the header, each with what `find` makes of the cell that names its image."""
    width = len(layout.header)
    for line, cells in rows:
        if line < layout.first_line:
            continue
        cells[0] = cells[0].lstrip("\ufeff")  # of lists that were joined end to end
        if cells == layout.header:
            continue
        cell = _cell(cells, layout.column)
        if ":/" in cell and is_web(cell, path) and is_web(cell, layout.finder.root):
            raise DataError(f"{path}, line {line}: {WEB_REFUSAL}.")
        found = find(cell)
        if found is None:
            raise DataError(f"{path}, line {line}: {cell!r} is not an image's path.")
        if layout.separator == SPACES:
            width = width or len(cells)
        has_more = width > 1 and any(cells[width:])
        if has_more or (layout.separator == SPACES and len(cells) != width):
            raise DataError(
                f"{path}, line {line}: {len(cells)} cells, where the table has {width} columns. "
                "Put quotation marks around a cell that holds the separator."
            )
        cells[layout.column] = found
        yield cells + [""] * (width - len(cells))


def _columns(rows: Iterable[list[str]], header: list[str]) -> dict[str, Names]:
    """Packed a chunk at a time, so that a million rows never exist as Python objects."""
    pieces: list[list[bytes]] = []
    done = 0
    for chunk in in_chunks(rows):
        columns = list(zip_longest(*chunk, fillvalue=""))
        pieces += [[b"\0" * done] for _ in columns[len(pieces) :]]
        columns += [("",) * len(chunk)] * (len(pieces) - len(columns))
        for piece, cells in zip(pieces, columns, strict=True):
            piece.append(packed(cell.replace("\0", "") for cell in cells))
        done += len(chunk)
    return {name: Names.of_packed(pieces.pop(0)) for name in _headers(header, len(pieces))}


def _headers(header: list[str], count: int) -> list[str]:
    """A column without a header of its own is known by its number, from 1."""
    names: list[str] = []
    for column in range(count):
        name = _cell(header, column)
        names.append(name if name and name not in names else f"{column + 1}")
    return names if len(set(names)) == count else [f"{n + 1}" for n in range(count)]


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def find_layout(samples: dict[str, Rows], path: str, options: ReadOptions) -> Layout:
    """The reading under which the most files exist. `samples` has each separator's first rows."""
    if not any(cells for rows in samples.values() for _, cells in rows):
        raise NotAboutImages(f"{path} is empty, so it names no image.")
    home = os.path.dirname(path)
    roots = [home, os.getcwd()]
    if options.root:
        home = storage.absolute(options.root)
        if not storage.is_folder(home):
            raise ConfigError(f"{option('root')}: there is no folder {home}.")
        roots = [home, *roots] if options.for_validation else [home]
    wanted = _wanted_columns(samples, path, options)
    layout = _best_layout([Finder(root) for root in dict.fromkeys(roots)], samples, wanted)
    if layout:
        return layout
    with activity(f"Looking for the images that {path} names"):
        few = {separator: rows[:_SEARCHED_ROWS] for separator, rows in samples.items()}
        searched = list(dict.fromkeys(roots[:2] if options.root else roots[:1]))
        if not options.root and os.path.basename(os.path.dirname(home)) == "ImageSets":  # VOC's
            searched.append(os.path.join(os.path.dirname(os.path.dirname(home)), "JPEGImages"))
        layout = _layout_of_ids(searched, few, wanted, path)
        if not (layout or options.root) and home != origin(home):  # as VisA's tables have it
            layout = _best_layout([Finder(os.path.dirname(home))], samples, wanted)
        layout = layout or _layout_of_late_rows(roots, searched, few, wanted, path, options)
    if layout:
        return layout
    if max(map(len, samples.values())) == 1 and not _mentions_images(samples):
        raise NotAboutImages(f"{path} has only one row, which names no image.")
    named = (cell for rows in samples.values() for _, row in rows for cell in row if is_image(cell))
    if is_web(example := next(named, ""), home):
        raise DataError(f"{path}: {WEB_REFUSAL}.")
    if storage.is_url(example):
        raise DataError(f"{path} names no image that exists, such as {storage.spelled(example)}.")
    if PureWindowsPath(example).root:  # on either system, it is absolute
        raise DataError(
            f"{path} names no image that exists, such as {example}. If those paths are another "
            f"machine's, cut off their start, and set {option('root')} to the folder here."
        )
    headers = {cell for rows in samples.values() for _, cells in rows[:1] for cell in cells}
    is_about_images = _mentions_images(samples) or headers & {"file_name", "split"}
    raise (DataError if is_about_images else NotAboutImages)(
        f"{path} names no image that exists in {home}, or up to two folders below it. Set "
        f"{option('root')} to the folder in which its paths start, and {option('path_column')} "
        "to their column."
    )


def _layout_of_ids(
    roots: list[str], samples: dict[str, Rows], wanted: set[tuple[str, int]], path: str
) -> Layout | None:
    for root in roots:
        for folders in ([""], nearby_folders(root)):
            finder = IdFinder(root, folders)
            if layout := _best_layout([finder], samples, wanted):
                ids = [_cell(cells, layout.column) for _, cells in samples[layout.separator]]
                is_stated = len({column for _, column in wanted}) == 1
                if not is_stated and _are_labels(ids, samples):
                    continue
                finder.leave_out_rivals(ids, path)
                finder.leave_out_masks(ids, path)
                return layout
    return None


def _are_labels(ids: list[str], samples: dict[str, Rows]) -> bool:
    """Beside paths that lead nowhere, a column of a few values only happens to name `0.png`."""
    repeat = 2 * len(set(ids)) < len(ids)
    return repeat and _mentions_images(samples) and not any(map(is_image, ids))


def _layout_of_late_rows(
    roots: list[str],
    id_roots: list[str],
    first_rows: dict[str, Rows],
    wanted: set[tuple[str, int]],
    path: str,
    options: ReadOptions,
) -> Layout | None:
    """For a table whose `first_rows` have no files, as after a part of a download."""
    ids = nearby_ids(id_roots)
    finders = [Finder(root) for root in roots]

    def names_a_file(cell: str) -> bool:
        name = cell.replace("\\", "/").rpartition("/")[2]
        if not is_image(name):
            return name in ids
        return stem_of(name) in ids or any(finder.existing(cell) for finder in finders)

    samples: dict[str, Rows] = {}
    tried: list[Rows] = []
    for separator, rows in first_rows.items():
        if len(rows) < _SEARCHED_ROWS or rows in tried:
            continue
        tried.append(rows)
        rest = islice(rows_of(path, separator), len(rows), None)
        with contextlib.suppress(DataError):  # which a wrong separator may cause
            with_files = (row for row in rest if any(map(names_a_file, row[1])))
            if found := list(islice(with_files, _SEARCHED_ROWS)):
                samples[separator] = rows + found
    layout = _best_layout(finders, samples, wanted)
    layout = layout or _layout_of_ids(id_roots, samples, wanted, path)
    if not layout:
        return None
    late = [(line, _cell(cells, layout.column)) for line, cells in samples[layout.separator]]
    line, cell = next((line, cell) for line, cell in late if cell and layout.finder.existing(cell))
    problem = f"{path}: no row has a file until {cell!r} in line {line}."
    # Some age or count in a long table is bound to be the name of a numbered file.
    if cell.isdecimal() and not options.path_column:
        raise NotAboutImages(
            f"{problem} If that column holds the images' ids, name it with {option('path_column')}."
        )
    if layout.first_line > first_rows[layout.separator][-1][0]:
        raise DataError(f"{problem} Put a row that has a file first.")
    return layout


def _wanted_columns(
    samples: dict[str, Rows], path: str, options: ReadOptions
) -> set[tuple[str, int]]:
    """Each (separator, column) that may hold the paths."""
    every = {
        (separator, column)
        for separator, rows in samples.items()
        for column in range(max((len(cells) for _, cells in rows), default=0))
    }
    # A list that solo wrote has whole paths, whichever column named its images before.
    stated = _hints(samples).keys.get("path_column", options.path_column)
    if not stated:
        return every
    name = stated.strip().casefold()
    wanted = {
        (separator, column)
        for separator, column in every
        if name == str(column + 1)
        or any(_cell(cells, column).casefold() == name for _, cells in samples[separator])
    }
    if not wanted and not options.for_validation:
        header = max((cells for rows in samples.values() for _, cells in rows), key=len, default=[])
        named_column(header, stated, "path_column", path)
    return wanted or every


def _best_layout(
    finders: list[Finder], samples: dict[str, Rows], wanted: set[tuple[str, int]]
) -> Layout | None:
    best = None
    best_score = (False, 0)
    for finder in finders:
        for separator, rows in samples.items():
            if separator == SPACES and not _are_aligned(rows):
                continue
            for column in sorted(column for other, column in wanted if other == separator):
                cells = [_cell(row, column) for _, row in rows]
                # Distinct ones, since labels 0 and 1 may look like the ids of 0.png and 1.png.
                existing = {cell for cell in set(cells) if cell and finder.existing(cell)}
                if not existing:
                    continue
                layout = _layout(finder, separator, column, rows, existing)
                header = _cell(layout.header, column) if is_image(min(existing)) else ""
                is_masks = all(has_word(f"{header} {cell}", MASK_FILE_WORDS) for cell in existing)
                if (score := (not is_masks, len(existing))) > best_score:
                    best_score = score
                    best = layout
    return best


def _are_aligned(rows: Rows) -> bool:
    """Whether nearly all rows have as many cells, as labels with spaces in them do not give."""
    of_images = [cells for _, cells in rows if any(map(is_image, cells))]
    widths = Counter(map(len, of_images or [cells for _, cells in rows[2:]]))
    return max(widths.values(), default=0) >= 0.9 * widths.total()


def _layout(finder: Finder, separator: str, column: int, rows: Rows, existing: set[str]) -> Layout:
    plain = Finder(finder.root)
    cells = [_cell(row, column) for _, row in rows]
    first = next(n for n, cell in enumerate(cells) if cell in existing or plain.path(cell))
    # The first ids may name missing files. A header has no digit where they have one.
    while isinstance(finder, IdFinder) and first > 1 and any(map(str.isdigit, cells[first - 1])):
        first -= 1
    # A row of units, with nothing in this column, may stand between the header and the images.
    above = [cells for _, cells in rows[max(first - 2, 0) : first] if _cell(cells, column)]
    header = above[-1] if above else []
    # R and CelebA give the first column no header.
    lacks_first = column == 0 and all(len(row) == len(header) + 1 for _, row in rows[first:])
    if lacks_first and len(header) > 1 and _PATH_WORDS.isdisjoint(words(header[0])):
        header = ["", *header]
    elif separator == SPACES and len(header) == 1:  # a count of the rows
        header = []
    return Layout(finder, separator, column, header, rows[first][0])
