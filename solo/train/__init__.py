"""Running an experiment: processes, Lightning's Trainer and the run folder."""

from solo.train.api import linear, pretrain
from solo.train.estimates.api import estimate
from solo.train.estimates.result import Estimate
from solo.train.verification import verify

__all__ = ["Estimate", "estimate", "linear", "pretrain", "verify"]
