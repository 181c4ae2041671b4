"""The `probe` block: the protocol of a linear evaluation."""

from dataclasses import dataclass
from typing import Literal

from solo.config.fields import NonNegative, Repeats
from solo.config.freezing import Block


@dataclass(slots=True)
class Probe(Block):
    # What the classifier reads: the backbone's own output (`pooled`), a ViT's class token, the mean
    # of the patch tokens, or the concatenation of the last two.
    features: Literal["pooled", "class_token", "mean_patch", "class_token_and_mean_patch"] = (
        "pooled"
    )
    # Concatenate the class tokens (or with `mean_patch`, the means) of this many last ViT blocks.
    last_blocks: Repeats = 1
    # Standardise the features with a BatchNorm that has no learned scale or shift, as MAE does.
    batch_norm: bool = False
    # Attentive probing: pool the patch tokens by cross-attention with a learned query.
    attentive: bool = False
    # The standard deviation of the classifier's initial weights. With 0 they start at zero.
    init_std: NonNegative = 0.0
