"""Faults at chosen steps, for runs in other processes. SOLO_FAULT is `WHAT:STEP:RANK`."""

import os
import signal
import threading

import torch

from solo import distributed
from solo.methods import METHODS, BaseMethod, Needs, Output, SimCLR, register
from solo.nn import mlp


def _due(what, step):
    return os.environ.get("SOLO_FAULT") == f"{what}:{step}:{distributed.rank()}"


def _wait_for_the_last_save():
    for thread in threading.enumerate():
        if thread.name == "checkpoint writer":
            thread.join()


@register("faulty")
class Faulty(METHODS["byol"]):
    def compute_loss(self, batch):
        output, step = super().compute_loss(batch), self.step + 1
        if _due("nan", step):
            output.loss = output.loss * torch.nan
        if _due("nan-gradient", step):
            output.loss = output.loss + (output.loss * 0).sqrt()
        if _due("die", step):
            _wait_for_the_last_save()
            os.kill(os.getpid(), signal.SIGKILL)
        if _due("raise", step):
            raise ZeroDivisionError("a bug in the method")
        return output

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        if _due("die-saving", self.step):
            checkpoint["last"] = _DiesWhenSaved()


class _DiesWhenSaved:
    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


@register("forgetful")
class Forgetful(BaseMethod):
    """Takes its negatives from its own rank only."""

    Config = SimCLR.Config
    needs = Needs(views=2)

    def build(self, cfg):
        self.projector = mlp(self.features_dim, 16, 16)

    def compute_loss(self, batch):
        feats = self.encode(batch.views)
        a, b = map(self.projector, feats)
        return Output(torch.nn.functional.cross_entropy(a @ b.T, torch.arange(len(a))), feats)


@register("collapsing")
class Collapsing(BaseMethod):
    def compute_loss(self, batch):
        feats = self.encode(batch.views)
        return Output((feats[0] - 5).square().mean(), feats)
