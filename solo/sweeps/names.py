"""What a point's folder is called."""

import re
from typing import Any

from solo.config.dump import digest

_LONGEST_NAME = 100  # before the digest
_LONGEST_PATH = 48
_FORMERLY_LONGEST_NAME = 48


def folder_name(values: dict[str, Any]) -> str:
    """The swept values in readable form, and a digest that tells apart what that leaves out."""
    return _name({key: _end_of_path(str(value)) for key, value in values.items()}, values)


def former_folder_name(values: dict[str, Any]) -> str:
    """The name in older sweeps, which kept the start of a long path and not its end."""
    return _name(values, values, _FORMERLY_LONGEST_NAME)


def _name(shown: dict[str, Any], values: dict[str, Any], longest: int = _LONGEST_NAME) -> str:
    words = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in sorted(shown.items()))
    readable = re.sub(r"[^\w.,=]+", "-", words, flags=re.ASCII).strip("-.")[:longest]
    return f"{readable}-{digest(values)[:6]}".lstrip("-")


def _end_of_path(text: str) -> str:
    """Long paths differ at their ends, as in `RUN/step-50.ckpt`. Other texts stay as they are."""
    if "/" not in text or len(text) <= _LONGEST_PATH:
        return text
    end = text[-_LONGEST_PATH:]
    return end.partition("/")[2] if end.count("/") > 1 else end
