"""How a predictor fares on each class and where it goes wrong, as reports and summaries have it."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from solo.data.sources import identity
from solo.data.sources.base import Source

# What sentences and tables call a run's scores, and the columns of `per_class`.
SCORE_TITLES = {
    "val_balanced_acc": "balanced accuracy",
    "val_acc1": "accuracy",
    "val_map": "mAP",
    "val_map50": "mAP50",
    "val_auroc": "AUROC",
    "val_r2": "R²",
    "val_mae": "MAE",
    "val_miou": "mIoU",
    "val_pixel_acc": "pixel accuracy",
}
COLUMN_TITLES = {
    "images": "Images",
    "pixels": "Pixels",
    "boxes": "Boxes",
    "precision": "Precision, %",
    "recall": "Recall, %",
    "iou": "IoU, %",
    "ap": "Average precision, %",
    "ap50": "At IoU 0.5, %",
    "auroc": "AUROC, %",
    "r2": "R²",
    "mae": "MAE",
}
MISTAKES_SHOWN = 16
PICTURES_SHOWN = 8  # of masks or boxes
MISSED = "(missed)"
_MOST_CONFUSED = 20  # classes in the matrix


@dataclass(frozen=True)
class Mistake:
    index: int  # of the validation image
    truth: str
    prediction: str
    image: str = ""  # with the next, its `marks` in a summary
    digest: str = ""


@dataclass(frozen=True)
class Confusion:
    """Among the classes that are missed most."""

    classes: list[str]  # of the rows, which are the true ones
    answers: list[str]  # of the columns: the same, and for boxes `MISSED`
    counts: list[list[int]]
    totals: list[int]  # of each row, with the columns that are left out

    @classmethod
    def of(cls, names: list[str], cells: np.ndarray, has_missed: bool = False) -> "Confusion":
        """`cells` has rows of (true class, answer, count). The answer `len(names)` is `MISSED`."""
        truth, answer, count = cells.T
        totals = np.bincount(truth, count, len(names))
        wrong = np.bincount(truth, count * (truth != answer), len(names)) / totals.clip(min=1)
        shown = np.sort(np.argsort(-wrong, kind="stable")[:_MOST_CONFUSED])
        places = np.full(len(names) + 1, -1)
        places[[*shown, -1]] = np.arange(len(shown) + 1)
        counts = np.zeros((len(shown) + 2,) * 2, np.int64)  # the last of each is for the others
        np.add.at(counts, (places[truth], places[answer]), count)
        classes = [names[number] for number in shown]
        answers = classes + [MISSED] * has_missed
        kept = counts[: len(classes), : len(answers)]
        return cls(classes, answers, kept.tolist(), totals[shown].astype(np.int64).tolist())


@dataclass(frozen=True)
class Findings:
    per_class: dict[str, dict[str, float | None]] = field(default_factory=dict)  # by name, column
    confusion: Confusion | None = None
    worst: list[Mistake] = field(default_factory=list)  # the worst first
    threshold: float | None = None  # the confidence from which boxes count in all of these

    def columns(self) -> dict[str, str]:
        """The titles of those of `per_class`."""
        return {name: COLUMN_TITLES[name] for name in next(iter(self.per_class.values()), ())}

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def of_summary(cls, summary: dict[str, Any]) -> "Findings":
        return cls(
            summary.get("per_class", {}),
            Confusion(**summary["confusion"]) if "confusion" in summary else None,
            [Mistake(**mistake) for mistake in summary.get("worst", [])],
            summary.get("threshold"),
        )


def per_class(names: list[str], **columns: np.ndarray) -> dict[str, dict[str, float | None]]:
    """From a value for each class in each column."""
    rows = zip(names, *(values.tolist() for values in columns.values()), strict=True)
    return {name: dict(zip(columns, map(finite, row), strict=True)) for name, *row in rows}


def short_name(source: Source, index: int) -> str:
    """An image's folder and file."""
    return "/".join(PurePath(source.name(index)).parts[-2:]).lstrip("/")


def marks(source: Source, index: int) -> tuple[str, str]:
    """A name and a digest, by which a later report finds an image again."""
    digest = identity.length_and_digest(source, index)[1]
    return short_name(source, index), f"{digest % (1 << 64):016x}"


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def score_text(key: str, value: float | None) -> str:
    """A run's score, such as `val_miou`, with its unit."""
    if value is None:
        return "unknown"
    return {"val_r2": f"{value:.3f}", "val_mae": f"{value:.4g}"}.get(key, f"{value:.1f}%")


def scores_in_words(summary: dict[str, Any]) -> list[str]:
    """Each score of a run of `solo finetune`, with its interval and baseline, headline first."""
    phrases = []
    for key, guess in summary.get("guessing", {}).items():
        low, high = (score_text(key, end) for end in summary[f"{key}_interval"])
        phrases.append(
            f"{SCORE_TITLES[key]} is {score_text(key, summary.get(key))} (95% interval: {low} to "
            f"{high}), and guessing gives {score_text(key, guess)}"
        )
    return phrases


def hardest(by_class: dict[str, dict[str, float | None]], count: int = 3) -> str:
    """The classes with the lowest scores, in a sentence. It is empty if all score alike."""
    columns = {"iou": "IoU", "ap": "average precision", "recall": "recall", "r2": "R²"}
    column = next(name for name in columns if name in next(iter(by_class.values())))
    known = {name: value for name, row in by_class.items() if (value := row[column]) is not None}
    key = "val_r2" if column == "r2" else ""
    best = max(known.values(), default=0.0)
    lowest = sorted((name for name in known if known[name] < best), key=known.__getitem__)[:count]
    each = ", ".join(f"{name} ({score_text(key, known[name])})" for name in lowest)
    return f"Hardest by {columns[column]}: {each}." if lowest else ""
