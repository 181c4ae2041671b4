"""What a report knows of a run from its files, and what it concludes."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from solo import run_files, storage
from solo.backbones.spec import is_own
from solo.config import files
from solo.config.convert import convert, leaves
from solo.config.fields import AUTO
from solo.config.interpolation import resolved
from solo.config.schema import FINETUNE, Config
from solo.config.tasks import trains_classifier
from solo.errors import DataError
from solo.eval.alarms import headlines
from solo.reports.charts import Curve
from solo.reports.verdict import Measure, Verdict, of_classifier, of_mixed_weights, of_predictor

_OF_PRETRAINING = ("effective_rank", "embedding_std")
# Warnings in the summaries of earlier versions, of things that are as they should be.
_HARMLESS = re.compile(
    r"are left out \((fc|head|classifier)\)|splits train, val(, test)?, and only"
)


@dataclass
class Run:
    folder: Path
    config_text: str  # as written, so that no `${...}` shows a secret
    tree: dict[str, Any]
    curves: dict[str, Curve]
    summary: dict[str, Any]
    measures: list[Measure] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path, summary: dict[str, Any] | None = None) -> "Run":
        """`summary` stands for a summary.json that is about to be written."""
        tree = files.read_stored(folder / run_files.CONFIG)
        if not isinstance(tree, dict):
            raise DataError(f"{folder / run_files.CONFIG} is not a run's config.")
        text = storage.read_text(folder / run_files.CONFIG)
        curves = run_files.read_curves(folder)
        run = cls(folder, text, tree, curves, summary or run_files.read_summary(folder))
        if run.summary.get("weight_mix") and "weight_mix_measure" in run.summary:
            run.measures.append(Measure(**run.summary["weight_mix_measure"]))
        before = run.summary.get("initial_val_knn_acc1")
        after = run.last("val_knn_acc1")
        if after is not None and run.curves["val_knn_acc1"][-1][0] > 0:
            run.measures.append(Measure.of_validation(run.summary, after))
            if before is not None and run.curves["val_knn_acc1"][0][0] > 0:  # no row of step 0
                run.curves["val_knn_acc1"].insert(0, (0, before))
        classes = run.keys.get("data.num_classes")
        if isinstance(classes, int) and classes <= 5:  # top-5 accuracy then says nothing
            run.curves = {k: curve for k, curve in curves.items() if not k.endswith("_acc5")}
        if run.is_finetuned:
            run.curves = {k: curve for k, curve in run.curves.items() if k not in _OF_PRETRAINING}
        return run

    @property
    def keys(self) -> dict[str, Any]:
        return dict(leaves(self.tree))

    @property
    def trains_classifier(self) -> bool:
        return trains_classifier(self.tree.get("method"))

    @property
    def is_finetuned(self) -> bool:
        """Whether it is a run of `solo finetune`."""
        return self.tree.get("method") == FINETUNE

    @property
    def warnings(self) -> list[str]:
        return [text for text in self.summary.get("warnings", []) if not _HARMLESS.search(text)]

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
            return Verdict(
                "not measured", f"This run has not finished. It has reached step {step}."
            )
        if self.is_finetuned:
            return of_predictor(self.summary)
        if self.summary.get("weight_mix") == 0:  # whatever became of the trained weights
            return of_mixed_weights(self.summary)
        if collapses := headlines(self.warnings):
            text = f"{collapses[0]}, so this run did not learn as it should."
            return Verdict("worse", f"{text} Its warnings give the usual remedy.")
        if self.trains_classifier and (accuracy := self.last("val_acc1")) is not None:
            return of_classifier(self.summary, accuracy)
        if "weight_mix" in self.summary:
            return of_mixed_weights(self.summary)
        for measure in self.measures:
            if measure.before is not None:
                return measure.verdict()
        if "verdict" in self.summary:  # from the sample that the run's own report measured
            return Verdict(self.summary["verdict_outcome"], self.summary["verdict"])
        return Verdict(
            "not measured", f"It ran {step} steps. Nothing was measured before and after."
        )
