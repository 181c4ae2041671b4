"""`solo evaluate` on predictors as they are, each with its own head."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from solo import run_files, storage
from solo.backbones.spec import Hints
from solo.backbones.store import read_model, save_backbone
from solo.data.groups import with_likely_groups
from solo.data.guard import Guard, check_readable
from solo.data.inputs import Images
from solo.data.provenance import TrainedOn, trained_on
from solo.data.sources.base import Source, Subset
from solo.data.sources.options import ReadOptions
from solo.data.sources.targets import Boxes, Masks
from solo.errors import ConfigError, DataError, log
from solo.eval.classifier import is_classifier
from solo.eval.findings import Findings
from solo.eval.intervals import Jackknife
from solo.eval.mask_reading import over
from solo.evaluation import head_labels
from solo.evaluation.labelled import open_validation
from solo.evaluation.pairing import Replicates, paired
from solo.evaluation.results import ALL, Evaluation
from solo.evaluation.scoring.boxes import BoxSheet
from solo.evaluation.scoring.sheet import ScoreSheet
from solo.evaluation.truth import Truth, present_classes
from solo.exports import history
from solo.inference.anomaly import finds_anomalies
from solo.inference.answers import open_predictor, predictor_folder
from solo.reports import mistakes
from solo.reports.galleries import Gallery


def with_own_heads(
    names: list[str], val: Images, task: str | None, reading: ReadOptions, ignored: list[int]
) -> tuple[list[str], Source | None]:
    """The runs of `solo finetune` whose heads fit the targets of `val`, and then those images."""
    runs = filter(head_labels.is_finetuned, names)
    summaries = {name: run_files.read_summary(storage.as_path(name)) for name in runs}
    tasks = {name: summary["task"] for name, summary in summaries.items()}
    own: list[str] = []
    source = None
    for each in dict.fromkeys(tasks.values()):
        try:
            found = open_validation(val, each, reading, ignored) if task in (None, each) else None
        except (ConfigError, DataError):  # the probes will say so, if it is more than a mismatch
            found = None
        for name, summary in summaries.items():
            if found and tasks[name] == each and _knows(summary["classes"], each, found):
                own.append(name)
                source = found
    if own:
        _one_task(tasks)
    for name in summaries:
        if name in own:
            backbone = storage.as_path(name) / "backbone"
            log.warning(
                f"{name} is scored with its own head. To probe its backbone, give {backbone}."
            )
        else:
            log.warning(f"The head of {name} is for other targets, so its backbone is probed.")
    return own, source


def _knows(classes: list[str], task: str, val: Source) -> bool:
    if task in ("segmentation", "detection"):
        return True
    known = [name in classes for name in present_classes(val)]
    return all(known) if task == "regression" else any(known)


def _one_task(tasks: dict[str, Any]) -> str:
    (first, task), *others = tasks.items()
    for name, other in others:
        if other != task:
            raise ConfigError(
                f"{first} is for {task}, and {name} for {other}, so their scores cannot be "
                "compared. To compare their backbones, give each RUN/backbone, and --train."
            )
    return str(task)


class Predictors:
    """Those of one comparison. Call `unseen`, `match`, `run` and `replicates`, in that order."""

    def __init__(self, names: Sequence[str], task: str | None, options: dict[str, Any]) -> None:
        for name in names:
            _refuse_plain_model(name)
        self.opened = {name: open_predictor(name, **options) for name in names}
        self.task = _one_task({name: each.outputs.task for name, each in self.opened.items()})
        if task not in (None, self.task):
            raise ConfigError(f"--task is {task}, but {names[0]} is for {self.task}. Leave it out.")
        self._backbone = options.get("backbone")
        self._seen: dict[str, TrainedOn] = {}
        self._outcomes: dict[str, dict[int, Any]] = {}
        self.sheets: dict[str, ScoreSheet] = {}

    def unseen(self, guard: Guard, val: Source) -> Source:
        """`val` without the images and groups whose labels any of them has learned from."""
        own_guard = replace(guard, by_pixels=None)  # as in a run. It shares the list of warnings.
        for name in self.opened:
            self._seen[name], train = head_labels.learned_by(predictor_folder(name))
            train = Subset(val, np.arange(0)) if train is None else train
            held_out = head_labels.holds_out(predictor_folder(name))
            val = own_guard.unseen(train, val, name, self._seen[name], held_out)
        return val

    def match(self, guard: Guard, val: Source, ignored: list[int]) -> None:
        outputs = {name: each.outputs for name, each in self.opened.items()}
        self.truth = Truth(val, outputs, ignored, guard)

    def state_mask_values(self, train: Source) -> None:
        """Let probes read masks as the first predictor's were, unless the user has said how."""
        stated = next(iter(self.opened.values())).outputs.stated_mask_values
        if stated and isinstance(masks := train.targets, Masks):
            train.targets = replace(masks, stated_values=over(masks.stated_values, stated))

    def run(self, max_skipped: float) -> np.ndarray:
        """Apply each to the images. Returns the positions of those that all could read."""
        val = self.truth.val
        rows = np.arange(len(val))
        for name, predictor in self.opened.items():
            answers = predictor.answers(val, "--val")
            self._outcomes[name] = {i: self.truth.outcome(name, i, answer) for i, answer in answers}
            rows = np.intersect1d(rows, list(self._outcomes[name]))
            check_readable("--val", len(rows), len(val), max_skipped, "--max-skipped")
        return rows

    def replicates(self, rows: np.ndarray, jackknife: Jackknife) -> Replicates:
        """The scores on these images."""
        self._rows = rows
        for name, outcomes in self._outcomes.items():
            sheet = self.truth.sheet({row: outcomes[row] for row in rows.tolist()})
            if isinstance(sheet, BoxSheet):
                sheet = replace(sheet, threshold=self.opened[name].outputs.threshold)
            self.sheets[name] = sheet
        return {
            name: {ALL: {metric: each[None] for metric, each in sheet.scores(jackknife).items()}}
            for name, sheet in self.sheets.items()
        }

    def compared(self, max_skipped: float) -> Evaluation:
        """With each other and with guessing."""
        names, val = list(self.opened), self.truth.val
        rows = self.run(max_skipped)
        jackknife = Jackknife(with_likely_groups(val).group_numbers()[rows])
        replicates = self.replicates(rows, jackknife)
        sheet = self.sheets[names[0]]
        headline = sheet.metrics[0]
        if math.isnan(replicates[names[0]][ALL][headline][0, 0]):
            needs = "an object" if self.task == "detection" else "targets that differ"
            raise DataError(f"The images in --val give no {headline.title}. That needs {needs}.")
        results, differences, best = paired(
            replicates, names, sheet.metrics, lambda m: sheet.step(jackknife, m), {ALL: 1.0}
        )
        return Evaluation(
            task=self.task,
            metric=headline,
            results=results,
            differences=differences,
            best=best,
            train_images=0,
            val_images=len(rows),
            draws=1,
            guessing={metric: metric.scale * float(v) for metric, v in sheet.guessing().items()},
            skipped_val_images=len(val) - len(rows),
            inputs=self.inputs(),
            predictors=names,
        )

    def inputs(self) -> dict[str, Any]:
        return {name: each.extractor.input.as_json() for name, each in self.opened.items()}

    def findings(self) -> dict[str, Findings]:
        return {name: sheet.findings() for name, sheet in self.sheets.items()}

    def gallery(self, name: str, findings: Findings) -> Gallery:
        """The worst mistakes of one. Only those images are predicted again."""
        predictor, truth = self.opened[name], self.truth
        val, decoder = truth.val, predictor.decoder
        worst = [replace(each, index=int(self._rows[each.index])) for each in findings.worst]
        if self.task not in ("segmentation", "detection"):
            return mistakes.of_whole_images(val, worst, decoder)
        again = mistakes.answers_again(predictor, val, worst)
        answers = {index: truth.renumbered(name, answer) for index, answer in again.items()}
        if findings.threshold is not None:
            boxes = cast(Boxes, val.targets)
            return mistakes.of_boxes(val, worst, decoder, boxes, answers, findings.threshold)
        return mistakes.of_masks(
            val, worst, decoder, truth.names, lambda i: (truth.masks.classes(i), answers[i])
        )

    def copy(self, name: str, best: Path) -> bool:
        """Make it the folder `best`, unless it is a run of `solo linear`, with other files."""
        folder = storage.as_path(predictor_folder(name))
        if not storage.is_file(folder / run_files.PREDICTOR):
            return False
        save_backbone(best, read_model(folder, Hints.of(None, self._backbone, {}, None)))
        for file in (run_files.PREDICTOR, run_files.HEAD):
            with storage.reading(folder / file), storage.open(folder / file) as stored:
                storage.write_bytes(best / file, stored.read())
        trained_on(folder).save(best)
        head_labels.save_for_head(best, self._seen[name])
        history.save(best, history.of_model(folder))
        return True


def _refuse_plain_model(name: str) -> None:
    folder = storage.as_path(predictor_folder(name))
    if finds_anomalies(folder):
        raise ConfigError(
            f"{name} finds anomalies. To score it again, add --task anomaly and --train."
        )
    if not (is_classifier(folder) or storage.is_file(folder / run_files.PREDICTOR)):
        raise ConfigError(
            f"{name} is no PREDICTOR, such as a finished run of `solo finetune`. To fit a linear "
            "probe on a MODEL, add --train IMAGES. For boxes, train it with `solo finetune`."
        )
