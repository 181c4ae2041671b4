"""A run's rows of metrics, and the one exchange between ranks that follows a step now and then."""

import functools
from typing import Any, NamedTuple, NoReturn

from lightning.pytorch import Trainer

from solo import distributed, signals
from solo.data import skipping
from solo.errors import StorageError, TrainingError, log
from solo.eval.alarms import CollapseWatch
from solo.eval.steplog import effective_rank_is_due
from solo.methods.callbacks import TrainingMetrics
from solo.methods.data_wait import DataWait
from solo.progress import Progress
from solo.run_files import METRICS
from solo.runs.metrics_file import MetricsFile
from solo.train.loggers import Tracker
from solo.train.loop.checkpointing import RunCheckpoint
from solo.train.loop.state import RunState
from solo.train.loop.user_callbacks import Row
from solo.train.loop.validation import RunValidation

STOP_WITHIN = 2.0  # seconds; ranks exchange the stop flag this often, or else at every step
_STEPS_BEFORE_FAILURE = 20  # get a row each, when a loss is not finite


class _Status(NamedTuple):
    """What each rank tells the others along with the step's metrics. The highest value counts."""

    signal: float
    seconds_per_step: float
    newly_skipped: float
    save_failed: float
    save_overdue: float
    seconds_waited: float  # for data, since the last row


class _Lap(NamedTuple):
    step: int
    seconds: float  # of training


