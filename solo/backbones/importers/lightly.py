"""Checkpoints of lightly's examples and benchmarks.

`backbone` is the network that they evaluate. The name of its other copy shows whether that is the
student or the teacher.
"""

from pathlib import Path
from typing import Any

from solo.backbones.importers.state_dict import Pair, backbone_of_pair, find_pair, flatten
from solo.backbones.spec import Hints, Stored

_PAIRS = [
    Pair(student="student_backbone.", teacher="teacher_backbone.", released="teacher"),  # DINO
    Pair(student="backbone.", teacher="backbone_momentum.", released="student"),
    Pair(student="student_backbone.", teacher="backbone.", released="teacher"),  # DINO's benchmark
    Pair(student="anchor_backbone.", teacher="backbone.", released="teacher"),  # MSN
    Pair(student="backbone.", teacher="teacher_backbone.", released="student"),  # BYOL's benchmark
    Pair(student="backbone.", teacher="key_backbone.", released="student"),  # MoCo's benchmark
]
# Names that only lightly's checkpoints have beside a `backbone`.
MARKS = (
    *("backbone.vit.", "backbone_momentum.", "projection_head."),
    *("student_backbone.", "teacher_backbone.", "anchor_backbone.", "key_backbone."),
)


def accepts(path: Path, checkpoint: Any, hints: Hints) -> bool:
    state = flatten(checkpoint)
    return any(name.startswith(MARKS) for name in state) and find_pair(state, _PAIRS) is not None


def imported(path: Path, checkpoint: Any, hints: Hints) -> Stored:
    return backbone_of_pair(path, flatten(checkpoint), _PAIRS, hints)
