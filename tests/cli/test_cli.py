import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from solo.cli import main
from solo.config.files import recipe_names
from tests.support import ALL_METHODS, ROOT, finish, saved_backbone, start


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("pretrain --config quickstart optimizer.lrr=1", "optimizer.lr?"),
        ("pretrain --config quikstart", "quickstart"),
        ("pretrain", "--config"),
        ("pretrain method=dino", "data.train_path"),
        ("pretrain data.train_path=nowhere", "nowhere"),
        (
            "pretrain --config quickstart data.dataset=sample data.train_path=.",
            "data.dataset=custom",
        ),
        ("pretrain --config quickstart num_nodes=2", "torchrun"),
        ("pretrain --config linear/cifar10", "solo linear"),
        ("linear --config linear/quickstart", "pretrained_feature_extractor"),
        ("linear --config linear/quickstart pretrained_feature_extractor=nothing", "nothing"),
    ],
)
def test_a_mistake_exits_2_with_one_line(words, named, capsys):
    assert main(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line


def test_dry_run(capsys):
    words = f"pretrain seed=1 --config-path {ROOT}/configs/cifar10 --config-name simclr.yaml"
    words += " devices=4 --dry-run --optimizer.batch_size=128"
    assert main(words.split()) == 0
    out = capsys.readouterr().out
    cfg = yaml.safe_load(out)
    assert (cfg["seed"], cfg["optimizer"]["lr"], cfg["backbone"]["stem"]) == (1, 0.4, "cifar")
    assert all(
        fact in " ".join(out.split())
        for fact in ("batch: 512 (4 × 128)", "rate: 0.8 ", "Steps: 97000")
    )
    assert not list(Path().iterdir())


@pytest.mark.matrix
@pytest.mark.parametrize(
    "recipe",
    [name for name in recipe_names() if not name.startswith(("linear", "finetune", "cifar100"))],
)
def test_every_recipe_builds(recipe, capsys, monkeypatch):
    model = saved_backbone("m", "vit_tiny", 28, patch_size=14, embed_dim=12, depth=2)
    monkeypatch.setattr("solo.backbones.hub.download", lambda _: Path(model))
    data = ["data.dataset=sample"] * recipe.startswith(("adapt", "continue", "distill", "fast"))
    assert main(["pretrain", "--config", recipe, "--dry-run", *data]) == 0
    assert [line for line in capsys.readouterr().err.splitlines() if "s so far" not in line] == []


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("methods", ALL_METHODS),
        ("recipes", ["imagenet/dino"]),
        ("backbones", ["small_cnn", "vit_small", "resnet50"]),
    ],
)
def test_list(what, expected, capsys):
    assert main(["list", what]) == 0
    assert set(expected) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("script", ["main_pretrain.py", "main_linear.py"])
def test_scripts_report_a_mistake_without_importing_torch(script):
    _, err = finish(start("sed=1", program=["-X", "importtime", ROOT / script]), 2)
    assert "Did you mean seed?" in err and not re.search(r"\btorch\b", err)


@pytest.mark.matrix
def test_the_quickstart_learns():
    assert main(["pretrain", "--config", "quickstart"]) == 0
    [path] = Path().glob("trained_models/*/summary.json")
    summary = json.loads(path.read_text())
    assert summary["val_knn_acc1"] >= summary["initial_val_knn_acc1"] + 4


@pytest.mark.matrix
def test_the_quickstarts_advice_works(capsys):
    assert (
        main(["pretrain", "--config", "quickstart", "max_steps=20", "knn_eval.enabled=false"]) == 0
    )
    [advice] = [line for line in capsys.readouterr().out.splitlines() if " linear " in line]
    words = shlex.split(advice)
    assert main([*words[words.index("linear") :], "run_dir=linear"]) == 0
    assert json.loads(Path("linear/summary.json").read_text())["val_acc1"] > 60
