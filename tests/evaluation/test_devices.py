"""`solo evaluate` fits its probes on `--device`."""

from pathlib import Path

import pytest
import torch

import solo
from solo.evaluation import probe
from tests.evaluation.test_evaluate import QUICK, model, scenes, tables  # noqa: F401
from tests.support import make_folders


def task_arguments(task):
    if task == "segmentation":
        scenes()
        return ("train", "val"), {"ignore_label": 255}
    make_folders(Path(), train=48, val=60)
    if task == "multilabel":
        lists = tables(["red", "green"], lambda _, colour: (colour[:2] > 100).astype(int))
        return lists, {"label_column": ["red", "green"]}
    if task == "regression":
        return tables(["red"], lambda _, colour: [colour[0] + 0.01]), {"label_column": "red"}
    return ("train", "val"), {"task": task}


@pytest.mark.matrix
@pytest.mark.gpu
@pytest.mark.parametrize(
    "task",
    ["classes", "regression"]
    + [
        pytest.param(t, marks=pytest.mark.matrix)
        for t in ("multilabel", "retrieval", "segmentation")
    ],
)
def test_probes_are_fitted_on_the_gpu_and_score_as_on_the_cpu(model, task, monkeypatch):  # noqa: F811
    images, options = task_arguments(task)
    options |= QUICK | {"shots": "2,all"}
    on_cpu = solo.evaluate(model, *images, device="cpu", **options)
    devices = set()
    solve = probe.solve

    def watched(examples, *args):
        devices.add(examples.feats.device.type)
        return solve(examples, *args)

    monkeypatch.setattr(probe, "solve", watched)
    on_gpu = solo.evaluate(model, *images, device="cuda", out="out", **options)
    assert devices == {"cuda"}
    for name in on_cpu.models:
        expected = pytest.approx(on_cpu.score(name).value, abs=0.04 * on_cpu.metric.scale)
        assert on_gpu.score(name).value == expected


def test_the_cpu_takes_over_a_probe_that_does_not_fit(monkeypatch, caplog):
    labels = torch.arange(12) % 2
    examples = probe.Examples(torch.eye(2)[labels], labels, torch.ones(12), 2, "softmax")

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(probe.Examples, "to", full)
    head = probe.fit_probe(examples, labels.numpy() + range(0, 24, 2), torch.device("cuda"))
    assert head(torch.eye(2)).argmax(1).tolist() == [0, 1]
    assert "fitted on the CPU" in caplog.text
