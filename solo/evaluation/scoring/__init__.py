"""Scoring a predictor's answers, for a run's validation and for `solo evaluate`."""

from solo.evaluation.scoring.scorer import Scorer, scorer_for, write_findings

__all__ = ["Scorer", "scorer_for", "write_findings"]
