"""What a run tells its user is true, and what it suggests runs."""

import json
from pathlib import Path

import pytest
import torch
from torchvision.transforms import v2

import solo
from solo.cli import main
from tests.data.test_tables import pictures, suggested, table
from tests.support import saved_backbone, tiny


@pytest.mark.slow
def test_suggested_commands_read_the_images_as_the_run_did(capsys):
    rows = [[name, n % 7 / 2, n // 2] for n, name in enumerate(pictures("{n}.png"))]
    data = {
        "train_path": table("t.csv", ["path", "grade", "patient"], rows),
        "val_fraction": 0.3,
        "num_classes": None,
        "label_column": "grade",
        "label_type": "classes",
        "group_column": "patient",
        "group_views": 1,
        "fit": "whole",
    }
    cfg = tiny(None, data=data, max_steps=1, optimizer={"global_batch_size": 8})
    Path("c.yaml").write_text(json.dumps(cfg))
    assert main(["pretrain", "-c", "c.yaml"]) == 0
    output = capsys.readouterr().out
    assert "another image with the same patient" in output
    linear, embed, _ = suggested(output)
    assert "data.fit=whole" in linear and "--fit=whole" in embed
    assert main([*linear, "max_steps=1", "report.enabled=false"]) == main(embed) == 0


def test_a_linear_evaluation_shrinks_only_a_batch_that_was_not_stated(capsys):
    pictures("set/{kind}/{n}.png", range(18))
    saved_backbone("model", "small_cnn", 16)
    words = ["linear", "pretrained_feature_extractor=model", "data.train_path=set", "--dry-run"]
    words.append("data.val_fraction=0.2")
    assert main(words) == 0
    assert "global_batch_size: 14" in capsys.readouterr().out
    assert main([*words, "optimizer.global_batch_size=256"]) == 2


def test_a_longer_run_that_is_refused_names_the_true_cause(images):
    solo.pretrain(tiny(images, run_dir="run", max_steps=1))
    with pytest.raises(solo.ConfigError, match="seed") as error:
        solo.pretrain(tiny(images, run_dir="run", max_steps=2, seed=1))
    assert "max_steps" not in str(error.value)


def test_mistakes_with_a_transform(images, caplog):
    crop = v2.RandomResizedCrop(16)
    with pytest.raises(solo.ConfigError, match="needs 2 views, and the list makes 1"):
        solo.pretrain(tiny(images, view_schedule=[{"size": 0.5}]), transform=[crop])
    assert "view_schedule is ignored" in caplog.text
    mild = v2.Compose(
        [crop, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.1], [1.0])]
    )
    with pytest.raises(solo.ConfigError, match="normalises its views"):
        solo.pretrain(tiny(images), transform=mild)
