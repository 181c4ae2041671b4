"""Starting child processes that neither run the user's script again nor outlive their parent."""

import contextlib
import io
import multiprocessing
import os
import pickle
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


def exit_with_parent() -> None:
    """Call this in a child. It then ends as soon as its parent does, however that happens."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def without_main_script() -> Iterator[None]:
    """Children that start by spawn or forkserver in here do not import the user's script.

    Without a main guard, each would otherwise start the run again. multiprocessing leaves out a
    main module whose spec has the name `__main__`.
    """
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


class ByValue:
    """Unpickles as `value`, along with the classes and functions that the script defined for it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(self.value)
        return pickle.loads, (buffer.getvalue(),)


class _Pickler(cloudpickle.Pickler):
    # multiprocessing's own rules pass shared tensors and pipes without copying them.
    dispatch_table = ChainMap(
        cloudpickle.Pickler.dispatch_table, vars(ForkingPickler)["_extra_reducers"]
    )
