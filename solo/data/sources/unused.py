"""Stated options that no reader has followed."""

from solo.data.sources.archives import CLS_FILES
from solo.data.sources.base import Source
from solo.data.sources.options import NO_COLUMN, ReadOptions, option
from solo.errors import ConfigError

_FOR_PATHS = ("root", "path_column")  # which can do no harm where the images are found without them
_FOR_CELLS = ("missing_labels", "decimal_mark")  # which `.cls` files have too
_FOR_COLUMNS = ("label_column", "group_column", "split_column", "empty_labels", "label_separator")


def unused_options(options: ReadOptions, source: Source) -> list[str]:
    """The stated options that are about a table's columns, where `source` has no such thing."""
    followed = {
        "root": options.masks or source.description.boxes,  # where the pattern of the masks starts
        "empty_labels": source.description.masks or source.description.boxes,
        "group_column": options.group_column == NO_COLUMN,
        "split_column": options.split_column == NO_COLUMN,
        **dict.fromkeys(_FOR_CELLS, source.description.labels == CLS_FILES),
    }
    stated = options.stated([*_FOR_PATHS, *_FOR_COLUMNS, *_FOR_CELLS])
    stated = [name for name in stated if not followed.get(name)]
    origins = {part.origin for _, part in source.description.parts()}
    if origins & {"column", "array", "pack"} or source.table:
        return [name for name in stated if name == "group_column" and source.groups is None]
    return stated


def refuse_unused(options: ReadOptions, *sources: Source | None) -> None:
    """An option may be for the training images alone or the validation images, but not for none."""
    each = [unused_options(options, source) for source in sources if source is not None]
    for name in each[0]:
        if name not in _FOR_PATHS and all(name in unused for unused in each):
            raise ConfigError(
                f"{option(name)} is set, but the images come from no table. Give the table in "
                "place of the folder, name it metadata.csv, or leave the key out."
            )
