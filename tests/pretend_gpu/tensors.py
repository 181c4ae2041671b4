"""Where tensors are, and what Python is told about that.

A tensor is on the GPU if its storage has a mark, so views and `.data` follow by themselves.
"""

from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from tests.pretend_gpu.operators import Operators, on_gpu, place, tensors_in

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_ANSWERS_ON_THE_GPU = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Transfer(torch.autograd.Function):
    """A copy to the other side, whose gradient comes back."""

    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.to_gpu = to_gpu
        with torch._C.DisableTorchFunction():
            return place(tensor.clone(), to_gpu)

    @staticmethod
    def backward(ctx, grad):
        return _Transfer.apply(grad, not ctx.to_gpu), None


class Calls(TorchFunctionMode):
    """Sees Python's calls of torch, and takes `cuda` out of them before torch itself would."""

    def __init__(self, gpu, operators):
        super().__init__()
        self.gpu = gpu
        self.operators = operators
        self.special = {
            Tensor.to: self.to,
            Tensor.cuda: lambda tensor, device=CUDA, **options: self.to(tensor, CUDA, **options),
            Tensor.cpu: lambda tensor, **options: self.to(tensor, CPU, **options),
            Tensor.type_as: self.to,
            Tensor.new_tensor: self.new_tensor,
            Tensor.numpy: self.numpy,
            Tensor.__array__: lambda tensor, *dtype: self.numpy(tensor).__array__(*dtype),
            Tensor.tolist: lambda tensor: self.to(tensor, CPU).tolist(),
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in self.special:
            return self.special[func](*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor, torch.asarray):
            return self.from_data(func, *args, **kwargs)
        if func in _ANSWERS_ON_THE_GPU and on_gpu(args[0]):
            return _ANSWERS_ON_THE_GPU[func]
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if kwargs.get("device") is None:
            wanted = any(map(on_gpu, tensors_in((*args, *kwargs.values()))))
            return self.operators.call(func, args, kwargs, wanted)
        wanted = _is_cuda(kwargs["device"])
        kwargs = kwargs | {"device": CPU} if wanted else kwargs
        return place(self.operators.call(func, args, kwargs, wanted), wanted)

    def to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            other, *rest = args
            args = CUDA if on_gpu(other) else other.device, other.dtype, *rest
        device, dtype, non_blocking, form = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(
            device=CPU if to_gpu else device,
            dtype=dtype,
            copy=copy,
            memory_format=form or torch.preserve_format,
        )
        if to_gpu == on_gpu(tensor) or moved.is_meta:
            return moved
        if tensor.numel() and not non_blocking:
            self.gpu.wait(f"a blocking copy to {device.type}")
        return _Transfer.apply(moved, to_gpu)

    def from_data(self, make, data, *args, device=None, **kwargs):
        if not isinstance(data, Tensor) and any(map(on_gpu, tree_leaves(data))):
            self.gpu.wait("a tensor made of the GPU's numbers")
        if device is None or torch.device(device).type == "meta":
            return make(data, *args, device=device, **kwargs)
        requires_grad = kwargs.pop("requires_grad", False)
        made = self.to(make(data, *args, device=CPU, **kwargs), device)
        return made.requires_grad_() if requires_grad else made

    def new_tensor(self, like, data, **kwargs):
        defaults = {"dtype": like.dtype, "device": CUDA if on_gpu(like) else like.device}
        return self.from_data(torch.tensor, data, **defaults | kwargs)

    def numpy(self, tensor, force=False):
        if on_gpu(tensor) and not force:
            self.gpu.refuse("can't convert cuda:0 device type tensor to numpy")
        return (self.to(tensor, CPU) if force else tensor).numpy(force=force)


def replacements(gpu):
    operators = Operators(gpu)
    calls = Calls(gpu, operators)
    run_backward = torch.autograd._engine_run_backward
    group = torch._C._group_tensors_by_device_and_dtype
    deepcopy = Tensor.__deepcopy__

    def backward(*args, **kwargs):
        with calls:  # torch leaves a mode while it handles a call, and backward runs Python too
            return run_backward(*args, **kwargs)

    def grouped(lists, with_indices=False):
        """How optimizers and gradient clipping learn the device."""
        return {
            (CUDA if on_gpu(members[0][0]) else device, dtype): (members, indexes)
            for (device, dtype), (members, indexes) in group(lists, with_indices).items()
        }

    def copied(tensor, memo):
        with torch._C.DisableTorchFunction(), operators.unchecked():
            copy = deepcopy(tensor, memo)
        return place(copy, on_gpu(tensor))

    def pinned(tensor, device=None):
        """Not left to `calls`, since a loader pins in a thread, and modes hold for one thread."""
        if on_gpu(tensor):
            gpu.refuse("only dense CPU tensors can be pinned")
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    def record_stream(tensor, stream):
        if not on_gpu(tensor):
            gpu.refuse("record_stream was given a CPU tensor")

    def described(tensor):
        """Checkpointing compares what it recomputes with what it saw when `calls` was not asked."""
        return {"shape": tensor.shape, "dtype": tensor.dtype, "on_gpu": on_gpu(tensor)}

    return [
        mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=described),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        mock.patch.multiple(
            Tensor, pin_memory=pinned, record_stream=record_stream, __deepcopy__=copied
        ),
        operators,
        calls,
    ]
