"""Giving a collection its boxes: find the files, read them, pair them with images, and assemble."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from solo import storage
from solo.batch import NO_LABEL
from solo.data.boxes import search, yolo
from solo.data.boxes.assembly import assemble, place_of
from solo.data.boxes.coco import COCO
from solo.data.boxes.documents import Document
from solo.data.boxes.label_studio import LABEL_STUDIO
from solo.data.boxes.pairing import Match, Pairing, documents_of, split_of
from solo.data.boxes.reading import Reading
from solo.data.boxes.tables import TABLE
from solo.data.boxes.voc import CVAT
from solo.data.infer.description import Part, some
from solo.data.infer.folders import in_normal_folders
from solo.data.infer.listing import spread
from solo.data.infer.patterns import NO_MASKS
from solo.data.infer.words import IMAGE_WORDS
from solo.data.sources import packs
from solo.data.sources.addresses import normalised
from solo.data.sources.base import Source, Subset
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.splits import role, split_names
from solo.data.sources.targets import Boxes, Masks
from solo.data.sources.text import Coded
from solo.errors import ConfigError, DataError, SoloError, log

_OURS = (ConfigError, DataError)  # and none of their subclasses, which take other arguments
_LISTS_ITS_IMAGES = (COCO, CVAT, LABEL_STUDIO)  # the empty ones too
_SAMPLE = 256  # images, which show whether a collection has boxes


def attach_boxes(
    source: Source, given: Sequence[str], key: str, options: ReadOptions, read: Sequence[Document]
) -> None:
    """Give `source` the boxes or polygons that `options` ask for, if it has any.

    Args:
        source: the images.
        given: the places that the user named for them.
        key: what the user calls them.
        options: as they were read.
        read: the annotation files among `given`, which go before any others.
    """
    if not options.seeks:
        return
    if source.opened:  # a list that solo wrote
        given = source.opened.paths
        theirs = {k: v for k, v in source.opened.box_keys().items() if not options.stated([k])}
        options = replace(options, **theirs)
    for_masks = options.names_polygons and not options.needs_boxes
    is_free = options.boxes is None and source.targets is None
    seeks_polygons = options.sought == "masks" and is_free and options.masks != NO_MASKS
    seeks_boxes = options.reads_boxes and (options.needs_boxes or is_free)
    if not (for_masks or seeks_polygons or seeks_boxes):
        return
    try:
        _attach(source, given, key, options, read, for_masks)
    except (ConfigError, DataError) as error:
        if options.sought != "auto" or options.box_paths or for_masks or type(error) not in _OURS:
            raise
        advice = f"To read the images without boxes, set {option('boxes')} to none."
        raise type(error)(f"{error} {advice}") from error


def _attach(
    source: Source,
    given: Sequence[str],
    key: str,
    options: ReadOptions,
    read: Sequence[Document],
    for_masks: bool,
) -> None:
    setting = "masks" if for_masks else "boxes"
    named = [str(options.masks)] if for_masks else options.box_paths
    near = functools.cache(lambda: search.nearby(given, _folders_outside(source, given)))
    if not (named or read) and (_are_packs(given) or not near().paths):
        return
    pairing = Pairing([normalised(source.name(index)) for index in range(len(source))])
    # What the key names may be only for the training images.
    for patterns in [named, []] if named and options.for_validation else [named]:
        reading = _reading(pairing, given, near, patterns, options, setting, read)
        if (matches := pairing.pair(reading.documents)) or reading.broken:
            break
    is_optional = options.sought == "auto" and not named and not read
    if is_optional and _has_classes(source, matches) and 2 * len(matches) <= len(source):
        if matches or reading.broken:
            source.describe(
                "Too few images have boxes. To use them, give their data.yaml or annotations in "
                f"place of the folder, or set {option('boxes')}."
            )
        return
    reading.raise_broken()
    if not any(match.record.objects for match in matches.values()) and not options.for_validation:
        _refuse_nothing(reading, pairing, named, key, options, setting)
        return
    if not matches:
        return
    _add_splits(source, matches)
    boxes = assemble(
        source, matches, _empty(source, matches, reading, key, options), options.box_format
    )
    _describe(source, boxes, matches, pairing.unmatched)
    if not _has_classes(source, matches):
        source.targets = None
        source.drop_labels()
    source.targets = boxes
    if for_masks:
        _use_as_masks(source, boxes, options)
    elif options.mask_values and (masks := boxes.as_masks()):
        source.targets = replace(boxes, masks=replace(masks, stated_values=options.mask_values))


def has_boxes(source: Source, options: ReadOptions) -> bool:
    """Whether a collection that was opened without its boxes has any, as a sample of it shows.

    Annotations that cannot be read, or that contradict each other, count as boxes.
    """
    if source.description.boxes:
        return True
    given = source.opened.paths if source.opened else ()
    if _are_packs(given):
        return False
    sample = Subset(source, np.array(spread(np.arange(len(source)), _SAMPLE)))
    pairing = Pairing([normalised(sample.name(index)) for index in range(len(sample))])
    near = functools.partial(search.nearby, given, _folders_outside(sample, given))
    try:
        with storage.remembering():
            reading = _reading(pairing, given, near, [], options.for_targets("boxes"), "boxes", [])
            matches = pairing.pair(reading.documents).values()
    except SoloError as error:  # which may also be about a folder above the images
        return type(error) in _OURS
    return bool(reading.broken) or any(match.record.objects for match in matches)


def _has_classes(source: Source, matches: Mapping[int, Match]) -> bool:
    """Folders are no classes if the annotated images lie in one such as `images/`."""
    labels = set(source.labels[list(matches)].tolist()) - {NO_LABEL}
    names = {source.classes[label].lower() for label in labels}
    return len(source.classes) > 1 and not (len(names) == 1 and names <= IMAGE_WORDS)


def _are_packs(given: Sequence[str]) -> bool:
    return all(storage.exists(os.path.join(place, packs.MANIFEST)) for place in given)


def _folders_outside(source: Source, given: Sequence[str]) -> list[str]:
    """Those of the images, unless the `given` places hold them all."""
    if all(storage.is_folder(place) or place.lower().endswith(search.ARCHIVES) for place in given):
        return []
    folders = dict.fromkeys(os.path.dirname(source.name(index)) for index in range(len(source)))
    return list(map(normalised, folders))


def _reading(
    pairing: Pairing,
    given: Sequence[str],
    nearby: Callable[[], search.Shelf],
    named: Sequence[str],
    options: ReadOptions,
    setting: str,
    read: Sequence[Document],
) -> Reading:
    """Of the files that are `named`, or else of those `read` or `given`, or else `nearby`."""
    shelf = search.stated(named, given, options, setting)
    asked = frozenset(shelf.paths if len(shelf.paths) <= len(named) else ())
    if read and not named:
        return Reading(shelf, options, shelf, documents=list(read))
    if not all(map(yolo.is_class_list, shelf.paths)):
        homes = dict.fromkeys([*map(os.path.dirname, shelf.paths), *pairing.distinct_folders])
        lists = search.nearby(given, homes, lists_only=True)
        lists = search.Shelf([*shelf.paths, *lists.paths], shelf.members | lists.members)
        lists.paths = list(dict.fromkeys(lists.paths))
        reading = Reading(shelf, options, lists, asked)
    else:
        files = [place for place in given if storage.is_file(place)]
        near = nearby()
        lists = search.Shelf([*shelf.paths, *near.paths], near.members)
        reading = Reading(near, options, lists, asked | frozenset(files))
        tables = [path for path in files if path.lower().endswith((*search.TABLES, ".txt"))]
        if own := [] if named else list(filter(None, map(reading.table, tables))):
            return Reading(near, options, lists, documents=own)
        reading.shelf = replace(near, paths=[path for path in near.paths if path not in tables])
    reading.read_all(pairing.is_an_images, pairing.may_describe)
    return reading


def _refuse_nothing(
    reading: Reading,
    pairing: Pairing,
    named: Sequence[str],
    key: str,
    options: ReadOptions,
    setting: str,
) -> None:
    """Where boxes were asked for, say why there are none."""
    filled = [d for d in reading.documents if any(record.objects for record in d.records)]
    if filled and (named or options.sought == "boxes"):
        example = filled[0].records[0].image or os.path.basename(filled[0].path)
        raise DataError(
            f"No image in {key} has a box in {place_of(filled)}, which names images such as "
            f"{example}, and not such as {os.path.basename(pairing.paths[0])}. Set "
            f"{option(setting)} to these images' annotations."
        )
    if named:
        raise ConfigError(
            f"{option(setting)}: {some(named)} has no annotations of the images in {key}. solo "
            "reads COCO JSON, VOC XML, YOLO text, and tables with columns such as "
            "path,label,xmin,ymin,xmax,ymax."
        )


def _add_splits(source: Source, matches: Mapping[int, Match]) -> None:
    """From `train.json` and `val.json`, where the images' own places say less."""
    splits = {id(document): split_of(document) for document in documents_of(matches)}
    stated = set(splits.values()) - {""}
    if len(stated) < 2 or stated <= set(map(role, split_names(source))):
        return
    own = source.splits or Coded(np.zeros(len(source), np.int32), ["other"])
    names = [own.values[code] for code in own.codes.tolist()]
    for position in range(len(source)):
        if position in matches:
            names[position] = splits[id(matches[position].document)] or names[position]
    source.splits = Coded.of(names)
    source.describe(splits=Part("files", "the annotation files' names"))


