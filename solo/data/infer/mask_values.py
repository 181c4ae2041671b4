"""What the values of a collection's masks mean, decided once from all of them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from solo.data.decode.masks import GAP, Mask
from solo.data.infer.description import some
from solo.data.infer.legend import COLOUR, IGNORE, KEY, Entry, Legend, colour_codes, name_of
from solo.errors import ConfigError, DataError

__all__ = ["MaskValues", "Survey", "has_soft_edges", "read_values", "survey"]

_MOST_CLASSES = 1000
_MOST_VALUES_IN_A_MASK = 1 << 14
IGNORED = -1  # as a class's number
_GREY = 0x010101
_VOC_VOID = COLOUR + 0xE0E0C0
_VOIDS = {255, 65535, -1, -99, -100, -128, -999, -9999, -32767, -32768, 9999, _VOC_VOID}
_NOISE = 32  # how far compression takes a pixel from black or white


# The protocols of these data sets score only some values: (a mask's name, those, the highest).
_BENCHMARKS = {
    "Cityscapes": (
        r"_gt(Fine|Coarse)_labelIds\.png",
        (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33),
        33,
    ),
    "ADE20K": (r"ADE_(train|val)_\d+\.png", range(1, 151), 150),
}
_ENOUGH_TO_KNOW = 10  # of a benchmark's classes


@dataclass(frozen=True)
class Survey:
    """What one mask holds. A code is a value, or a colour as one number."""

    name: str
    codes: np.ndarray  # distinct
    pixels: np.ndarray  # with each code
    inner: np.ndarray  # those of them whose four neighbours have it too
    colours: np.ndarray | None  # of the codes, if they are a palette's indexes
    nodata: float | None
    is_jpeg: bool
    names: dict[int, str] | None = None  # of the codes, in a mask that was drawn from polygons


@dataclass(frozen=True)
class MaskValues:
    names: list[str]  # of the classes
    codes: list[int]  # for each class, the code with which a predicted mask shows it
    tables: list[np.ndarray]  # for each survey, the class of each of its codes, or IGNORED
    notes: list[str]  # on what was guessed


def survey(mask: Mask, name: str) -> tuple[Survey, np.ndarray]:
    """Also each pixel's position in the survey's `codes`."""
    values = mask.values
    if values.ndim == 3:
        if values.shape[2] != 3 or values.min() < 0 or values.max() > 255:
            raise DataError(f"The mask {name} must have one channel, or three of 8 bits.")
        values = colour_codes(values)
    codes, pixels = np.unique(values, return_counts=True)
    if len(codes) > _MOST_VALUES_IN_A_MASK:  # the surveys of photographs would fill the memory
        raise DataError(
            f"The mask {name} holds {len(codes):,} different values. If it is a photograph, say "
            "where the masks are with data.masks (--masks)."
        )
    positions = np.searchsorted(codes, values).astype(np.min_scalar_type(len(codes)))
    centre = positions[1:-1, 1:-1]
    is_inner = (centre == positions[:-2, 1:-1]) & (centre == positions[2:, 1:-1])
    is_inner &= (centre == positions[1:-1, :-2]) & (centre == positions[1:-1, 2:])
    inner = np.bincount(centre[is_inner], minlength=len(codes))
    colours = None if mask.palette is None else colour_codes(mask.palette[codes])
    found = Survey(name, codes.astype(np.int64), pixels, inner, colours, mask.nodata, mask.is_jpeg)
    return replace(found, names=mask.names), positions


def has_soft_edges(mask: Mask) -> bool:
    """A quick test of one mask: it is black and white, but for a few pixels of many greys."""
    if mask.values.ndim != 2 or mask.values.dtype != np.uint8 or mask.palette is not None:
        return False
    counts = np.bincount(mask.values.ravel(), minlength=256)
    greys = counts[_NOISE:-_NOISE]
    is_blurred = np.count_nonzero(greys) > _NOISE // 2 and greys.sum() < 0.2 * counts.sum()
    return bool((mask.is_jpeg or is_blurred) and counts[-_NOISE:].any())


def read_values(surveys: Sequence[Survey], stated: str, ignored: Sequence[int] = ()) -> MaskValues:
    """The classes of the training and the validation masks together.

    Args:
        stated: the text of `data.mask_values`. The values that it leaves out are guessed.
        ignored: further values that are no class. A colour is 0xRRGGBB.
    """
    legend = Legend.parse(stated)
    if any(each.names for each in surveys):
        return _by_names(surveys, legend, ignored)
    notes: list[str] = []
    surveys = _in_one_scale(surveys, legend, notes)
    in_colour = any(each.codes.max() >= COLOUR for each in surveys)
    legend = _in_scale_of_masks(legend, in_colour)
    surveys = _without_soft_edges(surveys, legend, notes)
    left_out = {value + COLOUR * in_colour for value in ignored}
    present = np.unique(np.concatenate([each.codes for each in surveys])).tolist()
    names = {code: IGNORE if code in left_out else legend.name(code) for code in present}
    unnamed = [code for code, name in names.items() if not name]
    if len(unnamed) > _MOST_CLASSES:
        raise DataError(
            f"The masks hold over {_MOST_CLASSES} different values, as {surveys[-1].name} and "
            f"others do. Save them as PNG with one value for each class, or set {KEY}."
        )
    if not stated:
        _refuse_instances(surveys)
    stated_classes = len(set(names.values()) - {"", IGNORE})
    voids = _voids(surveys, unnamed, stated_classes, notes)
    names |= {code: IGNORE if code in voids else name_of(code) for code in unnamed}
    shown_as: dict[str, int] = {}  # the commonest code of each class
    pixels = _totals(surveys, "pixels")
    for code, name in names.items():
        if name != IGNORE and pixels[code] > pixels[shown_as.setdefault(name, code)]:
            shown_as[name] = code
    numbers = {name: number for number, name in enumerate(shown_as)} | {IGNORE: IGNORED}
    tables = [np.array([numbers[names[code]] for code in s.codes.tolist()]) for s in surveys]
    return MaskValues(list(shown_as), list(shown_as.values()), tables, notes)


def _by_names(surveys: Sequence[Survey], legend: Legend, ignored: Sequence[int]) -> MaskValues:
    """Masks from polygons know their classes, however each annotation file numbers them."""
    declared = {id(each.names): each.names for each in surveys if each.names}
    order = dict.fromkeys(n for names in declared.values() for n in names.values() if n != IGNORE)
    codes = {name: code for code, name in enumerate(order)}
    files = [each for each in surveys if not each.names and each.codes.any()]

    def name_in(each: Survey, value: int) -> str:
        if not each.names and not files:  # an empty mask
            return legend.name(0) or next(iter(order))
        if not each.names:
            if not legend.name(value):
                raise DataError(
                    f"Some masks are polygons, and others files such as {each.name}. Give the "
                    f"files' values the polygons' classes with {KEY}: {some(order, 5)}."
                )
            return legend.name(value)
        own = each.names[value]
        return own if files or own == IGNORE else legend.name(codes[own]) or own

    def is_left_out(each: Survey, value: int) -> bool:
        return (codes.get(each.names[value]) if each.names else value) in ignored

    named = [
        [IGNORE if is_left_out(s, value) else name_in(s, value) for value in s.codes.tolist()]
        for s in surveys
    ]
    present = {name for its_names in named for name in its_names} - {IGNORE}
    shown_as: dict[str, int] = {}
    for own, code in codes.items():
        shown_as.setdefault(own if files else legend.name(code) or own, code)
    shown_as |= {name: len(codes) + n for n, name in enumerate(sorted(present - shown_as.keys()))}
    shown_as = {name: code for name, code in shown_as.items() if name in present}
    numbers = {name: number for number, name in enumerate(shown_as)} | {IGNORE: IGNORED}
    tables = [np.array([numbers[name] for name in its_names]) for its_names in named]
    return MaskValues(list(shown_as), list(shown_as.values()), tables, [])


def _totals(surveys: Sequence[Survey], counts: str) -> dict[int, int]:
    """The sum of `pixels` or `inner` for each code."""
    codes, rows = np.unique(np.concatenate([each.codes for each in surveys]), return_inverse=True)
    sums = np.bincount(rows, np.concatenate([getattr(each, counts) for each in surveys]))
    return Counter(dict(zip(codes.tolist(), sums.astype(np.int64).tolist(), strict=True)))


def _in_one_scale(surveys: Sequence[Survey], legend: Legend, notes: list[str]) -> list[Survey]:
    """All codes become indexes and grey values, or all become colours."""
    if _palettes_mean_colours(surveys, legend, notes):
        surveys = [s if s.colours is None else replace(s, codes=s.colours) for s in surveys]
    present = np.concatenate([each.codes for each in surveys])
    colours = present[present >= COLOUR] - COLOUR
    if (colours % _GREY).any():  # among colour masks, one that is all grey has one channel
        return [replace(s, codes=_as_colours(s.codes)) for s in surveys]
    return [replace(s, codes=_as_grey(s.codes)) for s in surveys]


def _as_colours(codes: np.ndarray) -> np.ndarray:
    return np.where((codes < 0) | (codes > 255), codes, codes * _GREY + COLOUR)


def _as_grey(codes: np.ndarray) -> np.ndarray:
    return np.where(codes < COLOUR, codes, (codes - COLOUR) // _GREY)


def _palettes_mean_colours(surveys: Sequence[Survey], legend: Legend, notes: list[str]) -> bool:
    """Masks that share one palette keep their indexes."""
    indexed = [each for each in surveys if each.colours is not None]
    plain = [each for each in surveys if each.colours is None]
    if not indexed or len(legend.colours) or any(s.codes.max() >= COLOUR for s in plain):
        return True
    first_seen: dict[int, tuple[int, str]] = {}
    clash = ""
    for each in indexed:
        assert each.colours is not None
        for index, colour in zip(each.codes.tolist(), each.colours.tolist(), strict=True):
            other, name = first_seen.setdefault(index, (colour, each.name))
            if other != colour:
                clash = (
                    clash or f"index {index} has one colour in {name} and another in {each.name}"
                )
    if not clash:
        greys = {(c - COLOUR) / _GREY for c, _ in first_seen.values()}
        return bool(plain) and greys <= {code for each in plain for code in each.codes.tolist()}
    if all(each.codes[-1] == len(each.codes) - 1 for each in indexed):
        notes.append("Each mask has a palette of only its own colours, so a colour is a class.")
        return True
    if legend.entries:
        return False
    raise DataError(
        f"The masks' palettes disagree: {clash}. Set {KEY} to the classes' indexes, as in "
        "0=road,1=car, or to their colours, as in #000000=road,#800000=car."
    )


def _in_scale_of_masks(legend: Legend, in_colour: bool) -> Legend:
    """A grey may be stated as a number or as a colour."""
    entries = []
    for entry in legend.entries:
        if (entry.low >= COLOUR) == in_colour:
            entries.append(entry)
        elif in_colour and entry.low == entry.high in (0, 255):
            colour = entry.low * _GREY + COLOUR
            entries.append(Entry(colour, colour, entry.name))
        elif not in_colour and not (entry.low - COLOUR) % _GREY:
            grey = (entry.low - COLOUR) // _GREY
            entries.append(Entry(grey, grey, entry.name))
        else:
            holds = "colours. Write each as #RRGGBB" if in_colour else "numbers, and no colours"
            raise ConfigError(f"{KEY} names {name_of(entry.low)}, but the masks hold {holds}.")
    return replace(legend, entries=tuple(entries))


def _without_soft_edges(surveys: list[Survey], legend: Legend, notes: list[str]) -> list[Survey]:
    """Compression and smoothing leave many values that each cover no area."""
    pixels = _totals(surveys, "pixels")
    inner = _totals(surveys, "inner")
    thin = [code for code in pixels if inner[code] < 0.1 * pixels[code]]
    is_jpeg = any(each.is_jpeg and len(each.codes) > 1 for each in surveys)
    # Small numbers that all occur are classes, however thin.
    is_spread = max(pixels) > 127 and sum(code > _NOISE for code in thin) >= 3
    solid = [code for code in pixels if inner[code] > 0.5 * pixels[code]]
    are_edges = len(solid) > 1 and sum(inner[code] < 0.01 * pixels[code] for code in thin) > 4
    is_smoothed = (is_spread or are_edges) and 2 * len(thin) > len(pixels) and any(inner.values())
    if not (is_jpeg or is_smoothed):
        return surveys
    cause = "JPEG compression" if is_jpeg else "smoothing"
    if legend.entries and not all(legend.name(code) for code in pixels):
        notes.append(f"Because of {cause}, each value counts as the nearest in {KEY}.")
        return [replace(each, codes=_nearest(each.codes, legend)) for each in surveys]
    if legend.entries:
        return surveys
    between = max((n for code, n in inner.items() if _NOISE <= code <= 255 - _NOISE), default=0)
    white = sum(n for code, n in inner.items() if code > 255 - _NOISE)
    tones = [code < 128 for code in solid if inner[code] > 0.02 * white]
    is_binary = between <= 0.02 * white and len(tones) == len(set(tones))
    if min(pixels) >= 0 and 127 < max(pixels) <= 255 and is_binary:
        if len(pixels) > 2:
            notes.append(
                f"The masks are black and white, with {len(pixels) - 2} more grey values from "
                f"{cause}. They are cut at 128 into two classes; {KEY} sets another cut."
            )
        return [replace(each, codes=np.where(each.codes < 128, 0, 255)) for each in surveys]
    commonest = sorted(sorted(pixels, key=inner.__getitem__)[-3:])
    example = ",".join(f"{name_of(code)}={n}" for code, n in zip(commonest, "abc", strict=False))
    worst = max(surveys, key=lambda each: len(each.codes))
    raise DataError(
        f"Because of {cause}, masks such as {worst.name} hold {len(pixels):,} values, and "
        f"some are no class. Use the original masks, or list the classes' values in {KEY}, as in "
        f"{example}: each pixel then gets the nearest."
    )


def _nearest(codes: np.ndarray, legend: Legend) -> np.ndarray:
    lows, highs = (np.array([entry[end] for entry in legend.entries]) for end in (0, 1))
    candidates = np.clip(codes[:, None], lows, highs)
    distances = np.abs(candidates - codes[:, None])
    if len(legend.colours):
        steps = (((candidates >> s) & 255) - ((codes[:, None] >> s) & 255) for s in (0, 8, 16))
        distances = np.sum([step**2 for step in steps], axis=0)
    return np.where(codes == GAP, GAP, candidates[np.arange(len(codes)), distances.argmin(1)])


def _voids(
    surveys: Sequence[Survey], unnamed: list[int], stated_classes: int, notes: list[str]
) -> set[int]:
    """Those of the `unnamed` codes that mark unlabelled pixels."""
    tagged = {each.nodata for each in surveys}
    voids = {code for code in unnamed if code in _VOIDS or code in tagged}
    if len(unnamed) - len(voids) + stated_classes < 2:  # the foreground of a binary mask
        voids -= {0, 255, 65535}
    if len(unnamed) - len(voids) + stated_classes < 2:
        voids -= {-1}
    others = [code for code in unnamed if code not in voids]
    if 255 in voids and 255 not in tagged and not stated_classes:
        _refuse_two_foregrounds(surveys, others)
        if _are_spread_over_grey(others):
            voids.remove(255)
            notes.append("The masks' values are evenly spaced up to 255, so that is a class too.")
        elif np.diff(others).min() > _NOISE // 2:
            raise DataError(
                f"The masks hold the greys {some(map(name_of, others), 5)}, and 255 may be a "
                f"class too or mark unlabelled pixels. Set {KEY} to 255=NAME or to 255=ignore."
            )
    for benchmark, (file_name, scored, highest) in _BENCHMARKS.items():
        # Masks with a 255 have been converted, so that all their other values are classes.
        is_original = re.search(file_name, surveys[0].name) and max(unnamed, default=0) <= highest
        if is_original and len(set(others).intersection(scored)) >= _ENOUGH_TO_KNOW:
            voids |= set(others).difference(scored)
            notes.append(f"The classes are those that the benchmark {benchmark} scores.")
    if voids:
        notes.append(
            f"Pixels with the value {some(map(name_of, sorted(voids)))} are ignored, as "
            f"unlabelled. If that is a class, name it in {KEY}, as in {name_of(max(voids))}=NAME."
        )
    return voids


def _are_spread_over_grey(others: list[int]) -> bool:
    """As 0, 85 and 170 are, with 255, so that people can see them."""
    even = np.linspace(0, 255, len(others) + 1)[:-1]
    return len(others) < 64 and bool((np.abs(others - even) <= len(others) / 2 + 1).all())


def _refuse_two_foregrounds(surveys: Sequence[Survey], others: list[int]) -> None:
    with_void = [each for each in surveys if 255 in each.codes]
    if others == [0, 1] and not any(1 in each.codes for each in with_void):
        raise DataError(
            f"Some masks hold 0 and 1, and others, such as {with_void[0].name}, 0 and 255. If both "
            f"mean the object, set {KEY} to 1=object,255=object; or else to 255=ignore."
        )


def _refuse_instances(surveys: Sequence[Survey]) -> None:
    """Masks that count their objects hold all numbers from 1 up to one that varies."""
    objects = [each.codes[(each.codes > 0) & (each.codes != 255)] for each in surveys]
    counts = {len(codes) for codes in objects}
    are_counted = all(len(codes) == codes.max(initial=0) for codes in objects)
    if are_counted and len(counts) > 4 and max(counts) > 5:
        raise DataError(
            f"Masks such as {surveys[0].name} seem to number their objects, and not to hold "
            f"classes. Set {KEY} to 0=background,*=object; or, if they are classes, to 0=0."
        )
