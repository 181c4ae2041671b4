"""Whether a stored run is the one that a command asks for."""

from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from solo import storage
from solo.backbones.spec import OwnSpec, is_own
from solo.config.convert import convert, leaves, plain
from solo.config.fields import AUTO
from solo.config.schema import FINETUNE, Config
from solo.errors import ConfigError
from solo.plan import Plan
from solo.run_files import LAST, earlier_summary, is_finished, read_summary
from solo.runs import own_weights, upgrade
from solo.runs.experiment import (
    LOCATIONS,
    Differences,
    decides_result,
    experiment,
    nested,
    same_value,
    stored_experiment,
)
from solo.runs.manifest import TRAIN, VALIDATION, VALIDATION_TARGETS, Manifest

_MEASURED = ("data.mean.", "data.std.", "data.num_classes")
_NETWORK = ("backbone.name", "backbone.kwargs.")
_LENGTH = ("max_steps", "max_epochs")


@dataclass(frozen=True)
class Comparison:
    conflicts: Differences  # what makes the stored run another experiment
    kept: Differences  # defaults that have changed since, in which the run keeps its own values
    changed_inputs: list[str]  # keys that name the same place, which now holds something else
    changed_code: list[str]  # files in `imports`

    @property
    def same_run(self) -> bool:
        return not self.conflicts and not self.changed_inputs


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    manifest: Manifest
    comparison: Comparison  # with the command that is running
    lengthened_from: int | None = None  # the step at which it finished, if more are asked for
    drawn_anew: bool = False  # `backbone=` differs from the run's, but only in its random draws

    @property
    def stopped(self) -> bool:
        """Whether it has made progress, and has more to do."""
        return storage.exists(self.folder / LAST) and not is_finished(self.folder)


def stored_run(folder: Path, saved: Manifest, plan: Plan, wanted: Manifest) -> StoredRun:
    """The run in `folder`, whose manifest is `saved`, beside the command of `plan` and `wanted`."""
    return _with_own_weights(_compared(folder, saved, plan, wanted), plan, wanted)


def _compared(folder: Path, saved: Manifest, plan: Plan, wanted: Manifest) -> StoredRun:
    last_step = int(read_summary(folder).get("step", 0)) if plan.cfg.run_dir else 0
    longer = _with_length_of(saved, wanted)
    asks_for_more = last_step and plan.length.total_steps > last_step
    # A stop may have cut the reopening short, after it had stored the new length.
    is_half_reopened = storage.exists(earlier_summary(folder, last_step))
    is_longer = longer.experiment != saved.experiment or is_half_reopened
    if asks_for_more and is_longer and storage.exists(folder / LAST):
        comparison = compare(longer, wanted, plan)
        if comparison.same_run:
            return StoredRun(folder, longer, comparison, last_step)
        return StoredRun(folder, saved, comparison)  # so that the length is not blamed
    return StoredRun(folder, saved, compare(saved, wanted, plan))


def _with_own_weights(run: StoredRun, plan: Plan, wanted: Manifest) -> StoredRun:
    """`run`, as another experiment if it began with other weights in `backbone=`."""
    there, now = run.manifest.own_weights, wanted.own_weights
    if not (there and now and run.comparison.same_run) or there == now:
        return run
    if storage.is_folder(run.folder / "backbone") and own_weights.are_result_of(plan, run.folder):
        return run
    goes_on = run.lengthened_from or not is_finished(run.folder)
    if goes_on and there[own_weights.LEARNED] == now[own_weights.LEARNED]:
        return replace(run, drawn_anew=True)
    conflicts = {
        "backbone=": (f"weights {there[own_weights.ALL]}", f"weights {now[own_weights.ALL]}")
    }
    return StoredRun(run.folder, run.manifest, replace(run.comparison, conflicts=conflicts))


def check_same(stored: StoredRun, start_anew: str) -> None:
    """Raise unless the command may continue `stored`. `start_anew` says how to leave it alone."""
    folder = stored.folder
    comparison = stored.comparison
    if comparison.conflicts:
        raise ConfigError(
            f"{folder} holds a different experiment:{listed(comparison.conflicts)}\n"
            f"To continue it, give the values that it has. {start_anew}"
        )
    if comparison.changed_inputs:
        state = "a stopped run" if stored.stopped else "a run"
        raise ConfigError(
            f"{folder} holds {state} of this config, but what {comparison.changed_inputs[0]} "
            "points to has changed since it began, so this is a different experiment. To continue "
            f"that run, put the files back as they were. {upgrade.advice(stored.manifest)}"
            f"{start_anew}"
        )
    if comparison.changed_code and is_finished(folder) and not stored.lengthened_from:
        raise ConfigError(f"{code_changed(stored)} {start_anew}")


