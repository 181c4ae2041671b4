"""Running a sweep's points, each in a process of its own."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solo import outputs, signals, storage
from solo.config.dump import to_yaml
from solo.config.fields import AUTO
from solo.config.tasks import task_name
from solo.errors import ConfigError, Interrupted
from solo.machine import usable_cores, usable_gpus
from solo.run_files import LAST, absolute_path, is_finished
from solo.storage import Place
from solo.sweeps import results
from solo.sweeps.definition import Point, Sweep, describe, load_sweep
from solo.sweeps.names import former_folder_name
from solo.sweeps.results import point_file
from solo.terminal import say

# A task is requeued only if it has saved a new checkpoint, or it would be for ever.
_WAIT_AND_REQUEUE = (
    "run=$!",
    "trap 'warned=1; kill -USR1 $run' USR1",
    'rm -f "$error"',
    'before=$(stat -c "%i %y" "$checkpoint" 2>/dev/null)',
    "wait $run; status=$?",
    'if [ -n "$warned" ]; then',
    "  wait $run; status=$?",
    '  after=$(stat -c "%i %y" "$checkpoint" 2>/dev/null)',
    '  [ $status = 143 ] && [ "$after" != "$before" ] && scontrol requeue "$SLURM_JOB_ID"',
    "fi",
    "case $status in",
    "  0|130|143) ;;",
    '  *) echo "It ended with status $status. See SLURM job $SLURM_JOB_ID." >"$error" ;;',
    "esac",
    "exit $status",
)


@dataclass
class Outcome:
    """True if every point has finished. `rows` are those of results.csv, the best first."""

    folder: Path
    rows: list[dict[str, Any]]
    table: str

    def __bool__(self) -> bool:
        return all(row["status"] == results.FINISHED for row in self.rows)


def sweep(
    file: Place,
    out: Place | None = None,
    overrides: Iterable[str] | None = None,
    jobs: int = 1,
    run: bool = True,
) -> Outcome:
    """Train the unfinished runs of a sweep file, each in a process, and rank the results.

    Args:
        file: a sweep file, or the name of a shipped one.
        out: the folder for the runs, results.csv, the tables, the curves and report.html. By
            default it is `sweep-NAME` in `checkpoint.dir`.
        overrides: `KEY=VALUE` strings that apply to every run.
        jobs: how many runs train at a time. They share out the GPUs, or else the cores.
        run: with False, only collect what the runs have produced so far.

    Returns:
        An `Outcome` with the `folder`, the `rows` of results.csv and the ranked `table`. It is true
        if every run has finished.

    Example:
        outcome = solo.sweep("sweep.yaml", "results", ["max_steps=100"], jobs=2)
        best_run = outcome.rows[0]["run_dir"]
    """
    plan = load_sweep(file, overrides)
    folder = _folder(plan, out)
    _keep_stored_names(plan, folder)
    stopped = 0
    if run:
        slots = _slots(plan.points, jobs)
        with signals.listening():
            _run(_prepared(plan, folder, here=True), folder, slots)
            stopped = signals.received()
    elif not storage.is_folder(folder):
        raise ConfigError(f"--out: there is no sweep in {folder} to collect.")
    outcome = Outcome(folder, *results.write(plan, folder))
    if stopped:
        raise Interrupted(stopped, "The same command runs what is unfinished.")
    return outcome


def slurm_array(
    file: Place, out: Place | None = None, overrides: Iterable[str] | None = None
) -> Path:
    """Write a SLURM script with one task for each point. Finished points return at once."""
    plan = load_sweep(file, overrides)
    folder = _folder(plan, out)
    if storage.is_url(folder):
        raise ConfigError("--slurm writes a script for sbatch, so --out must be a local folder.")
    _keep_stored_names(plan, folder)
    _prepared(plan, folder, here=False)
    # sbatch reads its own lines without a shell, so no text of the user's goes into them.
    lines = ["#!/bin/bash", f"#SBATCH --array=0-{len(plan.points) - 1}"]
    lines += ["#SBATCH --requeue", "#SBATCH --signal=B:USR1@120", "#SBATCH --open-mode=append"]
    lines += [f"cd {shlex.quote(os.getcwd())} || exit", 'case "$SLURM_ARRAY_TASK_ID" in']
    for number, point in enumerate(plan.points):
        checkpoint = shlex.quote(str(folder / point.name / LAST))
        error = shlex.quote(str(point_file(folder, point.name, "error")))
        lines.append(f"  {number}) checkpoint={checkpoint}; error={error}")
        lines.append(f"     {shlex.join(_command(point, folder))} & ;;")
    lines += ["esac", *_WAIT_AND_REQUEUE]
    with outputs.file(folder / "sweep.sbatch", results.COMMAND) as output:
        storage.write_text(output.draft, "\n".join(lines) + "\n")
    return output.path


def _folder(plan: Sweep, out: Place | None) -> Path:
    default = storage.as_path(plan.points[0].cfg.checkpoint.dir) / f"sweep-{Path(plan.name).name}"
    folder = absolute_path(storage.output_path(out or default, "--out"))
    if storage.is_url(folder):  # before the points' images are listed
        storage.make_writable_folder(folder, "--out")
    results.check_folder(folder)
    return folder


def _keep_stored_names(plan: Sweep, folder: Path) -> None:
    """A point that `folder` already has under its former name goes on under that name."""
    for point in plan.points:
        former = former_folder_name(point.values)
        places = folder / former, point_file(folder, former, "yaml")
        if former != point.name and any(map(storage.exists, places)):
            point.name = point.cfg.name = former


def _prepared(plan: Sweep, folder: Path, here: bool) -> list[Point]:
    """Check all points and write their configs. Returns those that are unfinished."""
    from solo.sweeps.preflight import check_points

    check_points(plan.points, folder, here)
    configs = {f"{point.name}.yaml": to_yaml(point.cfg) for point in plan.points}
    points = folder / "points"  # it is ours even without a record: `check_points` has written there
    with outputs.folder(
        points, results.COMMAND, adding=configs, unrecorded=storage.is_folder
    ) as output:
        for name, text in configs.items():
            storage.write_text(output.draft / name, text)
    return [point for point in plan.points if not is_finished(folder / point.name)]


def _command(point: Point, folder: Path) -> list[str]:
    command = task_name(point.cfg.method)
    config = str(point_file(folder, point.name, "yaml"))
    run_dir = folder / point.name
    return [sys.executable, "-m", "solo", command, "--config", config, f"run_dir={run_dir}"]


def _slots(points: list[Point], jobs: int) -> list[dict[str, str]]:
    """For each job, the environment that confines it to its share of the machine."""
    if jobs < 1:
        raise ConfigError(f"--jobs must be at least 1, not {jobs}.")
    if jobs == 1:
        return [{}]
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // jobs))}
    on_gpu = [point for point in points if point.cfg.accelerator != "cpu"]
    if not (count := usable_gpus() if on_gpu else 0):
        return [threads] * jobs
    share = count // jobs
    for point in on_gpu:
        asked = 1 if point.cfg.devices == AUTO else point.cfg.devices
        if (max(asked) + 1 if isinstance(asked, list) else int(asked)) > share:
            raise ConfigError(
                f"--jobs {jobs} leaves {share} of {count} GPUs for a point, and devices is "
                f"{point.cfg.devices}. Lower one of them."
            )
        point.cfg.devices = share if point.cfg.devices == AUTO else point.cfg.devices
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [
        threads | {"CUDA_VISIBLE_DEVICES": ",".join(names[job * share : (job + 1) * share])}
        for job in range(jobs)
    ]


def _run(points: list[Point], folder: Path, slots: list[dict[str, str]]) -> None:
    from tqdm import tqdm

    waiting = list(points)
    told = False  # the running points, to stop
    running: dict[int, tuple[Point, subprocess.Popen[bytes]]] = {}
    say(f"Points to run: {len(points)}. Their output goes to {folder / 'points'}.")
    with _logs(folder) as logs, tqdm(total=len(points), unit="run", disable=None) as bar:
        try:
            while running or (waiting and not signals.received()):
                for slot in set(range(len(slots))) - running.keys():
                    if waiting and not signals.received():
                        point = waiting.pop(0)
                        running[slot] = point, _start(point, folder, logs, slots[slot])
                time.sleep(0.05)
                if signals.received() and not told:
                    told = True
                    for _, process in running.values():
                        process.terminate()
                for slot, (point, process) in list(running.items()):
                    if (status := process.poll()) is None:
                        continue
                    del running[slot]
                    bar.update()
                    error = _last_words(point, logs, status) if status and not told else ""
                    if logs != folder:
                        storage.move(*(point_file(at, point.name, "log") for at in (logs, folder)))
                    if error:
                        storage.write_text(point_file(folder, point.name, "error"), error)
                    word = "Finished" if not status else "Stopped" if told else "Failed"
                    say(f"{word}: {describe(point.values)}. {error}".strip())
        finally:
            for _, process in running.values():
                process.kill()
                process.wait()


@contextlib.contextmanager
def _logs(folder: Path) -> Iterator[Path]:
    """Where the points' output grows. A bucket gets each log when its point ends."""
    if not storage.is_url(folder):
        yield folder
        return
    with storage.draft_folder(folder, "") as drafts:
        storage.make_folder(drafts / "points")
        yield drafts


def _start(
    point: Point, folder: Path, logs: Path, env: dict[str, str]
) -> "subprocess.Popen[bytes]":
    if logs != folder:
        with contextlib.suppress(FileNotFoundError):  # the output of its earlier starts
            storage.download(*(point_file(at, point.name, "log") for at in (folder, logs)))
    home = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with storage.appending(point_file(logs, point.name, "log")) as output:
        storage.remove(point_file(folder, point.name, "error"))
        return subprocess.Popen(
            _command(point, folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **env, "PYTHONPATH": os.pathsep.join(home)},
        )


def _last_words(point: Point, folder: Path, status: int) -> str:
    lines = storage.read_text(point_file(folder, point.name, "log")).splitlines()
    said = [line for line in lines[-20:] if "Error" in line]
    return said[-1] if said and status > 0 else f"It ended with status {status}."
