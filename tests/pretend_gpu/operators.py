"""CUDA's rules for each operator: what it refuses, where it waits, and where its results lie."""

import contextlib

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# The host needs their values: as the result, for the result's shape, or to check for an error.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_matrix_exp"),
}
# From the documentation of torch.use_deterministic_algorithms
_NEVER_DETERMINISTIC = {
    *("_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward"),
    *("upsample_bicubic2d_backward", "_upsample_bicubic2d_aa_backward"),
    *("_upsample_bilinear2d_aa_backward", "grid_sampler_2d_backward", "nll_loss2d_forward"),
}
_COPYING = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WITHOUT_HOST_SCALARS = {"cat", "stack"}  # the others take a 0-d tensor on the host as a number
_ON_ANY_DEVICES = {"set_", "is_set_to", "is_same_size", "_has_compatible_shallow_copy_type"}
_MIXED = "Expected all tensors to be on the same device, but {} got cuda:0 and cpu"


def _storage(tensor):
    """None for what holds no real values, such as meta and fake tensors."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return None
    with torch._C.DisableTorchFunction():
        real = tensor.is_cpu and torch._C._has_storage(tensor)
        return tensor.untyped_storage() if real else None


def on_gpu(tensor):
    return getattr(_storage(tensor), "on_pretend_gpu", False)


def place(tensor, gpu):
    if (storage := _storage(tensor)) is not None:
        storage.on_pretend_gpu = gpu
    return tensor


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (each for each in value if isinstance(each, Tensor))


class Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.checking = True
        # torch's C++ makes tensors "on its argument's device", which it knows as the CPU. They go
        # where the call from Python is working.
        self.call_is_on_gpu = False

    def call(self, func, args, kwargs, is_on_gpu):
        outer, self.call_is_on_gpu = self.call_is_on_gpu, is_on_gpu
        try:
            if func is torch.nn.functional.one_hot:  # only on a CPU does it read the values
                with self.unchecked():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        finally:
            self.call_is_on_gpu = outer

    @contextlib.contextmanager
    def unchecked(self):
        outer, self.checking = self.checking, False
        try:
            yield
        finally:
            self.checking = outer

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if func.is_view:
                return func(*args, **kwargs)
            inputs = list(tensors_in((*args, *kwargs.values())))
            on_host = [tensor for tensor in inputs if not on_gpu(tensor)]
            if not (len(on_host) < len(inputs) if inputs else self.call_is_on_gpu):
                return func(*args, **kwargs)
            name = func.overloadpacket.__name__
            if self.checking:
                self.check(func, name, args, kwargs, on_host)
            draws = torch.Tag.nondeterministic_seeded in func.tags
            with self.own_generator() if draws else contextlib.nullcontext():
                result = func(*args, **kwargs)
            if name not in _COPYING and name not in _ON_ANY_DEVICES:
                for tensor in tensors_in([result]):
                    place(tensor, True)
            return result

    @contextlib.contextmanager
    def own_generator(self):
        hosts = torch.default_generator.get_state()
        torch.default_generator.set_state(self.gpu.generator.get_state())
        try:
            yield
        finally:
            self.gpu.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(hosts)

    def check(self, func, name, args, kwargs, on_host):
        if kwargs.get("generator") is not None:
            self.gpu.refuse("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in _NEVER_DETERMINISTIC and torch.get_deterministic_debug_mode() == 2:
            self.gpu.refuse(f"{name} does not have a deterministic implementation")
        if name in _COPYING:
            self.check_copy(*args, **kwargs)
        elif name in _INDEXING:
            self.check_indexing(name, *args[:3])
        elif on_host and name not in _ON_ANY_DEVICES:
            self.check_host_tensors(func, name, args, kwargs, on_host)
        counts_itself = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _WAITING or counts_itself:
            self.gpu.wait(".item()" if name == "_local_scalar_dense" else name)

    def check_copy(self, targets, sources, non_blocking=False):
        pairs = zip(tensors_in([targets]), tensors_in([sources]), strict=True)
        if not non_blocking and any(on_gpu(a) != on_gpu(b) and a.numel() for a, b in pairs):
            self.gpu.wait("a blocking copy_")

    def check_indexing(self, name, tensor, indexes, values=None):
        indexes = list(tensors_in(indexes))
        values_on_host = values is not None and not on_gpu(values)
        if not on_gpu(tensor) or (values_on_host and values.dim()):
            self.gpu.refuse(_MIXED.format(name))
        masks = [index for index in indexes if index.dtype == torch.bool]
        if not all(map(on_gpu, indexes)):
            self.gpu.wait("an index from the host")
        elif masks and not (values_on_host and len(indexes) == 1):  # that is a masked_fill_
            self.gpu.wait("a mask as an index")
        elif values_on_host and not masks:
            self.gpu.wait("a number from the host, put at an index")

    def check_host_tensors(self, func, name, args, kwargs, on_host):
        written = []
        if func._schema.is_mutable:
            written = tensors_in([kwargs["out"] if "out" in kwargs else args[0]])
        are_numbers = name not in _WITHOUT_HOST_SCALARS and not any(t.dim() for t in on_host)
        if not (are_numbers and all(map(on_gpu, written))):
            self.gpu.refuse(_MIXED.format(name))
