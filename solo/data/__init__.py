"""The input path: sources, the keyed order of samples, augmentation and loading.

This file is for users. solo's own modules import from the package's other files.
"""

from typing import Any

from solo.data.decode.decoder import read_image
from solo.lazy import submodule

__all__ = ["pretrain_batches", "read_image"]


def __getattr__(name: str) -> Any:
    if name != "pretrain_batches":
        return submodule(__name__, name)
    from solo.api import pretrain_batches

    return pretrain_batches
