"""From the jackknife replicates of several models to their intervals and paired differences."""

import itertools
from collections.abc import Callable

from solo.eval.intervals import Estimate, Interval
from solo.evaluation.metrics import Metric, Scores
from solo.evaluation.results import Difference, Result, Shots

# By model and number of labels, each metric's (draws, 1 + blocks) replicates.
Replicates = dict[str, dict[Shots, Scores]]


def paired(
    replicates: Replicates,
    given: list[str],
    metrics: list[Metric],
    step: Callable[[Metric], float],
    shares: dict[Shots, float],
) -> tuple[list[Result], list[Difference], str]:
    """The scores, the differences of the `given` models from all others, and the best of those.

    Args:
        metrics: the first is the headline.
        step, shares: for each metric and each number of labels, as `Estimate.of` takes them.
    """
    headline = metrics[0]
    results = []
    for model, curve in replicates.items():
        for shots, scores in curve.items():
            intervals = {}
            for metric in metrics:
                estimate = Estimate.of(scores[metric], step(metric), shares[shots])
                interval = estimate.score_interval(metric.lowest, metric.highest)
                intervals[metric] = _scaled(interval, metric)
            results.append(Result(model, shots, intervals))
    differences = []
    for model, other in itertools.combinations(replicates, 2):
        for shots in replicates[model] if model in given else ():
            if shots in replicates[other]:
                gains = replicates[model][shots][headline] - replicates[other][shots][headline]
                interval = Estimate.of(gains, step(headline), shares[shots]).difference_interval()
                outcome = interval.outcome(headline.higher_is_better)
                differences.append(
                    Difference(model, other, shots, _scaled(interval, headline), outcome)
                )
    most = list(shares)[-1]
    best = max(given, key=lambda name: replicates[name][most][headline][:, 0].mean())
    return results, differences, best


def _scaled(interval: Interval, metric: Metric) -> Interval:
    return Interval(*(metric.scale * v for v in (interval.value, interval.low, interval.high)))
