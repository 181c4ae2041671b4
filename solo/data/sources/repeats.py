"""Tables that list one image in several rows."""

import os
import re
from collections.abc import Sequence

import numpy as np

from solo.batch import NO_LABEL
from solo.data.boxes.columns import by_header
from solo.data.infer.cells import AmbiguousLabels
from solo.data.infer.description import Part
from solo.data.sources.base import Source, Subset
from solo.data.sources.folders import Files
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.targets import MultiLabels, Numbers

_BOX_COLUMNS = (
    {"xmin", "ymin", "xmax", "ymax"},
    {"x1", "y1", "x2", "y2"},
    {"x", "y", "w", "h"},
    {"x", "y", "width", "height"},
    {"xcenter", "ycenter"},
    {"left", "top"},
    {""},  # a column that is headed `bbox`, or `boxes`
)


def without_conflicts(
    files: Files, header: Sequence[str], options: ReadOptions, where: str
) -> Source:
    """`files`, if all rows of an image say the same of it.

    With `label_type` multilabel, an image's rows become one with all their labels. With none, the
    rows of a table of boxes become one.
    """
    hashes = np.fromiter(map(hash, files.paths), np.int64, len(files))
    _, firsts, images = np.unique(hashes, return_index=True, return_inverse=True)
    if len(firsts) == len(files):
        return files
    first_rows = firsts[images]
    has_boxes = _has_boxes(header)
    differs = _differs(files, first_rows)
    is_for_boxes = options.label_type == "none" and (options.sought or options.box_paths)
    if not (has_boxes or is_for_boxes or differs.any()):
        return files
    if options.label_type == "none" or (options.label_type == "multilabel" and files.targets):
        if isinstance(files.targets, MultiLabels):
            np.maximum.at(files.targets.values, first_rows, files.targets.values.copy())
        merged = Subset(files, np.sort(firsts))
        merged.describe(f"The table has {len(files):,} rows for these images.")
        if has_boxes:
            merged.describe(boxes=Part("column", f"the table {os.path.basename(where)}"))
        return merged
    if has_boxes:
        problem = f"is a table of boxes, with {len(files):,} rows for {len(firsts):,} images"
    else:
        problem = f"lists {files.paths[int(differs.argmax())]} twice, with different labels"
    raise AmbiguousLabels(
        f"{where} {problem}. Keep one row for each image, or set {option('label_type')} to "
        "multilabel to give an image the labels of all its rows, or to none."
        + " `solo finetune` reads its boxes."
        * has_boxes
    )


def _has_boxes(header: Sequence[str]) -> bool:
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    names = {re.sub(r"^(b?box(es)?|roi)", "", name) for name in plain if name}
    return bool(by_header(header).numbers) or any(columns <= names for columns in _BOX_COLUMNS)


def _differs(files: Files, first_rows: np.ndarray) -> np.ndarray:
    """Whether each row gives its image another label than an earlier row does."""
    targets = files.targets
    if isinstance(targets, Numbers | MultiLabels):
        values = np.nan_to_num(targets.values, nan=np.inf)
        return np.asarray((values != values[first_rows]).any(1))
    highest = np.full(len(files), NO_LABEL)
    np.maximum.at(highest, first_rows, files.labels)
    return np.asarray((files.labels != NO_LABEL) & (files.labels != highest[first_rows]))
