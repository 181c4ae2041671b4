"""Keeping autocast away from what it would get wrong."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def widened(value: Any) -> Any:
    """A half-precision tensor as float32, and anything else as it is."""
    half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with autocast off and its tensor arguments in float32 or better."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        device = next(v.device.type for v in (*args, *kwargs.values()) if isinstance(v, Tensor))
        available = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if available else contextlib.nullcontext():
            return function(*map(widened, args), **{k: widened(v) for k, v in kwargs.items()})

    return wrapper


@contextlib.contextmanager
def no_cast_cache() -> Iterator[None]:
    """Autocast remembers a weight's cast even from a `no_grad` forward, and a later forward that
    reuses it gives the weight no gradient."""
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
