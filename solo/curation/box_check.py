"""The part of `solo check` that is about boxes."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from solo.data.sources.base import Source
from solo.data.sources.targets import Boxes

_TINY = 4  # pixels on a side


def check_boxes(
    sources: Mapping[str, Source], sizes: Mapping[str, Mapping[int, tuple[int, ...]]]
) -> dict[str, Any] | None:
    """None if no split has boxes. `sizes` are those of each split's readable images."""
    sides = {k: (s, s.targets) for k, s in sources.items() if isinstance(s.targets, Boxes)}
    if not sides:
        return None
    splits = {}
    classes = Counter[str]()
    flaws: dict[str, dict[str, Any]] = {"cut": {}, "dropped": {}, "tiny": {}, "wrong_size": {}}
    for split, (source, boxes) in sides.items():
        rows = boxes.rows()
        objects = boxes.classes[rows][~boxes.is_crowd[rows]]
        counts = np.bincount(objects, minlength=len(boxes.names)).tolist()
        splits[split] = {
            "count": len(objects),
            "classes": dict(zip(boxes.names, counts, strict=True)),
            "crowds": len(rows) - len(objects),
            "empty_images": int((boxes.known & (boxes.counts == 0)).sum()),
            "unlabelled_images": int((~boxes.known).sum()),
        }
        classes.update(dict(zip(boxes.names, counts, strict=True)))
        names = set(map(source.name, range(len(source))))
        for kind in ("cut", "dropped", "wrong_size"):
            flaws[kind] |= {k: v for k, v in getattr(boxes.findings, kind).items() if k in names}
        for index, (height, width) in sizes[split].items():
            corners = boxes.of(index, height, width).corners
            if tiny := int((corners[:, 2:] - corners[:, :2] < _TINY).any(1).sum()):
                flaws["tiny"][source.name(index)] = tiny
    parts = [source.description.boxes for source, _ in sides.values()]
    totals = ("count", "crowds", "empty_images", "unlabelled_images")
    strays = (name for _, boxes in sides.values() for name in boxes.findings.without_image)
    return {
        "format": ", and ".join(dict.fromkeys(part.text for part in parts if part)),
        **{key: sum(split[key] for split in splits.values()) for key in totals},
        "classes": dict(classes),
        "polygons": any(boxes.as_masks() for _, boxes in sides.values()),
        "splits": splits,
        **flaws,
        "without_image": list(dict.fromkeys(strays)),
    }


def box_lines(boxes: dict[str, Any], listed: Callable[[list[str]], list[str]]) -> list[str]:
    """What `check_boxes` gave, as text. `listed` indents a list, and shortens it."""
    lines = [f"Boxes: {boxes['count']}, from {boxes['format']}"]
    if boxes["polygons"]:
        lines.append("  They have polygons, which serve as masks with task=segmentation.")
    for name, split in boxes["splits"].items():
        lines.append(
            f"  {name}: {split['count']} boxes, {split['crowds']} crowds, {split['empty_images']} "
            f"empty images, and {split['unlabelled_images']} images without annotations"
        )
        rarest = sorted(split["classes"].items(), key=lambda item: item[1])
        lines += listed([f"{label}: {count}" for label, count in rarest])
    headings = {
        "cut": "Cut at the image's edge",
        "dropped": "Left out, for having no area in the image",
        "tiny": f"Under {_TINY} px on a side",
    }
    for kind, heading in headings.items():
        lines.append(f"  {heading}: {sum(boxes[kind].values())}")
        lines += listed([f"{image}: {count}" for image, count in boxes[kind].items()])
    lines.append(f"  Images of another size than their annotation says: {len(boxes['wrong_size'])}")
    lines += listed([f"{image}: {sizes}" for image, sizes in boxes["wrong_size"].items()])
    lines.append(f"  Annotations without an image: {len(boxes['without_image'])}")
    return lines + listed(boxes["without_image"])
