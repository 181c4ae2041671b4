"""The `probe` block: the protocol of a linear evaluation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from solo.config.fields import NonNegative, Range, Repeats
from solo.config.freezing import Block


@dataclass(slots=True)
class Probe(Block):
    # What the classifier reads: the backbone's own output (`pooled`), a ViT's class token, the mean
    # of the patch tokens, or the concatenation of the last two.
    features: Literal["pooled", "class_token", "mean_patch", "class_token_and_mean_patch"] = (
        "pooled"
    )
    # The [block](embedding.md#earlier-layers) whose output it reads, from 0. Negative numbers
    # count from the end.
    layer: int = -1
    # Concatenate the class tokens (or with `mean_patch`, the means) of this many ViT blocks, up to
    # `layer`.
    last_blocks: Repeats = 1
    # Standardise the features with a BatchNorm that has no learned scale or shift, as MAE does.
    batch_norm: bool = False
    # Attentive probing: pool the patch tokens by cross-attention with a learned query.
    attentive: bool = False
    # The standard deviation of the classifier's initial weights. With 0 they start at zero.
    init_std: NonNegative = 0.0
    # The fraction of the training images on which one of several learning rates
    # [is chosen](linear.md#the-learning-rate). `solo linear` has 0.2. With 0, as in the papers'
    # recipes, it is chosen on the validation images.
    holdout_fraction: Annotated[float, Range(0, 0.5)] = 0.0
    # Weigh the loss so that [uneven classes](linear.md#uneven-classes) count alike. `solo linear`
    # has true, and the papers' recipes false.
    balance_classes: bool = False