def check_scores_hold(finished: StoredRun, wanted: Manifest) -> None:
    """Raise if the run's scores are not those that the command asks for."""
    if change := changed_validation(finished.manifest, wanted, finished.comparison.kept):
        raise ConfigError(
            f"{finished.folder} holds a finished run of this config, but {change} have changed "
            "since, so its scores are out of date. `solo evaluate` scores it again. "
            "To train again, set another run_dir."
        )


def code_changed(stored: StoredRun) -> str:
    names = ", ".join(stored.comparison.changed_code)
    return f"The code in {names} has changed since the run in {stored.folder} finished."


def compare(saved: Manifest, wanted: Manifest, plan: Plan) -> Comparison:
    """`wanted` is the manifest of `plan`."""
    saved = upgrade.completed(saved, wanted, plan.cfg.run_dir)
    differing = differences(saved.experiment, plan.cfg)
    kept = {key: differing[key] for key in _defaults_among(differing, saved, wanted, plan)}
    conflicts = {key: values for key, values in differing.items() if key not in kept}
    fits = (saved.experiment["data.fit"], plan.cfg.data.fit)
    fit_decides_views = plan.cfg.precompute or plan.cfg.method == FINETUNE
    if fits[0] != fits[1] and fit_decides_views and plan.asked.data.fit != AUTO:
        conflicts["data.fit"] = fits
    elif fits[0] != fits[1] and _keeps_stored_fit(plan.cfg):
        kept["data.fit"] = fits
    changed_inputs = []
    for key in LOCATIONS:
        if key == VALIDATION and plan.cfg.scheduler.name != "reduce":  # it steers nothing
            continue
        there = saved.values_under(key)
        now = wanted.values_under(key)
        if _same_input(key, saved, wanted):
            continue
        if there == now and any(now):
            changed_inputs.append(key)
        elif there == now:
            conflicts[key] = ("one data set", "another")
        else:
            conflicts[key] = (", ".join(map(str, there)), ", ".join(map(str, now)))
    if TRAIN not in (*conflicts, *changed_inputs):
        in_place = saved.values_under(TRAIN) == wanted.values_under(TRAIN)
        for key in _changed_annotations(saved, wanted):
            if in_place:
                changed_inputs.append(key)
            else:
                conflicts.setdefault(key, ("those of one data set", "another's"))
    changed_code = [name for name, old in saved.code.items() if wanted.code.get(name, old) != old]
    return Comparison(conflicts, kept, changed_inputs, changed_code)


def differences(saved: dict[str, Any], cfg: Config) -> Differences:
    """Key -> (saved, now), wherever `cfg` would train other weights than the stored experiment."""
    saved = upgrade.with_newer_keys(saved, cfg)
    now = experiment(cfg)
    shown = stored_experiment(cfg)
    return {
        key: (saved.get(key), shown.get(key))
        for key in sorted(saved.keys() | now.keys())
        if decides_result(key) and not same_value(saved.get(key), now.get(key))
    }


def with_stored_settings(cfg: Config, saved: dict[str, Any]) -> Config:
    """A copy of the resolved `cfg` that trains as the stored experiment `saved` does.

    It also takes a `data.fit` that `cfg` does not state. Paths, names and the launch stay.
    """
    now = dict(leaves(plain(cfg)))
    values = {key: value for key, value in now.items() if not decides_result(key)}
    saved = upgrade.with_newer_keys(saved, cfg)
    for key, value in saved.items():
        if decides_result(key):
            values[key] = now.get(key) if same_value(value, now.get(key)) else value
    if _keeps_stored_fit(cfg):
        values["data.fit"] = saved["data.fit"]
    # Dotted keys cannot hold all that a callback's arguments may, such as an empty list.
    restored: Config = convert(nested(values) | {"callbacks": plain(cfg.callbacks)}, Config)
    restored._templates = dict(cfg._templates)
    restored._command = cfg._command
    restored._method_class = cfg._method_class
    restored._task_class = cfg._task_class
    return restored


