"""Weights & Biases. It follows the run, and a fault in it never ends one."""

from pathlib import Path
from typing import Any

from solo.config import Config
from solo.config.experiment import stored
from solo.errors import log


class Tracker:
    def __init__(self, cfg: Config, folder: Path, run_id: str) -> None:
        self.run: Any = None
        if cfg.wandb.enabled:
            try:
                self._start(cfg, folder, run_id)
            except Exception as error:
                log.warning("wandb could not start (%s). Training goes on without it.", error)

    def _start(self, cfg: Config, folder: Path, run_id: str) -> None:
        import wandb

        arguments: dict[str, Any] = {
            "id": run_id,  # the folder's, so that a resumed run continues the same one
            "name": cfg.name,
            "project": cfg.wandb.project,
            "entity": cfg.wandb.entity,
            "dir": folder,
            "config": stored(cfg),
            "reinit": "create_new",
            "settings": {"console": "off", "silent": True, "login_timeout": 1, "init_timeout": 30},
        }
        configured = wandb.setup().settings.mode
        offline = cfg.wandb.offline or configured != "online"
        if not offline:
            try:
                self.run = wandb.init(resume="allow", **arguments)
            except Exception as error:
                log.warning(
                    "wandb could not start (%s), so it logs offline. Upload the run later with "
                    "`wandb sync` from %s.",
                    *(str(error).splitlines()[0], folder / "wandb"),
                )
        if self.run is None:
            mode: Any = "disabled" if configured == "disabled" else "offline"
            self.run = wandb.init(mode=mode, **arguments)

    def log(self, row: dict[str, float]) -> None:
        if self.run:
            try:
                self.run.log(row, step=int(row["step"]), commit=True)
            except Exception as error:
                log.warning("wandb failed (%s). Training goes on, and metrics.csv is whole.", error)
                self.run = None

    def close(self, failed: bool) -> None:
        if self.run:
            try:
                self.run.finish(exit_code=int(failed))
            except Exception as error:
                log.warning("wandb could not finish its run (%s).", error)
