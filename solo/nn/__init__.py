"""Layers and small parts that methods share."""

from solo.nn.batchnorm import SyncBatchNorm, sync_batchnorm
from solo.nn.heads import DINOHead, mlp
from solo.nn.precision import full_precision

__all__ = ["DINOHead", "SyncBatchNorm", "full_precision", "mlp", "sync_batchnorm"]
