"""run.json: which experiment a folder holds. Each checkpoint carries a copy."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from solo import distributed, rng, storage
from solo.checkpoints import read_outline
from solo.config.convert import is_under
from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.data.dataset import Dataset
from solo.data.decode.decoder import UnreadableImage
from solo.data.infer.mask_values import has_soft_edges
from solo.data.sources.base import Source
from solo.data.sources.external_masks import BESIDE_A_LIST
from solo.data.sources.targets import Masks, Pictures
from solo.errors import DataError
from solo.plan import Plan
from solo.run_files import LAST, MANIFEST, absolute_path
from solo.runs import code, own_weights
from solo.runs.code import content_digest
from solo.runs.experiment import deciding, same_value, stated, stored_experiment
from solo.serialization import read_json

FORMAT_VERSION = 3  # version 1 lacks the fields from `asked` on, and 2 those from `annotations`

TRAIN = "data.train_path"
VALIDATION = "data.val_path"
VALIDATION_TARGETS = "validation targets"  # among the inputs, where they are not classes
GUESSED_MASKS = "data.mask_values"  # among the annotations
_SAMPLED_IMAGES = 9
_SAMPLED_MASKS = 2048


@dataclass(frozen=True)
class Manifest:
    experiment: dict[str, Any]  # the resolved keys
    inputs: dict[str, str]  # for each key that names images or weights, their fingerprint
    machine_chosen: list[str]  # the keys that were `auto`, and depend on the hardware
    run_id: str
    format_version: int = FORMAT_VERSION
    asked: dict[str, Any] | None = None  # the command's `recipes` and `keys`
    samples: dict[str, list[str]] = field(default_factory=dict)  # digests of a few images' bytes
    rootless: dict[str, str] = field(default_factory=dict)  # `inputs`, wherever a list starts
    code: dict[str, str] = field(default_factory=dict)  # a digest of each file in `imports`
    annotations: dict[str, str] | None = None  # digests of the training images' groups and masks
    own_weights: dict[str, str] | None = None  # fingerprints of a network passed as `backbone=`
    data: dict[str, Any] = field(default_factory=dict)  # how the images were read, for people
    git: dict[str, Any] | None = None  # see `code.commit`
    fork: dict[str, Any] | None = None  # the `parent`, its `run_id` and `step`, and what `changed`

    @classmethod
    def of(
        cls, plan: Plan, dataset: Dataset, weights: dict[str, str], net: nn.Module | None = None
    ) -> "Manifest":
        """`weights` has the fingerprints of the starting weights. `net` is the caller's own."""
        asked = plan.asked
        choices = {"precision": asked.precision, "data.executor": asked.data.executor}
        sources = {TRAIN: dataset.train, VALIDATION: dataset.val}
        # A caller's own Dataset may give other pixels at each call, so it is not sampled.
        stored = {TRAIN: asked.data.train_path, VALIDATION: asked.data.val_path}
        annotations = _annotations(dataset.train, asked.method_class.needs.masks)
        own_net = None if asked.backbone.weights else net
        inputs = {key: s.fingerprint() for key, s in sources.items() if s} | weights
        if dataset.val_target_digest:
            inputs[VALIDATION_TARGETS] = dataset.val_target_digest
        return cls(
            experiment=stored_experiment(plan.cfg),
            inputs=inputs,
            machine_chosen=[key for key, value in choices.items() if value == AUTO],
            run_id=uuid.uuid4().hex[:12],
            asked=stated(asked),
            samples={key: _sample(s) for key, s in sources.items() if s and stored[key]},
            rootless={key: s.fingerprint(True) for key, s in sources.items() if s and stored[key]},
            code=code.digests(asked),
            annotations=annotations | dataset.digests(),
            own_weights=own_weights.fingerprints(own_net) if own_net is not None else None,
            data=descriptions(dataset),
            git=code.commit(asked),
        )

    def values_under(self, key: str) -> list[Any]:
        """The value of `key`, or its items if it is a list."""
        return [v for name, v in self.experiment.items() if is_under(name, key)]

    def is_run_of(self, cfg: Config) -> bool:
        """Whether `cfg` may resume this run, as far as that shows before the images are read."""
        if cfg.run_dir or self.asked is None:
            return self.experiment.get("method") == cfg.method
        return self.asked == stated(cfg)

    def started_from(self, key: str, model: str) -> bool:
        """Whether `key` named `model`, which need not exist any more."""
        there = self.experiment.get(key)
        return same_value(there, model) or same_value(there, storage.absolute(model))

    def has_images_of(self, other: "Manifest", key: str) -> bool:
        """Whether both have the same listing under `key`, with mostly the same pixels.

        The listing alone would not tell a moved folder from another with the same file names. A
        few damaged files do not make other images.
        """
        moved = key in self.rootless and self.rootless[key] == other.rootless.get(key)
        if self.inputs.get(key) != other.inputs.get(key) and not moved:
            return False
        pairs = list(zip(self.samples.get(key, ()), other.samples.get(key, ()), strict=False))
        return 2 * sum(ours == theirs for ours, theirs in pairs) >= len(pairs)


