"""`transform=`: the user's own callables in place of `augmentations`."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from solo.config.blocks.views import View
from solo.data.augment import generators
from solo.data.decode import formats
from solo.data.decode.values import full_scale
from solo.errors import ConfigError, log

_CONTRACT = "A transform returns a PIL image, or a C×H×W tensor that is not yet normalised."
_LISTS = (list, tuple, torch.nn.ModuleList)


class OwnTransform:
    """One callable, which makes one view of an image or a list of them."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name  # in messages
        self.generators = generators.generators_in(function)
        packages = {kind.__module__.partition(".")[0] for kind in type(function).__mro__}
        self.takes_arrays = "albumentations" in packages

    def __reduce__(self) -> tuple[Any, ...]:
        """A module's globals are not copied to a worker, so it looks for the generators anew."""
        return OwnTransform, (self.function, self.name)

    def __call__(self, pixels: np.ndarray, key: int, image: str) -> list[np.ndarray]:
        """Decoded H×W×C pixels -> views from 0 to 255. This seeds the global generators."""
        generators.seed_all(key, self.generators)
        try:
            if self.takes_arrays:
                array = pixels.copy() if pixels.dtype == np.uint8 else _as_floats(pixels)
                made = self.function(image=array)["image"]
            else:
                made = self.function(_as_input(pixels))
        except Exception as error:
            given = "an array" if self.takes_arrays else type(_as_input(pixels)).__name__
            raise ConfigError(
                f"{self.name} failed on {image} (given as {given}, of height × width × channels "
                f"{pixels.shape}): {type(error).__name__}: {error}"
            ) from error
        views = made if isinstance(made, list | tuple) and made else [made]
        return [self._as_view(view, pixels.shape[2], image) for view in views]

    def _as_view(self, made: Any, channels: int, image: str) -> np.ndarray:
        if isinstance(made, Image.Image):
            view = formats.from_pillow(made).pixels
        elif isinstance(made, torch.Tensor) and made.ndim == 3 and made.numel():
            tensor = made.float() if made.is_floating_point() else made
            view = tensor.permute(1, 2, 0).numpy(force=True)
        elif isinstance(made, np.ndarray) and made.ndim in (2, 3) and made.size:
            view = np.atleast_3d(made)
        else:
            shape = f" of shape {tuple(made.shape)}" if hasattr(made, "shape") else ""
            raise ConfigError(f"{self.name} returns a {type(made).__name__}{shape}. {_CONTRACT}")
        if view.shape[2] == 1 and channels == 3:
            view = view.repeat(3, axis=2)
        if view.shape[2] != channels:
            found = tuple(getattr(made, "shape", view.shape))
            raise ConfigError(
                f"{self.name} returns {view.shape[2]} channels (shape {found}), but data.channels "
                f"is {channels}. {_CONTRACT}"
            )
        if view.dtype == np.uint8:
            return view
        view = _as_floats(formats.standard(view)) * np.float32(255)
        if not np.isfinite(view).all():
            raise ConfigError(f"{self.name} returns NaN or infinity for {image}.")
        return view

    @property
    def description(self) -> str:
        """For the run's config. The digest changes with the settings that its `repr` shows."""
        text = re.sub(r" at 0x[0-9a-fA-F]+|__(mp_)?main__\.", "", repr(self.function))
        kind = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{kind} {hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _as_floats(pixels: np.ndarray) -> np.ndarray:
    return pixels.astype(np.float32) / np.float32(full_scale(pixels))


def _as_input(pixels: np.ndarray) -> Image.Image | torch.Tensor:
    """A copy, so that a transform that works in place leaves the other views alone."""
    channels = pixels.shape[2]
    if pixels.dtype == np.uint8 and channels in (1, 3):
        return Image.fromarray(pixels[..., 0] if channels == 1 else pixels).copy()
    return torch.from_numpy(_as_floats(pixels)).permute(2, 0, 1)


def own_transforms(given: Any) -> list[OwnTransform]:
    """From `transform=`, which is one callable or a list of them."""
    named = {"transform": given}
    if isinstance(given, _LISTS):
        named = {f"transform[{number}]": function for number, function in enumerate(given)}
    if not named or not all(map(callable, named.values())):
        raise ConfigError(
            f"transform must be a list with one callable for each view, not {given!r}."
        )
    return [OwnTransform(function, name) for name, function in named.items()]


def views_made_by(given: Any, images: dict[str, np.ndarray], fewest: int) -> list[View]:
    """Try `transform=` on a few named images. Returns an entry of `augmentations` for each view.

    A lone callable that makes one view is used for each of the `fewest` views that a method needs.
    """
    views = []
    with generators.keeping_global_generators():
        for transform in own_transforms(given):
            for height, width in _tried(transform, images):
                views.append(View(crop_size=(height, width), transform=transform.description))
    if len(views) == 1 and not isinstance(given, _LISTS):
        views[0].num_crops = fewest
    elif len(views) < fewest:
        raise ConfigError(
            f"transform: this method needs {fewest} views, and the list makes {len(views)}. Give "
            "one callable for each view, or a single one without a list for all of them."
        )
    return views


def _tried(transform: OwnTransform, images: dict[str, np.ndarray]) -> list[tuple[int, ...]]:
    """The heights and widths of its views."""
    shapes: list[tuple[int, ...]] = []
    repeatable = True
    for key, (name, pixels) in enumerate(images.items()):
        views = transform(pixels, key, name)
        shapes = shapes or [view.shape[:2] for view in views]
        check_shapes(transform, views, shapes, name)
        repeatable &= all(map(np.array_equal, views, transform(pixels, key, name)))
        if pixels.dtype.kind != "f":
            _check_not_normalised(transform, views)
    if generators.find_in(transform.function, _normalises):
        raise ConfigError(
            f"{transform.name} normalises its views, and solo would do so again. Leave out "
            "Normalize, and set data.mean and data.std if they must have certain values."
        )
    if not repeatable:
        log.warning(
            f"{transform.name} gives different views for one seed, so the result will depend on "
            "the number of GPUs and workers, and on interruptions. Let it draw from the global "
            "generator of random, numpy or torch, and keep no state between calls."
        )
    return shapes


def check_shapes(
    transform: OwnTransform, views: list[np.ndarray], shapes: Sequence[tuple[int, ...]], image: str
) -> None:
    found = [view.shape[:2] for view in views]
    if found != list(shapes):
        raise ConfigError(
            f"{transform.name} gives (height, width) {', '.join(map(str, found))} for {image}, but "
            f"{', '.join(map(str, shapes))} for another image. A view must have one size: end "
            "the transform with a crop or a resize to a fixed height and width."
        )


def _normalises(step: Any) -> bool:
    """torchvision's, albumentations' or kornia's. With a mean of 0 it may only scale to 0 to 1."""
    return type(step).__name__ == "Normalize" and bool(np.any(np.asarray(getattr(step, "mean", 0))))


def _check_not_normalised(transform: OwnTransform, views: list[np.ndarray]) -> None:
    """Added noise may leave 0 to 1 a little, but it does not move whole regions out."""
    for view in views:
        values = view / 255
        if np.mean((values < -0.6) | (values > 1.6)) > 0.1:
            raise ConfigError(
                f"{transform.name} returns values from {values.min():.3g} to {values.max():.3g}, "
                "where floats must go from 0 to 1. Leave out Normalize, since solo normalises "
                "with data.mean and data.std, or scale the values, as ToTensor does."
            )
