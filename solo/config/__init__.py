"""YAML and overrides in, typed dataclasses out. Importing this package imports no torch.

This file is for users. solo's own modules import from the package's other files.
"""

from typing import Any

from solo.config.schema import Config
from solo.lazy import submodule

__all__ = ["Config", "load_config"]


def __getattr__(name: str) -> Any:
    if name != "load_config":
        return submodule(__name__, name)
    from solo.api import load_config

    return load_config
