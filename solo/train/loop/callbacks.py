"""What happens between steps: logging, validation, saving and stopping."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from solo import distributed, rng, signals
from solo.data import skipping
from solo.errors import Interrupted, TrainingError, log
from solo.train.loop.collapse import CollapseWatch
from solo.train.loop.datamodule import DataModule
from solo.train.loop.trainer import restore
from solo.train.output.console import Progress, say
from solo.train.output.folder import Manifest
from solo.train.output.loggers import Tracker
from solo.train.output.metrics import MetricsFile
from solo.train.output.saving import LAST, SafeCheckpointIO, keep_copy
from solo.train.preparation import Run

STOP_WITHIN = 2.0  # seconds; ranks compare notes at least this often, or else at every step


@dataclass
class History:
    """What a checkpoint remembers of the run's numbers."""

    latest: dict[str, float] = field(default_factory=dict)
    unvalidated: dict[str, float] | None = None  # this step's row, if a stop cut validation short
    per_class: list[Any] = field(default_factory=list)  # the task's `validation_details`
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class RunCallback(Callback):
    """Every rank takes the same turns here; only the first writes."""

    def __init__(
        self,
        run: Run,
        datamodule: DataModule,
        folder: Path,
        manifest: Manifest,
        resumed: dict[str, Any] | None,
    ) -> None:
        self.run, self.datamodule, self.folder, self.manifest = run, datamodule, folder, manifest
        self.resumed, self.io = resumed, SafeCheckpointIO()
        self.history = History(**resumed["history"]) if resumed else History()
        self.validates = bool(datamodule.dataset.val and run.cfg.check_val_every_n_epoch)
        self.watch = CollapseWatch(run.model.features_dim)
        self.step = self.next_check = self.timed_from = self.paced_from = run.model.step
        self.timer = self.pace_timer = time.perf_counter()
        self.progress: Progress | None = None
        self.metrics: MetricsFile | None = None
        self.tracker: Tracker | None = None

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        cfg, first = self.run.cfg, distributed.rank() == 0
        distributed.on_first_rank(self._open_logs)
        if not self.datamodule.prepare(trainer, self._agreed_signal):
            raise Interrupted(self._agreed_signal(), "Training had not started.")
        if self.resumed:
            restore(trainer, self.resumed, self.run.length.steps_per_epoch)
            self.resumed.clear()  # a second copy of the weights
        elif cfg.knn_eval.enabled and self.validates:
            before = self.datamodule.validate(trainer, self._agreed_signal)
            if before is None:
                raise Interrupted(self._agreed_signal(), "Training had not started.")
            self.history.latest["initial_val_knn_acc1"] = before["val_knn_acc1"]
            if first:
                say(f"kNN accuracy before training: {before['val_knn_acc1']:.1f}%")
        if self.history.unvalidated:
            self._finish_step(trainer, self.history.unvalidated, validate=True, save=True, signum=0)
        shown = first and cfg.enable_progress_bar
        self.progress = Progress(self.step, self.run.length.total_steps, shown)
        self.timer = self.pace_timer = time.perf_counter()

    def _open_logs(self) -> None:
        self.metrics = MetricsFile(self.folder / "metrics.csv", self.step)
        self.tracker = Tracker(self.run.cfg, self.folder, self.manifest.run_id, self.step)

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        # For a user's method that draws from torch's generator: it too resumes exactly.
        part = batch_idx % self.run.cfg.accumulate_grad_batches
        seed = rng.key(self.run.cfg.seed, "torch", self.step, part, distributed.rank()) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.run.layout.gpus:
            torch.cuda.manual_seed(seed)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        cfg, length, model = self.run.cfg, self.run.length, self.run.model
        if model.step == self.step:  # still accumulating
            return
        step = self.step = model.step
        epoch, last = (step - 1) // length.steps_per_epoch, step == length.total_steps
        assert self.progress
        self.progress.advance(epoch, length.epochs)

        def every(steps: int | None) -> bool:
            return last or (steps is not None and step % steps == 0)

        interval = cfg.val_check_interval or cfg.check_val_every_n_epoch * length.steps_per_epoch
        validate = self.validates and every(interval)
        logs = validate or every(cfg.log_every_n_steps)
        saving = cfg.checkpoint
        save = saving.enabled and (
            every(saving.frequency * length.steps_per_epoch) or every(saving.every_n_steps)
        )
        check = step >= self.next_check if distributed.world_size() > 1 else signals.received()
        if not (logs or save or check):
            return

        pace = (time.perf_counter() - self.pace_timer) / (step - self.paced_from)
        reduced = model.step_log.reduce(
            [signals.received(), pace, len(self._newly_skipped())], collapse=logs
        )
        signum, pace, skipped = (max(values) for values in zip(*reduced.notes, strict=True))
        self.next_check, self.paced_from = step + max(1, int(STOP_WITHIN / pace)), step
        if reduced.first_bad_step:
            raise TrainingError(
                f"The loss is not finite at step {reduced.first_bad_step}, so the run has stopped. "
                "No checkpoint was replaced. Try a lower optimizer.lr, or precision=32-true."
            )
        if skipped:
            self._note_skipped()
        row = self._row(trainer, epoch, reduced.metrics) if logs else None
        paused = time.perf_counter()
        self._finish_step(trainer, row, validate, save or last, int(signum))
        self.pace_timer = time.perf_counter()
        self.timer += self.pace_timer - paused

    def _row(self, trainer: Trainer, epoch: int, metrics: dict[str, float]) -> dict[str, float]:
        cfg, length, now = self.run.cfg, self.run.length, time.perf_counter()
        images = (self.step - self.timed_from) * length.global_batch_size
        speed, self.timed_from, self.timer = images / (now - self.timer), self.step, now
        row = {"step": self.step, "epoch": epoch, "images_per_second": round(speed, 1)}
        row["lr"] = self.run.model.rate
        if cfg.momentum:
            row["tau"] = self.run.model.tau_at(self.step - 1)
        own = {name: float(value) for name, value in trainer.callback_metrics.items()}  # self.log
        return own | row | metrics

    def _finish_step(
        self,
        trainer: Trainer,
        row: dict[str, float] | None,
        validate: bool,
        save: bool,
        signum: int,
    ) -> None:
        self.history.unvalidated = None
        last = self.step == self.run.length.total_steps
        if row and validate:
            found = None if signum else self.datamodule.validate(trainer, self._agreed_signal)
            self.history.unvalidated, row = (row, None) if found is None else (None, row | found)
            self.history.per_class = self.run.task.validation_details(self.run.model)
            self._note_skipped()
            signum = signum or self._agreed_signal()
        if row:
            self._record(row, last)
        if save or signum:
            if self.metrics:
                self.metrics.flush()
            trainer.save_checkpoint(self.folder / LAST, weights_only=False)
            distributed.on_first_rank(self.io.check)
            if save and self.run.cfg.checkpoint.keep_prev:
                distributed.on_first_rank(lambda: keep_copy(self.folder, self.step))
        if signum and (self.history.unvalidated or not last):
            raise Interrupted(
                signum,
                f"Step {self.step} is saved in {self.folder}. The same command continues it.",
            )

    def _record(self, row: dict[str, float], last: bool) -> None:
        self.history.latest |= row
        self.watch.look(row, last)
        if self.progress:
            self.progress.show(self.history.latest)
        if self.metrics and self.tracker:
            self.metrics.append(row)
            self.tracker.log(row)

    def _newly_skipped(self) -> dict[str, str]:
        met = self.datamodule.pipeline.skipped
        return {name: met[name] for name in met.keys() - self.history.skipped.keys()}

    def _note_skipped(self) -> None:
        """Pool the unreadable images that the ranks have met, and list them in the folder."""
        new = {
            k: v
            for met in distributed.gather_objects(self._newly_skipped())
            for k, v in met.items()
        }
        if not new:
            return
        skipped, dataset = self.history.skipped, self.datamodule.dataset
        path = self.folder / "skipped_images.csv"
        if not skipped:
            name = min(new)
            log.warning("Skipping %s: %s. All such images are listed in %s.", name, new[name], path)
        skipped |= new
        distributed.on_first_rank(lambda: skipping.write_list(path, skipped))
        total = len(dataset.train) + len(dataset.val or ())
        skipping.check_share(skipped, total, self.run.cfg.data.max_skipped)

    def _agreed_signal(self) -> int:
        own = torch.tensor([signals.received()], device=self.run.layout.device)
        return int(distributed.gather(own).max())

    def on_save_checkpoint(
        self, _: Trainer, __: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["run"], checkpoint["history"] = asdict(self.manifest), asdict(self.history)

    def close(self, failed: bool) -> None:
        if self.progress:
            self.progress.close()
        if self.tracker:
            self.tracker.close(failed)
