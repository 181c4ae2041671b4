"""How many processes a run has, which one this is, and who starts them."""

import os
import sys
from dataclasses import dataclass

from solo.config import Config
from solo.config.fields import AUTO
from solo.errors import ConfigError


@dataclass(frozen=True)
class Layout:
    gpus: tuple[int, ...]  # this node's, in the order of its ranks; empty on a CPU
    local_size: int
    world_size: int
    first_rank: int = 0  # of this node
    local_rank: int | None = None  # None until the processes have been started

    @property
    def started(self) -> bool:
        return self.local_rank is not None

    @property
    def rank(self) -> int:
        return self.first_rank + (self.local_rank or 0)

    @property
    def device(self) -> str:
        # A scheduler may show each process only its own GPU.
        return f"cuda:{self.gpus[(self.local_rank or 0) % len(self.gpus)]}" if self.gpus else "cpu"


def find_layout(cfg: Config, check_hardware: bool = True) -> Layout:
    asked = cfg.devices
    count = None if asked == AUTO else asked if isinstance(asked, int) else len(asked)
    external = _external_ranks()
    visible = _visible_gpus(cfg, check_hardware)
    if external:
        rank, world, local_rank, local_size = external
        if count not in (None, local_size) or cfg.num_nodes not in (1, world // local_size):
            raise ConfigError(
                f"devices is {asked} and num_nodes is {cfg.num_nodes}, but the launcher started "
                f"{world} processes, {local_size} on this node. Leave both keys out."
            )
        gpus = (0,) if visible == 1 else _gpus(cfg, local_size, visible)
        return Layout(gpus, local_size, world, rank - local_rank, local_rank)

    count = count or visible or 1
    if not check_hardware and cfg.accelerator in ("gpu", "cuda"):
        visible = sys.maxsize
    node, env = 0, os.environ
    if cfg.num_nodes > 1 and check_hardware:
        if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= env.keys():
            raise ConfigError(
                f"num_nodes is {cfg.num_nodes}: start the command with torchrun or srun, or set "
                "MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
            )
        node = int(env["NODE_RANK"])
    world = count * cfg.num_nodes
    return Layout(_gpus(cfg, count, visible), count, world, node * count, 0 if world == 1 else None)


def _visible_gpus(cfg: Config, required: bool) -> int:
    if cfg.accelerator == "cpu":
        return 0
    import torch

    visible = torch.cuda.device_count()
    if required and not visible and cfg.accelerator != AUTO:
        raise ConfigError(
            f"accelerator is {cfg.accelerator}, but torch finds no GPU. Set accelerator=cpu."
        )
    return visible


def _gpus(cfg: Config, count: int, visible: int) -> tuple[int, ...]:
    gpus = tuple(cfg.devices if isinstance(cfg.devices, list) else range(count))
    if visible and max(gpus) >= visible:
        raise ConfigError(f"devices asks for GPU {max(gpus)}, but this node has {visible}, from 0.")
    return gpus if visible else ()


def _external_ranks() -> tuple[int, int, int, int] | None:
    """(rank, ranks, local rank, local ranks), if torchrun, srun or the caller started them."""
    env = os.environ
    if "solo.distributed" in sys.modules or "torch" in sys.modules:
        from solo import distributed

        if (world := distributed.world_size()) > 1:
            local_size = int(env.get("LOCAL_WORLD_SIZE", world))
            return distributed.rank(), world, distributed.rank() % local_size, local_size
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= env.keys():
        rank, world, local_rank = (int(env[k]) for k in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return rank, world, local_rank, int(env.get("LOCAL_WORLD_SIZE", world))
    # A batch script or an interactive shell has these variables too, but is only one process.
    alone = "SLURM_JOB_GID" in env and "SLURM_STEP_ID" not in env
    alone = alone or env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if int(env.get("SLURM_NTASKS", 1)) > 1 and "SLURM_PROCID" in env and not alone:
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        # Not an instance of it, which would refuse a job that was given --ntasks.
        first = SLURMEnvironment.resolve_root_node_address(env.get("SLURM_NODELIST", "127.0.0.1"))
        env.setdefault("MASTER_ADDR", first)
        env.setdefault("MASTER_PORT", str(15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
        rank, world, local_rank = (int(env[f"SLURM_{k}"]) for k in ("PROCID", "NTASKS", "LOCALID"))
        return rank, world, local_rank, -(-world // int(env.get("SLURM_NNODES", 1)))
    return None
