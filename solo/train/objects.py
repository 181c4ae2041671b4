"""The Python objects that a caller passes beside the config."""

from dataclasses import dataclass, fields
from typing import Any

import cloudpickle

from solo.errors import ConfigError


@dataclass(frozen=True)
class UserObjects:
    """Each field is the argument of `solo.pretrain` that has its name, or None.

    One process uses the caller's own objects. If solo starts several, each gets a copy.
    """

    dataset: Any = None
    val_dataset: Any = None
    backbone: Any = None
    transform: Any = None
    callbacks: Any = None
    logger: Any = None

    @property
    def datasets(self) -> tuple[Any, Any]:
        return self.dataset, self.val_dataset

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fields as one, so that a callback still refers to the same backbone."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        try:
            return _received, (cloudpickle.dumps(values),)
        except Exception:
            for name, value in values.items():
                check_sendable(name, value)
            raise


NO_OBJECTS = UserObjects()


def check_sendable(argument: str, value: Any) -> None:
    """Raise a ConfigError that names the `argument` if another process cannot be sent `value`."""
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"`{argument}=` cannot be sent to another process ({error}). Let it open its files, "
            "locks and connections at their first use, set devices=1, or start the script with "
            "torchrun, so that each process makes its own."
        ) from error


def _received(pickled: bytes) -> UserObjects:
    try:
        return UserObjects(**cloudpickle.loads(pickled))  # from the process that started this one
    except Exception as error:
        raise ConfigError(
            "The objects given to solo cannot be rebuilt in another process "
            f"({type(error).__name__}: {error}). Define their classes in the script or in a "
            "module that can be imported, set devices=1, or start the script with torchrun."
        ) from error