def read_manifest(folder: Path) -> Manifest | None:
    if storage.exists(folder / MANIFEST):
        values = read_json(folder / MANIFEST, FORMAT_VERSION)
    elif storage.exists(folder / LAST):  # someone copied only that
        values = read_outline(folder / LAST).get("run", {})
    else:
        return None
    return manifest_from(values, folder)


def manifest_from(values: Any, place: Path) -> Manifest:
    """From the content of a run.json, or its copy in a checkpoint."""
    try:
        if asked := values.get("asked"):  # which keys decide the result may have changed since
            asked["keys"] = deciding(asked["keys"])
        return Manifest(**values)
    except (TypeError, KeyError, AttributeError):
        raise DataError(f"{place} is not a run folder of solo. Choose another run_dir.") from None


def stored_manifests(cfg: Config) -> Iterator[tuple[Path, Manifest]]:
    """The readable runs among which a command looks for its own."""
    if not cfg.auto_resume.enabled:
        return
    _, home = place_of_runs(cfg)
    folders = [home]
    if not cfg.run_dir:
        names = [Path(found).parent.name for found in storage.glob(f"*/{MANIFEST}", home)]
        # Of numbered siblings, the newest comes first.
        folders = [home / name for name in sorted(names, key=lambda name: (len(name), name))[::-1]]
    for folder in folders:
        with contextlib.suppress(DataError):  # not this command's concern
            if manifest := read_manifest(folder):
                yield folder, manifest


def first_ranks_manifests(cfg: Config) -> list[tuple[Path, Manifest]]:
    """`stored_manifests` on every rank, though only the first may have the folders."""
    return distributed.on_first_rank(lambda: list(stored_manifests(cfg)))


def place_of_runs(cfg: Config) -> tuple[str, Path]:
    """The key that says where the run goes, and the folder that it names."""
    key = "run_dir" if cfg.run_dir else "checkpoint.dir"
    return key, absolute_path(storage.output_path(cfg.run_dir or cfg.checkpoint.dir, key))


def descriptions(dataset: Dataset) -> dict[str, Any]:
    """Where the images, labels, masks, groups and splits of each side came from."""
    sides = {"train": dataset.train, "val": dataset.val}
    return {side: source.description.as_json() for side, source in sides.items() if source}


def _some_of(source: Source, count: int) -> list[int]:
    return rng.permutation_slice(rng.key("manifest"), len(source), 0, count).tolist()


def _file_digest(source: Pictures, index: int) -> str:
    try:
        image = source.stored(index)
    except UnreadableImage:
        image = b""
    return content_digest(image if isinstance(image, bytes) else image.pixels.tobytes())


def _sample(source: Source) -> list[str]:
    return [_file_digest(source, index) for index in _some_of(source, _SAMPLED_IMAGES)]


def _annotations(source: Source, with_masks: bool) -> dict[str, str]:
    """By the key that names them. A group is known by its members, whatever it is called."""
    found = {}
    if source.groups is not None:
        groups = source.group_numbers()
        first_members = np.unique(groups, return_index=True)[1]
        found["data.group_column"] = content_digest(first_members[groups].astype("<i8").tobytes())
    masks = source.targets
    if with_masks and isinstance(masks, Masks):
        known = masks.known
        sampled = (index for index in _some_of(source, _SAMPLED_MASKS) if known[index])
        contents = "".join(_file_digest(*masks.find(index)) for index in sampled)
        found["data.masks"] = content_digest(known.tobytes() + contents.encode())
        if _are_guessed(source, masks):
            found[GUESSED_MASKS] = "guessed"
    return found


def _are_guessed(source: Source, masks: Masks) -> bool:
    """Whether the masks lie beside a list, or have soft edges that are cut off."""
    part = source.description.masks
    if part and part.advice == BESIDE_A_LIST:
        return True
    for index in _some_of(source, 4 * _SAMPLED_IMAGES):
        with contextlib.suppress(UnreadableImage):
            if has_soft_edges(masks.open(index)):
                return True
    return False
