"""The card of an export for the Hub, and that no file there tells of the user's machine."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from PIL import Image

import solo
from tests.shapes import tiny_finetuning, write_shapes
from tests.support import photo, rows, saved_backbone, tiny

pytestmark = pytest.mark.slow

VIT = {"patch_size": 4, "embed_dim": 12, "depth": 1}
OWN = """import timm
def make(cache):
    return timm.create_model("test_vit", img_size=16, patch_size=4, depth=1, num_classes=0)
"""


@pytest.fixture(scope="module")
def home(images, tmp_path_factory):
    """A user's folder, with a run whose config names places in every way."""
    home = tmp_path_factory.mktemp("alice")
    (home / "alice_code.py").touch()
    config = tiny(images, "distill", "vit", knn_eval={"enabled": True}, name="alice")
    config |= {"run_dir": str(home / "run"), "imports": [str(home / "alice_code.py")]}
    config["backbone"] = {"weights": saved_backbone(home / "start", "vit_tiny", **VIT)}
    config["checkpoint"] = {"every_n_steps": 4, "keep_prev": True}
    config["wandb"] = {"entity": "alice"}
    solo.pretrain(config)
    return home


def exported(model, format="timm", **options):
    """The card, once all files are found free of places."""
    shutil.rmtree("out", ignore_errors=True)
    solo.export(model, format, "out", **options)
    for path in Path("out").iterdir():
        assert not re.findall(rb"alice|pytest-|/tmp/|s3://", path.read_bytes()), path
    card = ModelCard.load("out/README.md")
    assert card.data.library_name == format
    return card.content


def test_a_run_its_backbone_and_a_checkpoint(home):
    summary = json.loads((home / "run/summary.json").read_text())
    card = exported(home / "run")
    for fact in ("Training images | 130", "Classes | 3", "Image size | 20 ", "Steps | 6"):
        assert f"| {fact}" in card
    assert (
        f"| kNN accuracy | {summary['val_knn_acc1']:.1f}% | before training: "
        f"{summary['initial_val_knn_acc1']:.1f}%; guessing: {100 * 4 / 11:.1f}% |"
    ) in card
    recipe = yaml.safe_load(card.split("### Recipe")[1].split("Before you share")[0])
    assert {"method": "distill", "optimizer.lr": 0.02, "seed": 5}.items() < recipe.items()
    assert exported(home / "run/backbone") == card
    [row] = [row for row in rows(home / "run") if row["step"] == 4]
    earlier = exported(home / "run/step-4.ckpt")
    assert "| Steps | 4" in earlier and f"(online probe) | {row['val_acc1']:.1f}%" in earlier
    assert "LiDAR" not in earlier
    assert "are unknown" in exported(shutil.copytree(home / "run/backbone", "copy"))


def test_the_code_for_transformers_gives_the_features(home):
    card = exported(home / "run", "transformers")
    assert "| kNN accuracy |" in card
    Image.fromarray(photo(16, 16)).save("photo.jpg")
    names = {}
    exec(card.split("```python")[1].split("```")[0].replace("FOLDER", "out"), names)
    ours = solo.load_backbone(home / "run")(names["images"])
    torch.testing.assert_close(names["features"], ours, atol=1e-4, rtol=1e-4)


def test_a_head_comes_after_the_pretraining_that_it_really_had(home, images):
    for side in ("train", "val"):
        shutil.copytree(images / side, side)
        Path(side, "ant").rename(Path(side, "a: [b\n---\n# ``` <i>|"))
    run = shutil.copytree(home / "run", "alice-run")
    keys = ["data.train_path=train", "data.val_path=val", "data.num_workers=0", "max_steps=2"]
    keys += ["optimizer.global_batch_size=32", "report.enabled=false", "accelerator=cpu"]
    linear = solo.linear(None, [f"backbone.weights={run}", *keys])
    accuracy = json.loads((linear / "summary.json").read_text())["val_acc1"]
    first, second = exported(linear).split("## The head")
    assert "## Pretraining" in first and f"| Linear accuracy | {accuracy:.1f}% | guess" in second
    assert ModelCard.load("out/README.md").data.pipeline_tag == "image-classification"

    found = solo.evaluate([run], "train", "val", out="scores", shots=["all"], workers=0)
    first, second = exported("scores/best", "transformers").split("## The head")
    assert "## Pretraining" in first and "head.safetensors" in first
    assert f"| balanced_accuracy | {found.score(found.best).value:.4g} (95%" in second
    assert f"raw pixels: {found.score('pixels').value:.4g};" in second

    saved_backbone(Path(run, "backbone"), "vit_tiny", **VIT)  # other weights, in the same place
    assert "## Pretraining" not in exported(linear)


def test_a_network_from_a_file_of_the_users(images):
    Path("alice_net.py").write_text(OWN)
    name = f"{Path('alice_net.py').absolute()}:make"
    config = tiny(images, max_steps=1)
    config["backbone"] = {"name": name, "kwargs": {"cache": "/home/alice"}}
    assert "## Pretraining" in exported(solo.pretrain(config), "transformers", backbone=name)


def test_weights_from_the_hub_are_the_base_model(home):
    run = Path(shutil.copytree(home / "run", "run"))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["backbone"]["weights"] = "facebook/dinov2-small"
    config["method_kwargs"] |= {"words": "alice/words.txt", "folder": "alice", "sizes": ["~alice"]}
    config |= {"fork_from": "s3://alice/last.ckpt", "callbacks": ["/home/alice/hooks.py:Hook"]}
    (run / "config.yaml").write_text(yaml.dump(config))
    assert "| Forked |" in exported(run)
    assert ModelCard.load("out/README.md").data.base_model == "facebook/dinov2-small"


@pytest.mark.parametrize(
    ("task", "model", "row"),
    [
        ("segmentation", "run/backbone", "| mIoU | {val_miou:.1f}% (95% interval"),
        pytest.param("regression", "run", "| R² | {val_r2:.3f} (95%", marks=pytest.mark.matrix),
    ],
)
def test_a_fine_tuned_run_has_its_task_and_its_own_scores(task, model, row):
    config = tiny_finetuning(write_shapes("shapes", task), "vit", run_dir="run")
    summary = json.loads((solo.finetune(config) / "summary.json").read_text())
    card = exported(model)
    assert f"| Task | {task} |" in card and row.format(**summary) in card and "guessing: " in card
    assert "Linear accuracy" not in card and ("linear head" in card) == (model == "run")
