"""Layers and small parts that methods share."""

from functools import partial
from typing import TYPE_CHECKING

from solo.lazy import submodule
from solo.nn.batchnorm import SyncBatchNorm, sync_batchnorm
from solo.nn.clustering import sinkhorn
from solo.nn.heads import DINOHead, Prototypes, mlp
from solo.nn.precision import full_precision
from solo.nn.queue import Queue
from solo.nn.views import per_view
from solo.nn.whitening import IterNorm, whiten

__all__ = [
    "DINOHead",
    "IterNorm",
    "Prototypes",
    "Queue",
    "SyncBatchNorm",
    "full_precision",
    "mlp",
    "per_view",
    "sinkhorn",
    "sync_batchnorm",
    "whiten",
]

if not TYPE_CHECKING:  # where it would hide a misspelt import
    __getattr__ = partial(submodule, __name__)
