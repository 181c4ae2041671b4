"""Helpers that programs written for solo-learn import. `solo.moved` gives them their old places."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from solo import distributed, schedules
from solo.backbones.build import build_backbone
from solo.backbones.spec import BackboneSpec
from solo.config.auto import IMAGENET_MEAN, IMAGENET_STD, LARGE_SIDE
from solo.config.dialect import GUIDE, vit_heads
from solo.errors import SoloError
from solo.eval.knn import knn_accuracy
from solo.moved import SOLO_LEARN_BACKBONES
from solo.nn import teacher


def gather(X: Tensor, dim: int = 0) -> Tensor:
    """The tensors of all ranks, joined along `dim`, with their gradient."""
    return distributed.gather(X.transpose(0, dim)).transpose(0, dim)


def initialize_momentum_params(online_net: nn.Module, momentum_net: nn.Module) -> None:
    teacher.follow([(online_net, momentum_net.requires_grad_(False))], tau=0)


class MomentumUpdater:
    """An EMA whose momentum follows a cosine. A method of solo's uses `add_teacher` instead."""

    def __init__(self, base_tau: float = 0.996, final_tau: float = 1.0) -> None:
        if not 0 <= base_tau <= final_tau <= 1:
            raise SoloError("MomentumUpdater needs 0 <= base_tau <= final_tau <= 1.")
        self.base_tau = base_tau
        self.cur_tau = base_tau
        self.final_tau = final_tau

    def update(self, online_net: nn.Module, momentum_net: nn.Module) -> None:
        teacher.follow([(online_net, momentum_net)], self.cur_tau)

    def update_tau(self, cur_step: int, max_steps: int) -> None:
        self.cur_tau = schedules.cosine(self.base_tau, self.final_tau, cur_step, max_steps)


class WeightedKNNClassifier:
    """Collects features and labels, and gives top-1 and top-5 accuracy in percent."""

    def __init__(
        self, k: int = 20, T: float = 0.07, *_: Any, distance_fx: str = "cosine", **__: Any
    ) -> None:
        self.k = k
        self.T = T
        self.distance_fx = distance_fx
        self.reset()

    def reset(self) -> None:
        self.train_features: list[Tensor] = []
        self.train_targets: list[Tensor] = []
        self.test_features: list[Tensor] = []
        self.test_targets: list[Tensor] = []

    def update(
        self,
        train_features: Tensor | None = None,
        train_targets: Tensor | None = None,
        test_features: Tensor | None = None,
        test_targets: Tensor | None = None,
    ) -> None:
        given = (train_features, train_targets, test_features, test_targets)
        for kept, tensor in zip(self._lists(), given, strict=True):
            if tensor is not None:
                kept.append(tensor.detach())

    __call__ = update

    def _lists(self) -> list[list[Tensor]]:
        return [self.train_features, self.train_targets, self.test_features, self.test_targets]

    def compute(self) -> tuple[float, float]:
        """Over all ranks. It uses up what was added."""
        if not all(self._lists()):
            return -math.inf, -math.inf
        bank, bank_labels, queries, labels = (
            distributed.gather_uneven(torch.cat(parts)) for parts in self._lists()
        )
        self.reset()
        return knn_accuracy(bank, bank_labels, queries, labels, self.k, self.T, self.distance_fx)


def _constructor(name: str) -> Callable[..., nn.Module]:
    def build(method: str | None = None, **kwargs: Any) -> nn.Module:
        """The backbone, with fresh weights and without a classifier."""
        size = kwargs.get("img_size", LARGE_SIDE)
        kwargs = vit_heads(name, method) | kwargs
        return build_backbone(
            BackboneSpec(name, kwargs, "standard", size, 1.0, IMAGENET_MEAN, IMAGENET_STD)
        )

    return build


def __getattr__(name: str) -> Any:
    if name in SOLO_LEARN_BACKBONES:
        return _constructor(name)
    if name.startswith("__"):
        raise AttributeError(name)
    raise ImportError(f"solo has no counterpart of solo-learn's {name} here. See {GUIDE}.")
