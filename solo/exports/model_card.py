"""The README of a folder for the Hub: the model, its history, and code that uses it."""

import json
import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from solo import storage
from solo.backbones.spec import OWN_PREFIX, BackboneSpec, Stored, names_a_function
from solo.config.convert import plain
from solo.exports import history
from solo.exports.equivalence import values_in_words
from solo.exports.for_transformers import call_arguments, features_in_words
from solo.exports.image_check import PREPARE, needs_prepare
from solo.inference.model_input import ModelInput
from solo.inference.predictor import DESCRIPTION, HEAD, Outputs
from solo.serialization import read_object
from solo.terminal import printable
from solo.version import __version__

_NAMES = 'names = model.pretrained_cfg["label_names"]'
# For each task: what the model returns, and the code that reads it.
_HEADS = {
    "classes": (
        "One logit for each class. Their softmax gives the probabilities",
        f"logits = model(images)\n{_NAMES}\nlabel = names[logits[0].argmax()]",
    ),
    "multilabel": (
        "One logit for each label. Its sigmoid is that label's probability",
        f"logits = model(images)\n{_NAMES}\n"
        "labels = [name for name, logit in zip(names, logits[0]) if logit > 0]",
    ),
    "regression": (
        "One number for each target, in that target's units",
        f"{_NAMES}\ntargets = dict(zip(names, model(images)[0].tolist()))",
    ),
}
_NO_HEAD = ("The backbone's features", "features = model(images)")
_NO_HISTORY = "The weights came without their run, so the data, recipe and scores are unknown."


def without_places(spec: BackboneSpec) -> BackboneSpec:
    """What a published config.json may say. Whoever loads it runs no code of the user's."""
    if names_a_function(spec.architecture):
        name = OWN_PREFIX + spec.architecture.rpartition(":")[2]
        return replace(spec, architecture=name, kwargs={})
    return replace(spec, kwargs={k: v for k, v in spec.kwargs.items() if k != "cache_dir"})


def write_model_card(
    folder: Path, net: nn.Module, stored: Stored, outputs: Outputs | None, source: Any
) -> None:
    """For the finished export of the MODEL `source`. `outputs` are those of its head."""
    spec = stored.spec
    config = read_object(folder / "config.json")
    library = "transformers" if "model_type" in config else "timm"
    classifies = outputs is not None and "label_names" in config  # or else the head lies beside
    returns, last_lines = _HEADS[outputs.task] if outputs and classifies else _NO_HEAD
    if library == "timm":
        code = f"{_timm_lines(spec)}\n{last_lines}"
    else:
        code = _transformers_lines(net, spec, config)
    stages = history.of_model(source)
    header: dict[str, Any] = {
        "library_name": library,
        "pipeline_tag": "image-classification" if classifies else "image-feature-extraction",
        "tags": [library, "self-supervised-learning"],
    }
    if bases := [stage.base_model for stage in stages if stage.base_model]:
        header["base_model"] = bases[0].partition("@")[0]
    method = stored.method if re.fullmatch(r"[\w.+-]+", stored.method or "") else "not stated"
    height, width = spec.input_shape
    facts = {
        "Method": f"{method} (the {stored.network})" if stored.network else method,
        "The backbone's parameters": f"{sum(param.numel() for param in net.parameters()):,}",
        "Input": f"{len(spec.mean)} × {height} × {width}, {values_in_words(spec)}",
        "Mean": ", ".join(map(str, spec.mean)),
        "Standard deviation": ", ".join(map(str, spec.std)),
        "It sees": str(ModelInput.of(spec)),
        "Resizing": "Bicubic, with antialiasing, as Pillow does it",
        "Output": returns,
    }
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {config.get('architecture') or config['model_type']}",
        f"An image backbone{' with a linear head' * bool(outputs)}, from solo {__version__}.",
        _table(["", ""], facts.items()),
    ]
    if outputs:
        beside = f"The head is in `{HEAD}`, and described by `{DESCRIPTION}`. " * (not classifies)
        parts.append(f"{beside}Its {len(outputs.names):,} outputs, in order:")
        parts.append(_as_code(printable(json.dumps(outputs.names, ensure_ascii=False))))
    parts.append(f"```python\n{code}\n```")
    parts += [part for stage in stages for part in _stage(stage)] or [_NO_HISTORY]
    parts.append("Before you share it, say what the images show, and add its use and a licence.")
    storage.write_text(folder / "README.md", "\n\n".join(parts) + "\n")


def _stage(stage: history.Stage) -> list[str]:
    parts = [f"## {_literal(stage.title)}", "### Data", _table(["", ""], stage.facts.items())]
    scores = _table(["Metric", "This model", "Baselines"], stage.scores)
    parts += ["### Scores", scores if stage.scores else "These weights were not scored."]
    if stage.recipe:
        recipe = yaml.safe_dump(plain(stage.recipe), sort_keys=False)
        parts += ["### Recipe", _as_code(recipe.rstrip())]
    return parts


def _table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(_literal(str(cell)) for cell in line)} |" for line in lines)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]", r"\\\g<0>", printable(text))


def _as_code(text: str) -> str:
    """Indented, since no text can end such a block."""
    return textwrap.indent(text, "    ")


def _transformers_lines(net: nn.Module, spec: BackboneSpec, config: dict[str, Any]) -> str:
    arguments = "".join(f", {key}={value}" for key, value in call_arguments(spec, config).items())
    model = 'model = transformers.AutoModel.from_pretrained("FOLDER").eval()'
    part = features_in_words(net, spec, config).removeprefix("its ")
    features = f"features = model(images{arguments}).{part}{'.flatten(1)' * ('pooler' in part)}"
    processor = 'transformers.AutoImageProcessor.from_pretrained("FOLDER")'
    call = 'transform(image, return_tensors="pt").pixel_values'
    return f"{_first_lines(spec, 'transformers', model, processor, call)}\n{features}"


def _timm_lines(spec: BackboneSpec) -> str:
    model = (
        'model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()'
        "  # num_classes=N to fine-tune"
    )
    transform = "timm.data.create_transform(**timm.data.resolve_model_data_config(model))"
    return _first_lines(spec, "timm", model, transform, "transform(image)[None]")


def _first_lines(spec: BackboneSpec, library: str, model: str, transform: str, call: str) -> str:
    """The code that makes `model` and `images`."""
    if needs_prepare(spec):
        return f"""import json
import runpy
from pathlib import Path

import torch
import {library}

{model}
# {library} reads only 8-bit grey and RGB. `prepare` takes a file, or an H×W×C array.
prepare = runpy.run_path("FOLDER/{PREPARE}")["prepare"]
description = json.loads(Path("FOLDER/config.json").read_bytes())["solo"]
images = torch.from_numpy(prepare("photo.jpg", description))"""
    mode = "L" if len(spec.mean) == 1 else "RGB"
    return f"""import {library}
from PIL import Image, ImageOps

{model}
transform = {transform}
image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("{mode}")  # of an 8-bit file
images = {call}"""
