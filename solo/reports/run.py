"""What a report knows of a run from its files, and what it concludes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from solo import runs
from solo.backbones.spec import is_own
from solo.config import files
from solo.config.convert import convert, leaves
from solo.config.fields import AUTO
from solo.config.interpolation import resolved
from solo.config.schema import Config
from solo.config.tasks import TASKS, task_name
from solo.errors import DataError
from solo.reports.charts import Curve
from solo.tools.intervals import paired_change, unpaired_change

_UNKNOWN_IMAGES = 100  # release 0.1.0 did not store how many validation images there were


class Measure(NamedTuple):
    """A percentage before and after training."""

    name: str
    explanation: str
    before: float | None
    after: float
    margin: float = 0.0  # half the 95% interval of the change, in points

    @classmethod
    def of_hits(
        cls, name: str, explanation: str, before: np.ndarray, after: np.ndarray
    ) -> "Measure":
        """From whether each image was right, before and after."""
        change = paired_change(before, after)
        margin = 100 * (change.high - change.value)
        return cls(name, explanation, 100 * float(before.mean()), 100 * float(after.mean()), margin)


class Verdict(NamedTuple):
    tone: str  # good, bad or open
    text: str


@dataclass
class Run:
    folder: Path
    config_text: str  # as written, so that no `${...}` shows a secret
    tree: dict[str, Any]
    curves: dict[str, Curve]
    summary: dict[str, Any]
    measures: list[Measure] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Run":
        tree = files.read(folder / runs.CONFIG)
        if not isinstance(tree, dict):
            raise DataError(f"{folder / runs.CONFIG} is not a run's config.")
        text = (folder / runs.CONFIG).read_text("utf-8-sig", "replace")
        run = cls(folder, text, tree, runs.read_curves(folder), runs.read_summary(folder))
        before = run.summary.get("initial_val_knn_acc1")
        after = run.last("val_knn_acc1")
        if after is not None:
            images = run.summary.get("val_images", _UNKNOWN_IMAGES)
            change = unpaired_change((before or 0) / 100, after / 100, images)
            margin = 100 * (change.high - change.value)
            where = "on the validation images"
            run.measures.append(Measure("kNN accuracy", where, before, after, margin))
            run.curves["val_knn_acc1"][:0] = [] if before is None else [(0, before)]
        return run

    @property
    def keys(self) -> dict[str, Any]:
        return dict(leaves(self.tree))

    @property
    def trains_classifier(self) -> bool:
        return TASKS[task_name(self.tree.get("method"))].trains_classifier

    @property
    def warnings(self) -> list[str]:
        return self.summary.get("warnings", [])

    def last(self, metric: str) -> float | None:
        return self.curves[metric][-1][1] if metric in self.curves else None

    def inputs(self) -> Config:
        """The keys that say what went in. No code that the config names is run."""
        wanted = ("seed", "data", "augmentations", "backbone", "pretrain_method")
        cfg: Config = convert({k: resolved(self.tree, k) for k in wanted if k in self.tree}, Config)
        if is_own(cfg.backbone.name):
            cfg.backbone.name = AUTO
        return cfg

    @property
    def verdict(self) -> Verdict:
        step = f"{self.last('step') or 0:,.0f}"
        if not self.summary:
            return Verdict("open", f"This run has not finished. It has reached step {step}.")
        if any("have collapsed" in warning for warning in self.warnings):
            return Verdict("bad", "The features have collapsed, so this run did not learn.")
        if self.trains_classifier and (accuracy := self.last("val_acc1")) is not None:
            return Verdict("good", f"The classifier is right on {accuracy:.1f}% of the images.")
        for name, _, before, after, margin in self.measures:
            if before is not None:
                change = f"from {before:.1f}% to {after:.1f}%"
                if after - before > margin:
                    return Verdict("good", f"It learned: {name} rose {change}.")
                if before - after > margin:
                    return Verdict("bad", f"It got worse: {name} fell {change}.")
                return Verdict(
                    "open",
                    f"Too close to call: {name} went {change}, and chance alone could move it by "
                    f"{margin:.1f} points.",
                )
        return Verdict("open", f"It ran {step} steps. Nothing was measured before and after.")
