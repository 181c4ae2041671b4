"""Seeding whatever random generators a user's transform may draw from."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from solo import rng

_OWN_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEPTH = 6  # of attributes, closures and containers
_LONGEST_CONTAINER = 1000  # a longer one holds data, not transforms


def generators_in(root: Any) -> list[Any]:
    """The generators that `root` keeps for itself, in an order that is the same in any process.

    albumentations' transforms count as generators, since each has its own.
    """

    def is_generator(item: Any) -> bool:
        return isinstance(item, _OWN_GENERATORS) or hasattr(type(item), "set_random_state")

    found = find_in(root, is_generator)
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def find_in(root: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects among `root` and what it refers to. They are not looked into."""
    found = []
    seen = set()
    level = [root]
    for _ in range(_DEPTH):
        deeper = []
        for item in level:
            if id(item) in seen:
                continue
            seen.add(id(item))
            if is_wanted(item):
                found.append(item)
            else:
                deeper += _parts(item)
        level = deeper
    return found


def _parts(item: Any) -> list[Any]:
    if isinstance(item, list | tuple | dict):
        members = item.values() if isinstance(item, dict) else item
        return list(members) if len(item) <= _LONGEST_CONTAINER else []
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if inspect.ismethod(item):
        return [item.__self__, item.__func__]
    if inspect.isfunction(item):
        with contextlib.suppress(ValueError):  # a closure with a variable that is not yet set
            names = inspect.getclosurevars(item)
            variables = {**names.nonlocals, **names.globals}
            return [*(variables[name] for name in sorted(variables)), *(item.__defaults__ or ())]
    if inspect.ismodule(item) or inspect.isclass(item):
        return []
    attributes = list(getattr(item, "__dict__", {}).values())
    return [*attributes, type(item).__call__] if callable(item) else attributes


@contextlib.contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Python's, numpy's and torch's generators are afterwards as they were."""
    with rng.seeded_libraries(0), rng.seeded():
        yield


def seed_all(key: int, own_generators: list[Any]) -> None:
    """Seed the three global generators, and each of a transform's own."""
    seeds = (rng.split(key, np.arange(3 + len(own_generators))) % 2**32).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])
    for generator, seed in zip(own_generators, seeds[3:], strict=True):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, random.Random | np.random.RandomState):
            generator.seed(seed)
        else:
            generator.set_random_state(np.random.default_rng(seed), random.Random(seed))
