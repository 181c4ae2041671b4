"""Measuring features: kNN, the linear probe and signs of collapse."""

from solo.eval.collapse import effective_rank, embedding_std
from solo.eval.knn import knn_accuracy

__all__ = ["effective_rank", "embedding_std", "knn_accuracy"]
