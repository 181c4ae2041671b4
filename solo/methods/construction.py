"""How a method gets its Plan and its starting weights, though its constructor takes a config."""

import contextlib
import copy
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import nn

from solo.config import Config, load_config
from solo.config.convert import convert, plain
from solo.config.fields import Options
from solo.config.load import ConfigSource
from solo.config.registry import declaration
from solo.data.dataset import assumed_facts
from solo.plan import Plan, StartingWeights, resolve


@dataclass(frozen=True)
class _Supplied:
    weights: StartingWeights
    plan: Plan | None


_supplied: ContextVar[_Supplied | None] = ContextVar("supplied", default=None)


@contextlib.contextmanager
def supplying(weights: StartingWeights, plan: Plan | None = None) -> Iterator[None]:
    """The next method that is constructed in here reads no weights, and takes `plan` if given.

    They cannot be arguments, since a subclass may define `__init__(self, cfg)`.
    """
    token = _supplied.set(_Supplied(weights, plan))
    try:
        yield
    finally:
        _supplied.reset(token)


def plan_and_weights(
    method: Any, source: ConfigSource, backbone: nn.Module | None
) -> tuple[Plan, StartingWeights]:
    """What was supplied to the class `method`, or else what follows from its config."""
    supplied = _supplied.get()
    _supplied.set(None)  # not for a method that this one builds inside itself
    if supplied and supplied.plan and source == supplied.plan.cfg:
        return supplied.plan, supplied.weights
    cfg = _config_for(method, source)
    weights = supplied.weights if supplied else StartingWeights.read(cfg, method.needs, backbone)
    plan = resolve(cfg, assumed_facts(cfg), weights.backbone, method=method, backbone=backbone)
    return plan, weights


def _config_for(method: Any, source: ConfigSource) -> Config:
    """The class's own `Config`, `defaults` and `needs` hold, whether it is registered or not."""
    if not isinstance(source, Config):
        overrides = [f"method={method.method_name}"] if method.method_name else None
        return load_config(source, overrides, method=method)
    cfg = copy.deepcopy(source)
    if method.method_name != cfg.method or declaration(cfg.method) is not method:
        options = convert(_chosen_options(cfg), method.Config, "method_kwargs")
        cfg.method_kwargs = Options(plain(options))
    return cfg


def _chosen_options(cfg: Config) -> dict[str, Any]:
    """`method_kwargs`, less the defaults of the class that the config was loaded for."""
    defaults = plain(load_config({"method": cfg.method}).method_kwargs)
    return {k: v for k, v in cfg.method_kwargs.items() if k not in defaults or v != defaults[k]}
