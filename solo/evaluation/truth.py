"""The targets of the validation images, under names that several predictors share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from solo.data.class_masks import wrong_size
from solo.data.guard import Guard
from solo.data.infer.description import some
from solo.data.infer.legend import IGNORE, KEY, name_of
from solo.data.infer.mask_values import MaskValues
from solo.data.sources.base import Source, Subset
from solo.data.sources.targets import Boxes, MultiLabels, Numbers
from solo.errors import DataError
from solo.eval.mask_reading import TrainedClasses
from solo.evaluation.masks import MaskSet
from solo.evaluation.scoring import Scorer
from solo.evaluation.scoring.masks import confusion_cells
from solo.inference.predictor import Outputs


class Truth:
    """Classes are matched by name. One that a predictor lacks counts against it.

    Args:
        val: every image has a target for the predictors' task.
        outputs: by predictor.
        ignored: mask values that are not scored.
        guard: it is told what bears on the scores.
    """

    def __init__(
        self, val: Source, outputs: dict[str, Outputs], ignored: Sequence[int], guard: Guard
    ) -> None:
        self.task = next(iter(outputs.values())).task
        self.val = Subset(val, np.arange(len(val)))  # whose targets may be renumbered
        self._guard = guard
        self._own = {model: each.names for model, each in outputs.items()}
        if self.task == "segmentation":
            self._read_masks(outputs, ignored)
        elif self.task == "regression":
            self._match_numbers()
        else:
            self._match_classes()
        if isinstance(boxes := self.val.targets, Boxes):
            self._warn_of_full_images(boxes, outputs)
        self._scorer = Scorer(self.task, self.val, self.names)
        self.sheet = self._scorer.sheet
        numbers = {name: number for number, name in enumerate(self.names)}
        self._numbers = {  # of each predictor's outputs; -1 for a number that is not scored
            model: np.array([numbers.get(name, -1) for name in own])
            for model, own in self._own.items()
        }

    def renumbered(self, model: str, answer: Any) -> Any:
        """That predictor's answer, in the order of `names`."""
        numbers = self._numbers[model]
        if self.task == "segmentation":
            return numbers.astype(np.min_scalar_type(len(self.names)))[answer]
        if self.task == "detection":
            return answer._replace(classes=numbers[answer.classes])
        values = np.full(len(self.names), -np.inf, answer.dtype)
        values[numbers[numbers >= 0]] = answer[numbers >= 0]
        return values

    def outcome(self, model: str, index: int, answer: Any) -> Any:
        answer = self.renumbered(model, answer)
        if self.task != "segmentation":
            return self._scorer.outcome(index, answer)
        truth = self.masks.classes(index)
        if truth.shape != answer.shape:
            raise wrong_size(self.val, index, truth.shape, answer.shape)
        return confusion_cells(truth, answer, len(self.names))

    def _share_names(self, present: list[str]) -> None:
        """`present` are the classes that the images show."""
        self.names = list(
            dict.fromkeys([*(n for own in self._own.values() for n in own), *present])
        )
        for model, own in self._own.items():
            unknown = [name for name in present if name not in own]
            spellings = {name.casefold(): name for name in own if len(name) > 1}
            if other := [name for name in unknown if name.casefold() in spellings]:
                raise DataError(
                    f"--val has the label {other[0]!r}, and {model} "
                    f"{spellings[other[0].casefold()]!r}. Labels are matched by name, so spell "
                    "them alike."
                )
            if unknown and unknown == present:
                raise DataError(
                    f"--val has the classes {some(present)}, and {model} knows only {some(own)}. "
                    "They are matched by name. To fit a new head, give its backbone and --train."
                )
            if unknown:
                self._guard.warn(
                    f"{model} does not know {some(unknown)}, and so always misses that."
                )
        if absent := [name for name in self.names if name not in present]:
            self._guard.warn(
                f"--val has no example of {some(absent)}, so the scores say little of it."
            )

    def _match_classes(self) -> None:
        val, targets = self.val, self.val.targets
        self._share_names(present_classes(val))
        if isinstance(targets, MultiLabels | Boxes):
            self.names = list(dict.fromkeys([*self.names, *targets.names]))
            val.targets = targets.with_names(self.names)
        else:
            numbers = {name: number for number, name in enumerate(self.names)}
            val.labels = np.array([numbers.get(name, -1) for name in val.classes])[val.labels]
            val.classes = self.names

    def _match_numbers(self) -> None:
        numbers = cast(Numbers, self.val.targets)
        for model, own in self._own.items():
            if len(own) == len(numbers.names) == 1 and own != numbers.names:
                self._guard.warn(
                    f"{model} predicts {own[0]}, which is scored as {numbers.names[0]}."
                )
                self._own[model] = numbers.names
        self.names = [n for n in numbers.names if all(n in own for own in self._own.values())]
        if not self.names:
            each = "; ".join(f"{model} predicts {some(own)}" for model, own in self._own.items())
            raise DataError(
                f"--val has {some(numbers.names)}, but {each}. They are matched by name."
            )
        every = dict.fromkeys([*numbers.names, *(n for own in self._own.values() for n in own)])
        if others := [name for name in every if name not in self.names]:
            self._guard.warn(f"{some(others)} is not scored, since --val or a predictor lacks it.")
        columns = [numbers.names.index(name) for name in self.names]
        self.val.targets = Numbers(self.names, numbers.values[:, columns])

    def _warn_of_full_images(self, boxes: Boxes, outputs: dict[str, Outputs]) -> None:
        for model, each in outputs.items():
            most = each.dense.max_boxes if each.dense else np.inf
            if count := np.count_nonzero(boxes.counts > most):
                self._guard.warn(
                    f"{model} gives at most {most} boxes for an image, and {count} images in --val "
                    "have more. Train it with a higher method_kwargs.max_boxes."
                )

    def _read_masks(self, outputs: dict[str, Outputs], ignored: Sequence[int]) -> None:
        """Each predictor reads them as its own were read, and all must agree."""
        self.masks = masks = MaskSet(self.val, "--val")
        self._codes = np.concatenate([each.codes for each in masks.surveys])
        self._meanings = np.full(len(self._codes), "", object)  # of each of those
        for model, each in outputs.items():
            stored = TrainedClasses.of(each.names, each.mask_values, each.stated_mask_values)
            trained = stored.named_by(masks.stated)
            self._own[model] = trained.names
            values = trained.read(masks.surveys, masks.stated, ignored)
            for note in values.notes:
                self._guard.warn(note)
            meanings = _meanings(values)
            meanings[np.isin(meanings, trained.unknown(values))] = ""  # another may know them
            self.check_reading(model, meanings)
            self._meanings = np.where(meanings == "", self._meanings, meanings)
        if len(unknown := np.unique(self._codes[self._meanings == ""]).tolist()):
            value = name_of(unknown[0])
            raise DataError(
                f"The masks of --val hold {some(map(name_of, unknown))}, which is no class of "
                f"{some(outputs)}: those are {some(trained.names, 12)}. Say what it is in {KEY}, "
                f"as in {value}=ignore or {value}=NAME."
            )
        self._share_names([name for name in dict.fromkeys(self._meanings) if name != IGNORE])
        numbers = {name: number for number, name in enumerate([*self.names, IGNORE])}
        classes = np.array([numbers[name] for name in self._meanings], np.int16)
        masks.tables = np.split(classes, np.cumsum([len(s.codes) for s in masks.surveys])[:-1])

    def check_reading(self, reader: str, meanings: np.ndarray) -> None:
        """Raise if `reader` gives a value of the masks another meaning than it has so far."""
        differs = (meanings != self._meanings) & (meanings != "") & (self._meanings != "")
        if differs.any():
            place = int(differs.argmax())
            value = name_of(int(self._codes[place]))
            raise DataError(
                f"The masks' value {value} means {meanings[place]!r} to {reader}, but "
                f"{self._meanings[place]!r} to {some(m for m in self._own if m != reader)}. Say "
                f"what it is in {KEY}, as in {value}=ignore or {value}=NAME."
            )

    def check_probes(self, values: MaskValues, first: int) -> None:
        """The probes' `values` must mean the same. Their tables from `first` on are of `val`."""
        self.check_reading("the probes", _meanings(replace(values, tables=values.tables[first:])))


def _meanings(values: MaskValues) -> np.ndarray:
    """The name of each code of each mask."""
    return np.array([*values.names, IGNORE], object)[np.concatenate(values.tables)]


def present_classes(source: Source) -> list[str]:
    """Those of which it has an example, or the names of its numbers. Masks are not read."""
    targets = source.targets
    if isinstance(targets, Numbers):
        return targets.names
    if isinstance(targets, MultiLabels):
        return [targets.names[label] for label in np.flatnonzero((targets.values == 1).any(0))]
    if isinstance(targets, Boxes):
        return [targets.names[label] for label in np.unique(targets.classes[targets.rows()])]
    return [source.classes[label] for label in np.unique(source.labels)]
