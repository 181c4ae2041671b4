"""`solo export`: a backbone in another tool's format, read back and compared before it appears."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from solo import outputs
from solo.backbones.spec import BackboneSpec, Hints, Network, Stored, is_own
from solo.backbones.store import Model, network_of, read_model
from solo.config.blocks.views import shape_in_words
from solo.errors import ConfigError, DataError, TrainingError, did_you_mean
from solo.files import Place
from solo.tools.exports import formats, heads
from solo.tools.predictors import read_predictor

TOLERANCE = 1e-3  # of the features' largest value; other runtimes round in other places


@dataclass(frozen=True)
class Export:
    path: Path
    spec: BackboneSpec
    network: Network | None  # None if the method has only one
    difference: float  # between what was read back and the source, as a share of its largest value
    advice: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        spec = self.spec
        whose = f"the {self.network}'s " if self.network else ""
        values = "from 0 to 1"
        if spec.value_range:
            values = "with {:g} as 0 and {:g} as 1".format(*spec.value_range)
        lines = [
            f"Wrote {whose}{spec.architecture} to {self.path}. Read back, it differs by "
            f"{self.difference:.1e}.",
            f"Input: {shape_in_words(spec.size)}, {values}, normalised with mean {spec.mean} and "
            f"std {spec.std}.",
            self.advice,
        ]
        if self.network == "teacher":
            lines.append("Other commands give the same features for this run with --teacher.")
        return "\n".join(lines)


def export(
    model: Model,
    format: str,
    out: Place,
    *,
    network: Network | None = None,
    backbone: str | nn.Module | None = None,
    method: str | None = None,
    **kwargs: Any,
) -> Export:
    """Write a backbone for `timm`, `transformers`, `onnx`, `torchvision` or `detectron2`, or as a
    plain `state_dict`. A PREDICTOR keeps its head and the names of its classes.

    `network` is `student` or `teacher`; by default, the one that the method's paper releases. The
    other arguments are those of `load_backbone`.
    """
    if format not in formats.WRITERS:
        raise ConfigError(
            f"--format must be one of {', '.join(formats.WRITERS)}, not {format!r}."
            f"{did_you_mean(format, formats.WRITERS)}"
        )
    stored = read_model(model, Hints.of(method, backbone, kwargs, network))
    if not network and not stored.is_result and stored.released != stored.network:
        try:
            stored = read_model(model, Hints.of(method, backbone, kwargs, stored.released))
        except DataError as error:
            raise DataError(f"{error} Add --student to export those that it holds.") from None
    target = outputs.folder if format in formats.FOLDERS else outputs.file
    with target(out, f"solo export --format {format}", inputs=[model]) as output:
        difference, advice = _writer(format, model, stored, backbone)(output.draft)
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The {format} export differs from the source by {difference:.1e}, so nothing was "
                f"written. That format may be unable to express this {stored.spec.architecture}."
            )
    path = output.path
    return Export(path, stored.spec, stored.network, difference, advice.replace("PATH", str(path)))


def _writer(
    format: str, model: Model, stored: Stored, backbone: str | nn.Module | None
) -> Callable[[Path], formats.Written]:
    if format in formats.FOLDERS:
        stored = formats.with_timms_name(stored)
    # A state dict needs none of the user's code.
    needs_net = format != "state_dict" or not is_own(stored.spec.architecture)
    net = network_of(stored, model) if needs_net else nn.Identity()
    predictor = read_predictor(model, backbone=backbone)
    if predictor is None:
        return lambda path: formats.WRITERS[format](net, stored, path)
    return lambda path: heads.write_with_head(format, net, stored, predictor, path)
