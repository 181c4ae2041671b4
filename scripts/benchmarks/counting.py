"""Counting what a piece of code would ask of a GPU, on a machine without one.

Meta tensors stand in for CUDA's. They have shapes and no values, so full sizes cost nothing.

    with fake_ranks(8), as_if_cuda(), Counts() as counts:
        ...
    counts.waits.total(), counts.collectives.total(), counts.operators.total()
"""

import contextlib
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from solo.batch import Batch, Geometry

# These read values on the host, or give a result whose shape depends on values.
_WAITING = {
    "_local_scalar_dense",
    "_linalg_check_errors",
    "_unique2",
    "bincount",
    "equal",
    "is_nonzero",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "lift_fresh"}


class Counts(TorchDispatchMode):
    """Counts by operator name. Views are not operators here, since they launch nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.kernels: Counter[str] = Counter()  # a slow `foreach` call has one for each tensor
        self.waits: Counter[str] = Counter()  # of the host, for the device
        self.collectives: Counter[str] = Counter()
        self.bytes_moved = 0  # the inputs and outputs of all operators

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if op.namespace in ("c10d", "_c10d_functional") and name != "wait_tensor":
            self.collectives[name] += 1
        if _waits(name, args, kwargs):
            self.waits[name] += 1
            result = _result_without_values(op, name, args, kwargs)
        elif name in _CUDA_ONLY and args[0].is_meta:
            result = _CUDA_ONLY[name](*args)
        else:
            result = op(*args, **kwargs)
        if op.namespace == "aten" and not op.is_view and name != "_unsafe_view":
            self.operators[name] += 1
            self.bytes_moved += sum(t.nbytes for t in _tensors((args, kwargs, result)))
            if name not in _NO_KERNEL:
                self.kernels[name] += _launches(name, args)
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _masks(name: str, args: Sequence[Any]) -> list[Tensor]:
    if name not in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return []
    return [index for index in _tensors(args[1]) if index.dtype == torch.bool]


def _waits(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A blocking copy waits in either direction."""
    if name == "_to_copy":
        target = torch.device(kwargs.get("device") or args[0].device)
        return target.type != args[0].device.type and not kwargs.get("non_blocking")
    if name == "copy_":
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return args[0].is_meta != args[1].is_meta and not non_blocking
    if not any(tensor.is_meta for tensor in _tensors(args)):
        return False
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "index" and not all(index.is_meta for index in _tensors(args[1])):
        return True
    return name in _WAITING or bool(_masks(name, args))


