"""A ViT's position embeddings at another resolution."""

import math

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from solo.nn.precision import widened

# Libraries resize them in different ways, and weights give the source's features only its way:
# timm's, transformers', and DINO's.
RESIZINGS = ("antialiased", "plain", "offset")


class AnySizeViT(VisionTransformer):
    """timm's, except for how positions are resized. timm would also round float64 to float32."""

    position_resizing = RESIZINGS[0]

    def resized(self, positions: Tensor, grid: tuple[int, ...]) -> Tensor:
        """(1, prefix + L, D) embeddings for another grid of patches."""
        count, old = (
            0 if self.no_embed_class else self.num_prefix_tokens,
            self.patch_embed.grid_size,
        )
        if positions.shape[1] - count != old[0] * old[1]:
            old = (math.isqrt(positions.shape[1] - count),) * 2
        if tuple(grid) == tuple(old):
            return positions
        prefix, patches = positions[:, :count], positions[:, count:]
        planes = widened(patches).unflatten(1, old).permute(0, 3, 1, 2)
        if self.position_resizing == "offset":
            factors = [(new + 0.1) / side for new, side in zip(grid, old, strict=True)]
            planes = F.interpolate(planes, scale_factor=factors, mode="bicubic")
        else:
            smooth = self.position_resizing == "antialiased"
            planes = F.interpolate(planes, grid, mode="bicubic", antialias=smooth)
        return torch.cat([prefix, planes.flatten(2).mT.to(prefix.dtype)], dim=1)

    def _pos_embed(self, x: Tensor) -> Tensor:
        if self.pos_embed is None or not self.dynamic_img_size:
            return super()._pos_embed(x)
        positions, x = self.resized(self.pos_embed, x.shape[1:3]), x.flatten(1, 2)
        own = (self.cls_token, self.reg_token)
        prefix = [token.expand(x.shape[0], -1, -1) for token in own if token is not None]
        if self.no_embed_class:
            return self.pos_drop(torch.cat([*prefix, x + positions], dim=1))
        return self.pos_drop(torch.cat([*prefix, x], dim=1) + positions)