def changed_validation(saved: Manifest, wanted: Manifest, kept: Container[str] = ()) -> str | None:
    """What makes the validation metrics of the two incomparable, if anything.

    For the keys in `kept`, the run goes on with the values of `saved`.
    """
    saved = upgrade.completed(saved, wanted)
    if not saved.has_images_of(wanted, VALIDATION):
        return "the validation images"
    if saved.inputs.get(VALIDATION_TARGETS) != wanted.inputs.get(VALIDATION_TARGETS):
        return "the validation images' targets"
    knn_keys = [key for key in saved.experiment if key.startswith("knn_eval.")]
    if any(saved.experiment[key] != wanted.experiment.get(key) for key in knn_keys):
        return "the knn_eval settings"
    for key in ("data.fit", "limit_val_batches"):
        if key not in kept and saved.experiment.get(key) != wanted.experiment.get(key):
            return f"the validation's settings ({key})"
    return None


def _keeps_stored_fit(cfg: Config) -> bool:
    """A run goes on with its own `data.fit`, unless the command states one."""
    return cfg._command is not None and cfg._command.keys.get("data.fit", AUTO) == AUTO


def _changed_annotations(saved: Manifest, wanted: Manifest) -> list[str]:
    """The keys of the groups, masks, extra columns and sources that differ."""
    there, now = saved.annotations or {}, wanted.annotations or {}
    if "data.extra_columns" not in there:  # a Dataset's other keys were not always read
        now = {key: value for key, value in now.items() if key != "data.extra_columns"}
    return sorted(key for key in there.keys() | now.keys() if there.get(key) != now.get(key))


def _with_length_of(saved: Manifest, wanted: Manifest) -> Manifest:
    """`saved`, as if its command had stated the length that `wanted` has."""

    def changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in old.items() if key not in _LENGTH}
        return kept | {key: new[key] for key in _LENGTH if key in new}

    assert wanted.asked is not None
    asked = saved.asked
    if asked is not None:
        asked = asked | {"keys": changed(asked["keys"], wanted.asked["keys"])}
    return replace(saved, experiment=changed(saved.experiment, wanted.experiment), asked=asked)


def _same_input(key: str, saved: Manifest, wanted: Manifest) -> bool:
    if key in (TRAIN, VALIDATION):
        return saved.has_images_of(wanted, key)
    if key in saved.inputs or key in wanted.inputs:
        return saved.inputs.get(key) == wanted.inputs.get(key)
    return saved.values_under(key) == wanted.values_under(key)


def _defaults_among(
    differing: Differences, saved: Manifest, wanted: Manifest, plan: Plan
) -> list[str]:
    """The keys that differ although neither this command nor the stored run's stated them."""
    assert wanted.asked is not None
    stated = {key for key, value in wanted.asked["keys"].items() if value != AUTO}
    if plan.asked.optimizer.batch_size:  # the global batch then follows from the layout
        stated.add("optimizer.global_batch_size")
    unstated = [key for key in differing if key not in stated and key != "method"]
    unstated = [key for key in unstated if not key.endswith(".transform")]  # given in Python
    if isinstance(plan.spec, OwnSpec) or is_own(saved.experiment["backbone.name"]):
        unstated = [key for key in unstated if not key.startswith(_NETWORK)]
    if not plan.cfg.data.train_path:  # a caller's own Dataset is known by what was measured
        unstated = [key for key in unstated if not key.startswith(_MEASURED)]
    if saved.asked == wanted.asked:
        return unstated

    by_machine = [key for key in saved.machine_chosen if key in wanted.machine_chosen]
    explained = [key for key in unstated if key in by_machine]
    explained += [k for k in unstated if upgrade.has_a_new_default(k) and k not in saved.experiment]
    measured = [key for key in unstated if key.startswith(_MEASURED) and None not in differing[key]]
    if saved.asked is None:
        return explained + upgrade.defaults_of_version_1(unstated, measured, differing, plan)
    return explained + [key for key in measured if key not in saved.asked["keys"]]


def listed(found: Differences, there: str = "there") -> str:
    return "".join(f"\n  {key}: {old!r} {there}, {new!r} now" for key, (old, new) in found.items())