def _result_without_values(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Lets the code go on after a wait, as if every number were 1 and every mask true."""
    if name == "_local_scalar_dense":
        return torch.ones((), dtype=args[0].dtype).item()
    if name == "index" and _masks(name, args):
        indexes: list[Any] = []
        for index in args[1]:
            if index is not None and index.dtype == torch.bool:
                index = torch.ones(index.shape, dtype=torch.bool).nonzero().to("meta")
                indexes += index.unbind(1)
            else:
                indexes.append(index)
        return op(args[0], indexes)
    if name == "_to_copy" and args[0].is_meta:
        return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
    if name == "copy_":
        return args[0]
    fx_config: Any = torch.fx.experimental._config
    with fx_config.patch(meta_nonzero_assume_all_nonzero=True):
        return op(*args, **kwargs)


def _launches(name: str, args: Sequence[Any]) -> int:
    """CUDA handles a `foreach` call at once only if its lists agree in type, shape and strides."""
    if not name.startswith("_foreach"):
        return 1
    lists = [arg for arg in args if isinstance(arg, list | tuple) and _tensors(arg)]
    for tensors in zip(*lists, strict=True):
        if len({_layout(tensor) for tensor in tensors}) > 1:
            return len(lists[0])
    return 1


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype, tensor.shape, *strides


def _per_channel(count: int) -> Callable[..., tuple[Tensor, ...]]:
    def outputs(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return tuple(x.new_empty(x.shape[1], dtype=dtype) for _ in range(count))

    return outputs


# The shapes of the results of BatchNorm's kernels, which torch does not have for meta tensors.
_CUDA_ONLY: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _per_channel(2),
    "batch_norm_update_stats": _per_channel(2),
    "batch_norm_gather_stats": _per_channel(2),
    "batch_norm_gather_stats_with_counts": _per_channel(2),
    "batch_norm_backward_reduce": _per_channel(4),
    "batch_norm_elemt": lambda x, *_: torch.empty_like(x),
    "batch_norm_backward_elemt": lambda grad, *_: torch.empty_like(grad),
}


@contextlib.contextmanager
def as_if_cuda() -> Iterator[None]:
    """Meta tensors answer `is_cuda` with True, so that code takes its CUDA branch."""
    make_tensor = torch.tensor

    def tensor(data: Any, *, device: Any = None, **options: Any) -> Tensor:
        return make_tensor(data, **options).to(device)  # the blocking copy that CUDA would make

    with (
        mock.patch.object(Tensor, "is_cuda", property(lambda self: self.is_meta), create=True),
        mock.patch.object(torch, "tensor", tensor),
    ):
        yield


@contextlib.contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """This process is the first of `count` ranks. Collectives return at once, with no values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def random_batch(model: Any, images: int, device: str = "cpu") -> Batch:
    """With the views that the model's config asks for."""
    sizes = [view.crop_size for view in model.cfg.augmentations for _ in range(view.count)]
    views = [torch.randn(images, 3, size, size, device=device) for size in sizes]
    indexes = torch.arange(images, device=device)
    return Batch(indexes, views, indexes % 2, Geometry.of_whole_images(views))


def take_step(model: Any, optimizer: Any, batch: Any, training_step: Any = None) -> None:
    (training_step or model.training_step)(batch).backward()
    model.before_step()
    optimizer.step()
    model.after_step()
    optimizer.zero_grad()


def count_step(model: Any, images: int = 2, ranks: int = 1, device: str = "meta") -> Counts:
    """The counts of a method's second step. It moves `model` to `device`.

    On `meta` the step takes CUDA's branch, but attention falls apart into many operators. On `cpu`
    attention is one operator, as on a GPU, and no wait is seen.
    """
    group = fake_ranks(ranks) if ranks > 1 else contextlib.nullcontext()
    with group, as_if_cuda():
        optimizer = model.to(device).prepare(1000, steps_per_epoch=100)
        batch = random_batch(model, images, device)
        for _ in range(2):  # the first step also makes the optimizer's state
            with Counts() as counts:
                take_step(model, optimizer, batch)
    return counts


class Graphs:
    """A backend for `torch.compile` that counts graphs, and runs them as they were traced."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, graph: torch.fx.GraphModule, _: Any) -> Any:
        self.count += 1
        return graph.forward


def cuda_source(function: Callable[..., Any], *specs: tuple[Sequence[int], torch.dtype]) -> str:
    """Inductor's code for an H100. `function` returns a tuple, and takes tensors of these (shape,
    dtype). Each `.run(` in the code launches a Triton kernel. It needs torch's CUDA build."""
    from torch._inductor import debug, decomposition, graph, virtualized
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import proxy_tensor, symbolic_shapes

    card = types.SimpleNamespace(
        name="H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        warp_size=32,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        total_memory=80 << 30,
        gcnArchName="",
    )
    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        "torch.cuda.get_device_properties": card,
        f"{interface}.get_device_properties": card,
        f"{interface}.Worker.get_device_properties": card,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "x",
    }
    mode = FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), static_shapes=True)
    with contextlib.ExitStack() as stack:
        for name, value in answers.items():
            stack.enter_context(mock.patch(name, return_value=value))
        with mode:
            args = [torch.empty(shape, dtype=dtype, device="cuda:0") for shape, dtype in specs]
            table = decomposition.select_decomp_table()
            traced = proxy_tensor.make_fx(torch.func.functionalize(function), table)(*args)
        lowering = graph.GraphLowering(traced, args, shape_env=mode.shape_env)
        stack.enter_context(virtualized.V.set_fake_mode(mode))
        stack.enter_context(virtualized.V.set_graph_handler(lowering))
        stack.enter_context(virtualized.V.set_debug_handler(debug.DebugContext()))
        lowering.run(*args)
        return lowering.codegen()[0].value
