"""Telling an earlier export from a user's other files, without running anything in them."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from solo import checkpoints
from solo.backbones.store import EXPORTED
from solo.errors import extra

FOLDERS = ("timm", "transformers")
_TAIL = 1 << 16  # bytes


def _is_onnx(path: Path) -> bool:
    model = extra("onnx", "onnx", "--format onnx").load(path, "protobuf", load_external_data=False)
    return any(entry.key == EXPORTED for entry in model.metadata_props)


def _is_state_dict(path: Path) -> bool:
    return all(isinstance(value, Tensor) for value in checkpoints.read_tensors(path).values())


def _is_detectron2(path: Path) -> bool:
    if path.suffix != ".pkl":
        return checkpoints.read_tensors(path)["__author__"] == "solo"
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL, 0))
        tail = file.read()
    return b"matching_heuristics" in tail and b'"format_version"' in tail


FILES: dict[str, Callable[[Path], bool]] = {
    "onnx": _is_onnx,
    "torchvision": _is_state_dict,
    "detectron2": _is_detectron2,
    "state_dict": _is_state_dict,
}
