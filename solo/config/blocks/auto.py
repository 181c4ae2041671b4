"""The type of a key that may be `auto` until it is resolved. schema.py explains it."""

from typing import Any

from typing_extensions import TypeVar

from solo.config.fields import (
    AUTO,
    Auto,
)

A = TypeVar("A", default=Auto, covariant=True)
AUTO_DEFAULT: Any = AUTO  # as the default of a key whose type has `A` in it
