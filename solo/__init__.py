"""Self-supervised learning for images: one recipe, one result, on any layout."""

import warnings
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from solo.errors import ConfigError, DataError, Interrupted, SoloError, TrainingError
from solo.lazy import submodule

if TYPE_CHECKING:
    from solo.api import estimate, finetune, linear, load_config, pretrain, verify
    from solo.backbones import load_backbone
    from solo.curation import curate
    from solo.curation.check import check
    from solo.curation.pack import pack
    from solo.evaluation import benchmark, evaluate, predict
    from solo.evaluation.knn import knn
    from solo.exports import export
    from solo.exports.into_network import load_weights
    from solo.inference.embed import embed
    from solo.inference.search import search
    from solo.reports import report
    from solo.sweeps import sweep
    from solo.version import __version__ as __version__

__all__ = [
    "ConfigError",
    "DataError",
    "Interrupted",
    "SoloError",
    "TrainingError",
    "benchmark",
    "check",
    "curate",
    "embed",
    "estimate",
    "evaluate",
    "export",
    "finetune",
    "knn",
    "linear",
    "load_backbone",
    "load_config",
    "load_weights",
    "pack",
    "predict",
    "pretrain",
    "report",
    "search",
    "sweep",
    "verify",
]

# Importing torch takes seconds, so names load on first use.
_HOMES = {
    "__version__": "version",
    "load_config": "api",
    "load_backbone": "backbones",
    "pretrain": "api",
    "linear": "api",
    "finetune": "api",
    "estimate": "api",
    "verify": "api",
    "evaluate": "evaluation",
    "benchmark": "evaluation",
    "predict": "evaluation",
    "curate": "curation",
    "report": "reports",
    "sweep": "sweeps",
    "check": "curation.check",
    "pack": "curation.pack",
    "knn": "evaluation.knn",
    "embed": "inference.embed",
    "search": "inference.search",
    "export": "exports",
    "load_weights": "exports.into_network",
}


def _warn_if_solo_learn_is_installed() -> None:
    if any(metadata.distributions(name="solo-learn")):
        warnings.warn(
            "solo-learn and solo-ssl are both installed, and both are the package `solo`, so their "
            "files may be mixed. Run `pip uninstall solo-learn solo-ssl`, then install one.",
            stacklevel=2,
        )


_warn_if_solo_learn_is_installed()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"solo.{_HOMES[name]}"), name)
    return submodule(__name__, name)
