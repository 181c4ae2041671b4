"""Checkpoints of I-JEPA, whose authors evaluate the target encoder."""

from pathlib import Path
from typing import Any

from solo.backbones.importers.state_dict import Pair, backbone_of_pair, flatten
from solo.backbones.spec import Hints, Stored

_PAIRS = [Pair(student="encoder.", teacher="target_encoder.", released="teacher")]


def accepts(path: Path, checkpoint: Any, hints: Hints) -> bool:
    return "target_encoder.pos_embed" in _state(checkpoint)


def imported(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    state = _state(checkpoint)
    # MSN uses the same keys for DINO's ViT, which has a class token.
    options = {} if "target_encoder.cls_token" in state else {"position_resizing": "plain"}
    return backbone_of_pair(path, state, _PAIRS, hints, options)


def _state(checkpoint: Any) -> dict[str, Any]:
    return flatten(checkpoint, also=("encoder", "target_encoder", "predictor"))
