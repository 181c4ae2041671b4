"""Keeps modules and names importable from the places that they had in earlier releases.

When you move or rename something that was released, add a row to `MOVED`. Nothing in the table is
imported until a program asks for it by its old name.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Old place -> new place. A row "module" is for a file that is gone, and gives all the names of the
# new module. A row "module:name" is for one name, and wins over its module's row.
MOVED = {
    "solo.backbones.build:ALIASES": "solo.backbones.families.timm_network:ALIASES",
    "solo.backbones.build:OWN": "solo.backbones.families.small_cnns:OWN",
    "solo.backbones.build:is_resnet": "solo.backbones.families.timm_network:is_resnet",
    "solo.backbones.layouts": "solo.backbones.importers.state_dict",
    "solo.backbones.layouts:VIT_SIZES": "solo.backbones.importers.architectures:VIT_SIZES",
    "solo.backbones.layouts:count": "solo.backbones.importers.architectures:count",
    "solo.backbones.layouts:imported": "solo.backbones.importers:import_checkpoint",
    "solo.backbones.layouts:recognise": "solo.backbones.importers.architectures:recognise",
    "solo.backbones.layouts:resnet_name": "solo.backbones.importers.architectures:resnet_name",
    "solo.backbones.positions": "solo.backbones.families.timm_vit",
    "solo.backbones.published": "solo.backbones.importers.weight_files",
    "solo.backbones.published:imported": "solo.backbones.importers:import_folder",
    "solo.backbones.solo_learn": "solo.backbones.importers.solo_learn",
    "solo.backbones.solo_learn:is_theirs": "solo.backbones.importers.solo_learn:accepts",
    "solo.config.load:HEAD_WARMUP_SHARE": "solo.train.tasks.pretraining:HEAD_WARMUP_SHARE",
    "solo.data.archives": "solo.data.sources.archives",
    "solo.data.builtin": "solo.data.sources.builtin",
    "solo.data.dataset:fit_to_data": "solo.former:fit_to_data",
    "solo.data.dataset:is_fitted": "solo.former:is_fitted",
    "solo.data.decode:Decoder": "solo.data.decode.decoder:Decoder",
    "solo.data.decode:EXTENSIONS": "solo.data.decode.decoder:EXTENSIONS",
    "solo.data.decode:Picture": "solo.data.decode.decoder:Picture",
    "solo.data.decode:UnreadableImage": "solo.data.decode.decoder:UnreadableImage",
    "solo.data.decode:read_file": "solo.data.decode.decoder:read_file",
    "solo.data.decode:read_image": "solo.data.decode.decoder:read_image",
    "solo.data.device": "solo.data.augment.device",
    "solo.data.draws": "solo.data.augment.draws",
    "solo.data.folders": "solo.data.sources.folders",
    "solo.data.formats": "solo.data.decode.formats",
    "solo.data.formats:trust_our_limit": "solo.former:trust_our_limit",
    "solo.data.kernels": "solo.data.augment.kernels",
    "solo.data.lists": "solo.data.sources.lists",
    "solo.data.loader:RESIDENT_BYTES": "solo.data.resident:RESIDENT_BYTES",
    "solo.data.locate": "solo.data.sources.locate",
    "solo.data.packs": "solo.data.sources.packs",
    "solo.data.randaugment": "solo.data.augment.randaugment",
    "solo.data.simd": "solo.data.augment.simd",
    "solo.data.sources:ArraySource": "solo.data.sources.base:ArraySource",
    "solo.data.sources:Chain": "solo.data.sources.base:Chain",
    "solo.data.sources:Names": "solo.data.sources.base:Names",
    "solo.data.sources:Source": "solo.data.sources.base:Source",
    "solo.data.sources:Subset": "solo.data.sources.base:Subset",
    "solo.data.sources:composed": "solo.data.sources.base:composed",
    "solo.data.sources:share_of_each_class": "solo.data.sources.base:share_of_each_class",
    "solo.data.standalone": "solo.tools.batches",
    "solo.data.survey": "solo.data.statistics",
    "solo.data.survey:survey": "solo.data.statistics:measure_images",
    "solo.data.tables": "solo.data.sources.tables",
    "solo.data.torch_datasets": "solo.data.sources.torch_datasets",
    "solo.data.viewers": "solo.data.augment.views",
    "solo.distributed:fused_batch_norm": "solo.former:fused_batch_norm",
    "solo.eval.validation:Labelled": "solo.former:Labelled",
    "solo.methods.stepping:Clock": "solo.methods.stepping:StepCounter",
    "solo.nn.encoder": "solo.backbones.encoder",
    "solo.nn.encoder:Net": "solo.former:Net",
    "solo.nn.tokens:grid_side": "solo.former:grid_side",
    "solo.nn.tokens:is_vit": "solo.backbones.families:is_vit",
    "solo.nn.tokens:patch_width": "solo.backbones.build:patch_width",
    "solo.nn.tokens:tokens_of": "solo.backbones.encoder:tokens_of",
    "solo.nn.vit:use_fixed_positions": "solo.former:use_fixed_positions",
    "solo.train.api:linear_config": "solo.former:linear_config",
    "solo.train.api:pretraining_config": "solo.former:pretraining_config",
    "solo.train.console": "solo.train.output.console",
    "solo.train.feed": "solo.train.loop.datamodule",
    "solo.train.feed:Feed": "solo.train.loop.datamodule:DataModule",
    "solo.train.finishing": "solo.train.output.summary",
    "solo.train.folder": "solo.train.output.folder",
    "solo.train.health": "solo.train.loop.collapse",
    "solo.train.launch:Crash": "solo.train.launch.processes:Crash",
    "solo.train.launch:T": "solo.train.launch.processes:T",
    "solo.train.launch:run_ranks": "solo.train.launch.processes:run_ranks",
    "solo.train.layout": "solo.train.launch.layout",
    "solo.train.metrics": "solo.train.output.metrics",
    "solo.train.plan": "solo.train.preparation",
    "solo.train.plan:check_labels": "solo.former:check_labels",
    "solo.train.plan:describe": "solo.train.overview:describe",
    "solo.train.plan:dry_run": "solo.train.overview:dry_run",
    "solo.train.plan:inputs_of": "solo.former:inputs_of",
    "solo.train.plan:make_plan": "solo.former:make_plan",
    "solo.train.precomputed": "solo.train.loop.precomputed",
    "solo.train.precomputed:PrecomputedFeed": "solo.train.loop.precomputed:PrecomputedDataModule",
    "solo.train.rank": "solo.train.launch.rank",
    "solo.train.saving": "solo.train.output.saving",
    "solo.train.speed": "solo.train.loop.compile",
    "solo.train.steward": "solo.train.loop.callbacks",
    "solo.train.steward:Steward": "solo.train.loop.callbacks:RunCallback",
    "solo.train.tracking": "solo.train.output.loggers",
    "solo.train.trainer": "solo.train.loop.trainer",
}

SOLO_LEARN_BACKBONES = (
    *("resnet18", "resnet50", "wide_resnet28w2", "wide_resnet28w8"),
    *(
        f"{kind}_{size}"
        for kind in ("vit", "swin", "convnext")
        for size in ("tiny", "small", "base", "large")
    ),
    *(f"poolformer_{size}" for size in ("s12", "s24", "s36", "m36", "m48")),
)
# Where solo-learn has what its users import, in the same notation.
FROM_SOLO_LEARN = {
    **{f"solo.backbones:{name}": f"solo.from_solo_learn:{name}" for name in SOLO_LEARN_BACKBONES},
    "solo.methods.base:BaseMomentumMethod": "solo.methods.momentum:BaseMomentumMethod",
    "solo.methods.dino:DINOHead": "solo.nn.heads:DINOHead",
    "solo.utils": "solo.from_solo_learn",
    "solo.utils.knn": "solo.from_solo_learn",
    "solo.utils.lars": "solo.optim.lars",
    "solo.utils.misc": "solo.from_solo_learn",
    "solo.utils.misc:get_rank": "solo.distributed:rank",
    "solo.utils.momentum": "solo.from_solo_learn",
}
_PLACES = MOVED | FROM_SOLO_LEARN


def _resolve(place: str) -> Any:
    module, _, name = place.partition(":")
    found = importlib.import_module(module)
    return getattr(found, name) if name else found


def _old_name(module: str, name: str) -> Any:
    """The `__getattr__` of a module that has lost names or submodules."""
    if f"{module}:{name}" in _PLACES:
        return _resolve(_PLACES[f"{module}:{name}"])
    if f"{module}.{name}" in _PLACES:
        return importlib.import_module(f"{module}.{name}")
    if module in _PLACES and name == "__all__":  # for `from module import *`
        renamed = [old.partition(":")[2] for old in _PLACES if old.startswith(f"{module}:")]
        return [each for each in [*vars(_resolve(_PLACES[module])), *renamed] if each[0] != "_"]
    if module in _PLACES and not name.startswith("__"):
        return getattr(_resolve(_PLACES[module]), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _with_old_names(spec: ModuleSpec) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module)["__getattr__"] = functools.partial(_old_name, spec.name)
    return module


class _FileWithOldNames(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _with_old_names(spec)


class _Importer:
    """Finds the modules that the table names, and loads those that have no file."""

    def __init__(self) -> None:
        self.modules = {old.partition(":")[0] for old in _PLACES}
        self.packages = {old.rpartition(".")[0] for old in _PLACES if ":" not in old}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.modules and name not in self.packages:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return ModuleSpec(name, self, is_package=name in self.packages)  # type: ignore[arg-type]
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FileWithOldNames(name, spec.loader.path)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _with_old_names(spec)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.insert(0, _Importer())
