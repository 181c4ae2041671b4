"""Finding a command's run folder, and holding it against other runs."""

import contextlib
import fnmatch
import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from solo import run_files, storage
from solo.config.dump import digest
from solo.config.schema import Config
from solo.data import provenance
from solo.errors import ConfigError, DataError, SoloError, log
from solo.plan import Plan
from solo.run_files import CONFIG, LAST, MANIFEST, METRICS, REPORT, SUMMARY, VIEW_CACHE, is_finished
from solo.runs.experiment import FORK
from solo.runs.identity import StoredRun, changed_validation, check_same, code_changed, stored_run
from solo.runs.manifest import Manifest, place_of_runs, read_manifest, stored_manifests
from solo.terminal import say

# All that a run may write in its folder, apart from the manifest and the loggers' own folders.
_OURS = (
    *(CONFIG, METRICS, SUMMARY, REPORT, "per_class.csv", "skipped_images.csv", "backbone"),
    *(provenance.FILE, VIEW_CACHE, run_files.PREDICTOR, run_files.HEAD),
    *(run_files.PREVIOUS, run_files.SHARDS),
    *(LAST, "step-*.ckpt", "summary-step-*.json", "report-step-*.html"),
)
_START_ANEW = "To start a new run beside it, add auto_resume.enabled=false."


class InUse(SoloError):
    """Another process holds a folder's lock."""


def check_bucket(cfg: Config) -> None:
    """A wrong URL or missing rights, found before minutes go into listing the images."""
    key, home = place_of_runs(cfg)
    if storage.is_url(home):
        storage.make_writable_folder(home, key)
        with first_writes(cfg):
            storage.list_folder(home / ".lock", or_empty=True)


@contextlib.contextmanager
def claim(plan: Plan, wanted: Manifest) -> Iterator[tuple[Path, StoredRun | None]]:
    """The folder for this run, and the run that it holds already, if any.

    No other run can claim the folder until this one ends.
    """
    with contextlib.ExitStack() as stack:
        with first_writes(plan.cfg):
            folder = _hold_folder(plan, wanted, stack)
        saved = read_manifest(folder)
        stored = stored_run(folder, saved, plan, wanted) if saved else None
        taken = _taken_names(folder)
        if stored:
            check_same(stored, _START_ANEW)
        elif taken:
            raise ConfigError(
                f"{folder} is not a run folder, and a run would overwrite its {taken[0]}. "
                "Choose another run_dir."
            )
        yield folder, stored


def _taken_names(folder: Path) -> list[str]:
    folders, files = storage.list_folder(folder, or_empty=True)
    return [name for ours in _OURS for name in sorted(fnmatch.filter(folders + files, ours))]


def first_writes(cfg: Config) -> contextlib.AbstractContextManager[None]:
    """In here, a run folder that cannot be written is a fault of the config."""
    key, home = place_of_runs(cfg)
    return storage.first_writes(home, key)


def find_stored_run(plan: Plan, wanted: Manifest) -> StoredRun | None:
    """A run that the command would continue, or report as finished. It claims nothing."""
    name = wanted.experiment["name"]
    for run in _readable_runs(plan, wanted):
        own = plan.cfg.run_dir or run.manifest.experiment.get("name") == name
        if run.comparison.same_run and own and _has_what_is_asked(run, wanted):
            return run
    return None


def _hold_folder(plan: Plan, wanted: Manifest, stack: contextlib.ExitStack) -> Path:
    cfg = plan.cfg
    key, home = place_of_runs(cfg)

    def hold(folder: Path) -> Path:
        storage.make_writable_folder(folder, key)
        refusal = InUse(
            f"{folder} is in use by another run that is still going. Wait for it to end, or set "
            "another run_dir."
        )
        stack.enter_context(storage.lock(folder / ".lock", refusal))
        return folder

    if cfg.run_dir:
        free = not storage.exists(home / MANIFEST) and not _taken_names(home)
        return hold(home if cfg.auto_resume.enabled or free else _new_sibling(home))

    runs = _readable_runs(plan, wanted)
    own = [run for run in runs if run.manifest.experiment.get("name") == wanted.experiment["name"]]
    for run in own:
        if run.comparison.same_run and _has_what_is_asked(run, wanted):
            return hold(run.folder)
    for run in runs:  # started under another name
        if run.comparison.same_run and run.stopped:
            storage.make_writable_folder(run.folder, key)
            with contextlib.suppress(InUse):  # unless it is still going
                return hold(run.folder)
    for run in runs:
        inputs_changed = run.comparison.changed_inputs and not run.comparison.conflicts
        if inputs_changed and (run.stopped or (run in own and is_finished(run.folder))):
            check_same(run, _START_ANEW)
    _mention_near_misses(own, wanted)

    prefix = re.sub(r"[^\w.-]+", "-", str(cfg.name)).strip("-.")[:60] or cfg.method
    folder = home / f"{prefix}-{digest([wanted.experiment, wanted.inputs, wanted.code])[:8]}"
    # Two equal commands that start at once pick the same folder, and the lock refuses one.
    if cfg.auto_resume.enabled and not storage.exists(folder / MANIFEST):
        return hold(folder)
    return hold(_new_sibling(folder))


def _readable_runs(plan: Plan, wanted: Manifest) -> list[StoredRun]:
    runs = []
    for folder, saved in stored_manifests(plan.cfg):
        with contextlib.suppress(DataError):  # not this command's concern
            runs.append(stored_run(folder, saved, plan, wanted))
    return sorted(runs, key=lambda run: run.drawn_anew)


def _has_what_is_asked(run: StoredRun, wanted: Manifest) -> bool:
    """A finished run cannot take up other code, or another validation, as an unfinished one can."""
    if not is_finished(run.folder):
        return True
    comparison = run.comparison
    return not (
        comparison.changed_code or changed_validation(run.manifest, wanted, comparison.kept)
    )


def _mention_near_misses(runs: list[StoredRun], wanted: Manifest) -> None:
    """Before a new run starts, name the stored ones that the user may have meant."""
    assert wanted.asked is not None
    for run in runs:
        conflicts = run.comparison.conflicts
        if run.comparison.same_run and run.comparison.changed_code:
            log.warning("%s A new run starts.", code_changed(run))
        elif run.stopped and conflicts and not conflicts.keys() & {*wanted.asked["keys"], FORK}:
            say(
                f"A new run starts. {shlex.quote(str(run.folder))} holds a stopped one that "
                f"differs in {', '.join(list(conflicts)[:3])}."
            )


def _new_sibling(first: Path) -> Path:
    numbered = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    return next(f for f in itertools.chain([first], numbered) if storage.make_folder(f))
