"""A sweep file, and the configs that it stands for."""

import itertools
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from solo.api import load_config
from solo.config import files
from solo.config.convert import convert
from solo.config.dump import digest
from solo.config.fields import AUTO, Options, Positive, PositiveInt
from solo.config.overrides import Override, parse_override
from solo.config.schema import Config
from solo.errors import ConfigError, did_you_mean, warnings_once
from solo.storage import Place
from solo.sweeps.names import folder_name

MAX_POINTS = 10_000

Values = dict[str, Any]  # dotted key -> value


@dataclass
class Distribution:
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[Positive, Positive] | None = None
    int_uniform: tuple[int, int] | None = None
    choice: list[Any] | None = None


@dataclass
class RandomSearch:
    samples: PositiveInt
    space: Options
    seed: int = 0


@dataclass
class SweepFile:
    base: str | None = None
    name: str | None = None
    overrides: Options = field(default_factory=Options)
    grid: Options = field(default_factory=Options)
    points: list[Options] = field(default_factory=list)
    random: RandomSearch | None = None
    seeds: list[int] = field(default_factory=list)
    rank_by: str = AUTO


@dataclass
class Point:
    name: str  # of its folder. It follows from its values, so other points may come and go.
    values: Values
    cfg: Config


@dataclass
class Sweep:
    name: str
    rank_by: str
    points: list[Point]


@warnings_once()
def load_sweep(source: Place, overrides: Iterable[str] | None = None) -> Sweep:
    """Read a sweep file, or a shipped one by name, and check every point's config."""
    path = files.existing(Path(source).expanduser()) or files.existing(files.RECIPES / source)
    if not path:
        near = did_you_mean(os.fspath(source), files.sweep_names())
        raise ConfigError(
            f"There is no sweep file {source}.{near} `solo list sweeps` shows the shipped ones."
        )
    try:
        content = files.read(path)
        if not isinstance(content, dict):
            raise ConfigError("it must hold keys, such as base and grid.")
        file: SweepFile = convert(content, SweepFile)
        combinations = _combinations(file)
    except ConfigError as error:
        place = files.place_of(error.key, [(path, "")]) if error.key else None
        names_file = str(error).startswith(str(path))
        raise ConfigError(str(error) if names_file else f"{place or path}: {error}") from None
    base = file.base and (files.existing(path.parent / file.base) or files.find(file.base))
    if base and Path(base).resolve() == path.resolve():  # a sweep named after its recipe
        base = files.find(files.RECIPES / str(file.base))
    typed = [parse_override(text) for text in overrides or ()]
    common = [*(Override(*item) for item in _dotted(file.overrides).items()), *typed]
    name = file.name or path.stem
    points = {}
    for values in combinations:
        clash = [override.key for override in typed if override.key in values]
        if clash:
            raise ConfigError(f"{path} sweeps {clash[0]}, so it cannot be overridden.")
        try:
            cfg = load_config(base, [*common, *(Override(*item) for item in values.items())])
        except ConfigError as error:
            raise ConfigError(f"{path}, at {describe(values)}: {error}") from None
        point = Point(folder_name(values), values, cfg)
        cfg.name = point.name
        cfg.run_dir = None
        cfg.auto_resume.enabled = True
        cfg.wandb.group = cfg.wandb.group or name
        cfg.mlflow.tags.setdefault("sweep", name)
        points[point.name] = point
    return Sweep(name, file.rank_by, list(points.values()))


def describe(values: Values) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _dotted(tree: dict[Any, Any], prefix: str = "") -> Values:
    values: Values = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            values |= _dotted(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values


def _combinations(file: SweepFile) -> list[Values]:
    """Each listed point, with each cell of the grid, each random draw and each seed."""
    axes = [file.points] if file.points else []
    for key, values in _dotted(file.grid).items():
        if not (isinstance(values, list) and values):
            raise ConfigError(f"grid.{key} must be a list of values, not {values!r}.")
        axes.append([Options({key: value}) for value in values])
    if file.seeds:
        axes.append([Options(seed=seed) for seed in file.seeds])
    if math.prod(map(len, axes)) * (file.random.samples if file.random else 1) > MAX_POINTS:
        raise ConfigError(f"it has more than {MAX_POINTS:,} points.")
    if file.random:
        axes.insert(0, [_drawn(file.random, number) for number in range(file.random.samples)])
    if not axes:
        raise ConfigError("it sweeps nothing. Give grid, points, random or seeds.")
    combinations = []
    for parts in itertools.product(*axes):
        items = [item for part in parts for item in _dotted(part).items()]
        if len(dict(items)) < len(items):
            keys = [key for key, _ in items]
            raise ConfigError(f"{max(keys, key=keys.count)} is swept in two places.")
        combinations.append(dict(items))
    return combinations


def _drawn(search: RandomSearch, number: int) -> Options:
    """A draw depends on its number and key alone, so more samples keep the earlier ones."""
    values = Options()
    for key, given in search.space.items():
        where = f"random.space.{key}"
        spec = convert({"choice": given} if isinstance(given, list) else given, Distribution, where)
        stated = [value for value in vars(spec).values() if value]
        if len(stated) != 1 or (not spec.choice and stated[0][0] > stated[0][1]):
            raise ConfigError(
                f"{where} must be a list of values, or one of uniform, log_uniform and "
                "int_uniform with [low, high]."
            )
        quantile = int(digest([search.seed, number, key])[:12], 16) / 16**12
        if spec.choice:
            values[key] = spec.choice[int(quantile * len(spec.choice))]
            continue
        low, high = stated[0]
        if spec.int_uniform:
            values[key] = low + int(quantile * (high - low + 1))
        else:
            value = (
                low + quantile * (high - low) if spec.uniform else low * (high / low) ** quantile
            )
            values[key] = min(max(float(f"{value:.4g}"), low), high)
    return values
