"""The optimizers that timm names, besides those that solo has itself."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from timm.optim import (
    Lookahead,
    create_optimizer_v2,
    get_optimizer_class,
    get_optimizer_info,
    list_optimizers,
)

from solo.config.blocks.optimizer import OPTIMIZER_OPTIONS
from solo.errors import ConfigError, did_you_mean

_LOOKAHEAD = "lookahead_"
_SET_BY_SOLO = ("params", "lr", "weight_decay")


def check_choice(name: str, options: Mapping[str, Any]) -> None:
    """Raise a ConfigError unless this optimizer can be built with these `optimizer.kwargs`."""
    plain_name = name.removeprefix(_LOOKAHEAD)
    names = [str(known) for known in list_optimizers()]
    if plain_name not in names:
        raise ConfigError(
            f"optimizer.name must be {', '.join(OPTIMIZER_OPTIONS)} or a name from "
            f"timm.optim.list_optimizers(), not {name[:80]!r}.{did_you_mean(name, names)}",
            "optimizer.name",
        )
    if get_optimizer_info(plain_name).second_order:
        raise ConfigError(
            f"optimizer.name: {name} needs second derivatives, which solo does not compute. Choose "
            "another optimizer.",
            "optimizer.name",
        )
    try:
        arguments = _arguments(plain_name)
    except (AssertionError, ImportError) as error:  # those of APEX and bitsandbytes
        raise ConfigError(f"optimizer.name: {name}: {error}.", "optimizer.name") from error
    for key, value in options.items():
        _check_option(name, key, value, arguments)
    try:
        build(name, [{"params": [torch.zeros(2, 2, requires_grad=True)]}], 1e-3, options)
    except (AssertionError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"optimizer.kwargs: {name} does not take {dict(options)}: {error}", "optimizer.kwargs"
        ) from error


def build(
    name: str, groups: list[dict[str, Any]], lr: float, options: Mapping[str, Any]
) -> torch.optim.Optimizer:
    plain_name = name.removeprefix(_LOOKAHEAD)
    given: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in options.items()
    }
    if "deterministic" in _arguments(plain_name):  # or each rank would draw its own numbers
        given.setdefault("deterministic", True)
    optimizer = create_optimizer_v2(groups, plain_name, lr=lr, **given)
    if name != plain_name:
        _add_lookahead(optimizer)
    return optimizer


def _add_lookahead(optimizer: torch.optim.Optimizer) -> None:
    """As a hook, since timm's wrapper takes none of the hooks that the trainer needs."""
    wrapper = Lookahead(optimizer)

    def synchronise(*_: Any) -> None:
        for group in optimizer.param_groups:
            group["lookahead_step"] += 1
            if group["lookahead_step"] % group["lookahead_k"] == 0:
                wrapper.update_slow(group)

    optimizer.register_step_post_hook(synchronise)


def _arguments(name: str) -> dict[str, Any]:
    """The optimizer's own options, with their defaults."""
    parameters = inspect.signature(get_optimizer_class(name, bind_defaults=False)).parameters
    return {key: found.default for key, found in parameters.items() if key not in _SET_BY_SOLO}


def _check_option(name: str, key: str, value: Any, arguments: dict[str, Any]) -> None:
    path = f"optimizer.kwargs.{key}"
    if key in _SET_BY_SOLO[1:]:
        raise ConfigError(f"{path} follows a schedule: set optimizer.{key} instead.", path)
    if key not in arguments:
        raise ConfigError(
            f"{path} is not an option of {name}, which takes {', '.join(arguments)}."
            f"{did_you_mean(str(key), arguments)}",
            path,
        )
    default = arguments[key]
    if isinstance(default, tuple):
        fits = isinstance(value, list) and len(value) == len(default)
    elif isinstance(default, bool):
        fits = isinstance(value, bool)
    elif isinstance(default, int | float):
        fits = isinstance(value, int | float) and abs(value) < float("inf")
    else:
        fits = True
    if not fits:
        example = list(default) if isinstance(default, tuple) else default
        raise ConfigError(f"{path} must be a value like {example}, not {value!r}.", path)
