"""What the importers of checkpoint files share: from a state dict to the backbone in it."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from solo.backbones.importers.architectures import Recognised, is_plain_vit, recognise, renamed
from solo.backbones.importers.prefixes import backbone_prefixes, tensor_names
from solo.backbones.spec import (
    MASK_TOKEN,
    BackboneSpec,
    Hints,
    Network,
    Stored,
    Weights,
    crop_share,
)
from solo.config.auto import IMAGENET_MEAN, IMAGENET_STD, LARGE_SIDE
from solo.errors import DataError, log

_WRAPPERS = ("state_dict", "model")  # keys of a checkpoint that add nothing to a tensor's name
_DEEPEST = 8  # dicts within dicts
# Beside its classifier, the head of a ConvNeXt or PoolFormer has the last norm.
_HEADS = re.compile(
    r"(?!head\.norm\.)(fc|head|classifier|decoder(_\w+)?|prototypes|projector|predictor"
    r"|(projection|prediction)_head|local_cls_norm)(\..*)?"
)
_SEQUENTIAL_RESNET = {
    r"^0\.(?=weight)": "conv1.",
    r"^1\.": "bn1.",
    **{rf"^{4 + stage}\.": f"layer{1 + stage}." for stage in range(4)},
    r"^(9|1\d)\.": r"fc.\1.",  # what follows the pooling
}
_VIT_NAMES = {
    r"^blocks\.\d+\.(?=\d)": "blocks.",  # DINOv2's chunks of blocks
    r"^masked_embed$": MASK_TOKEN,  # iBOT
}
_FIRST_LAYERS = [f"{name}.weight" for name in ("conv1", "patch_embed.proj", "stem.0", "conv_stem")]


@dataclass(frozen=True)
class Pair:
    """The prefixes of a student and of its EMA teacher."""

    student: str
    teacher: str
    released: Network  # the one that the project's authors evaluate

    def backbone(
        self, path: Path, state: Weights, hints: Hints, vit_options: dict[str, Any] | None = None
    ) -> Stored:
        """The network that the user asks for, or else the one that its authors evaluate."""
        both: dict[Network, str] = {"student": self.student, "teacher": self.teacher}
        there = {network: prefix for network, prefix in both.items() if under(state, prefix)}
        released = self.released if self.released in there else next(iter(there))
        network = hints.network if hints.network and hints.network in there else released
        prefix = there.pop(network)
        others = tuple(other for other in there.values() if not prefix.startswith(other))
        state = {name: tensor for name, tensor in state.items() if not name.startswith(others)}
        stored = backbone_under(path, state, prefix, hints, vit_options)
        return stored._replace(network=network, released=released)


def flatten(checkpoint: dict[str, Any], also: Collection[str] | None = ()) -> Weights:
    """A checkpoint's weights under dotted names, without the wrappers of DDP and torch.compile.

    It looks into the usual dicts, and into those whose key is in `also`; with None, into all.
    """
    found: Weights = {}
    seen = set()

    def visit(content: dict[Any, Any], prefix: str, depth: int) -> None:
        seen.add(id(content))
        for key, value in content.items():
            if isinstance(value, Tensor):
                found[re.sub(r"\b(module|_orig_mod)\.", "", f"{prefix}{key}")] = value
            elif not isinstance(value, dict) or id(value) in seen or depth == _DEEPEST:
                continue
            elif key in _WRAPPERS:
                visit(value, prefix, depth + 1)
            elif also is None or key in ("student", "teacher", *also):
                visit(value, f"{prefix}{key}.", depth + 1)

    visit(checkpoint, "", 0)
    return found


def under(state: dict[str, Any], prefix: str) -> Weights:
    return {name[len(prefix) :]: v for name, v in state.items() if name.startswith(prefix)}


def report_left_out(path: Path, names: Iterable[str]) -> None:
    """A classifier or a pretraining head is expected beside a backbone, and is not named."""
    if names := sorted(name for name in names if not _HEADS.fullmatch(name)):
        groups = sorted({name.partition(".")[0] for name in names})
        log.warning(
            f"{path}: {len(names)} tensors are no part of the backbone, and are left out "
            f"({', '.join(groups[:8])})."
        )


def backbone_of_pair(
    path: Path,
    state: Weights,
    pairs: Sequence[Pair],
    hints: Hints,
    vit_options: dict[str, Any] | None = None,
) -> Stored | None:
    """Of the first pair with both networks in `state`, or else of the first with one, if any."""
    for needed in (all, any):
        for pair in pairs:
            if needed(under(state, prefix) for prefix in (pair.student, pair.teacher)):
                return pair.backbone(path, state, hints, vit_options)
    return None


def backbone_under(
    path: Path, state: Weights, prefix: str, hints: Hints, vit_options: dict[str, Any] | None = None
) -> Stored:
    """The one backbone that lies anywhere below `prefix`, with a warning that names the rest.

    `vit_options` are the arguments of the project's ViTs that no tensor shows.
    """
    inner = backbone_prefixes(under(state, prefix), hints) or [""]
    if len(inner) > 1:
        raise DataError(
            f"{path} holds {len(inner)} backbones, under the prefixes "
            f"{', '.join(repr(prefix + each) for each in inner[:4])}. Save the state dict of the "
            "one that you want in a file of its own."
        )
    wrapper, prefix = prefix, prefix + inner[0]
    weights = renamed(under(state, prefix), _VIT_NAMES)
    own = set(tensor_names(hints))
    if "4.0.conv1.weight" in weights and "4.0.conv1.weight" not in own:
        weights = renamed(weights, _SEQUENTIAL_RESNET)
    own_modules = {name.rpartition(".")[0] for name in own}
    heads = {n for n in weights if _HEADS.fullmatch(n) and n.rpartition(".")[0] not in own_modules}
    weights = {name: tensor for name, tensor in weights.items() if name not in heads}
    left_out = heads | {name for name in state if not name.startswith(prefix)}
    if f"{wrapper}{MASK_TOKEN}" in left_out:  # lightly keeps it beside timm's ViT
        left_out.remove(f"{wrapper}{MASK_TOKEN}")
        weights[MASK_TOKEN] = state[f"{wrapper}{MASK_TOKEN}"]

    if is_plain_vit(weights, hints.name):
        options = {**_position_resizing(prefix, weights), **(vit_options or {})}
        hints = replace(hints, kwargs=options | hints.kwargs)
    found = recognise(path, weights, hints)
    report_left_out(path, left_out)
    # MAE's mask token stands in for the encoder's outputs, and is no use as one of its inputs.
    has_decoder = any(name.startswith("decoder") for name in left_out)
    mask_token = None if has_decoder else found.weights.get(MASK_TOKEN)
    return Stored(_assumed_spec(path, found), found.weights, mask_token=mask_token)


def _position_resizing(prefix: str, weights: Weights) -> dict[str, Any]:
    """DINO's way, except for DINOv2 with registers and for what can only be timm's ViT."""
    marks = {"register_tokens", "reg_token", "norm_pre.weight", "attn_pool.latent"}
    if f".{prefix}".endswith(".vit.") or marks & weights.keys():  # lightly calls timm's `vit`
        return {}
    return {"position_resizing": "offset"}


def _assumed_spec(path: Path, found: Recognised) -> BackboneSpec:
    name, kwargs, weights = found
    first = next((weights[n] for n in _FIRST_LAYERS if n in weights), None)
    channels = 3 if first is None else first.shape[1]
    small = name.startswith("resnet") and "conv1.weight" in weights
    small = small and weights["conv1.weight"].shape[-1] == 3
    size = kwargs.get("img_size", 32 if small else LARGE_SIDE)
    if kwargs.get("class_token", True):  # DINOv2 is evaluated below its size; I-JEPA is not
        size = min(size, LARGE_SIDE)
    size -= size % kwargs.get("patch_size", 1)
    mean, std = IMAGENET_MEAN, IMAGENET_STD
    if channels != 3:
        mean, std = [0.5] * channels, [0.25] * channels
    log.warning(
        f"{path} does not state its input, so {size} px, mean {mean} and std {std} are assumed."
    )
    stem: Any = "cifar" if small else "standard"
    return BackboneSpec(name, kwargs, stem, size, crop_share(size), mean, std)
