"""From the files that may hold annotations to the documents among them."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from solo import storage
from solo.data.boxes import coco, tables, voc, yolo
from solo.data.boxes.columns import find_box_columns
from solo.data.boxes.documents import Document, decoded
from solo.data.boxes.search import TABLES, Shelf
from solo.data.infer.listing import has_word, shared_depth
from solo.data.sources import lists, parquet
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.table_files import rows_of
from solo.errors import ConfigError, DataError
from solo.progress import activity

_TRIED = 64  # of many files of a kind, before all are read
_START = 1 << 16  # bytes that show whether a large file is worth reading
_LARGEST_TEXT = 1 << 24
_LARGEST_XML = 1 << 28
_LARGEST_CLASS_LIST = 1 << 20
# COCO ships these beside its `instances`.
_LESSER_WORDS = {"captions", "keypoints", "panoptic", "stuff", "densepose", "info"}


@dataclass
class Reading:
    """Reads the files of a `shelf`.

    Args:
        shelf: the files.
        options: how to read tables.
        class_lists: the files that may name YOLO's classes, and where they are.
        asked: the files that the user named. Others may be about anything.
        documents: those read so far.
        broken: why some files that look like annotations cannot be read.
    """

    shelf: Shelf
    options: ReadOptions
    class_lists: Shelf
    asked: frozenset[str] = frozenset()
    documents: list[Document] = field(default_factory=list)
    broken: list[DataError] = field(default_factory=list)
    _nearest: dict[str, yolo.ClassList | None] = field(default_factory=dict)

    def read_all(self, is_an_images: Callable[[str], bool], is_ours: Callable[[str], bool]) -> None:
        """`is_an_images` tells whether a file has an image's name, and `is_ours` whether it may be
        about these images at all."""
        kinds = defaultdict(list)
        has_instances = any("instances" in os.path.basename(path) for path in self.shelf.paths)
        for path in filter(is_ours, self.shelf.paths):
            suffix = os.path.splitext(path)[1].lower()
            is_own = is_an_images(path)
            if not (is_own or path in self.asked):
                is_lesser = has_instances and has_word(os.path.basename(path), _LESSER_WORDS)
                if suffix == ".txt" or is_lesser:
                    continue
            if is_own or not yolo.is_class_list(path):
                kinds[suffix, is_own].append(path)
        for (suffix, is_own), paths in kinds.items():
            if len(paths) <= _TRIED or self._any_is_annotation(paths):
                with activity(f"Reading {len(paths):,} {suffix} files"):
                    self._read_kind(paths, is_own and suffix not in TABLES)

    def _any_is_annotation(self, paths: list[str]) -> bool:
        """Captions must not all be read."""
        filled = [p for p in paths[:: len(paths) // _TRIED**2 + 1] if self.shelf.size(p) > 2]
        found = self._each(filled[:: len(filled) // _TRIED + 1])
        return not filled or any(each is not None for each in found)

    def _read_kind(self, paths: list[str], are_for_one_image: bool) -> None:
        found = list(self._each(paths))
        documents = [each for each in found if isinstance(each, Document)]
        self.broken += [each for each in found if isinstance(each, DataError)]
        filled = [d for d in documents if any(record.objects for record in d.records)]
        if None in found and not filled:  # empty files among captions
            return
        self.documents += [d for d in documents if d.path in self.asked or not d.is_prediction]
        folders = {os.path.dirname(each.path): each.format for each in filled}
        for path, each in zip(paths, found, strict=True):
            if each is None and are_for_one_image and os.path.dirname(path) in folders:
                kind = folders[os.path.dirname(path)]
                self.broken.append(DataError(f"{path} is not {kind}, as the files beside it are."))

    def _each(self, paths: list[str]) -> Iterator[Document | DataError | None]:
        def attempt(path: str) -> Document | DataError | None:
            try:
                return self.read(path)
            except DataError as error:
                return error

        is_remote = bool(paths) and storage.is_url(paths[0])
        return storage.side_by_side(attempt, paths) if is_remote else map(attempt, paths)

    def read(self, path: str) -> Document | None:
        """None if the file holds no annotations."""
        suffix = os.path.splitext(path)[1].lower()
        if suffix == ".json":
            return self._json(path) if self._starts_well(path, coco.may_be_annotations) else None
        if suffix == ".xml":
            is_worth_it = self._starts_well(path, lambda start: "<annotation" in start)
            return voc.read_xml(self.shelf.read(path, _LARGEST_XML), path) if is_worth_it else None
        table = self.table(path) if suffix in TABLES or path in self.asked else None
        if table or suffix != ".txt":
            return table
        content = self.shelf.read(path, _LARGEST_TEXT)
        text = content.decode(json.detect_encoding(content), "replace")
        return yolo.read_rows(text, path, lambda: self.classes_for(os.path.dirname(path)))

    def _starts_well(self, path: str, test: Callable[[str], bool]) -> bool:
        if path in self.asked or path in self.shelf.members or self.shelf.size(path) <= _START:
            return True
        with storage.reading(path):
            start = storage.read_range(path, 0, _START)
        return test(start.decode(json.detect_encoding(start), "replace"))

    def _json(self, path: str) -> Document | None:
        content = self.shelf.read(path)
        try:
            text = decoded(content, path)
        except DataError:
            if coco.may_be_annotations(content[:_START].decode(errors="replace")):
                raise
            return None
        del content
        return coco.read_json(text, path, with_outlines=self.options.sought != "boxes")

    def table(self, path: str) -> Document | None:
        """None for a table without boxes."""
        if path in self.shelf.members:
            start = self.shelf.read(path)[:_START].decode(errors="replace").splitlines()[:2]
            if find_box_columns({",": [(n, line.split(",")) for n, line in enumerate(start)]}):
                raise DataError(f"{path} is a table of boxes in an archive. Unpack it first.")
            return None
        if path.lower().endswith(".parquet"):
            return parquet.read_boxes(path, self.options)
        try:
            columns = find_box_columns(lists.samples_of(path))
        except DataError:
            if path in self.asked:
                raise
            return None
        if not columns or (columns.image is None and path not in self.asked):
            return None
        columns = tables.with_stated(columns, self.options, path)
        return tables.read_table(rows_of(path, columns.separator), columns, path, self.options)

    @functools.cached_property
    def _class_lists(self) -> list[yolo.ClassList]:
        shelf = self.class_lists
        paths = [path for path in shelf.paths if yolo.is_class_list(path)]
        paths = [path for path in paths if shelf.size(path) <= _LARGEST_CLASS_LIST]
        found = (yolo.read_class_list(decoded(shelf.read(path), path), path) for path in paths)
        return list(filter(None, found))

    def classes_for(self, folder: str) -> yolo.ClassList | None:
        """The list of classes for the YOLO files in `folder`."""
        if folder not in self._nearest:
            self._nearest[folder] = self._choose_classes(folder)
        return self._nearest[folder]

    def _choose_classes(self, folder: str) -> yolo.ClassList | None:
        """The nearest of the lists that the user named, or else of all."""

        def nearness(each: yolo.ClassList) -> tuple[int, int]:
            home = os.path.dirname(each.path).split("/")
            return shared_depth([home, folder.split("/")]), -len(home)

        chosen = [each for each in self._class_lists if each.path in self.asked]
        best = max(chosen or self._class_lists, key=nearness, default=None)
        if best is None:
            return None
        rivals = [each for each in chosen or self._class_lists if nearness(each) == nearness(best)]
        if not self.options.box_paths and not self.options.names_polygons:
            # labelImg numbers the classes anew in each folder, whatever a `data.yaml` above says.
            rivals += [each for each in self._class_lists if nearness(each) > nearness(best)]
        if other := next(filter(best.contradicts, rivals), None):
            raise ConfigError(
                f"{best.path} and {other.path} name different classes. Set {option('boxes')} to "
                "the one that is right or, if each folder of labels has its own, to those folders."
            )
        return best

    def raise_broken(self) -> None:
        if self.broken:
            count = len(self.broken)
            more = f" {count:,} files cannot be read." if count > 1 else ""
            raise DataError(f"{self.broken[0]}{more}")