class RunMetrics(TrainingMetrics):
    """Decides what follows a step, and writes its row. Only the first rank writes.

    A row that needs a validation waits in `history.unvalidated`, so a stop cannot lose it.
    """

    def __init__(
        self,
        state: RunState,
        validation: RunValidation,
        checkpoint: RunCheckpoint,
        tracker: Tracker,
    ) -> None:
        super().__init__()
        self.state = state
        self.validation = validation
        self.checkpoint = checkpoint
        self.callback_metrics = state.callback_metrics
        self.tracker = tracker
        self.data_wait = DataWait(lambda: state.stopwatch.seconds)
        self.seconds_waited = 0.0  # on the slowest rank, at the last exchange
        self.collapse_watch = CollapseWatch.of(
            state.run.model, state.history.collapse, state.history.warnings
        )
        self.last_row: Row = {}
        self.logged_in_validation: set[str] = set()  # Lightning keeps showing their last values
        self.file: MetricsFile | None = None
        self.progress: Progress | None = None

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        self.first_step = self.next_exchange = self.last_kept_step = model.step
        self.row_lap = self.exchange_lap = _Lap(model.step, 0.0)
        # A run that starts again measures its row of step 0 again.
        distributed.on_first_rank(lambda: self._open_file(model.step or -1))
        self.validation.data.stop_for = functools.partial(self._stop_for, trainer)

    def _stop_for(self, trainer: Trainer, error: StorageError) -> NoReturn:
        self._note_skipped()  # since the last exchange
        self.checkpoint.stop_for(trainer, error)

    def _open_file(self, last_step: int) -> None:
        self.file = MetricsFile(self.state.folder / METRICS, last_step)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        super().on_train_start(trainer, model)
        state = self.state
        history = state.history
        validated = {k: v for k, v in history.latest.items() if k.startswith("val_")}
        self.callback_metrics.publish(trainer, validated | (history.unvalidated or {}))
        if self.validation.initial:
            self._write(trainer, {"step": 0, "epoch": 0} | self.validation.initial)
        state.save_is_due = bool(history.unvalidated)
        if state.validates_first:
            trainer.limit_val_batches = 1.0
        elif history.unvalidated:
            self._complete_without_hooks(trainer, history.unvalidated)
        total = state.run.length.total_steps
        has_steps = total not in (model.step, history.ended_before)
        if has_steps and distributed.rank() == 0 and model.cfg.enable_progress_bar:
            self.progress = Progress(model.step, total, state.run.task.scores_shown)

    def on_step_end(self, trainer: Trainer, model: Any) -> None:
        state = self.state
        cfg = model.cfg
        assert not state.history.unvalidated, "Lightning has left out a validation"
        if self.progress:
            self.progress.advance(state.epoch, state.run.length.epochs)
        last = state.is_last_step(trainer)
        validates = state.validates and (
            last or state.every(cfg.val_check_interval, cfg.check_val_every_n_epoch)
        )
        for_callbacks = bool(state.run.objects.callbacks) and state.every(epochs=1)
        logs = last or validates or for_callbacks or state.every(cfg.log_every_n_steps)
        if not (logs or self.checkpoint.is_scheduled(trainer) or self._must_exchange()):
            return

        with_rank = last or validates or effective_rank_is_due(state.step, cfg.log_every_n_steps)
        metrics = self._exchange(trainer, model, collapse=logs, with_rank=with_rank)
        if validates:
            state.history.unvalidated = self._row(trainer, metrics)
            state.history.before_epoch_end = True
            trainer.limit_val_batches = 1.0  # Lightning validates after each batch unless it is 0
        elif logs:
            self._record(trainer, self._row(trainer, metrics))

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        trainer.limit_val_batches = 0
        row = self.state.history.unvalidated
        assert row
        logged = self.callback_metrics.logged(trainer)
        added = {name: value for name, value in logged.items() if name not in row}
        self._record_validated(trainer, row | self.validation.metrics | added)
        self.logged_in_validation.update(added)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        """A callback may have ended the run after this step was found to need no row."""
        state = self.state
        if state.ends_early(trainer):
            total = state.run.length.total_steps
            log.warning(f"A callback ended the run at step {state.step} of {total}.")
            row = self.last_row if self.last_row.get("step") == state.step else {}
            complete = any(name.startswith("val_") for name in row) if state.validates else row
            if state.step > self.first_step and not complete:
                metrics = self._exchange(trainer, model, collapse=True, with_rank=True)
                distributed.on_first_rank(lambda: self._open_file(state.step - 1))
                self._complete_without_hooks(trainer, self._row(trainer, metrics) | row)
        self.collapse_watch.conclude()
        self._close_progress()

    def on_exception(self, *_: Any) -> None:
        self._close_progress()

    def _close_progress(self) -> None:
        if self.progress:
            self.progress.close()

    def on_save_checkpoint(self, *_: Any) -> None:
        self.last_kept_step = self.state.step
        if self.file:
            self.file.flush()

    def _must_exchange(self) -> bool:
        if distributed.world_size() > 1:
            return self.state.step >= self.next_exchange
        return bool(signals.received()) or self.checkpoint.io.failed or self.checkpoint.is_overdue()

    def _exchange(self, trainer: Trainer, model: Any, collapse: bool, with_rank: bool) -> Row:
        """The step's metrics over all ranks. With them the ranks agree on stopping and saving."""
        state = self.state
        own = _Status(
            signal=signals.received(),
            seconds_per_step=self._seconds_per_step(self.exchange_lap),
            newly_skipped=len(self._newly_skipped()),
            save_failed=self.checkpoint.io.failed,
            save_overdue=self.checkpoint.is_overdue(),
            seconds_waited=self.data_wait.seconds,
        )
        reduced = self.reduce(model, own, collapse, with_rank)
        state.stopwatch.pause()  # only now has the device finished the step
        self.exchange_lap = _Lap(state.step, state.stopwatch.seconds)
        status = _Status(*(max(values) for values in zip(*reduced.notes, strict=True)))
        self.next_exchange = state.step + max(1, int(STOP_WITHIN / status.seconds_per_step))
        state.signum = int(status.signal)
        state.save_is_due = self.checkpoint.is_scheduled(trainer) or bool(status.save_overdue)
        if status.save_failed:
            distributed.on_first_rank(self.checkpoint.io.check)
        self.seconds_waited = status.seconds_waited
        if reduced.first_bad_step:
            self._fail(trainer, model, reduced.first_bad_step)
        if status.newly_skipped:
            self._note_skipped()
        return reduced.metrics

    def _fail(self, trainer: Trainer, model: Any, bad_step: int) -> NoReturn:
        """The steps just before it get rows, which show whether the loss or the gradient grew."""
        first = max(self.last_kept_step + 1, bad_step - _STEPS_BEFORE_FAILURE)
        for step, metrics in model.step_log.earlier(range(first, bad_step)).items():
            epoch = (step - 1) // self.state.run.length.steps_per_epoch
            self._write(trainer, {"step": step, "epoch": epoch} | metrics)
        cause = model.step_log.finite.explain(bad_step)
        distributed.barrier()  # a rank that ended sooner would take the first one with it
        rows = f", and {METRICS} has the steps before it" * (bad_step > 1)
        others = ", gradient_clip_val=1 or precision=32-true"
        if model.cfg.precision.endswith("true"):
            others = " or gradient_clip_val=1"
        raise TrainingError(
            f"{cause}. The run has stopped. No checkpoint was replaced{rows}. Try a lower learning "
            f"rate (optimizer.lr){others}."
        )

    def _seconds_per_step(self, since: _Lap) -> float:
        seconds = self.state.stopwatch.seconds - since.seconds
        return max(seconds, 1e-9) / max(self.state.step - since.step, 1)

    def _row(self, trainer: Trainer, metrics: Row) -> Row:
        state = self.state
        speed = state.run.length.global_batch_size / self._seconds_per_step(self.row_lap)
        self.row_lap = self.exchange_lap
        row = {"step": state.step, "epoch": state.epoch, "images_per_second": round(speed, 1)}
        row["data_wait"] = self.data_wait.take_share(self.seconds_waited)
        logged = self.callback_metrics.logged(trainer)
        row = (
            {k: v for k, v in logged.items() if k not in self.logged_in_validation} | row | metrics
        )
        self.callback_metrics.publish(trainer, row)
        self.collapse_watch.look(row, state.run.model.step_log.widths)
        return row

    def _complete_without_hooks(self, trainer: Trainer, row: Row) -> None:
        state = self.state
        if not state.validates:
            self._record(trainer, row)
            return
        state.history.unvalidated = row
        state.history.before_epoch_end = False
        check_stop = functools.partial(self.checkpoint.stop_if_signalled, trainer)
        self.validation.run_without_hooks(state.run.model, check_stop)
        self.callback_metrics.publish(trainer, self.validation.metrics)
        self._record_validated(trainer, row | self.validation.metrics)

    def _record_validated(self, trainer: Trainer, row: Row) -> None:
        run = self.state.run
        self.state.history.scorecard = self.validation.scorecard()
        self.state.history.per_class = run.task.validation_details(run.model)
        self._note_skipped()
        self._record(trainer, row)

    def _record(self, trainer: Trainer, row: Row) -> None:
        history = self.state.history
        history.unvalidated = None
        history.before_epoch_end = False
        history.latest |= row
        self.last_row = row
        if self.progress:
            self.progress.show(row, history.latest)
        self._write(trainer, row)

    def _write(self, trainer: Trainer, row: Row) -> None:
        self.last_kept_step = int(row["step"])
        if self.file:
            self.file.append(row)
            self.tracker.log(row)
            self.callback_metrics.send_to_loggers(trainer, row)

    def _newly_skipped(self) -> dict[str, str]:
        met = self.validation.data.pipeline.skipped
        return {name: met[name] for name in met.keys() - self.state.history.skipped.keys()}

    def _note_skipped(self) -> None:
        """Pool the unreadable images that the ranks have met, and list them in the folder."""
        new: dict[str, str] = {}
        for of_one_rank in distributed.gather_objects(self._newly_skipped()):
            new |= of_one_rank
        if not new:
            return
        skipped = self.state.history.skipped
        path = self.state.folder / "skipped_images.csv"
        if not skipped:
            name, home = min(new), self.checkpoint.io.home / path.name
            log.warning("Skipping %s: %s. All such images are listed in %s.", name, new[name], home)
        skipped |= new
        distributed.on_first_rank(lambda: skipping.write_list(path, skipped))
        dataset = self.validation.data.dataset
        total = len(dataset.train) + len(dataset.val or ())
        skipping.check_share(skipped, total, self.state.run.cfg.data.max_skipped)
