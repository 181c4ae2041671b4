"""What a run's measurements add up to, in a sentence or two."""

from typing import Any, Literal, NamedTuple

import numpy as np

from solo import upgrade
from solo.data.infer.description import some
from solo.data.sources.base import Source
from solo.eval.balance import balanced_accuracy, guessing, is_uneven
from solo.eval.findings import scores_in_words
from solo.eval.intervals import Outcome, paired_change, unpaired_change

VIEW_MATCHING = "view matching"
_USEFUL_MAP50 = 5.0  # percent. Guessing boxes gives 0, which any lucky box would beat.
_TONES = {"better": "good", "worse": "bad"}


class Verdict(NamedTuple):
    outcome: Outcome | Literal["not measured"]  # beside the start, or beside guessing
    text: str

    @property
    def tone(self) -> str:
        """good, bad or open"""
        return _TONES.get(self.outcome, "open")


class Measure(NamedTuple):
    """A percentage before and after training."""

    name: str
    explanation: str
    before: float | None
    after: float
    margin: float = 0.0  # half the 95% interval of the change, in points
    guessing: float | None = None  # what needs no look at the images
    note: str = ""

    @classmethod
    def of_hits(
        cls, name: str, explanation: str, before: np.ndarray, after: np.ndarray
    ) -> "Measure":
        """From whether each image was right, before and after."""
        change = paired_change(before, after)
        margin = 100 * (change.high - change.value)
        return cls(name, explanation, 100 * float(before.mean()), 100 * float(after.mean()), margin)

    @classmethod
    def of_sample(
        cls, source: Source, units: np.ndarray, before: np.ndarray, after: np.ndarray
    ) -> "Measure":
        """`of_labelled`, for a report's sample of the training images."""
        where = f"among {len(source)} training images; knn_eval.enabled measures in full"
        measure = cls.of_labelled(source, units, before, after, where)
        return measure._replace(name=f"{measure.name} in a sample")

    @classmethod
    def of_labelled(
        cls, source: Source, units: np.ndarray, before: np.ndarray, after: np.ndarray, where: str
    ) -> "Measure":
        """From whether kNN was right on each image of `source`, whose `units` count once each."""
        labels = source.labels
        uneven = is_uneven(np.bincount(labels))
        classes = labels if uneven else np.zeros_like(labels)
        change = paired_change(before, after, units, classes)
        return cls(
            name=_knn_name(uneven),
            explanation=where,
            before=balanced_accuracy(classes, before),
            after=balanced_accuracy(classes, after),
            margin=float(100 * (change.high - change.value)),
            guessing=guessing(labels)[uneven],
            note=note_on_folders(source),
        )

    @classmethod
    def of_validation(cls, summary: dict[str, Any], accuracy: float) -> "Measure":
        """From a run's summary, and its last kNN accuracy."""
        uneven = bool(summary.get("val_is_uneven") and "val_knn_balanced_acc" in summary)
        metric = "val_knn_balanced_acc" if uneven else "val_knn_acc1"
        before = summary.get(f"initial_{metric}")
        after = summary[metric] if uneven else accuracy
        if paired := summary.get("val_knn_change"):
            margin = paired["high"] - paired["value"]
        else:  # the run began before each image's outcome was stored
            change = unpaired_change((before or 0) / 100, after / 100, upgrade.val_images(summary))
            margin = 100 * (change.high - change.value)
        baseline = summary.get("val_chance_balanced_acc" if uneven else "val_majority_acc1")
        where = "on the validation images"
        note = summary.get("classes_note", "")
        return cls(_knn_name(uneven), where, before, after, margin, baseline, note)

    @property
    def needs_labels(self) -> bool:
        return self.name != VIEW_MATCHING

    def verdict(self) -> Verdict:
        assert self.before is not None
        if not self.needs_labels:
            name = "the share of augmented images that it matches to their originals"
            note = "No labels show how good it is for your task."
            return self._replace(name=name, note=note).verdict()
        change = f"from {self.before:.1f}% to {self.after:.1f}%"
        baseline = "" if self.guessing is None else f" Guessing gives {self.guessing:.1f}%."
        rest = f"{baseline} {self.note}".rstrip()
        if self.before - self.after > self.margin:
            return Verdict("worse", f"It got worse: {self.name} fell {change}.{rest}")
        if self.after - self.before <= self.margin:
            chance = f"chance alone could move it by {min(self.margin, 100):.1f} points"
            text = f"Too close to call: {self.name} went {change}, and {chance}.{rest}"
            return Verdict("too close to call", text)
        if self.after <= (self.guessing or 0):
            text = f"Too close to call: {self.name} rose {change}, but not above guessing.{rest}"
            return Verdict("too close to call", text)
        return Verdict("better", f"It learned: {self.name} rose {change}.{rest}")


