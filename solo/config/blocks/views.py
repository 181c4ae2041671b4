"""An entry of `augmentations`."""

from dataclasses import dataclass, field
from typing import Annotated, Generic, Literal

from solo.config.blocks.auto import AUTO_DEFAULT, A
from solo.config.fields import (
    NonNegative,
    Positive,
    Probability,
    Range,
    Share,
    Side,
    SmallCount,
)
from solo.config.freezing import Block

Shape = tuple[int, int]  # height and width


def as_shape(size: int | Shape) -> Shape:
    return (size, size) if isinstance(size, int) else size


def as_size(shape: Shape) -> int | Shape:
    """As `crop_size` spells it: a square is one number, so that sizes can be compared."""
    return shape[0] if shape[0] == shape[1] else shape


def shape_in_words(size: int | Shape) -> str:
    height, width = as_shape(size)
    return f"{height} px" if height == width else f"[{height}, {width}] px"


@dataclass(slots=True)
class ResizedCrop(Block, Generic[A]):
    enabled: bool = True  # If false, the view is a centre crop.
    # The smallest crop, as a fraction of the image's area. `auto` is 0.3 for views of up to 64 px,
    # and otherwise 0.08.
    crop_min_scale: Share | A = 0.08
    crop_max_scale: Share = 1.0  # The largest crop, as a fraction of the image's area.
    # Where a crop lies when its drawn size does not fit into a [long image](images.md#long-images).
    # `auto` is `random` if some images are long, and otherwise `center`.
    fallback: Literal["random", "center"] | A = AUTO_DEFAULT


@dataclass(slots=True)
class ColorJitter(Block):
    prob: Probability = 0.0  # The probability of applying it.
    brightness: NonNegative = 0.4  # Brightness is scaled by a factor within 1 ± this.
    contrast: NonNegative = 0.4  # Contrast is scaled by a factor within 1 ± this.
    saturation: NonNegative = 0.2  # Saturation is scaled by a factor within 1 ± this.
    # Hue is shifted by up to this fraction of the colour circle.
    hue: Annotated[float, Range(0, 0.5)] = 0.1


@dataclass(slots=True)
class Blur(Block, Generic[A]):
    prob: Probability = 0.0  # The probability of applying it.
    min_sigma: Positive = 0.1  # The smallest standard deviation of the blur, in pixels.
    # The largest standard deviation of the blur, in pixels. `auto` is 2 at 224 px, and in
    # proportion at other sizes.
    max_sigma: Positive | A = 2.0


@dataclass(slots=True)
class Chance(Block):
    prob: Probability = 0.0  # The probability of applying it.


@dataclass(slots=True)
class View(Block, Generic[A]):
    """One entry of `augmentations`. The operations run in this order."""

    rrc: ResizedCrop[A] = field(default_factory=ResizedCrop)  # Random resized crop.
    color_jitter: ColorJitter = field(default_factory=ColorJitter)  # Colour jitter.
    grayscale: Chance = field(default_factory=Chance)  # Conversion to grayscale.
    gaussian_blur: Blur[A] = field(default_factory=Blur)  # Gaussian blur.
    solarization: Chance = field(default_factory=Chance)  # Inversion of the bright pixels.
    equalization: Chance = field(default_factory=Chance)  # Histogram equalization.
    horizontal_flip: Chance = field(default_factory=Chance)  # A left-right flip.
    vertical_flip: Chance = field(default_factory=Chance)  # An upside-down flip.
    rotate90: Chance = field(default_factory=Chance)  # A rotation by 90, 180 or 270 degrees.
    # A RandAugment policy in timm's notation, such as `rand-m9-mstd0.5-inc1`.
    rand_augment: str | None = None
    # The image size (resolution) of the view in pixels: a square's side, or `[height, width]`.
    # `auto` is the input size of the starting weights, or else the images' median shorter side,
    # limited to 16 to 224 px and rounded to whole patches.
    crop_size: Side | tuple[Side, Side] | A = AUTO_DEFAULT
    # For local crops with `crop_size: auto`: their size as a fraction of the global crops' size.
    relative_size: Share = 1.0
    # How many views of each image are made with these settings. `auto` is 2 local crops if the
    # global ones have up to 64 px, and otherwise 6.
    num_crops: SmallCount | A = 1
    # Set by solo: which [transform of yours](augmentation.md#your-own-transforms) made the view.
    transform: str | None = None

    def __post_init__(self) -> None:
        Block.__post_init__(self)
        if isinstance(self.crop_size, tuple):
            self.crop_size = as_size(self.crop_size)

    @property
    def count(self) -> int:
        """`num_crops`, where `auto` is six until the images turn out to be small."""
        return self.num_crops if isinstance(self.num_crops, int) else 6


@dataclass(slots=True)
class ViewStage(Block):
    """One entry of `view_schedule`."""

    # The fraction of the run at which this stage ends. It must be above the last entry's.
    until: Share = 0.5
    # The views' size as a fraction of their `crop_size`. It is rounded to a size that suits the
    # backbone, and global views keep at least 16 px, or 4 patches, on a side. A backbone that takes
    # only one size, such as Swin, keeps it.
    size: Share = 1.0
    # The strength of the augmentations: 1 is as configured, and 0 leaves only flips, rotations,
    # RandAugment and the largest crops. It scales the colour jitter, the range of the crop's area,
    # and the probabilities of grayscale, blur, solarization and equalization.
    strength: Probability = 1.0
