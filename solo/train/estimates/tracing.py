"""The sizes of a run's tensors, from one step of its real model on fake tensors.

A fake tensor has a shape and a dtype but no data, so any batch size is traced without its memory.
The tensors are on the CPU even for a run on GPUs, because CUDA's autograd needs a GPU.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from solo import distributed, machine
from solo.backbones.encoder import blocks
from solo.batch import Batch, Geometry
from solo.data.augment import draws
from solo.data.augment.executor import plain_views, size_groups
from solo.data.augment.views import Augmented
from solo.data.sources.extras import Extras
from solo.errors import SoloError, log, without_logging
from solo.methods import BaseMethod
from solo.train.compiling.compile import _unfuse_attention
from solo.train.estimates.tracking import LiveBytes, bytes_of
from solo.train.preparation import Run

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SMALL_BATCHES = (4, 8)
_REPORT_BATCH = 32


@dataclass(frozen=True)
class TensorSizes:
    """In bytes, on one rank, before any sharding."""

    parameters: int  # teachers included
    buffers: int  # queues, and BatchNorm's statistics
    gradients: int
    optimizer_state: int
    views: int  # one batch, as the model takes it
    activations: int  # the most that the forward and backward passes hold beside the above
    update: int  # the temporaries of clipping and of the optimizer's step
    validation_pass: int  # one batch through the backbone, without gradients
    report_pass: int
    outside_blocks: int  # the parameters that FSDP keeps whole during a step
    largest_block: int


def trace(run: Run, extras: Extras | None = None) -> TensorSizes:
    """`run.model` stays as it is. `extras` are those of some training images."""
    # Warnings about a made-up batch, and torch's about fake tensors, would only confuse.
    with _as_first_of(run.layout.world_size), torch.random.fork_rng([]), without_logging():
        try:
            fake = FakeTensorMode(allow_non_fake_inputs=True)
            return measure(run, run.local_batch_size, fake, extras)
        except SoloError:
            raise
        except Exception:
            # A user's method may read its tensors' values. A true bug is raised again below.
            sizes = _extrapolated(run, extras)
    log.warning(
        f"{run.cfg.method}'s step needs real values, so its memory is extrapolated from batches "
        f"of {_SMALL_BATCHES[0]} and {_SMALL_BATCHES[1]} images."
    )
    return sizes


def _extrapolated(run: Run, extras: Extras | None) -> TensorSizes:
    few, more = _SMALL_BATCHES
    low = asdict(measure(run, few, extras=extras))
    high = asdict(measure(run, more, extras=extras))
    distance = (run.local_batch_size - few) / (more - few)
    return TensorSizes(**{k: round(low[k] + distance * max(high[k] - low[k], 0)) for k in low})


def measure(
    run: Run, batch_size: int, fake: FakeTensorMode | None = None, extras: Extras | None = None
) -> TensorSizes:
    """From a step of a copy of the model: on real tensors, unless `fake` is given."""
    model = _copy_of(run, fake)
    with fake or contextlib.nullcontext():
        # Some methods add a queue or a loss late in the run.
        model.clock.step = run.length.total_steps - 1
        optimizer = model.configure_optimizers()
        # Lightning frees a step's gradients only after the next forward pass, and DDP never does.
        trained = [param for param in model.parameters() if param.requires_grad]
        for param in trained:
            param.grad = torch.zeros_like(param)
        gradients = bytes_of(param.grad for param in trained)
        batch = _batch(run, batch_size)
        if extras:
            first = np.arange(batch_size) % len(extras.rows)
            batch.extras = extras.batch(first, dtype_of(run), torch.clone)
        batch.extras |= run.task.blank_targets(model, batch_size)
        with LiveBytes() as passes:
            with _autocast(run):
                loss = model.training_step(batch)
            loss.backward()
        optimizer.step()  # the first one creates the state
        with LiveBytes() as update:
            model.before_step()
            optimizer.step()
        model.eval()
        with _autocast(run):
            validation_pass = _inference(run, model, min(batch_size, run.validation_batch_size))
        report_pass = _inference(run, model, _REPORT_BATCH)
    parameters = bytes_of(model.parameters())
    block_sizes = [bytes_of(block.parameters()) for block in blocks(model)]
    return TensorSizes(
        parameters=parameters,
        buffers=bytes_of(model.buffers()),
        gradients=gradients,
        optimizer_state=bytes_of(tree_leaves(list(optimizer.state.values()))),
        views=bytes_of(batch.views),
        activations=passes.peak,
        update=update.peak,
        validation_pass=validation_pass,
        report_pass=report_pass,
        outside_blocks=max(parameters - sum(block_sizes), 0),
        largest_block=max(block_sizes, default=0),
    )


def augmentation_bytes(run: Run) -> int:
    """The most that the `device` executor holds while it colours and blurs a batch, uncompiled."""
    view_set = Augmented(run.cfg.augmentations, run.cfg.seed)
    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as tracked:
        for group in size_groups(view_set, crops=False):
            count = run.local_batch_size * len(group.positions)
            shape = (count, *group.shape, len(run.plan.spec.mean))
            rows = torch.zeros(count, draws.COLUMNS, dtype=dtype_of(run))
            plain_views(torch.zeros(shape, dtype=torch.uint8), rows, group)
    return tracked.peak


def _copy_of(run: Run, fake: FakeTensorMode | None) -> BaseMethod:
    """The model as training would have it."""
    original = run.model
    replaced: dict[int, Any] = {}
    for tensor in (*original.parameters(), *original.buffers()):
        dtype = tensor.dtype
        if tensor.is_floating_point() and dtype_of(run) == torch.float64:
            dtype = torch.float64
        with fake or contextlib.nullcontext():
            twin = torch.empty(tensor.shape, dtype=dtype)
            if fake is None:
                twin.copy_(tensor.detach())
            if isinstance(tensor, torch.nn.Parameter):
                twin = torch.nn.Parameter(twin, tensor.requires_grad)
        replaced[id(tensor)] = twin
    model = copy.deepcopy(original, replaced).train()
    if not run.layout.gpus and run.cfg.precision == "bf16-mixed" and not machine.has_amx():
        _unfuse_attention(model)
    return model


def dtype_of(run: Run) -> torch.dtype:
    return torch.float64 if run.cfg.precision == "64-true" else torch.float32


def _autocast(run: Run) -> torch.autocast:
    dtype = _AUTOCAST.get(run.cfg.precision)
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


def _images(run: Run, count: int, size: tuple[int, int]) -> Tensor:
    """Channels last, as the loader gives them."""
    shape = (count, *size, len(run.plan.spec.mean))
    return torch.randn(shape, dtype=dtype_of(run)).permute(0, 3, 1, 2)


def _batch(run: Run, size: int) -> Batch:
    if run.cfg.precompute:
        views = [torch.randn(size, run.model.features_dim, dtype=dtype_of(run))]
    else:
        shapes = Augmented(run.cfg.augmentations, run.cfg.seed).shapes
        views = [_images(run, size, shape) for shape in shapes]
    geometry = None if run.cfg.precompute else Geometry.of_whole_images(views)
    return Batch(torch.arange(size), views, torch.zeros(size, dtype=torch.int64), geometry)


def _inference(run: Run, model: BaseMethod, batch_size: int) -> int:
    with torch.no_grad(), LiveBytes() as tracked:
        model.encode([_images(run, batch_size, model.spec.input_shape)])
    return tracked.peak


@contextlib.contextmanager
def _as_first_of(world_size: int) -> Iterator[None]:
    """In a group whose collectives send nothing, gathered tensors still have their true sizes."""
    with contextlib.ExitStack() as stack:
        if world_size > 1:
            # This import registers the collectives for fake tensors.
            import torch.distributed._tools.fake_collectives  # noqa: F401
        if world_size != distributed.world_size() and not dist.is_initialized():
            from torch.testing._internal.distributed.fake_pg import FakeStore

            stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch replaces it
            dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        yield
