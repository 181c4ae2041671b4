"""The only module that calls torch.distributed. Each function is the identity in one process.

DDP averages gradients over ranks. A loss is right on any layout when the mean over ranks of what
it returns is the loss of the global batch, and it looks across ranks through these functions.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from solo.errors import SoloError

__all__ = [
    "all_sum",
    "gather",
    "gather_labelled",
    "own_rows",
    "rank",
    "share_of_mean",
    "world_size",
]

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        gathered = rows.new_empty((world_size(), *rows.shape))
        dist.all_gather(list(gathered.unbind()), rows.contiguous())
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every rank's loss depends on this rank's rows.
        return own_rows(_summed(grad))


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _summed(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _summed(grad)


def _summed(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def gather(rows: Tensor) -> Tensor:
    """(B, ...) on every rank -> (W·B, ...) in rank order, differentiably. B must be equal."""
    return _Gather.apply(rows) if world_size() > 1 else rows


def gather_labelled(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """`gather` of (B, D) floats and their (B,) integer labels, in one collective."""
    if world_size() == 1:
        return rows, labels
    bits = labels.to(torch.int64)[:, None].contiguous().view(rows.dtype)  # copied, never computed
    rows, bits = gather(torch.cat([rows, bits], 1)).split([rows.shape[1], bits.shape[1]], 1)
    return rows, bits.detach().contiguous().view(torch.int64)[:, 0]


def own_rows(gathered: Tensor) -> Tensor:
    """This rank's slice of a tensor in `gather`'s order."""
    share = len(gathered) // world_size()
    return gathered[rank() * share : (rank() + 1) * share]


def all_sum(values: Tensor) -> Tensor:
    """The sum over ranks, differentiably."""
    return _AllSum.apply(values) if world_size() > 1 else values


def share_of_mean(total: Tensor, count: Tensor) -> Tensor:
    """This rank's term of a mean over items of which ranks hold different numbers, or none."""
    return world_size() * total / all_sum(count.detach()).clamp(min=1)


def gather_uneven(rows: Tensor) -> Tensor:
    """`gather` for any number of rows on each rank, zero included. It waits for the device."""
    if world_size() == 1:
        return rows
    counts = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    padded = rows.new_zeros((max(*counts, 1), *rows.shape[1:]))
    padded[: len(rows)] = rows
    shares = gather(padded).chunk(world_size())
    return torch.cat([share[:count] for share, count in zip(shares, counts, strict=True)])


def gather_objects(value: T) -> list[T]:
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def copy_from_first_rank(tensors: Sequence[Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0. Every rank gets its result, or raises its SoloError."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except SoloError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], SoloError):
        raise outcome[0]
    return outcome[0]


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


@contextlib.contextmanager
def process_group(rank: int, size: int, device: torch.device, timeout: float) -> Iterator[None]:
    """Join the group at MASTER_ADDR:MASTER_PORT, unless the caller's program already has."""
    if size == 1 or world_size() > 1:
        yield
        return
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        device_id=device if on_gpu else None,
    )
    try:
        yield
    except Exception:
        if not on_gpu:  # NCCL's teardown waits for ranks that may be gone
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def fused_batch_norm(x: Tensor, layer: Any, momentum: float) -> Tensor:
    """Torch's own synchronised BatchNorm, which exists for CUDA only."""
    from torch.nn.modules._functions import SyncBatchNorm

    statistics = layer.running_mean, layer.running_var
    group = dist.group.WORLD, world_size()
    return SyncBatchNorm.apply(
        x, layer.weight, layer.bias, *statistics, layer.eps, momentum, *group
    )


# Under FSDP a parameter, its gradient and its optimizer state are DTensors, cut along dimension 0.


def shard(
    root: nn.Module, blocks: Sequence[nn.Module], entries: Sequence[str], device: torch.device
) -> None:
    """Apply FSDP2. Each block is whole only while it runs, and the rest of `root` only during the
    methods named in `entries`."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (world_size(),))
    for module in (*blocks, root):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    for name in entries:
        register_fsdp_forward_method(root, name)


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The part of `tensor` that this rank holds, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """All of a sharded tensor, on every rank. Anything else is returned as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def laid_out_like(value: Any, model: Any) -> Any:
    """A whole tensor of `model`'s shape, with its device, strides and sharding."""
    if not (isinstance(value, Tensor) and value.ndim and value.shape == model.shape):
        return value
    if not is_sharded(model):
        return torch.empty_like(model).copy_(value)
    from torch.distributed.tensor import distribute_tensor

    value = value.to(model.device)
    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each whole tensor, as one (N,) tensor. All are sharded, or none."""
    parts = torch.stack(torch._foreach_norm([local(tensor) for tensor in tensors]))
    return all_sum(parts.square()).sqrt() if is_sharded(tensors[0]) else parts
