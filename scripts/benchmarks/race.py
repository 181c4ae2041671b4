"""Contenders, each in a process of its own, that take turns so that all meet the same noise.

The standard library only: the peers' Python imports this too.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Task = dict[str, Any]
_MARK = "@result "


def race(contenders: dict[str, tuple[str, str, Task]], repeats: int) -> dict[str, float]:
    """Name -> (python, `module.function`, task) gives name -> median seconds for each image.

    The first turn warms up and does not count. A peer that is not installed is left out.
    """
    times: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(_started(*how)) for name, how in contenders.items()}
        for _ in range(repeats + 1):
            for name, process in list(running.items()):
                seconds = _turn(name, process)
                if seconds is None:
                    del running[name]
                else:
                    times.setdefault(name, []).append(seconds)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


@contextlib.contextmanager
def _started(python: str, function: str, task: Task) -> Iterator["subprocess.Popen[str]"]:
    command = [python, "-m", "benchmarks.race", function, json.dumps(task)]
    env = {**os.environ, "PYTHONWARNINGS": "ignore", "LIGHTLY_DID_VERSION_CHECK": "True"}
    if task.get("one_core"):
        env |= {"OMP_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    home = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=home, env=env, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _turn(name: str, process: "subprocess.Popen[str]") -> float | None:
    assert process.stdin and process.stdout
    print("go", file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(_MARK):
            return json.loads(line.removeprefix(_MARK))
    raise SystemExit(f"{name} failed; its error is above.")


def report(seconds: float | None) -> None:
    """End this turn, and wait for the next."""
    print(f"\n{_MARK}{json.dumps(seconds)}", flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def take_turns(work: Callable[[], int]) -> None:
    """`work` returns the number of images that it handled."""
    while True:
        start = time.perf_counter()
        images = work()
        report((time.perf_counter() - start) / images)


class StepTimer:
    """For a loop that we do not own: call it after each step.

    A turn's first steps do not count, since the loader has read ahead while others had theirs.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.steps, self.start = task, 0, 0.0

    def __call__(self) -> None:
        self.steps += 1
        skipped, timed = self.task["skipped_steps"], self.task["timed_steps"]
        if self.steps in (skipped, skipped + timed) and self.task["gpu"]:
            sys.modules["torch"].cuda.synchronize()
        if self.steps == skipped:
            self.start = time.perf_counter()
        elif self.steps == skipped + timed:
            self.steps = 0
            report((time.perf_counter() - self.start) / (timed * self.task["batch"]))


def _serve(function: str, task: Task) -> None:
    from importlib import import_module

    if task.get("one_core") and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    sys.stdin.readline()  # not even imports while another contender is timed
    module, _, name = function.partition(".")
    getattr(import_module(f"benchmarks.{module}"), name)(task)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
