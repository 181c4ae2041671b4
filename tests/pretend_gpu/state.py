"""What the pretend GPU remembers."""

import collections
import contextlib
import sys
import warnings
from pathlib import Path

import torch

_ROOT = Path(__file__).parents[2]
_OURS = tuple(f"{_ROOT / folder}/" for folder in ("solo", "scripts", "tests"))
_SYNCHRONIZING = "called a synchronizing CUDA operation"  # torch's words


def _place():
    """The innermost lines of the project that are running."""
    found = []
    frame = sys._getframe()
    while frame and len(found) < 3:
        path = Path(frame.f_code.co_filename)
        if str(path).startswith(_OURS) and path.parent != Path(__file__).parent:
            found.append(f"{path.relative_to(_ROOT)}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(found)


class Gpu:
    def __init__(self):
        self.faults = collections.Counter()  # by description, with the place in the code
        self.compilations = 0  # calls of torch.compile, which compiles nothing here
        self.generator = torch.Generator()
        self.sync_debug_mode = 0
        self._waits = None  # a list, while they are being collected

    def refuse(self, message):
        """Raise CUDA's error. It is noted too, since the caller may catch it and fall back."""
        self.faults[f"{message}, at {_place()}"] += 1
        raise RuntimeError(message)

    def wait(self, cause):
        """The host would now wait for all that the GPU has been given."""
        if self._waits is not None:
            self._waits.append(f"{cause}, at {_place()}")
        if self.sync_debug_mode == 1:
            warnings.warn(f"{_SYNCHRONIZING}: {cause}", stacklevel=2)
        elif self.sync_debug_mode == 2:
            raise RuntimeError(f"{_SYNCHRONIZING}: {cause}")

    @contextlib.contextmanager
    def collecting_waits(self):
        """Gives the list of the waits in this block. No block around it hears of them."""
        outer, self._waits = self._waits, []
        try:
            yield self._waits
        finally:
            self._waits = outer

    def report(self):
        """The faults, a line each, or else an empty string."""
        return "\n".join(f"{fault} ({count}×)" for fault, count in self.faults.items())