def _knn_name(uneven: bool) -> str:
    return "kNN balanced accuracy" if uneven else "kNN accuracy"


def note_on_folders(source: Source) -> str:
    """Folders may be weeks or cameras, and then a score tells only how well those differ."""
    labels = source.description.labels
    if not labels or labels.origin != "folders":
        return ""
    return (
        f"It took the folders {some(source.classes)} for classes. If they are not, add "
        "data.no_labels=true."
    )


def of_mixed_weights(summary: dict[str, Any]) -> Verdict:
    """For a run with `backbone.weight_mix`."""
    share = summary["weight_mix"]
    result = f"keeps {share:.0%} of the weights' change" if share else "is the starting weights"
    result = f"The result {result}, because {summary['weight_mix_reason']}."
    if "weight_mix_measure" not in summary:
        unknown = "No labels show whether it is better than the starting weights."
        advice = "With 20 labelled images or more in data.val_path, a run measures its gain."
        return Verdict("not measured", f"{unknown} {result} {advice}")
    measure = Measure(**summary["weight_mix_measure"])
    measured = measure._replace(name=f"{measure.name} ({measure.explanation})", note="").verdict()
    if share:
        more = " More labelled images would tell." * (measured.outcome == "too close to call")
        return Verdict(measured.outcome, f"{measured.text}{more} {result} {measure.note}".rstrip())
    score = f"The start's {measure.name} is {measure.before:.1f}% ({measure.explanation})."
    text = f"Training did not help. {score} {result} {measure.note}"
    return Verdict("too close to call", text.rstrip())


def of_predictor(summary: dict[str, Any]) -> Verdict:
    """For a run of `solo finetune`: its headline beside guessing."""
    key = summary.get("headline", "")
    if summary.get(key) is None:
        cause = "The validation images give no score." if key else "It had no validation."
        return Verdict("not measured", f"{cause} `solo evaluate RUN --val IMAGES` scores it.")
    score = scores_in_words(summary)[0]
    low, guess = summary[f"{key}_interval"][0], summary["guessing"][key]
    if (summary.get("val_map50") or 0) < _USEFUL_MAP50 and summary.get("task") == "detection":
        advice = "Train longer or at a larger input size, and check the boxes."
        return Verdict("too close to call", f"It finds hardly any objects: its {score}. {advice}")
    if low is not None and low > guess:
        return Verdict("better", f"It learned: its {score}.")
    outcome: Outcome = "too close to call" if summary[key] > guess + 1e-6 else "worse"
    advice = "Check the labels, train longer, or validate on more images."
    return Verdict(outcome, f"It is not clearly better than guessing: its {score}. {advice}")


def of_classifier(summary: dict[str, Any], accuracy: float) -> Verdict:
    """Balanced accuracy leads, since naming one class for all can be right on most images."""
    right = f"right on {accuracy:.1f}% of the images"
    each = list(summary.get("per_class_acc1", {}).values())
    if not each:
        return Verdict("not measured", f"The classifier is {right}.")
    chance = 100 / len(each)
    scores = f"balanced accuracy is {np.mean(each):.1f}%, and guessing gives {chance:.1f}%."
    scores += f" It is {right}"
    if "val_majority_acc1" in summary:
        scores += f", and the largest class holds {summary['val_majority_acc1']:.1f}%"
    if "val_balanced_acc_interval" not in summary:
        return Verdict("not measured", f"The classifier's {scores}.")
    if summary["val_balanced_acc_interval"][0] > chance:
        return Verdict("better", f"The classifier's {scores}.")
    outcome: Outcome = "too close to call" if np.mean(each) > chance + 1e-6 else "worse"
    return Verdict(outcome, f"The classifier is not clearly better than guessing: its {scores}.")
