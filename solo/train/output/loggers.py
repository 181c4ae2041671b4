"""Weights & Biases and TensorBoard. They follow the run, and a fault in one never ends it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from solo.config import Config
from solo.config.experiment import stored, to_yaml
from solo.errors import log


class _Wandb:
    name = "wandb"

    def __init__(self, cfg: Config, folder: Path, run_id: str, step: int) -> None:
        import wandb

        # An agent of wandb's own sweeps has made the run already.
        assigned = "WANDB_SWEEP_ID" in os.environ and os.environ.get("WANDB_RUN_ID")
        arguments: dict[str, Any] = {
            "id": assigned or run_id,  # the folder's, so that a resumed run continues the same one
            "name": cfg.name,
            "project": cfg.wandb.project,
            "entity": cfg.wandb.entity,
            "group": cfg.wandb.group,
            "dir": folder,
            "config": stored(cfg),
            "reinit": "create_new",
            "settings": {"console": "off", "silent": True, "login_timeout": 1, "init_timeout": 30},
        }
        configured = wandb.setup().settings.mode
        if configured == "online" and not cfg.wandb.offline:
            try:
                self.run = wandb.init(resume="allow", **arguments)
                return
            except Exception as error:
                log.warning(
                    "wandb could not start (%s), so it logs offline. Upload the run later with "
                    "`wandb sync` from %s.",
                    *(str(error).splitlines()[0], folder / "wandb"),
                )
        self.run = wandb.init(
            mode="disabled" if configured == "disabled" else "offline", **arguments
        )

    def log(self, row: dict[str, float]) -> None:
        self.run.log(row, step=int(row["step"]), commit=True)

    def show(self, pictures: dict[str, Image], step: int) -> None:
        import wandb

        self.run.log({f"report/{name}": wandb.Image(image) for name, image in pictures.items()})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, cfg: Config, folder: Path, run_id: str, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1)
        self.writer.add_text("config", f"```yaml\n{to_yaml(cfg)}```", step + 1)

    def log(self, row: dict[str, float]) -> None:
        for name in row.keys() - {"step"}:
            self.writer.add_scalar(name, row[name], int(row["step"]))

    def show(self, pictures: dict[str, Image], step: int) -> None:
        for name, image in pictures.items():
            self.writer.add_image(f"report/{name}", np.asarray(image), step, dataformats="HWC")

    def close(self, failed: bool) -> None:
        self.writer.close()


class Tracker:
    """All the loggers that the config enables."""

    def __init__(self, cfg: Config, folder: Path, run_id: str, step: int) -> None:
        self.loggers: list[Any] = []
        for kind, settings in ((_Wandb, cfg.wandb), (_TensorBoard, cfg.tensorboard)):
            try:
                self.loggers += [kind(cfg, folder, run_id, step)] if settings.enabled else []
            except Exception as error:
                log.warning("%s could not start (%s). Training goes on.", kind.name, error)

    def _each(self, call: Callable[[Any], None]) -> None:
        for logger in list(self.loggers):
            try:
                call(logger)
            except Exception as error:
                log.warning("%s failed (%s). metrics.csv is whole.", logger.name, error)
                self.loggers.remove(logger)

    def log(self, row: dict[str, float]) -> None:
        self._each(lambda logger: logger.log(row))

    def show(self, pictures: dict[str, Image], step: int) -> None:
        self._each(lambda logger: logger.show(pictures, step))

    def close(self, failed: bool) -> None:
        self._each(lambda logger: logger.close(failed))
