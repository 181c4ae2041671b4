"""`solo export`: a backbone in another tool's format, read back and compared before it appears."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solo import files, runs
from solo.backbones.spec import BackboneSpec, Hints, Network
from solo.backbones.store import Model, network_of, read_model
from solo.errors import ConfigError, DataError, TrainingError, nearest
from solo.files import Place
from solo.tools.exports import formats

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
        spec, whose = self.spec, f"the {self.network}'s " if self.network else ""
        lines = [
            f"Wrote {whose}{spec.architecture} to {self.path}. Read back, it differs by "
            f"{self.difference:.1e}.",
            f"Input: {spec.input_size} px, from 0 to 1, less {spec.mean}, over {spec.std}.",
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
    backbone: str | None = None,
    method: str | None = None,
    **kwargs: Any,
) -> Export:
    """Write a backbone for `timm`, `onnx`, `torchvision` or `detectron2`.

    `network` is `student` or `teacher`; by default, the one that the method's paper releases. The
    other arguments are those of `load_backbone`.
    """
    if format not in formats.WRITERS:
        near = nearest(format, formats.WRITERS)
        raise ConfigError(f"--format: there is no format {format!r}. Did you mean {near}?")
    stored = read_model(model, Hints(method, backbone, kwargs, network))
    if not network and stored.released != stored.network:
        try:
            stored = read_model(model, Hints(method, backbone, kwargs, stored.released))
        except DataError as error:
            raise DataError(f"{error} Add --student to export those that it holds.") from None
    net, path = network_of(stored, model), Path(out).expanduser()
    _check_target(path, Path(model).expanduser(), format)
    home = files.writable(path / "config.json" if path.is_dir() else path, "--out").parent
    with files.writing(path), tempfile.TemporaryDirectory(prefix=".export-", dir=home) as scratch:
        trial = Path(scratch, path.absolute().name)
        difference, advice = formats.WRITERS[format](net, stored, trial)
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The {format} export differs from the source by {difference:.1e}, so nothing was "
                f"written. That format may be unable to express this {stored.spec.architecture}."
            )
        if trial.is_dir():
            path.mkdir(exist_ok=True)
        for file in sorted((trial if trial.is_dir() else trial.parent).iterdir(), reverse=True):
            file.replace((path if trial.is_dir() else path.parent) / file.name)
    return Export(path, stored.spec, stored.network, difference, advice.replace("PATH", str(path)))


def _check_target(path: Path, source: Path, format: str) -> None:
    """An export replaces an earlier export, and nothing else that we can tell from one."""
    if format != "timm":
        if path.is_dir():
            raise ConfigError(f"--out: {path} is a folder, and a {format} export is one file.")
        in_run = (path.parent / runs.CONFIG).exists() or (path.parent / "config.json").exists()
        own = in_run and path.suffix in (".ckpt", ".safetensors", ".json", ".yaml", ".csv")
        if path.exists() and (own or path.resolve() == source.resolve()):
            raise ConfigError(f"--out would replace {path}. Name another file.")
    elif path.is_file() or (path.is_dir() and any(path.iterdir()) and not formats.is_export(path)):
        raise ConfigError(f"--out: {path} exists, and is no earlier export. Name a new folder.")
