"""One writer for each format. Each returns (how far its read-back differs, how to use the file)."""

import contextlib
import json
import logging
import pickle
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from torch import Tensor, nn

import solo
from solo import files, rng
from solo.backbones.build import timm_arguments
from solo.backbones.families import adapter_for
from solo.backbones.families.small_cnns import OWN
from solo.backbones.spec import BackboneSpec, Stored
from solo.backbones.store import EXPORTED, describe, save_backbone
from solo.errors import ConfigError, DataError, extra

_TORCHVISION = re.compile(r"resnet(18|34|50|101|152)|wide_resnet(50|101)_2|resnext\d+_\d+x\d+d")
_DETECTRON2_NAMES: dict[str, Any] = {
    r"^(?=conv1|bn1)": "stem.",
    r"^layer(\d)": lambda found: f"res{int(found[1]) + 1}",
    r"bn(\d)": r"conv\1.norm",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
}

Written = tuple[float, str]


def _images(spec: BackboneSpec, count: int) -> Tensor:
    with rng.seeded("export", count):
        return torch.randn(count, len(spec.mean), spec.input_size, spec.input_size)


@torch.no_grad()
def _gap(net: nn.Module, other: Callable[[Tensor], Any], spec: BackboneSpec) -> float:
    gaps = []
    for images in (_images(spec, 1), _images(spec, 3)):
        ours, theirs = net(images), torch.as_tensor(other(images))
        scale = ours.abs().max().clamp(min=1e-12)
        gaps.append(
            (ours - theirs).abs().max() / scale if ours.shape == theirs.shape else scale / 0
        )
    return float(torch.stack(gaps).max())


def _refuse(format: str, spec: BackboneSpec, why: str = "") -> ConfigError:
    if spec.stem != "standard" and not why:
        why = "with the CIFAR stem (backbone.stem=standard trains one without)"
    what = f"{spec.architecture} {why}".strip()
    return ConfigError(
        f"--format {format} cannot express {what}. --format onnx takes any backbone."
    )


def is_export(folder: Path) -> bool:
    with contextlib.suppress(DataError):
        return EXPORTED in files.read_object(folder / "config.json")
    return False


def to_timm(net: nn.Module, stored: Stored, folder: Path) -> Written:
    spec, weights = stored.spec, dict(net.state_dict())
    if spec.architecture in OWN or spec.stem != "standard":
        raise _refuse("timm", spec)
    if spec.kwargs.get("norm_before_pool"):
        raise _refuse("timm", spec, "with its norm before the pooling")
    name, arguments = timm_arguments(spec)
    if not timm.model_entrypoint(name).__module__.startswith("timm."):
        raise _refuse("timm", spec, "of your own, which timm does not know")
    # Positions are stored at the size in use, since timm may resize them in another way.
    resized = adapter_for(net).fit_positions(weights, spec.input_size)
    if resized is not weights:
        weights = resized
        arguments["img_size"] = spec.input_size
        spec = replace(spec, kwargs=spec.kwargs | {"img_size": spec.input_size})
    arguments.pop("norm_layer", None)  # JSON cannot hold it; the comparison shows what it costs
    del arguments["num_classes"]
    known, channels = timm.get_pretrained_cfg(name), len(spec.mean)
    inputs = {"input_size": [channels, spec.input_size, spec.input_size], "mean": spec.mean}
    inputs |= {"std": spec.std, "crop_pct": spec.crop_pct, "interpolation": "bicubic"}
    layers = {"classifier": getattr(known, "classifier", None)}
    # Named, timm would convert it as if it had three channels.
    layers["first_conv"] = getattr(known, "first_conv", None) if channels == 3 else None
    stored = stored._replace(spec=spec, weights=weights, released=stored.network)
    config = {"architecture": name, "num_classes": 0, "model_args": arguments}
    config |= {"pretrained_cfg": {**inputs, **layers, "num_classes": 0}, EXPORTED: describe(stored)}
    save_backbone(folder, stored, config)
    files.write_text(folder / "README.md", _model_card(net, stored, name))
    with rng.seeded("load"):
        loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    return _gap(net, loaded, spec), 'Load it: timm.create_model("local-dir:PATH", pretrained=True)'


def _model_card(net: nn.Module, stored: Stored, name: str) -> str:
    spec, count = stored.spec, sum(p.numel() for p in net.parameters())
    method = re.sub(r"[^\w.-]", "", stored.method or "") or "not stated"
    return f"""---
library_name: timm
pipeline_tag: image-feature-extraction
tags: [timm, self-supervised-learning]
---

# {name}

An image backbone without a classifier, exported by solo {solo.__version__}.

| | |
| --- | --- |
| Method | {method}{f" (the {stored.network})" if stored.network else ""} |
| Parameters | {count:,} |
| Input | {len(spec.mean)} × {spec.input_size} × {spec.input_size}, from 0 to 1 |
| Mean | {spec.mean} |
| Standard deviation | {spec.std} |
| Central crop | {spec.crop_pct:.1%} of the shorter side |

```python
import timm

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # num_classes=N to fine-tune
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
features = model(transform(image)[None])
```

Before you share it, add the training data, the intended use and a licence.
"""


