"""Which image each record of a document is about."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from solo import storage
from solo.data.boxes.documents import Document, Record
from solo.data.boxes.search import ROLE_WORDS
from solo.data.infer.listing import has_word, parted, shared_depth, stem_of
from solo.data.infer.words import MASK_FILE_WORDS
from solo.data.sources.folders import is_image
from solo.data.sources.options import option
from solo.data.sources.splits import TEST, TRAIN, VAL, other_words, role
from solo.data.sources.text import composed
from solo.errors import ConfigError

Folder = tuple[str, ...]
Score = tuple[int, ...]
_MANY = 200  # folders
_TRIED = 16  # images
_FEW_NAMESAKES = 8
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio puts before a name
_ORDER = ("", TRAIN, TEST, VAL)  # an image in two splits' files goes to the later one


class Match(NamedTuple):
    document: Document
    record: Record
    score: Score


def documents_of(matches: Mapping[int, Match]) -> list[Document]:
    """Each one once."""
    return list({id(match.document): match.document for match in matches.values()}.values())


def split_of(document: Document) -> str:
    """The split that the name of a file for many images says."""
    found = "" if document.is_for_one_image else role(parted(stem_of(document.path)))
    return found if found in _ORDER else ""


def _file_name(path: str) -> str:
    return composed(path.replace("\\", "/").rpartition("/")[2]).casefold()


def _parts(folder: str) -> Folder:
    return tuple(
        name for name in folder.replace("\\", "/").split("/") if name not in ("", ".", "..")
    )


@functools.lru_cache(4096)
def _plain(name: str) -> str:
    """`labels` is nothing, and `train_images` and `training` are `train`."""
    rest = set(other_words(parted(name)))
    if (rest or role(name)) and rest <= ROLE_WORDS:
        return role(parted(name))
    return name


class Pairing:
    """Names decide. Where they repeat, as from one split to the next, so do the folders."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.folders = [os.path.dirname(path) for path in paths]
        self.by_name: dict[str, list[int]] = defaultdict(list)
        self.firsts: dict[str, int] = {}  # a list may hold a path twice
        for position, path in enumerate(paths):
            if self.firsts.setdefault(path, position) == position:
                name = _file_name(path)
                for key in {name, stem_of(name)}:
                    self.by_name[key].append(position)
        self.distinct_folders = dict.fromkeys(self.folders)
        self.folders_named: dict[str, set[str]] = defaultdict(set)  # with this name in their path
        for folder in self.distinct_folders:
            for name in _parts(folder):
                self.folders_named[_plain(name)].add(folder)
        self.unmatched: list[str] = []  # records without an image
        self._score = functools.cache(self._scored)
        self._splits_beside = functools.cache(self._listed_splits)
        self._by_folder = functools.cache(self._grouped)
        self._is_ours = functools.cache(self._fits_a_folder)

    def is_an_images(self, path: str) -> bool:
        """Whether this file is named for an image."""
        return stem_of(_file_name(path)) in self.by_name

    def may_describe(self, path: str) -> bool:
        """False for the annotations of other images, such as another split's."""
        home = os.path.dirname(path)
        if (key := stem_of(_file_name(path))) in self.by_name:
            return home in self.distinct_folders or any(
                self._score(home, "", "", self.folders[position])
                for position in self._namesakes(key, home)
            )
        is_for_many = not path.lower().endswith((".txt", ".xml"))
        return self._is_ours(home, role(parted(stem_of(path))) if is_for_many else "")

    def _namesakes(self, key: str, place: str) -> list[int]:
        """The images of this name that an annotation may be about, which says or lies in `place`.

        Each clip of a video may have a `0001.jpg`. `_scored` would rule out those in other clips,
        but only one by one.
        """
        positions = self.by_name.get(key, [])
        if len(positions) <= _FEW_NAMESAKES:
            return positions
        names = [name for name in map(_plain, _parts(place)) if name]
        if not names or names[-1] in _ORDER or names[-1] not in self.folders_named:
            return positions
        by_folder = self._by_folder(key)
        return [
            n
            for folder in by_folder.keys() & self.folders_named[names[-1]]
            for n in by_folder[folder]
        ]

    def _grouped(self, key: str) -> dict[str, list[int]]:
        by_folder = defaultdict(list)
        for position in self.by_name[key]:
            by_folder[self.folders[position]].append(position)
        return by_folder

    def _fits_a_folder(self, home: str, split: str) -> bool:
        folders = self.distinct_folders
        return len(folders) > _MANY or any(self._score(home, split, "", f) for f in folders)

    def _listed_splits(self, folder: str) -> set[str]:
        return {role(parted(name)) for name in storage.list_folder(folder, or_empty=True).folders}

    def _scored(self, home: str, split: str, stated: str, folder: str) -> Score | None:
        """How well a file in `home` fits an image in `folder`. None if it is about other images.

        `split` is in the file's name, and `stated` is the folder that it gives for the image.
        """
        theirs, ours, named = _parts(home), _parts(folder), _parts(stated)
        shared = shared_depth([theirs, ours])
        tail = shared_depth([named[::-1], ours[::-1]])
        own = [name for name in map(_plain, theirs[shared:]) if name]
        rest = [name for name in map(_plain, ours[shared:]) if name]
        marks = [*own[-2:], split, *map(_plain, named[-1:])]
        for mark in () if named and tail == len(named) else filter(None, marks):
            if mark not in map(_plain, ours) and self._is_elsewhere(mark, folder, shared):
                return None
        its_splits = {role(parted(name)) for name in ours[-3:]}
        return (
            1 + tail,
            int(bool(split) and split in its_splits),
            shared,
            shared_depth([own[::-1], rest[::-1]]),
            -abs(len(own) - len(rest)),
            -(TEST in its_splits),
            -has_word(os.path.basename(folder), MASK_FILE_WORDS),
        )

    def _is_elsewhere(self, mark: str, folder: str, shared: int) -> bool:
        """Whether other images lie in a folder of this name, or of this split."""
        if mark not in _ORDER:
            return mark in self.folders_named
        for _ in range(min(3, len(_parts(folder)) - shared)):
            folder, name = os.path.split(folder)
            if its_split := role(parted(name)):
                is_there = mark in self.folders_named or mark in self._splits_beside(folder)
                return its_split != mark and is_there
        return False

    def _find(self, document: Document, record: Record) -> tuple[int, Score] | None:
        if record.image in self.firsts and not document.is_for_one_image:
            return self.firsts[record.image], (1,)
        stated = record.image.replace("\\", "/")
        if "?d=" in stated:  # Label Studio's address of a local file
            stated = unquote(stated.partition("?d=")[2]).replace("\\", "/")
        folder, name = os.path.dirname(stated), _file_name(stated)
        keys = [name, unquote(name), *([stem_of(name)] if is_image(name) else [])]
        if "upload" in _parts(folder):
            keys.append(_UPLOAD_PREFIX.sub("", name))
        if document.is_for_one_image:  # tools leave `<filename>` as it was before a renaming
            folder, keys = "", [stem_of(_file_name(document.path)), *keys]
        about = os.path.dirname(document.path), split_of(document), folder
        for rank, key in enumerate(keys):
            found = [
                ((-rank, *score, self.paths[position].endswith(f"/{stated}")), position)
                for position in self._namesakes(key, folder or about[0])
                if (score := self._score(*about, self.folders[position]))
            ]
            found.sort(reverse=True)
            if len(found) > 1 and found[0][0] == found[1][0]:
                raise ConfigError(
                    f"{document.path} may be about {self.paths[found[1][1]]} or about "
                    f"{self.paths[found[0][1]]}. Give only the folder of the images that it is "
                    f"about, and the file as {option('boxes')}."
                )
            if found:
                return found[0][1], found[0][0]
        return None

    def pair(self, documents: Iterable[Document]) -> dict[int, Match]:
        """By the images' positions. Files that say different things of an image are refused."""
        formats: dict[str, dict[int, Match]] = defaultdict(dict)
        for document in sorted(documents, key=lambda each: _ORDER.index(split_of(each))):
            found = [self._find(document, record) for record in document.records]
            for record, place in zip(document.records, found, strict=True):
                if place:
                    self._add(formats[document.format], place[0], Match(document, record, place[1]))
                elif document.is_for_one_image or any(found):
                    self.unmatched.append(
                        document.path if document.is_for_one_image else record.image
                    )
        matches: dict[int, Match] = {}
        for others in sorted(formats.values(), key=_worth, reverse=True):
            if matches.keys().isdisjoint(others):
                matches |= others
                continue
            for position, other in others.items():  # the same boxes, exported twice
                ours = matches.get(position)
                if not ours or not _agree(ours.record, other.record):
                    self._refuse(
                        ours or matches[min(matches.keys() & others.keys())], other, position
                    )
        for position in list(matches)[:: len(matches) // _TRIED + 1]:
            self._refuse_namesake(self.paths[position], matches[position])
        positions = (self.firsts[path] for path in self.paths)
        return {n: matches[first] for n, first in enumerate(positions) if first in matches}

    def _refuse_namesake(self, path: str, match: Match) -> None:
        """`train/1.jpg` and `val/1.jpg` must not both get one file's boxes when opened apart."""
        names = path.split("/")
        depths = range(len(names) - 2, max(len(names) - 5, 0), -1)
        depth = next((n for n in depths if role(parted(names[n]))), 0)
        theirs = match.document.path.split("/")
        said = [*theirs[shared_depth([theirs, names[:depth]]) :], *_parts(match.record.image)[:-1]]
        if not depth or any(role(parted(name)) for name in said[-4:]):
            return
        parent = "/".join(names[:depth]) or "/"
        for sibling in storage.list_folder(parent, or_empty=True).folders:
            other = "/".join([parent, sibling, *names[depth + 1 :]])
            is_rival = role(parted(sibling)) not in ("", TEST, role(parted(names[depth])))
            if is_rival and other not in self.firsts and storage.is_file(other):
                raise ConfigError(
                    f"{match.document.path} may be about {path} or about {other}. Put the "
                    "split's name into the annotations' file or folder, as in train.json."
                )

    def _add(self, matches: dict[int, Match], position: int, match: Match) -> None:
        rival = matches.get(position)
        is_rival = rival and rival.record.objects != match.record.objects
        if rival and match.document.is_for_one_image and rival.score[0] != match.score[0]:
            match, loser = sorted([match, rival], key=lambda each: each.score, reverse=True)
            self.unmatched.append(loser.document.path)
        elif (
            rival and rival.document is match.document and rival.record.image == match.record.image
        ):
            objects = rival.record.objects + match.record.objects  # an entry for each of its boxes
            match = (
                match._replace(record=match.record._replace(objects=objects)) if is_rival else match
            )
        elif rival and rival.document is match.document and rival.score != match.score:
            match, loser = sorted([match, rival], key=lambda each: each.score, reverse=True)
            self.unmatched.append(loser.record.image)
        elif rival and is_rival:
            self._refuse(rival, match, position)
        matches[position] = match

    def _refuse(self, first: Match, second: Match, position: int) -> None:
        raise ConfigError(
            f"{first.document.path} and {second.document.path} say different things of "
            f"{self.paths[position]}. Set {option('boxes')} to the annotations that are meant."
        )


def _agree(first: Record, second: Record) -> bool:
    """Whether two formats may hold the same boxes. YOLO's may lack the classes' names."""
    ours, theirs = (sorted(each.label for each in record.objects) for record in (first, second))
    are_numbers = any(all(map(str.isdecimal, labels)) for labels in (ours, theirs))
    return len(ours) == len(theirs) and (are_numbers or ours == theirs)


def _worth(matches: dict[int, Match]) -> tuple[int, bool]:
    """The format with most images goes first, and then one that names its classes."""
    has_names = any(not o.label.isdecimal() for m in matches.values() for o in m.record.objects)
    return len(matches), has_names
