"""Which metrics rank a sweep, which way, and which of them its table and figures show."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.errors import did_you_mean, log

# Not the loss, since most swept keys change its scale, nor `effective_rank`, which follows the
# batch size.
_RANKED_BY = ("val_knn_acc1", "val_acc1", "lidar", "rankme")
_BALANCED = ("val_knn_balanced_acc", "val_balanced_acc")
_BEFORE = "initial_"  # in a summary, this starts the name of a score from before training
_LOWER_IS_BETTER = re.compile(r"loss|(?<![a-z])(err(or)?|mae|r?mse|wait|skipped)(?![a-z])", re.I)
# Counters, timings, and the accuracies of a linear evaluation's other learning rates.
_NOT_DRAWN = re.compile(
    r"step|epoch|data_wait|best_lr|val_acc1_lr_.*|(.*[_/])?(stage|seconds?|time)", re.I
)
_HEADINGS = {  # short, for the width of a page
    "initial_val_knn_acc1": "kNN before",
    "val_knn_acc1": "kNN",
    "val_acc1": "Linear",
    "initial_val_knn_balanced_acc": "Bal. kNN before",
    "val_knn_balanced_acc": "Bal. kNN",
    "val_balanced_acc": "Bal. linear",
    "lidar": "LiDAR",
    "rankme": "RankMe",
}
_TITLES = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "val_knn_acc1": "kNN accuracy (%)",
    "val_knn_balanced_acc": "Balanced kNN accuracy (%)",
    "val_acc1": "Linear accuracy (%)",
    "val_balanced_acc": "Balanced linear accuracy (%)",
    "val_map": "mAP (%)",
    "val_map50": "mAP50 (%)",
    "val_auroc": "AUROC (%)",
    "val_r2": "R²",
    "val_mae": "MAE",
    "val_miou": "mIoU (%)",
    "val_pixel_acc": "Pixel accuracy (%)",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
}
_FINETUNED = {"val_acc1": "Accuracy (%)", "val_balanced_acc": "Balanced accuracy (%)"}


def own_scores(summaries: Iterable[dict[str, Any]]) -> list[str]:
    """Those of the runs of `solo finetune`, a headline first. Such runs are ranked by it."""
    return list(dict.fromkeys(name for each in summaries for name in each.get("guessing", ())))


def ranking(asked: str, measured: Collection[str], own: Sequence[str] = ()) -> str | None:
    """The metric that orders the finished runs, which have `measured` these. None if none does."""
    if measured and asked != AUTO and asked not in measured:
        log.warning("rank_by: no run has %s.%s", asked, did_you_mean(asked, measured))
    metric = next((name for name in (asked, *own[:1], *_RANKED_BY) if name in measured), None)
    if measured and not metric:
        log.warning(
            "The order of the runs means nothing, since none has %s. Give labelled images in "
            "data.val_path, train with rank_eval.enabled=true, or set rank_by.",
            " or ".join(_RANKED_BY),
        )
    return metric


def caution(metric: str | None, configs: list[Config]) -> str:
    """A sentence, if `metric` cannot compare runs with these configs."""
    heads = {
        (cfg.method, str(cfg.method_kwargs.get("proj_output_dim")))
        for cfg in configs
        if cfg.rank_eval.features == "projector"
    }
    if metric not in ("lidar", "rankme") or len(heads) < 2:
        return ""
    return (
        f"{metric} compares only runs of one method and head width. For these, train with "
        "rank_eval.features=backbone, or with labelled images in data.val_path."
    )


def lower_is_better(metric: str) -> bool:
    return bool(_LOWER_IS_BETTER.search(metric))


def order(metric: str | None, value: float | None) -> tuple[bool, float]:
    """A key that sorts the best first, and what was not measured last."""
    if metric is None or value is None:
        return True, 0
    return False, value if lower_is_better(metric) else -value


def tabulated(
    metric: str | None, measured: Collection[str], is_uneven: bool, own: Sequence[str] = ()
) -> list[str]:
    """The table's columns, each after its score before training, where the runs have one.

    `is_uneven` is for classes of very different sizes.
    """
    names = [metric, *own, *_RANKED_BY[:2], *_BALANCED * is_uneven, *_RANKED_BY[2:], "train_loss"]
    paired = [each for name in names if name in measured for each in (f"{_BEFORE}{name}", name)]
    return [name for name in dict.fromkeys(paired) if name and name in measured]


def has_a_best(name: str, metric: str | None) -> bool:
    """Whether a table that is ranked by `metric` marks the best value in the column `name`."""
    return name == metric or not (name == "train_loss" or name.startswith(_BEFORE))


def for_paper(metric: str | None, names: list[str], own: Sequence[str] = ()) -> dict[str, str]:
    """Those of the table's columns that fit on a page, with their headings."""
    if own:
        return {name: title(name, own) for name in names if name == metric or name in own}
    accuracies = [name for name in names if name in (*_RANKED_BY[:2], *_BALANCED)]
    kept = accuracies or [name for name in names if name in _RANKED_BY] or names
    before = [name for name in names if name.startswith(_BEFORE)]
    shown = {metric, *before[:1], *kept}
    return {name: _HEADINGS.get(name, name) for name in names if name in shown}


def is_drawn(metric: str) -> bool:
    return not _NOT_DRAWN.fullmatch(metric)


def title(metric: str, own: Sequence[str] = ()) -> str:
    return (_TITLES | _FINETUNED if own else _TITLES).get(metric, metric)
