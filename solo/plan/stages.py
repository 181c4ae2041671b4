"""`view_schedule`: smaller and milder views in the first stages of a run."""

import copy
from dataclasses import dataclass

from torch import nn

from solo import rng
from solo.backbones.build import build_backbone, feature_width
from solo.backbones.configured import read_configured, spec_for
from solo.backbones.families import is_vit, vit_adapter_for
from solo.backbones.spec import BackboneSpec
from solo.config.auto import SMALL_SIDE, SMALLEST_VIEW, rounded
from solo.config.blocks.views import Shape, as_shape, as_size
from solo.config.schema import ResolvedConfig, ResolvedView
from solo.errors import ConfigError, log

_FEWEST_PATCHES = 4  # along a side of a ViT's global views; local views may have half as many


@dataclass(frozen=True)
class Stage:
    """The views of a part of the run, which ends at the fraction `until` of its steps."""

    until: float
    views: list[ResolvedView]


def view_stages(cfg: ResolvedConfig, net: nn.Module, spec: BackboneSpec) -> list[Stage]:
    """The stages of `view_schedule` with sizes that suit `net`, and then the config's own views."""
    patch = vit_adapter_for(net).patch_size if is_vit(net) else None
    stages = []
    for number, asked in enumerate(cfg.view_schedule):
        sizes = _sizes(cfg, asked.size, patch)
        try:
            feature_width(net, spec, set(sizes))
        except ConfigError:
            log.warning(
                f"view_schedule.{number}.size is not applied, because {spec.architecture} cannot "
                f"take views of {' and '.join(map(str, dict.fromkeys(sizes)))} px."
            )
            sizes = [view.crop_size for view in cfg.augmentations]
        views = zip(cfg.augmentations, sizes, strict=True)
        stages.append(Stage(asked.until, [_changed(*view, asked.strength) for view in views]))
    return [*stages, Stage(1.0, cfg.augmentations)]


def stages_for_loading(cfg: ResolvedConfig) -> list[Stage]:
    """`view_stages` apart from any run. It builds the backbone only if there is a schedule."""
    if not cfg.view_schedule:
        return [Stage(1.0, cfg.augmentations)]
    spec = spec_for(cfg, read_configured(cfg) if cfg.backbone.weights else None)
    with rng.seeded("stages"):  # leaves the caller's random numbers as they were
        return view_stages(cfg, build_backbone(spec), spec)


def steps_by_stage(stages: list[Stage], steps: range, total: int) -> list[tuple[Stage, range]]:
    """Those of `steps` that fall into each stage, in a run of `total` steps.

    The last step always has the last stage's views, and so have any steps after it.
    """
    found = []
    start = steps.start
    for stage in stages:
        end = steps.stop if stage is stages[-1] else min(round(stage.until * total), total - 1)
        end = min(end, steps.stop)
        if start < end:
            found.append((stage, range(start, end)))
            start = end
    return found


def _sizes(cfg: ResolvedConfig, factor: float, patch: int | None) -> list[int | Shape]:
    """The size of each entry of `augmentations`, when the global views shrink by about `factor`."""
    sizes = [view.crop_size for view in cfg.augmentations]
    full = min(as_shape(sizes[0]))
    multiple = patch or (4 if full <= SMALL_SIDE else 16)
    smallest = _FEWEST_PATCHES * patch if patch else SMALLEST_VIEW
    side = max(rounded(full * factor, multiple), smallest)
    if factor == 1 or side >= full:
        return sizes

    def scaled(size: int | Shape) -> int | Shape:
        height, width = (
            min(max(rounded(length * side / full, multiple), smallest // 2), length)
            for length in as_shape(size)
        )
        return as_size((height, width))

    # Methods tell local views from global ones by their size.
    stay_apart = all(scaled(size) != scaled(sizes[0]) for size in sizes if size != sizes[0])
    return [scaled(size) for size in sizes] if stay_apart else sizes


def _changed(view: ResolvedView, size: int | Shape, strength: float) -> ResolvedView:
    view = copy.deepcopy(view)
    shrinking = min(as_shape(size)) / min(as_shape(view.crop_size))
    blur = view.gaussian_blur
    blur.min_sigma *= shrinking
    blur.max_sigma *= shrinking
    view.crop_size = size
    view.rrc.crop_min_scale += (1 - strength) * (view.rrc.crop_max_scale - view.rrc.crop_min_scale)
    jitter = view.color_jitter
    jitter.brightness *= strength
    jitter.contrast *= strength
    jitter.saturation *= strength
    jitter.hue *= strength
    for operation in (view.grayscale, blur, view.solarization, view.equalization):
        operation.prob *= strength
    return view