def _empty(
    source: Source, matches: Mapping[int, Match], reading: Reading, key: str, options: ReadOptions
) -> np.ndarray:
    """Which of the images without a record show no object. The others are unlabelled."""
    has_record = np.zeros(len(source), bool)
    has_record[list(matches)] = True
    if has_record.all() or options.empty_labels == "unknown":
        return np.zeros(len(source), bool)
    splits = source.splits.codes if source.splits else np.zeros(len(source), np.int32)
    # A test split is often published without its annotations.
    lacking = ~has_record & np.isin(splits, splits[has_record])
    if options.empty_labels == "absent":
        return np.asarray(lacking)
    paths = [source.name(index) for index in range(len(source))]
    are_empty = lacking & in_normal_folders(paths, has_record)
    folders = Coded.of(map(os.path.dirname, paths)).codes
    in_doubt = lacking & ~are_empty & np.isin(folders, folders[has_record])
    document = matches[min(matches)].document
    if document.format in _LISTS_ITS_IMAGES or not in_doubt.any():
        return np.asarray(are_empty)
    if document.format == yolo.YOLO:  # in Ultralytics' layout, an empty image has no file
        classes = reading.classes_for(os.path.dirname(document.path))
        is_usual = "labels" in document.path.split("/")[-4:] and in_doubt.sum() <= len(matches)
        if is_usual or (classes and classes.path.lower().endswith(yolo.YAML)):
            return np.asarray(are_empty | in_doubt)
    raise ConfigError(
        f"{key}: {in_doubt.sum():,} images, such as {paths[int(in_doubt.argmax())]}, have no "
        f"{'row of boxes' if document.format == TABLE else 'annotation file'}. Set "
        f"{option('empty_labels')} to absent if they show no object, or to unknown to leave "
        "them out."
    )


