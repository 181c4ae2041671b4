"""The outcome of `solo evaluate --task anomaly`, as data and as text."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from solo.eval.intervals import Interval
from solo.evaluation.baselines import PIXELS, UNTRAINED
from solo.evaluation.metrics import Metric
from solo.evaluation.results import Evaluation, numbers_of
from solo.terminal import command, printable

PIXEL_AUROC = Metric("pixel_AUROC", "pixel AUROC", is_rate=False)
_IN_WORDS = {PIXELS: "raw pixels", UNTRAINED: "an untrained network"}


@dataclass(frozen=True)
class Alarms:
    """How many of some validation images score above the threshold."""

    images: int
    flagged: int
    share: Interval  # from 0 to 1
    auroc: float | None = None  # of defective ones, beside all good ones

    def as_json(self, name: str) -> dict[str, Any]:
        counts = {"images": self.images, "flagged": self.flagged}
        auroc = {} if self.auroc is None else {"AUROC": round(self.auroc, 6)}
        return counts | numbers_of(self.share, name) | auroc

    def __str__(self) -> str:
        value, low, high = (f"{100 * share:.0f}" for share in asdict(self.share).values())
        return f"{self.flagged} of {self.images}, {value}% [{low}, {high}]"


@dataclass(frozen=True)
class Decisions:
    """What one model's threshold does. Without validation images, it has only the first three."""

    threshold: float
    layers: list[int]
    bank_size: int  # in patches
    good: Alarms | None = None
    defective: Alarms | None = None
    kinds: dict[str, Alarms] = field(default_factory=dict)  # of defect

    def as_json(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "layers": self.layers,
            "bank_size": self.bank_size,
            "false_alarms": self.good and self.good.as_json("rate"),
            "recall": self.defective and self.defective.as_json("rate"),
            "kinds": {name: alarms.as_json("recall") for name, alarms in self.kinds.items()},
        }


@dataclass
class AnomalyEvaluation(Evaluation):
    """What `solo.evaluate(task="anomaly")` returns. With only good images it has no `results`.

    Args:
        decisions: each given model's threshold, and its false alarms and recall.
        false_alarms: the most that the thresholds are expected to give, as a share.
        held_out_images: those of `train_images` that set the thresholds, and are not in the bank.
        good_classes: the classes that were taken to have no defects.
        images_without_mask: the defective ones that the pixels' AUROC leaves out.
        notes: sentences on how the images were divided.

    Example:
        evaluation = solo.evaluate("facebook/dinov2-small", "good", "test", task="anomaly")
        print(evaluation.score(evaluation.best), evaluation.decisions[evaluation.best].good)
    """

    decisions: dict[str, Decisions] = field(default_factory=dict)
    false_alarms: float = 0.0
    held_out_images: int = 0
    good_classes: list[str] = field(default_factory=list)
    images_without_mask: int = 0
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {
            "threshold": self.decisions[self.best].threshold,
            "stated_false_alarms": round(self.false_alarms, 6),
            "decisions": {name: each.as_json() for name, each in self.decisions.items()},
            "held_out_images": self.held_out_images,
            "good_classes": self.good_classes,
            "images_without_mask": self.images_without_mask,
            "notes": self.notes,
        }

    @property
    def headline(self) -> str:
        if not self.results:
            return "There are only good images, so nothing shows how many defects it finds."
        own = self.decisions[self.best]
        assert own.good and own.defective
        standing = "the best"
        if rivals := [_IN_WORDS.get(name, name) for name in self.rivals]:
            standing = f"not clearly better than {' or '.join(rivals)}"
        return (
            f"{self.best} finds {own.defective.flagged} of {own.defective.images} defective "
            f"images, and raises a false alarm on {own.good.flagged} of {own.good.images} good "
            f"ones. By AUROC it is {standing}. "
            f"It scores {self.cell(self.score(self.best))}, against {self.baselines}."
        )

    def next_step(self, best_folder: str) -> str:
        if not self.results:
            return "Add some defective images as `--val` to learn that."
        if {*_IN_WORDS, "guessing"} & {*self.rivals}:
            return "Try another model or a larger `--size`, or add validation images."
        if not self.folder:
            return "Add `--out DIR` to keep it for `solo predict`, and to get a report."
        words = command(["solo", "predict", best_folder, "IMAGES", "--out", "scores.csv"])
        return f"Apply it to new images with `{words}`, or ship it with `solo export`."

    @property
    def verdicts(self) -> list[str]:
        return [
            f"{each.model} beside {_IN_WORDS.get(each.versus, each.versus)}: {each.outcome} "
            f"({self.cell(each.interval, sign='+')})."
            for each in self.differences
            if each.model == self.models[0]
        ]

    @property
    def on_threshold(self) -> str:
        own = self.decisions[self.best]
        return (
            f"The threshold of {self.best} is {own.threshold:.4g}, for at most "
            f"{100 * self.false_alarms:.3g}% false alarms on average. It is set on "
            f"{self.held_out_images} held-out good images, and the bank has {own.bank_size:,} "
            f"patches of the other {self.train_images - self.held_out_images}."
        )

    @property
    def score_table(self) -> list[list[str]]:
        metrics = list(self.results[0].scores)
        rows = ([r.model, *map(self.cell, r.scores.values(), metrics)] for r in self.results)
        guessing = ["guessing", *(metric.text(self.guessing[metric]) for metric in metrics)]
        return [["Model", *(metric.title for metric in metrics)], *rows, guessing]

    def alarm_table(self, model: str) -> list[list[str]]:
        own = self.decisions[model]
        rows = {"Good (false alarms)": own.good, "All defects (recall)": own.defective}
        each = [*rows.items(), *own.kinds.items()]
        cells = [
            [name, str(a), f"{a.auroc:.3f}" if a and a.auroc is not None else ""]
            for name, a in each
        ]
        return [["Images", "Above the threshold", "AUROC"], *cells]

    def __str__(self) -> str:
        lines = [self.on_threshold]
        if self.results:
            lines = [
                f"Task: anomaly. AUROC on {self.val_images} images (95% intervals):",
                *_aligned(self.score_table),
                *self.verdicts,
                self.on_threshold,
                *_aligned(self.alarm_table(self.best)),
            ]
        lines = [self.headline, *lines, *(f"Note: {text}" for text in self.notes + self.warnings)]
        if self.folder:
            lines.append(f"Report: {self.folder / 'report.html'}")
            lines.append(f"{self.best} with its bank and threshold: {self.folder / 'best'}")
        lines.append(f"Next: {self.next_step(str((self.folder or Path()) / 'best'))}")
        return "\n".join(map(printable, lines))


def _aligned(cells: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
