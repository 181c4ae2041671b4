"""YAML and overrides in, typed dataclasses out. Importing this package imports no torch."""

from solo.config.load import load_config
from solo.config.schema import Config

__all__ = ["Config", "load_config"]
