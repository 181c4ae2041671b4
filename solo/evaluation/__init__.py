"""Comparing models on a user's task, and applying the best."""

from solo.evaluation.comparing import evaluate
from solo.evaluation.predicting import predict
from solo.evaluation.results import Evaluation

__all__ = ["Evaluation", "evaluate", "predict"]