def _describe(
    source: Source, boxes: Boxes, matches: Mapping[int, Match], unmatched: list[str]
) -> None:
    documents = documents_of(matches)
    formats = some(dict.fromkeys(each.format for each in documents))
    places = (os.path.dirname(d.path) + "/" if d.is_for_one_image else d.path for d in documents)
    short = some(dict.fromkeys(p[p.rstrip("/").rfind("/") + 1 :] for p in places))
    findings = boxes.findings
    findings.without_image.extend(unmatched)
    text = f"the table {short}" if formats == TABLE else f"{formats} in {short}"
    source.describe(masks=None, boxes=Part("column" if formats == TABLE else "files", text))
    if assumed := int(boxes.known.sum()) - len(matches):
        source.describe(
            f"{assumed:,} images have no annotation, and are empty ({option('empty_labels')})."
        )
    counts = {
        "Boxes cut at the edge": sum(findings.cut.values()),
        "Boxes left out for having no area in the image": sum(findings.dropped.values()),
        "Annotations without an image": len(unmatched),
    }
    source.describe(" ".join(f"{what}: {count:,}." for what, count in counts.items() if count))
    for name, remark in list(findings.wrong_size.items())[:1]:
        log.warning(
            f"{len(findings.wrong_size):,} images have another size than their annotation says. "
            f"{name} is {remark}. `solo check` draws them."
        )


def _use_as_masks(source: Source, boxes: Boxes, options: ReadOptions) -> None:
    masks = boxes.as_masks()
    if not isinstance(masks, Masks):
        raise ConfigError(f"{option('masks')}: {options.masks} has boxes, and no polygons.")
    part = source.description.boxes
    assert part
    source.targets = masks
    source.describe(boxes=None, masks=replace(part, keys={"masks": options.masks}))
