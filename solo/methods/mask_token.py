"""The learned token that stands in for a hidden patch at a ViT's input."""

import torch
from torch import nn

from solo.backbones.families import vit_adapter_for
from solo.methods.base import BaseMethod


def new_mask_token(method: BaseMethod) -> nn.Parameter:
    """That of the starting weights, or else zeros. Keep it in the attribute `mask_token`."""
    vit = vit_adapter_for(method.backbone)
    start = method.starting_weights.backbone
    token = torch.zeros(vit.width)
    if start and start.mask_token is not None and start.mask_token.numel() == vit.width:
        token = start.mask_token.flatten().float().clone()
    trains_input = next(vit.patch_embed.parameters()).requires_grad
    return nn.Parameter(token, requires_grad=trains_input)
