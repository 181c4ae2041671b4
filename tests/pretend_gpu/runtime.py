"""What `torch.cuda` and `torch.accelerator` answer."""

import contextlib
import types
from unittest import mock

import torch

from tests.pretend_gpu.tensors import CUDA

_CARD = types.SimpleNamespace(
    name="Pretend GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
)
_DO_NOTHING = "init set_device empty_cache reset_peak_memory_stats"
_MEMORY_FIGURES = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
_AUTOCAST = "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype"


def _always(value):
    return lambda *_, **__: value


def _streams(gpu):
    class Stream:
        """All work is done at once, so there is nothing to order."""

        __init__ = wait_stream = wait_event = record = _always(None)
        is_capturing = _always(False)

        def synchronize(self):
            gpu.wait("synchronize")

    return {
        "Stream": Stream,
        "Event": Stream,
        "current_stream": Stream,
        "stream": _always(contextlib.nullcontext()),
        "synchronize": lambda device=None: Stream().synchronize(),
    }


def _cuda(gpu):
    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    def graph():
        raise RuntimeError("the pretend GPU has no CUDA graphs")

    class Device(contextlib.nullcontext):
        """`torch.cuda.device`, which torch also uses as a type."""

    return {
        **dict.fromkeys(_DO_NOTHING.split(), _always(None)),
        **dict.fromkeys(_MEMORY_FIGURES.split(), _always(0)),
        **_streams(gpu),
        "_initialized": True,  # gradient checkpointing asks, before it keeps the generator's state
        "is_available": _always(True),
        "is_bf16_supported": _always(True),
        "is_current_stream_capturing": _always(False),
        "device": Device,
        "device_count": _always(1),
        "current_device": _always(0),
        "get_device_properties": _always(_CARD),
        "mem_get_info": _always((_CARD.total_memory, _CARD.total_memory)),
        "manual_seed": gpu.generator.manual_seed,
        "manual_seed_all": gpu.generator.manual_seed,
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        "get_rng_state_all": lambda: [gpu.generator.get_state()],
        "set_rng_state_all": lambda states: gpu.generator.set_state(*states),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": graph,
    }


def _accelerator(gpu):
    streams = _streams(gpu)
    return {
        "current_accelerator": _always(torch.device(CUDA.type)),
        "is_available": _always(True),
        "current_device_index": _always(0),
        "set_device_index": _always(None),
        "current_stream": streams["current_stream"],
        "synchronize": streams["synchronize"],
    }


def _on_the_cpu(switch):
    """CUDA's autocast becomes the CPU's, so that the dtypes are mixed in earnest."""
    return lambda *args: switch(*("cpu" if arg == "cuda" else arg for arg in args))


def replacements(gpu):
    def uncompiled(model=None, **_):
        gpu.compilations += 1
        return (lambda function: function) if model is None else model

    autocast = {name: _on_the_cpu(getattr(torch, name)) for name in _AUTOCAST.split()}
    seeing_no_kernels = {"start": _always(None), "stop": _always(None), "events": _always([])}
    return [
        mock.patch.multiple(torch.profiler.profile, **seeing_no_kernels),
        mock.patch.multiple(torch.cuda, **_cuda(gpu)),
        mock.patch.multiple(torch.accelerator, **_accelerator(gpu)),
        mock.patch.multiple(torch, compile=uncompiled, **autocast),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", _always(None), create=True),
    ]
