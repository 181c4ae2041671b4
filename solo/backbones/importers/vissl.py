"""Checkpoints of VISSL. The model is a `trunk` and `heads`, deep in the trainer's state."""

from pathlib import Path
from typing import Any

from solo.backbones.importers.state_dict import backbone_under, flatten, renamed
from solo.backbones.spec import Hints, Stored, Weights

_NAMES = {r"\bclass_token$": "cls_token", r"\bpos_embedding$": "pos_embed"}
_TRUNK = "classy_state_dict.base_model.trunk."


def accepts(path: Path, checkpoint: Any, hints: Hints) -> bool:
    return any(name.startswith(_TRUNK) for name in _state(checkpoint))


def imported(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    state = {name.split(".", 2)[-1]: tensor for name, tensor in _state(checkpoint).items()}
    options = {"position_resizing": "plain"}
    return backbone_under(path, renamed(state, _NAMES), "trunk.", hints, options)


def _state(checkpoint: Any) -> Weights:
    return flatten(checkpoint, also=("classy_state_dict", "base_model", "trunk", "heads"))
