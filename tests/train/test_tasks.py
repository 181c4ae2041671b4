"""A new task is one class and a row in each of two tables."""

import json
from pathlib import Path

import yaml

from solo.cli import main
from solo.config.tasks import TASKS, TaskTraits
from solo.methods import BaseMethod, Needs, Output
from solo.tasks import TASK_CLASSES
from solo.train.task import TrainingTask
from tests.support import tiny


class Brightness(BaseMethod):
    """Regress each image's mean."""

    needs = Needs(views=1)

    def compute_loss(self, batch):
        feats = self.encode(batch.views[:1])
        return Output((feats[0].mean(1) - batch.views[0].mean((1, 2, 3))).square().mean(), feats)


class BrightnessTask(TrainingTask):
    model_class = Brightness

    def summarise(self, model, work, dataset, metrics, details):
        return {"images_seen": len(dataset.train)}, ["A line of its own"]


def test_a_row_in_the_table_becomes_a_command(images, monkeypatch, capsys):
    monkeypatch.setitem(TASKS, "brightness", TaskTraits("regress"))
    monkeypatch.setitem(TASK_CLASSES, "brightness", BrightnessTask)
    config = tiny(images, run_dir="run", max_steps=2)
    del config["method"], config["method_kwargs"]
    Path("c.yaml").write_text(yaml.safe_dump(config))
    assert main(["brightness", "--config", "c.yaml"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["images_seen"] == 130
    assert "A line of its own" in capsys.readouterr().out
