"""Measuring features: kNN, the linear probe, signs of collapse and ranks."""

from functools import partial
from typing import TYPE_CHECKING

from solo.eval.collapse import effective_rank, embedding_std
from solo.eval.knn import knn_accuracy
from solo.eval.ranks import lidar, rankme
from solo.lazy import submodule

__all__ = ["effective_rank", "embedding_std", "knn_accuracy", "lidar", "rankme"]

if not TYPE_CHECKING:  # where it would hide a misspelt import
    __getattr__ = partial(submodule, __name__)
