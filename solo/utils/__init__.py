"""The helpers that programs written for solo-learn import, under solo-learn's names."""

from functools import partial
from typing import TYPE_CHECKING

from solo.lazy import submodule

if not TYPE_CHECKING:  # where it would hide a misspelt import
    __getattr__ = partial(submodule, __name__)
