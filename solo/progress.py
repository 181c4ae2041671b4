"""Showing what a command is doing: training's bar, and lines on work that looks stuck."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from solo.terminal import say

__all__ = ["activity", "blocks", "note"]

T = TypeVar("T")
SHOWN_AFTER = 2.0  # seconds
REPEATED_EVERY = 30.0

_first_rank = True


def show_on_this_rank(shown: bool) -> None:
    """Of a run's processes, only the first reports."""
    global _first_rank
    _first_rank = shown


def note(text: str) -> None:
    """Print `text` to stderr, around the progress bar if there is one."""
    if _first_rank:
        say(text, file=sys.stderr)


@dataclass
class Activity:
    """Work in progress. Set `detail` to say how far it has come, as in "12 of 40"."""

    detail: str = ""


@contextlib.contextmanager
def activity(title: str) -> Iterator[Activity]:
    """Print `title` to stderr if the block takes over two seconds, and again while it lasts."""
    work = Activity()
    started = time.monotonic()
    finished = threading.Event()

    def report() -> None:
        wait = SHOWN_AFTER
        while not finished.wait(wait):
            detail = f": {work.detail}" if work.detail else ""
            seconds = time.monotonic() - started
            say(f"{title}{detail} ({seconds:.0f} s so far)", file=sys.stderr)
            wait = REPEATED_EVERY

    reporter = threading.Thread(target=report, daemon=True)
    if _first_rank:
        reporter.start()
    try:
        yield work
    finally:
        finished.set()
        if reporter.is_alive():
            reporter.join()


def blocks(title: str, count: int, size: int) -> Iterator[slice]:
    """`count` rows in slices of `size`, as an `activity` that says how far it has come."""
    with activity(title) as work:
        for start in range(0, count, size):
            work.detail = f"{start:,} of {count:,}"
            yield slice(start, start + size)


def counted(batches: Iterable[T], title: str, shown: bool) -> Iterator[T]:
    """`batches`, with a line now and then on how many have passed, if they take long."""
    if not shown:
        yield from batches
        return
    with activity(title) as work:
        for number, batch in enumerate(batches, 1):
            work.detail = f"{number:,} batches"
            yield batch


_ONLY_IN_LINES = {"grad_norm": "grad norm", "lr": "lr", "images_per_second": "images/s"}


class Progress:
    """One bar for the whole run in a terminal, and a line for each logged step in a log file."""

    def __init__(self, step: int, total: int, scores: dict[str, str]) -> None:
        """`scores` are the validation metrics to show, each with its label."""
        from tqdm import tqdm

        self.in_bar = {"train_loss": "loss"} | scores
        self.in_line = self.in_bar | _ONLY_IN_LINES
        in_notebook = "ipykernel" in sys.modules
        has_bar = in_notebook or sys.stderr.isatty()
        self.has_lines = not (in_notebook or (has_bar and sys.stdout.isatty()))
        self.bar = tqdm(
            total=total,
            initial=step,
            unit="step",
            mininterval=0.2,
            dynamic_ncols=True,
            disable=not has_bar,
        )
        self.total = total
        self.epoch = ""
        self.started = self.step_ended = time.monotonic()
        self.step = self.timed_from = self.first_step = step

    def advance(self, epoch: int, epochs: int) -> None:
        self.step += 1
        if self.step == self.first_step + 2:  # the first step starts the workers, and may compile
            self.started, self.timed_from = self.step_ended, self.step - 1
        self.step_ended = time.monotonic()
        self.epoch = f"{epoch + 1}/{epochs}"
        self.bar.set_description(f"Epoch {self.epoch}", refresh=False)
        self.bar.update()

    def show(self, row: dict[str, float], latest: dict[str, float]) -> None:
        """A logged step's `row`. The bar has the `latest` value of each metric."""
        shown = {label: f"{latest[k]:.4g}" for k, label in self.in_bar.items() if k in latest}
        self.bar.set_postfix(shown, refresh=False)
        if not self.has_lines:
            return
        parts = [f"{label} {_short(row[k])}" for k, label in self.in_line.items() if k in row]
        if timed := self.step - self.timed_from:  # or else a resumed run makes up a validation
            parts.insert(0, f"epoch {self.epoch}")
            left = (time.monotonic() - self.started) / timed * (self.total - self.step)
            parts.append(f"{timedelta(seconds=round(left))} left")
        say(f"Step {self.step}/{self.total}: {', '.join(parts)}")

    def close(self) -> None:
        self.bar.close()


def _short(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= value < 1e6 else f"{value:.4g}"
