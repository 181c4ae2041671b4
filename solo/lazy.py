"""Importing a package's modules at their first use, so that `import solo` reaches every name."""

from importlib import import_module
from types import ModuleType


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: its module of that name, or an AttributeError."""
    whole = f"{package}.{name}"
    if name.isidentifier() and not name.startswith("_"):
        try:
            return import_module(whole)
        except ModuleNotFoundError as error:
            if error.name != whole:  # the module exists, and lacks a package
                raise
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
