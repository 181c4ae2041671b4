"""Scoring a predictor's answers, for a run's validation and for `solo evaluate`."""

from typing import Any

from solo.data.sources.base import Source


class Scorer:
    """The truth of one task's validation images.

    Args:
        task: classes, multilabel, regression, segmentation or detection.
        val: every image has a target, which is numbered as `names` are. Masks are `ClassMasks`.
        names: of the predictor's outputs.
    """

    def __init__(self, task: str, val: Source, names: list[str]) -> None:
        self.task, self.val, self.names = task, val, names

    def outcome(self, index: int, answer: Any) -> Any:
        """What the scores need of one image's answer. It is small, and is sent between ranks.

        Args:
            answer: (K,) float logits or numbers, an H×W array of classes, or `Detections`.
        """
        return None

    def metrics(self, outcomes: dict[int, Any]) -> dict[str, float]:
        """The row of a run's validation, from the outcomes of the readable images, by position."""
        return {"val_images": len(outcomes)}

    def findings(self, outcomes: dict[int, Any]) -> dict[str, Any]:
        """Entries for summary.json, as plain values. For boxes, `threshold` is among them."""
        return {}


def scorer_for(task: str, val: Source, names: list[str]) -> Scorer:
    return Scorer(task, val, names)


def write_findings(folder: Any, summary: dict[str, Any]) -> list[str]:
    """Write per_class.csv from a run's metrics and findings. Returns the lines to print."""
    return []
