"""How a collection is read: where its images, labels, masks, groups and splits are."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self

__all__ = ["Description", "Part"]

Origin = Literal["folders", "files", "column", "array", "pack"]
_LISTED = 3


@dataclass(frozen=True)
class Part:
    """Where one part of a collection comes from.

    Args:
        origin: the kind of place. Code tests this, and never `text`.
        text: the place in words that can follow "from", such as "the column diagnosis".
        keys: the keys of the `data` block that state this reading, with their values.
        advice: for a guess, a sentence that says how to get another reading.
    """

    origin: Origin
    text: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    advice: str = ""


@dataclass(frozen=True)
class Description:
    """Each source carries one, as `source.description`. A part that it lacks is None.

    Args:
        images: which files or which column hold the images.
        labels: where the classes, the numbers or the sets of labels are.
        masks: where the segmentation masks are.
        boxes: where the annotations of boxes are, even if the command at hand reads none.
        groups: where the patients, videos or other groups are.
        splits: what says which split an image is in.
        notes: sentences on what values mean, and on files that are left out.
        missing: the paths that a folder's metadata lists, and at which there is no file. They are
            not stored.
    """

    images: Part | None = None
    labels: Part | None = None
    masks: Part | None = None
    boxes: Part | None = None
    groups: Part | None = None
    splits: Part | None = None
    notes: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()

    def parts(self) -> Iterator[tuple[str, Part]]:
        """The parts that are there, with their names."""
        for name in _PARTS:
            if part := getattr(self, name):
                yield name, part

    def keys(self) -> dict[str, Any]:
        """The keys of the `data` block that state this reading."""
        return {key: value for _, part in self.parts() for key, value in part.keys.items()}

    def as_json(self) -> dict[str, Any]:
        """Plain values, for a run and for `solo check --json`."""
        return {name: asdict(part) for name, part in self.parts()} | {"notes": list(self.notes)}

    @classmethod
    def join(cls, descriptions: Iterable["Description"]) -> Self:
        """Of several sources that are read as one collection."""
        each = list(descriptions)
        parts = {name: _joined([getattr(one, name) for one in each]) for name in _PARTS}
        notes = dict.fromkeys(note for one in each for note in one.notes)
        missing = tuple(path for one in each for path in one.missing)
        return cls(**parts, notes=tuple(notes)[:_LISTED], missing=missing)

    def warnings(self, key: str) -> list[str]:
        """What bears on every result from the collection that the user calls `key`."""
        if not self.missing:
            return []
        return [
            f"{key} is read without {len(self.missing):,} images that its metadata lists, because "
            f"they have no file, such as {self.missing[0]}. `solo check` lists them."
        ]


_PARTS = tuple(each.name for each in fields(Description) if each.name not in ("notes", "missing"))


def _joined(parts: list[Part | None]) -> Part | None:
    present = [part for part in parts if part]
    if not present:
        return None
    first = present[0]
    shared = {k: v for k, v in first.keys.items() if all(p.keys.get(k) == v for p in present)}
    return Part(first.origin, some(dict.fromkeys(p.text for p in present)), shared, first.advice)


def some(names: Iterable[str], most: int = _LISTED) -> str:
    """`a, b and c`, or `a, b, c and 7 more`."""
    listed = list(names)
    if len(listed) > most:
        listed[most:] = [f"{len(listed) - most:,} more"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))
