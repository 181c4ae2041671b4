"""Scoring a predictor's answers, for a run's validation and for `solo evaluate`."""

from solo.evaluation.scoring.scorer import Scorer, write_findings

__all__ = ["Scorer", "write_findings"]