def to_onnx(net: nn.Module, stored: Stored, path: Path) -> Written:
    for module in ("onnx", "onnxscript"):
        extra(module, "onnx", "--format onnx")
    runtime, spec = extra("onnxruntime", "onnx", "--format onnx"), stored.spec
    chatter = logging.getLogger("torch.onnx")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(chatter.setLevel, chatter.level)
        chatter.setLevel(logging.ERROR)
        try:
            program: Any = torch.onnx.export(
                net,
                (_images(spec, 2),),
                input_names=["images"],
                output_names=["features"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise ConfigError(
                f"--format onnx cannot express {spec.architecture}: {cause}"
            ) from error
    program.model.metadata_props[EXPORTED] = json.dumps(describe(stored))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)  # beyond 2 GB, with the weights in a second file
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    gap = _gap(net, lambda images: session.run(None, {"images": images.numpy()})[0], spec)
    return gap, "It maps `images` (batch, C, H, W) to `features` (batch, D)."


def _torchvision_resnet(format: str, net: nn.Module, spec: BackboneSpec) -> nn.Module:
    """torchvision's network of the same name, if that can take these weights."""
    if not _TORCHVISION.fullmatch(spec.architecture):
        raise _refuse(format, spec, "(only ResNets)")
    if spec.stem != "standard" or len(spec.mean) != 3:
        raise _refuse(format, spec, "" if len(spec.mean) == 3 else f"on {len(spec.mean)} channels")
    with rng.seeded("load"):
        theirs: Any = getattr(torchvision.models, spec.architecture)()
    theirs.fc = nn.Identity()
    ours, wanted = ({k: v.shape for k, v in n.state_dict().items()} for n in (net, theirs))
    if ours != wanted:
        raise _refuse(format, spec, f"with {dict(spec.kwargs)}")
    return theirs.eval()


def to_torchvision(net: nn.Module, stored: Stored, path: Path) -> Written:
    theirs = _torchvision_resnet("torchvision", net, stored.spec)
    torch.save({name: tensor.contiguous() for name, tensor in net.state_dict().items()}, path)
    theirs.load_state_dict(torch.load(path, weights_only=True))
    advice = f"Load it into torchvision's {stored.spec.architecture} with fc = nn.Identity()."
    return _gap(net, theirs, stored.spec), advice


def to_detectron2(net: nn.Module, stored: Stored, path: Path) -> Written:
    """Detectron2 reads a file by its name: .pkl as a pickle of arrays, any other with torch."""
    spec, theirs = stored.spec, _torchvision_resnet("detectron2", net, stored.spec)
    state = {k: v.contiguous() for k, v in net.state_dict().items() if "num_batches" not in k}
    names = {name: name for name in state}
    for pattern, replacement in _DETECTRON2_NAMES.items():
        names = {ours: re.sub(pattern, replacement, name) for ours, name in names.items()}
    pickled = path.suffix == ".pkl"
    model = {names[name]: tensor.numpy() if pickled else tensor for name, tensor in state.items()}
    content = {"model": model, "__author__": "solo", "matching_heuristics": True}
    content[EXPORTED] = json.dumps(describe(stored))
    if pickled:
        path.write_bytes(pickle.dumps(content, protocol=4))
        read = pickle.loads(path.read_bytes())  # written by the line above, in a private folder
    else:
        torch.save(content, path)
        read = torch.load(path, weights_only=True)
    back = {ours: torch.as_tensor(read["model"][name]) for ours, name in names.items()}
    theirs.load_state_dict(back)
    mean, std = (np.multiply(v, 255).round(3).tolist() for v in (spec.mean, spec.std))
    advice = (
        f"In Detectron2 set MODEL.WEIGHTS PATH, MODEL.RESNETS.STRIDE_IN_1X1 False, INPUT.FORMAT "
        f"RGB, MODEL.PIXEL_MEAN {mean} and MODEL.PIXEL_STD {std}."
    )
    return _gap(net, theirs, spec), advice


WRITERS: dict[str, Callable[[nn.Module, Stored, Path], Written]] = {
    "timm": to_timm,
    "onnx": to_onnx,
    "torchvision": to_torchvision,
    "detectron2": to_detectron2,
}
