"""Running an experiment: processes, Lightning's Trainer and the run folder."""

from solo.train.api import linear, pretrain
from solo.train.verification import verify

__all__ = ["linear", "pretrain", "verify"]
