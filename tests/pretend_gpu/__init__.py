"""A GPU for machines without one: tensors stay on the CPU, and say that they are on `cuda:0`.

Code takes its CUDA branches with real values, backward included. CONTRIBUTING.md says what that
shows, and what it cannot.
"""

import contextlib

from tests.pretend_gpu import runtime, steps, tensors
from tests.pretend_gpu.state import Gpu


@contextlib.contextmanager
def pretend_gpu():
    """Gives the `Gpu`, whose `faults` the caller must look at. Afterwards torch is as it was, and
    what was on the GPU is on the CPU."""
    gpu = Gpu()
    with contextlib.ExitStack() as stack:
        for part in (runtime, steps, tensors):
            for context in part.replacements(gpu):
                stack.enter_context(context)
        yield gpu
