"""Running the device's part of augmentation: views of one size together, compiled if possible."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from solo import progress, signals
from solo.config.blocks.views import Shape, shape_in_words
from solo.data.augment import device, fused
from solo.data.augment.device import Operations
from solo.data.augment.normalise import Normaliser
from solo.data.augment.views import Augmented
from solo.data.worker_faults import is_worker_fault
from solo.errors import log

# How far the compiled path may be from the plain one, in levels of 255. In float32 they differ by
# about a thousandth. The margin is for the crop's matrix products, which a GPU rounds to TF32.
_LARGEST_GAP = 2.0
_MEAN_GAP = 0.05
_COMPARED_AT_ONCE = 32  # samples, which bounds the memory that the comparison takes


@dataclass(frozen=True)
class SizeGroup:
    """The views of one size, which are augmented as one batch."""

    shape: Shape
    positions: tuple[int, ...]  # among all the views
    operations: Operations
    crops: bool  # whether the input is whole images, and not crops that workers made


def size_groups(view_set: Augmented, crops: bool) -> list[SizeGroup]:
    groups = []
    for shape in dict.fromkeys(view_set.shapes):
        positions = tuple(n for n, other in enumerate(view_set.shapes) if other == shape)
        operations = Operations.of([view_set.each[n] for n in positions], shape)
        groups.append(SizeGroup(shape, positions, operations, crops))
    return groups


def plain_views(pixels: Tensor, rows: Tensor, group: SizeGroup) -> Tensor:
    """(N, H, W, C) pixels and (N, columns) rows -> (N, h, w, C) views from 0 to 255."""
    images = pixels.permute(0, 3, 1, 2).to(rows.dtype)
    if group.crops:
        images = device.crop(images, rows, group.shape)
    return device.apply(images, rows, group.operations).permute(0, 2, 3, 1)


def fused_views(
    pixels: Tensor, rows: Tensor, group: SizeGroup, scale: Tensor, shift: Tensor
) -> Tensor:
    """`plain_views(...) * scale + shift` without equalisation. This is what gets compiled."""
    if group.crops:
        images = pixels.permute(0, 3, 1, 2).to(rows.dtype)
        pixels = device.crop(images, rows, group.shape).permute(0, 2, 3, 1)
    return fused.finish(pixels, rows, group.operations, scale, shift).contiguous()


class DeviceAugmentation:
    """Turns a batch's pixels and parameters into normalised views.

    With `compile`, each compiled graph is compared with the plain path on its first batch. If one
    differs or fails to compile, the plain path takes over for good. A batch that passes is
    returned as the compiled path made it, so a resumed run sees the pixels of an unbroken one.
    """

    def __init__(
        self, view_set: Augmented, normaliser: Normaliser, crops: bool, compile: bool = False
    ) -> None:
        self.groups = size_groups(view_set, crops)
        self.normaliser = normaliser
        self.compile = compile
        self._unscaled = Normaliser(
            torch.ones_like(normaliser.scale), torch.zeros_like(normaliser.shift)
        )
        self._graphs: dict[tuple[SizeGroup, torch.Size, torch.dtype], Callable[..., Tensor]] = {}

    def __call__(self, pixels: list[Tensor], rows: Tensor) -> list[Tensor]:
        """V × (B, H, W, C) pixels and (V, B, columns) rows -> V × (B, C, h, w), channels last."""
        views: dict[int, Tensor] = {}
        for group in self.groups:
            group_pixels = torch.cat([pixels[n] for n in group.positions])
            group_rows = torch.cat([rows[n] for n in group.positions])
            joined = self._try_compiled(group_pixels, group_rows, group) if self.compile else None
            if joined is None:
                joined = self.normaliser(plain_views(group_pixels, group_rows, group))
            parts = joined.permute(0, 3, 1, 2).chunk(len(group.positions))
            views.update(zip(group.positions, parts, strict=True))
        return [views[n] for n in range(len(views))]

    def _try_compiled(self, pixels: Tensor, rows: Tensor, group: SizeGroup) -> Tensor | None:
        # Equalising turns a difference in rounding into a whole step, so it comes after the
        # comparison, and normalising has to wait for it.
        normaliser = self._unscaled if group.operations.equalise else self.normaliser
        try:
            views = self._compiled(pixels, rows, group, normaliser)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or is_worker_fault(error):
                raise
            self.compile = False
            if not signals.received():  # a stopping signal ends the compiler too
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                log.warning("Augmentation runs without torch.compile, which failed: %s", reason)
            return None
        if group.operations.equalise:
            equalised = device.equalise(views.permute(0, 3, 1, 2), rows)
            return self.normaliser(equalised.permute(0, 2, 3, 1))
        return views

    def _compiled(
        self, pixels: Tensor, rows: Tensor, group: SizeGroup, normaliser: Normaliser
    ) -> Tensor:
        key = (group, pixels.shape, pixels.dtype)
        if key in self._graphs:
            return self._graphs[key](pixels, rows, group, normaliser.scale, normaliser.shift)
        options = fused.compiler_options()
        graph = torch.compile(fused_views, fullgraph=True, dynamic=False, options=options)
        # All runs in one process share this function's count of graphs.
        settings = torch._dynamo.config.patch(recompile_limit=64, suppress_errors=False)
        title = f"Compiling the augmentation of {shape_in_words(group.shape)} views"
        with progress.activity(title), settings:
            views = graph(pixels, rows, group, normaliser.scale, normaliser.shift)
            _compare_with_plain((views - normaliser.shift) / normaliser.scale, pixels, rows, group)
        self._graphs[key] = graph
        return views


def _compare_with_plain(views: Tensor, pixels: Tensor, rows: Tensor, group: SizeGroup) -> None:
    group = replace(group, operations=replace(group.operations, equalise=False))
    chunks = [tensor.split(_COMPARED_AT_ONCE) for tensor in (views, pixels, rows)]
    for found, some_pixels, some_rows in zip(*chunks, strict=True):
        expected = plain_views(some_pixels, some_rows, group)
        level = expected.abs().amax().clamp(min=255) / 255  # float images have no upper bound
        gap = (found - expected).abs() / level
        if not (gap.amax() <= _LARGEST_GAP and gap.mean() <= _MEAN_GAP):
            raise ValueError(f"its pixels are up to {gap.amax():.3g} levels from the plain path's.")
