"""Finding the files that may hold annotations: in a collection, beside its images, or as stated."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from solo import storage
from solo.data.boxes.yolo import is_class_list
from solo.data.infer.listing import parted
from solo.data.infer.words import IMAGE_WORDS, MASK_FILE_WORDS
from solo.data.sources import archives
from solo.data.sources.addresses import normalised, origin
from solo.data.sources.base import Source
from solo.data.sources.folders import files_below, is_junk
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.splits import other_words, role
from solo.errors import ConfigError, DataError

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
ARCHIVES = (".zip", ".tar")
SUFFIXES = (".json", ".xml", ".txt", *TABLES)
ANNOTATION_WORDS = MASK_FILE_WORDS | {"anno", "annos", "anns", "annots", "xml", "xmls", "json"}
ANNOTATION_WORDS |= {"jsons", "txt", "boxes", "bbox", "bboxes"}
ROLE_WORDS = IMAGE_WORDS | ANNOTATION_WORDS | {"jpeg", "jpg", "png"}
_LEVELS_UP = 3
_MOST_ARCHIVES = 8  # more are shards, which hold samples and no annotation files
_LARGEST_FILE = 1 << 31


@dataclass
class Shelf:
    """Files on a disk, in a bucket or in an archive."""

    paths: list[str] = field(default_factory=list)
    members: dict[str, tuple[Source, int]] = field(default_factory=dict)

    def size(self, path: str) -> int:
        if path in self.members:
            archive, position = self.members[path]
            assert isinstance(archive, archives.TarImages)
            return int(
                archive.places[position, 2 if isinstance(archive, archives.ZipImages) else 1]
            )
        with storage.reading(path):
            return storage.size(path)

    def read(self, path: str, most: int = _LARGEST_FILE) -> bytes:
        if (size := self.size(path)) > most:
            raise DataError(
                f"{path} has {size / 1e6:,.0f} MB, and such a file may have {most / 1e6:,.0f}. If "
                f"it holds annotations, split it. If not, set {option('boxes')}."
            )
        if path in self.members:
            archive, position = self.members[path]
            content = archive.stored(position)
            assert isinstance(content, bytes)
            return content
        with storage.reading(path):
            return storage.read_range(path, 0, size) if size else b""

    def add(self, place: str) -> None:
        """A file, or all that a folder or an archive holds."""
        if storage.is_folder(place):
            self.paths += [f"{place}/{path}" for path in files_below(place) if _is_wanted(path)]
        elif place.lower().endswith(ARCHIVES):
            archive = archives.members_of(place, _is_wanted)
            found = {archive.name(n): (archive, n) for n in range(len(archive))}
            self.members |= found
            self.paths += found
        elif _is_wanted(place):
            self.paths.append(place)


def _is_wanted(path: str) -> bool:
    return path.lower().endswith(SUFFIXES) or is_class_list(path)


def nearby(given: Sequence[str], image_folders: Iterable[str], lists_only: bool = False) -> Shelf:
    """What lies in the `given` places and beside the images.

    Above a folder such as `images` or `train2017` that goes on, as to `labels/` beside `images/`.
    `lists_only` looks into no other folders, which is enough for the lists of classes.
    """
    shelf = Shelf()
    are_shards = sum(place.lower().endswith(ARCHIVES) for place in given) > _MOST_ARCHIVES
    for place in given:
        is_folder = storage.is_folder(place)
        if not (lists_only if is_folder else are_shards):
            shelf.add(place)
    whole = () if lists_only else tuple(f"{place}/" for place in given)
    homes = [place for place in given if storage.is_folder(place)]
    homes += [folder for folder in image_folders if not f"{folder}/".startswith(whole)]
    for folder in dict.fromkeys(above for home in homes for above in upwards(home)):
        if f"{folder}/".startswith(whole):
            continue
        folders, files = storage.list_folder(folder, or_empty=True)
        shelf.paths += [f"{folder}/{n}" for n in sorted(files) if _is_wanted(n) and not is_junk(n)]
        for name in () if lists_only else sorted(folders):
            if _holds_annotations(name):
                shelf.add(f"{folder}/{name}")
    shelf.paths = list(dict.fromkeys(shelf.paths))
    return shelf


def _holds_annotations(name: str) -> bool:
    """`labels` and `train_annotations` do, but `cat_labels` may be another collection's."""
    own = set(other_words(parted(name)))
    return not is_junk(name) and bool(own) and own <= ANNOTATION_WORDS


def upwards(folder: str) -> list[str]:
    """`folder`, and those above it for as long as the one below is named only for its role."""
    found = [folder]
    while len(found) <= _LEVELS_UP:
        parent, name = os.path.split(found[-1])
        own = set(other_words(parted(name))) - {"obj", "data", "set"}  # as in `obj_train_data`
        is_inner = bool(own or role(parted(name))) and own <= ROLE_WORDS
        is_inner = is_inner or os.path.basename(parent).lower() in ("images", "labels")
        if not (is_inner and name) or found[-1] == origin(folder):
            break
        found.append(parent)
    return found


def stated(patterns: Sequence[str], given: Sequence[str], options: ReadOptions, key: str) -> Shelf:
    """The files that the option `key` names, from here or else from the collection's folder."""
    starts = [os.getcwd(), *([storage.absolute(options.root)] if options.root else [])]
    for place in given:
        starts += upwards(place if storage.is_folder(place) else os.path.dirname(place))
    shelf = Shelf()
    for pattern in patterns:
        wanted = os.path.expanduser(storage.spelled(pattern))
        places = next(filter(None, (_matches(wanted, start) for start in starts)), [])
        if not places and not options.for_validation:
            raise ConfigError(f"{option(key)}: there is no file or folder {pattern}.")
        for place in places:
            shelf.add(place)
    shelf.paths = list(dict.fromkeys(shelf.paths))
    return shelf


def _matches(pattern: str, start: str) -> list[str]:
    if storage.exists(whole := normalised(storage.join(start, pattern))):
        return [whole]
    found = storage.glob(pattern.replace("{name}", "*"), start, recursive=True)
    return [normalised(storage.join(start, path)) for path in found]
