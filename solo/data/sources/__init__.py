"""Collections of images: each is a length and, at each position, an image and a label."""

from functools import partial
from typing import TYPE_CHECKING

from solo.lazy import submodule

if not TYPE_CHECKING:  # where it would hide a misspelt import
    __getattr__ = partial(submodule, __name__)
