"""Training checkpoints of DINO, iBOT, DINOv2 and DINOv3, whose authors evaluate the teacher."""

from pathlib import Path
from typing import Any

from solo.backbones.importers.state_dict import Pair, backbone_of_pair, find_pair, flatten
from solo.backbones.spec import Hints, Stored

_PAIRS = [
    Pair(student="student.backbone.", teacher="teacher.backbone.", released="teacher"),
    Pair(student="student.", teacher="teacher.", released="teacher"),
]


def accepts(path: Path, checkpoint: Any, hints: Hints) -> bool:
    return find_pair(flatten(checkpoint), _PAIRS) is not None


def imported(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    return backbone_of_pair(path, flatten(checkpoint), _PAIRS, hints)
