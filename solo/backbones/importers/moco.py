"""Checkpoints of MoCo v1, v2 and v3, whose authors evaluate the query encoder."""

from pathlib import Path
from typing import Any

from solo.backbones.importers.state_dict import Pair, backbone_of_pair, find_pair, flatten
from solo.backbones.spec import Hints, Stored

_PAIRS = [
    Pair(student="encoder_q.", teacher="encoder_k.", released="student"),
    Pair(student="base_encoder.", teacher="momentum_encoder.", released="student"),  # v3
]
_SMALL_VIT_WIDTH = 384


def accepts(path: Path, checkpoint: Any, hints: Hints) -> bool:
    return find_pair(flatten(checkpoint), _PAIRS) is not None


def imported(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    state = flatten(checkpoint)
    widths = {tensor.numel() for name, tensor in state.items() if name.endswith(".cls_token")}
    # MoCo v3's ViT-S has twice the usual heads, which no tensor shows.
    options = {"num_heads": 12} if widths == {_SMALL_VIT_WIDTH} else {}
    return backbone_of_pair(path, state, _PAIRS, hints, options)
