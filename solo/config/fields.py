"""The vocabulary of config dataclasses: bounded numbers, `auto` and free-form options."""

from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

__all__ = [
    "AUTO",
    "Auto",
    "Count",
    "NonNegative",
    "PathText",
    "Positive",
    "PositiveInt",
    "Probability",
    "Range",
    "Repeats",
    "Share",
    "Size",
    "Width",
]

AUTO: Final = "auto"
Auto = Literal["auto"]
PATH: Final = "path"

# These limits are far above any real run. They turn a slip of the keyboard into a message, where
# it would otherwise fill the memory or never finish.
MAX_SIZE: Final = 100_000_000
MAX_REPEATS: Final = 10_000
MAX_SIDE: Final = 32_768


@dataclass(frozen=True)
class Range:
    """The values that a number may take.

    Args:
        low: the smallest.
        high: the largest, if there is one.
        open_low: whether `low` itself is refused.

    Example:
        margin: Annotated[float, Range(0, 1)] = 0.2
    """

    low: float
    high: float | None = None
    open_low: bool = False

    def __str__(self) -> str:
        low = f"above {self.low}" if self.open_low else f"at least {self.low}"
        return low if self.high is None else f"{low} and at most {self.high:,}"


class Number(float):
    """In an annotation: an int or a float, which stays what it is."""


Count = Annotated[int, Range(0)]
PositiveInt = Annotated[int, Range(1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(0, open_low=True)]
Probability = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, 1, open_low=True)]  # a fraction above zero
# How many elements a tensor has along one dimension: a layer's width, a queue's length, a batch.
Size = Annotated[int, Range(1, MAX_SIZE)]
Width = Size | Auto  # of a head's layer; `BaseMethod.width` gives `auto` its value
Repeats = Annotated[int, Range(1, MAX_REPEATS)]  # a number of layers or iterations
SmallCount = Annotated[int, Range(0, MAX_REPEATS)]
Side = Annotated[int, Range(1, MAX_SIDE)]  # of an image, in pixels
# As in Lightning: an int is a count, and a float is a fraction, so that 1 is not 1.0.
Limit = Annotated[Number, Range(0, open_low=True)]
PathText = Annotated[str, PATH]  # `~` and environment variables are expanded


class Options(dict[str, Any]):
    """A block whose keys depend on another key. `options.name` reads `options["name"]`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value
