"""Exporting a PREDICTOR: the backbone, with its head and the names of the head's outputs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from solo import checkpoints, rng, storage
from solo.backbones.families import adapter_for
from solo.backbones.layers import features_at, grid_at, tokens_at
from solo.backbones.spec import BackboneSpec, Stored, Weights
from solo.backbones.store import EXPORTED, HEAD_TENSORS, describe, save_state_dict
from solo.errors import ConfigError
from solo.exports import formats
from solo.exports.equivalence import Written, gap
from solo.exports.for_onnx import FinalAnswer, to_onnx
from solo.exports.onnx_boxes import boxes_to_onnx
from solo.exports.onnx_masks import mask_of_probe, masks_to_onnx
from solo.exports.onnx_operators import FLOAT, Operators, Type
from solo.inference.model_input import ModelInput
from solo.inference.predictor import DESCRIPTION, HEAD, Head, Outputs, Predictor, save_head
from solo.serialization import read_object, write_json


class _WithHead(nn.Module):
    """Images -> (features, logits). For segmentation, the logits are a map of patches."""

    def __init__(self, net: nn.Module, predictor: Predictor) -> None:
        super().__init__()
        self.net = net
        self.classifier = predictor.classifier
        self.layer = predictor.outputs.layer
        self.is_dense = predictor.outputs.task == "segmentation"
        if predictor.head:
            self.head = nn.Linear(*predictor.head.weight.T.shape)
            self.head.load_state_dict(vars(predictor.head))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        adapter = adapter_for(self.net)
        if self.is_dense:
            tokens = tokens_at(adapter, images, self.layer)
            return tokens.pooled, self.head(tokens.patches).mT.unflatten(2, self.grid)
        feats = features_at(adapter, images, self.layer)
        return feats, self.classifier(images) if self.classifier else self.head(feats)


def write_with_head(
    format: str, net: nn.Module, stored: Stored, predictor: Predictor, path: Path
) -> Written:
    """For any format but ONNX."""
    head = predictor.head
    if head is None:
        raise ConfigError(
            f"--format {format} cannot express this run's probe, which reads more than the "
            "backbone's features. Use --format onnx, or export the run's backbone/ folder alone."
        )
    if predictor.outputs.layer is not None:
        raise ConfigError(
            f"--format {format} cannot express this head, which reads layer "
            f"{predictor.outputs.layer} and not the backbone's output. Use --format onnx, or "
            "export the backbone from the run that trained it."
        )
    difference, advice = formats.WRITERS[format](net, stored, path)
    folder, prefix = (path, "") if format in formats.FOLDERS else (path.parent, f"{path.stem}.")
    save_head(folder, predictor, prefix, ModelInput.of(stored.spec, stored.network))
    beside = f"The head is in {prefix}{HEAD}, described by {prefix}{DESCRIPTION}."
    if predictor.outputs.task != "segmentation":
        if format == "timm" and _add_timm_classifier(head, predictor.outputs.names, path):
            loaded = formats.load_with_timm(path)
            difference = gap(lambda images: head(net(images)), loaded, stored.spec)
            returned = "the targets" if predictor.outputs.task == "regression" else "logits"
            beside = f"It returns {returned}, in the order of `label_names` in config.json."
        elif format == "torchvision" and "resne" in stored.spec.architecture:
            _add_torchvision_classifier(head, stored, path)
            name = stored.spec.architecture.rpartition("/")[2]
            advice = f"Load it into torchvision's {name}(num_classes={len(head.bias)})."
    return difference, f"{advice}\n{beside}"


def to_onnx_with_head(
    net: nn.Module, stored: Stored, predictor: Predictor, path: Path, preprocess: bool
) -> Written:
    if predictor.network:
        predictor.network.backbone = net
        write = masks_to_onnx if predictor.outputs.task == "segmentation" else boxes_to_onnx
        return write(predictor.network.eval(), stored, predictor.outputs, path)
    with rng.seeded("load"):
        whole = _WithHead(net, predictor).eval()
    about = " It also gives `logits`, for the `classes` in its metadata."
    if predictor.outputs.task == "regression":
        about += " They are the numbers themselves, in the targets' units."
    if whole.layer is not None:
        about += f" Its `features` are those of layer {whole.layer}, which the head reads."
    if whole.is_dense:
        about += (
            " They are (batch, classes, rows, columns). For a mask, resize them to the image's "
            "size bilinearly, without aligned corners, and take each pixel's largest."
        )
        blank = torch.zeros(1, len(stored.spec.mean), *stored.spec.input_shape)
        vars(whole)["grid"] = grid_at(adapter_for(net), blank, whole.layer)
    answer = _final_answer(stored.spec, predictor.outputs) if preprocess else None
    return to_onnx(whole, stored, path, predictor.outputs.for_metadata(), preprocess, about, answer)


def _final_answer(spec: BackboneSpec, outputs: Outputs) -> FinalAnswer | None:
    """What `solo predict` makes of the logits. Those of a regression are its numbers already."""
    if outputs.task == "regression":
        return None
    if outputs.task == "segmentation":
        return mask_of_probe(spec, outputs)
    is_one = outputs.task == "classes"

    def ending(op: Operators) -> dict[str, Type]:
        (op.Softmax if is_one else op.Sigmoid)("logits", output="probabilities")
        return {"probabilities": (FLOAT, [1, len(outputs.names)])}

    def off_by(logits: Tensor, _: tuple[int, ...], given: np.ndarray) -> float:
        chances = logits.softmax(0) if is_one else logits.sigmoid()
        return float(
            (chances - torch.from_numpy(given)).abs().max() / logits.abs().max().clamp(min=1)
        )

    meaning = "the largest is the class" if is_one else "a label is present above 0.5"
    words = f"`probabilities` (1, classes) are those of `solo predict`: {meaning}."
    return FinalAnswer(words, ending, off_by)


def _add_torchvision_classifier(head: Head, stored: Stored, path: Path) -> None:
    state = checkpoints.read_tensors(path)
    classifier = {"fc.weight": head.weight, "fc.bias": head.bias}
    if "fc.weight" in state:  # torchvision built it, so a classifier is among its tensors
        kwargs = stored.spec.kwargs | {"num_classes": len(head.bias)}
        description = describe(stored._replace(spec=replace(stored.spec, kwargs=kwargs)))
    else:
        description = describe(stored) | {HEAD_TENSORS: list(classifier)}
    storage.remove(path)  # it may still be mapped
    save_state_dict(path, state | classifier, description)


def _add_timm_classifier(head: Head, names: list[str], folder: Path) -> bool:
    """False if timm's classifier for this network is more than one linear layer."""
    config = read_object(folder / "config.json")
    weights: Weights = checkpoints.read_tensors(folder / "model.safetensors")
    with rng.seeded("load"):
        net = timm.create_model(
            config["architecture"], num_classes=len(names), **config["model_args"]
        )
    added = {name: tensor for name, tensor in net.state_dict().items() if name not in weights}
    if [tensor.numel() for tensor in added.values()] != [head.weight.numel(), len(names)]:
        return False
    for (name, like), tensor in zip(added.items(), (head.weight, head.bias), strict=True):
        weights[name] = tensor.reshape(like.shape).contiguous()
    storage.remove(folder / "model.safetensors")  # it may still be mapped
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config |= {"num_classes": len(names), "label_names": names}
    config["pretrained_cfg"]["num_classes"] = len(names)
    config[EXPORTED][HEAD_TENSORS] = list(added)
    write_json(folder / "config.json", config)
    return True
