"""Counting the bytes of the tensors that a piece of code holds at one time."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """The peak of the memory that operators allocate inside the block, on real or fake tensors.

    Tensors that existed before are not counted, and neither is a kernel's own scratch memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self.live = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _storages(tree_leaves((args, kwargs)))
        for key, storage in _storages(tree_leaves(result)).items():
            if key not in inputs:  # otherwise it is a view, or was changed in place
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, size: int) -> None:
        self.live -= size


def bytes_of(values: Iterable[Any]) -> int:
    """The memory of the tensors among `values`. What they share counts once."""
    return sum(storage.nbytes() for storage in _storages(values).values())


def _storages(values: Iterable[Any]) -> dict[int, UntypedStorage]:
    found = [value.untyped_storage() for value in values if isinstance(value, Tensor)]
    return {id(storage): storage for storage in found}
