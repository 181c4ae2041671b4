"""What the top of a page says beside a verdict: what to do next, and which run leads."""

from collections import Counter
from typing import NamedTuple

from solo.config.fields import AUTO
from solo.eval.alarms import headlines
from solo.eval.findings import SCORE_TITLES, score_text
from solo.reports.run import Run

_COMPARE = "`solo evaluate RUN OTHER --train IMAGES --val IMAGES`"
_EXPORT = "`solo export RUN --format onnx --out model.onnx`"


class _Score(NamedTuple):
    title: str
    value: float
    guessing: float | None
    before: float | None = None
    key: str = ""  # for `score_text`


def next_step(run: Run) -> str:
    """It agrees with what the run's command suggests. Commands stand in backticks."""
    outcome = run.verdict.outcome
    if not run.summary:
        return "Wait for it, or if it has stopped, give its command again to resume it."
    if run.is_finetuned or run.trains_classifier:
        if outcome in ("worse", "too close to call"):
            return "Check the labels with `solo check IMAGES`, or raise `max_steps`."
        out = "masks" if run.summary.get("task") == "segmentation" else "predictions.csv"
        return f"Apply it to new images with `solo predict RUN IMAGES --out {out}`."
    if run.summary.get("weight_mix") == 0:
        return "Use the starting weights, which this run's backbone equals."
    if headlines(run.warnings):
        return "Do not use this backbone. Train again with the remedy in the warning below."
    if outcome == "worse":
        return "Do not use this backbone. Train again with a tenth of `optimizer.lr`."
    if outcome == "too close to call" and run.keys.get("backbone.weight_mix") != AUTO:
        start = "Keep the starting weights, or train" if run.keys["backbone.weights"] else "Train"
        return f"{start} four times as long, with `max_steps={4 * int(run.last('step') or 0)}`."
    if outcome == "better" and _score(run):
        return f"Use it with `solo embed RUN IMAGES --out features.npz`, or ship it with {_EXPORT}."
    return f"Compare it with another model on labelled images: {_COMPARE}."


def of_comparison(runs: list[Run], labels: list[str]) -> tuple[str, str]:
    """The answer and the next step, by the score that most of the finished runs have."""
    scores = {n: score for n, run in enumerate(runs) if run.summary and (score := _score(run))}
    if not scores:
        answer = "No finished run has a score on labelled images, so none is known to be the best."
        return answer, f"Score them with {_COMPARE}."
    [(title, _)] = Counter(score.title for score in scores.values()).most_common(1)
    first, *others = sorted(
        (n for n in scores if scores[n].title == title), key=lambda n: -scores[n].value
    )
    best = scores[first]
    value = score_text(best.key, best.value)
    sentences = [f"Only {labels[first]} was scored by {title}: {value}."]
    if others:
        sentences = [
            f"{labels[first]} has the highest {title}: {value}.",
            f"{labels[others[0]]} follows with {score_text(best.key, scores[others[0]].value)}.",
        ]
    if best.before is not None:
        sentences.append(f"Before training, {labels[first]} had {best.before:.1f}%.")
    if best.guessing is not None:
        sentences.append(f"Guessing gives {score_text(best.key, best.guessing)}.")
    if len({_validation(runs[n]) for n in (first, *others)}) > 1:
        sentences.append("The runs name different validation images, so the scores may mislead.")
    command = "`solo evaluate RUN OTHER --val IMAGES`" if runs[first].is_finetuned else _COMPARE
    return " ".join(sentences), f"{command} says whether two runs differ by more than chance."


def _score(run: Run) -> _Score | None:
    """On validation images."""
    summary = run.summary
    if run.is_finetuned:
        key = summary.get("headline", "")
        if summary.get(key) is None:
            return None
        return _Score(SCORE_TITLES[key], summary[key], summary["guessing"][key], key=key)
    for measure in run.measures:
        if measure.name.startswith("kNN"):
            return _Score(measure.name, measure.after, measure.guessing, measure.before)
    if summary.get("val_is_uneven") and (value := run.last("val_balanced_acc")) is not None:
        return _Score("linear balanced accuracy", value, summary.get("val_chance_balanced_acc"))
    if (value := run.last("val_acc1")) is not None:
        return _Score("linear accuracy", value, summary.get("val_majority_acc1"))
    return None


def _validation(run: Run) -> str:
    keys = {key: value for key, value in run.keys.items() if key.startswith("data.val_")}
    data = run.tree.get("data", {})
    return repr([keys, data.get("dataset"), data.get("val_path") or data.get("train_path")])
