"""A PREDICTOR: a backbone with a fitted head, and the names of the head's outputs.

`solo evaluate` stores one as a MODEL's folder with two more files. A run of `solo finetune` has
those files too, and a run of `solo linear` is one without them.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from solo import checkpoints, rng, run_files, storage
from solo.backbones.families import adapter_for
from solo.backbones.layers import earlier_block
from solo.backbones.spec import Resizer, Stored, Weights
from solo.backbones.store import Model, load_backbone, save_backbone
from solo.config.convert import convert
from solo.errors import ConfigError, DataError
from solo.eval.classifier import Classifier, is_classifier, load_classifier
from solo.inference.dense import DenseNetwork, DenseSpec
from solo.inference.model_input import ModelInput, check_fit_for_masks, overridden
from solo.serialization import read_json, write_json

# Version 1 lacks `resizer`, and an export's `input`. Version 3 adds `layer`, and only a head that
# has one is marked so, since older readers can open the others. Likewise, version 4 adds the
# fields from `dense` on.
FORMAT_VERSION = 4
DESCRIPTION = run_files.PREDICTOR
HEAD = run_files.HEAD
_SINCE = {"layer": 3, "dense": 4, "stated_mask_values": 4, "threshold": 4}
MOST_SCALE = 64

HeadTask = Literal["classes", "multilabel", "regression", "segmentation", "detection"]


@dataclass(frozen=True)
class Head:
    weight: Tensor  # (outputs, features)
    bias: Tensor

    def __call__(self, feats: Tensor) -> Tensor:
        return F.linear(feats.to(self.weight.dtype), self.weight, self.bias)

    def to(self, device: torch.device) -> "Head":
        return Head(self.weight.to(device), self.bias.to(device))


@dataclass(frozen=True)
class Outputs:
    """What a head's outputs mean."""

    task: HeadTask
    names: list[str]
    mask_values: list[list[int]] | None = None  # each class's value in a mask, or its colour
    input_shape: list[int] | None = None  # of a segmentation, where it is not the backbone's
    fit: str | None = None  # the `--fit` of the features on which the head was fitted
    tile_size: int | None = None
    resizer: Resizer | None = None  # where it is not the backbone's
    layer: int | None = None  # the block whose features the head reads, unless it is the last
    dense: DenseSpec | None = None  # of a decoder or a detector, in place of a linear head
    stated_mask_values: str | None = None  # the `data.mask_values` that it was trained with
    threshold: float | None = None  # the confidence from which a box is predicted

    def input_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The options that feed the backbone as it was for this head, under those `given`."""
        stored = {"fit": self.fit, "tile_size": self.tile_size, "resizer": self.resizer}
        if self.task not in ("segmentation", "detection"):
            return overridden(stored, given)
        if self.dense:
            self._check_dense_input(given)
        check_fit_for_masks(given.get("fit"))
        return overridden(stored | {"size": self.input_shape}, given | {"fit": "whole"})

    def _check_dense_input(self, given: dict[str, Any]) -> None:
        sees = "A detector sees the whole image at the size on which it was trained"
        if self.task == "segmentation":
            sees = (
                "A decoder sees tiles of the size on which it was trained, of the image at --scale"
            )
        for name in ("size", "fit", "tile_size", "resizer"):
            if given.get(name) not in (None, "whole", "pillow"):
                raise ConfigError(f"{sees}. Leave out --{name.replace('_', '-')}.")

    def adjusted(self, scale: float | None, min_confidence: float | None) -> "Outputs":
        """Under the options `--scale` and `--min-confidence`. None keeps the predictor's own."""
        outputs = self
        if scale is not None:
            if not (self.dense and self.task == "segmentation"):
                raise ConfigError("--scale is for the masks of `solo finetune`. Leave it out.")
            if not 0 < scale <= MOST_SCALE:
                raise ConfigError(f"--scale must be above 0 and at most {MOST_SCALE}, not {scale}.")
            outputs = replace(outputs, dense=replace(self.dense, scale=float(scale)))
        if min_confidence is not None:
            if self.task != "detection":
                raise ConfigError("--min-confidence is for a predictor of boxes. Leave it out.")
            if not 0 <= min_confidence <= 1:
                raise ConfigError(f"--min-confidence must be from 0 to 1, not {min_confidence}.")
            outputs = replace(outputs, threshold=float(min_confidence))
        return outputs

    def for_metadata(self) -> dict[str, Any]:
        """What a user of an ONNX graph needs in order to read its outputs."""
        entries: dict[str, Any] = {"classes": self.names, "task": self.task}
        if self.task == "segmentation":
            entries["mask_values"] = self.mask_table().tolist()
        if self.task == "detection":
            entries["min_confidence"] = self.threshold
        return entries

    def mask_table(self) -> np.ndarray:
        """What a mask holds for each class: (classes,) values, or (classes, 3) colours."""
        values = np.array(self.mask_values or [[n] for n in range(len(self.names))], np.int64)
        if 0 <= values.min() <= values.max() < 2**16:
            values = values.astype(np.uint8 if values.max() < 256 else np.uint16)
        return values[:, 0] if values.shape[1] == 1 else values


