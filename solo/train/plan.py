"""TEMPORARY"""

from solo.config import Config
from solo.data.dataset import Dataset
from solo.train.preparation import Run as Plan
from solo.train.preparation import prepare_run as make_plan
from solo.train.preparation import read_weights

__all__ = ["Plan", "make_plan"]


def inputs_of(cfg: Config, dataset: Dataset) -> dict[str, str]:
    return {"data.train_path": dataset.train.fingerprint()} | read_weights(cfg).fingerprints()
