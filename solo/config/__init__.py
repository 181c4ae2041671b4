"""YAML and overrides in, typed dataclasses out. Nothing here imports torch."""

from solo.config.load import load_config
from solo.config.schema import Config

__all__ = ["Config", "load_config"]