@dataclass(frozen=True)
class Predictor:
    head: Head | None  # on the backbone's features, or on its patches for segmentation
    outputs: Outputs
    classifier: Classifier | None = None  # in place of a head that is not just that
    network: DenseNetwork | None = None  # likewise, with `outputs.dense`


def save_predictor(folder: Path, backbone: Stored, predictor: Predictor) -> None:
    save_backbone(folder, backbone)
    save_head(folder, predictor)


def save_head(
    folder: Path, predictor: Predictor, prefix: str = "", seen: ModelInput | None = None
) -> None:
    """`prefix` goes before the names of both files. `seen` is for readers other than solo."""
    weights = predictor.network.head.state_dict() if predictor.network else vars(predictor.head)
    write_head(folder, weights, predictor.outputs, prefix, seen)


def write_head(
    folder: Path,
    weights: Weights,
    outputs: Outputs,
    prefix: str = "",
    seen: ModelInput | None = None,
) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    storage.write_bytes(folder / f"{prefix}{HEAD}", safetensors.torch.save(tensors))
    fields = {k: v for k, v in asdict(outputs).items() if k not in _SINCE or v is not None}
    version = max(_SINCE.get(name, 2) for name in fields)
    description = {"format_version": version, **fields}
    if seen:
        description |= {"fit": seen.fit, "tile_size": seen.tile_size, "input": seen.as_json()}
    write_json(folder / f"{prefix}{DESCRIPTION}", description)


def read_predictor(model: Model, **hints: Any) -> Predictor | None:
    """The head that `model` holds beside its backbone, or None if it has none.

    `hints` are those of `load_backbone`.
    """
    folder = storage.as_path(model)
    if is_classifier(folder):
        return _of_linear_run(load_classifier(folder, **hints))
    if not storage.is_file(folder / DESCRIPTION):
        return None
    refuse_unfinished(folder)
    description = read_json(folder / DESCRIPTION, FORMAT_VERSION)
    del description["format_version"]
    description.pop("input", None)  # the backbone's spec has it too
    try:
        outputs = convert(description, Outputs)
    except ConfigError as error:
        raise DataError(f"{folder / DESCRIPTION} does not describe a head: {error}") from error
    tensors = checkpoints.read_tensors(folder / HEAD)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise DataError(
            f"The tensor {broken[0]} in {folder / HEAD} holds NaN or infinite values, so its "
            "answers would mean nothing. Train it again with a lower learning rate."
        )
    if outputs.dense:
        return Predictor(None, outputs, network=_dense_network(folder, outputs, tensors, hints))
    count = len(outputs.names)
    lengths = {name: tensor.shape[:1] for name, tensor in tensors.items()}
    if lengths != {"weight": (count,), "bias": (count,)}:
        raise DataError(f"{folder / HEAD} does not have the {count} outputs of {DESCRIPTION}.")
    return Predictor(Head(**tensors), outputs)


def refuse_unfinished(folder: Path) -> None:
    """A run that is being made longer still holds the head with which it had finished."""
    is_run = any(storage.is_file(folder / name) for name in (run_files.MANIFEST, run_files.LAST))
    if is_run and not run_files.is_finished(folder):
        raise DataError(
            f"{folder} has not finished, so it has no head that fits its weights. Wait for it, or "
            "resume it with the command that started it."
        )


def _dense_network(
    folder: Path, outputs: Outputs, tensors: Weights, hints: dict[str, Any]
) -> DenseNetwork:
    assert outputs.dense and outputs.input_shape
    backbone = load_backbone(folder, **hints)
    height, width = outputs.input_shape
    shape = (len(vars(backbone)["spec"].mean), height, width)
    task: Any = outputs.task
    with rng.seeded("load"):
        network = DenseNetwork(backbone, task, outputs.dense, shape, len(outputs.names))
    try:
        network.head.load_state_dict(tensors)
    except RuntimeError as error:
        raise DataError(f"{folder / HEAD} is not the head that {DESCRIPTION} describes.") from error
    return network.eval()


@torch.no_grad()
def _of_linear_run(classifier: Classifier) -> Predictor:
    spec = classifier.spec
    outputs = Outputs("classes", classifier.classes, fit=spec.fit, resizer=spec.resizer)
    if classifier.protocol.attentive or classifier.protocol.features != "pooled":
        return Predictor(None, outputs, classifier)
    layer = earlier_block(adapter_for(classifier.backbone), classifier.protocol.layer)
    outputs = replace(outputs, layer=layer)
    # In eval mode, any BatchNorm before the probe is linear too.
    width = classifier.probe.get_parameter("weight").shape[1]
    bias = classifier.probe(classifier.norm(torch.zeros(1, width)))[0]
    scale = classifier.norm(torch.ones(1, width)) - classifier.norm(torch.zeros(1, width))
    return Predictor(Head(classifier.probe.get_parameter("weight") * scale, bias), outputs)
