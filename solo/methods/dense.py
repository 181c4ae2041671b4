"""What the methods that train a backbone's patches share."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from solo.errors import ConfigError
from solo.methods.base import BaseMethod
from solo.nn import per_view


def patch_width(method: BaseMethod) -> int:
    """For `build`: the width of the backbone's patch features, of which there must be several."""
    tokens, grid = method.sample_tokens()
    if math.prod(grid) < 2:
        raise ConfigError(
            f"{method.cfg.method} needs a feature map, but {method.spec.architecture} reduces a "
            "view to one vector. Raise the views' crop_size, or choose another backbone.name."
        )
    return tokens.patches.shape[2]


def require_one_image(method: BaseMethod) -> None:
    """For `build`, in a method that matches the patches of two views by their place."""
    if method.cfg.data.group_views:
        raise ConfigError(
            f"data.group_views must be 0 for {method.cfg.method}, which needs views of one image."
        )


def per_patch(head: nn.Module, views: Sequence[Tensor]) -> list[Tensor]:
    """`per_view` on (B, L, W) patches, with BatchNorm's statistics over all patches of a view."""
    flat = per_view(head, [view.flatten(0, 1) for view in views])
    return [rows.unflatten(0, (len(views[0]), -1)) for rows in flat]
