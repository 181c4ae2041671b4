"""Which stored run a command continues, after defaults, images, names or code have changed."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from PIL import Image

import solo
from solo.backbones import store
from solo.config import files as config_files
from solo.methods import METHODS, SimCLR
from solo.optim.optimization import Optimization
from solo.runs.experiment import stored_experiment
from solo.runs.identity import differences
from tests.support import assert_same_run, checkpoint, make_folders, saved_backbone, tiny
from tests.train.test_resume import stop_after

pytestmark = pytest.mark.slow
KNN = {"knn_eval": {"enabled": True}}


@pytest.fixture
def own(tmp_path):
    """Images that a test may change."""
    return make_folders(tmp_path / "images", train=40, val=6)


def short(images, *case, **changes):
    return tiny(images, *case, max_steps=3, **changes)


def folders():
    return sorted(Path("trained_models").absolute().iterdir())


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def as_version_1(folder):
    """What release 0.1.0 would have stored."""
    saved = checkpoint(folder)
    manifest = {k: v for k, v in saved["run"].items() if k not in ("asked", "samples", "code")}
    manifest["inputs"].pop("data.val_path")
    saved["run"] = manifest | {"format_version": 1}
    torch.save(saved, folder / "last.ckpt")
    (folder / "run.json").write_text(json.dumps(saved["run"]))


@pytest.fixture
def recipe(tmp_path, monkeypatch, own):
    """Writes the shipped recipe `small`, with changes."""
    monkeypatch.setattr(config_files, "RECIPES", tmp_path / "recipes")
    (tmp_path / "recipes").mkdir()

    def write(**changes):
        (tmp_path / "recipes/small.yaml").write_text(yaml.safe_dump(short(own, **changes)))

    write()
    return write


@pytest.mark.parametrize("overrides", [[], ["run_dir=run"]])
def test_a_changed_recipe_resumes_with_the_stored_settings(recipe, caplog, overrides):
    whole = solo.pretrain("small", ["run_dir=whole"])
    stop_after(1, "small", *overrides)
    views = [{"crop_size": 12, "num_crops": 2}, {"crop_size": 8}]
    recipe(optimizer={"name": "adamw", "lr": 0.01}, augmentations=views, seed=9)
    assert_same_run(solo.pretrain("small", overrides), whole, 0)
    assert "optimizer.lr: 0.2 stored, 0.01 now" in caplog.text


def test_a_changed_default_resumes_with_the_stored_one(own, caplog, capsys):
    config = short(own)
    whole = solo.pretrain(config, ["run_dir=whole"])
    stop_after(1, config)
    with mock.patch.object(SimCLR, "defaults", {"method_kwargs": {"temperature": 0.77}}):
        assert_same_run(solo.pretrain(config), whole, 0)
        assert "method_kwargs.temperature" in caplog.text
        solo.pretrain(config)
    assert "Its defaults have changed since" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "second"),
    [(["seed=1"], []), ([], ["seed=1"]), ([], ["augmentations=asymmetric"]), ([], ["~max_steps"])],
)
def test_another_command_is_not_taken_for_a_changed_default(recipe, first, second):
    stop_after(1, "small", "run_dir=run", *first)
    with pytest.raises(solo.ConfigError, match="different experiment"):
        solo.pretrain("small", ["run_dir=run", *second])


def test_a_key_that_a_program_assigns_is_stated(recipe):
    stop_after(1, "small", "run_dir=run")
    cfg = solo.load_config("small", ["run_dir=run"])
    cfg.seed = 1
    with pytest.raises(solo.ConfigError, match="seed: 5 there, 1 now"):
        solo.pretrain(cfg)


def test_a_released_run_keeps_a_default_that_has_changed_since(own, caplog, capsys):
    config = short(own)
    stop_after(1, config)
    stop_after(1, config, "seed=1")
    for folder in folders():
        as_version_1(folder)
    with mock.patch.object(SimCLR, "defaults", {"method_kwargs": {"temperature": 0.77}}):
        resumed = solo.pretrain(config)
        assert "Resuming from step 1" in capsys.readouterr().out
        assert "method_kwargs.temperature" in caplog.text
    assert_same_run(resumed, solo.pretrain(config, ["run_dir=whole"]), 0)


def test_a_released_run_of_another_command_is_named_and_left(own, capsys):
    stop_after(1, short(own), "seed=1")
    [stopped] = folders()
    as_version_1(stopped)
    assert solo.pretrain(short(own)) != stopped
    assert f"{stopped} holds a stopped one that differs in seed" in capsys.readouterr().out


def test_keys_that_a_stored_run_lacks_had_their_defaults(own):
    cfg = solo.load_config(short(own, "byol"))
    saved = stored_experiment(cfg)
    newer = ("augmentations.0.rotate90.prob", "method_kwargs.proj_last_batchnorm")
    for key in (*newer, "optimizer.kwargs.nesterov", "momentum.final_tau", "sync_batchnorm"):
        del saved[key]
    assert differences(saved, cfg) == {}
    cfg.augmentations[0].rotate90.prob = 0.5
    cfg.method_kwargs.proj_last_batchnorm = False
    assert differences(saved, cfg) == {newer[0]: (0.0, 0.5), newer[1]: (True, False)}


def add_image(train):
    Image.new("RGB", (20, 24), "white").save(train / "ant/new.png")


@pytest.mark.parametrize("change", [add_image, lambda train: (train / "ant/000.png").unlink()])
def test_other_images_in_the_same_place_name_the_stopped_run(own, change):
    stop_after(1, short(own))
    [stopped] = folders()
    change(own / "train")
    with pytest.raises(solo.ConfigError, match=rf"{stopped} holds a stopped run.*auto_resume"):
        solo.pretrain(short(own))
    assert folders() == [stopped]


def test_a_damaged_image_resumes_with_the_stored_means(own, capsys):
    stop_after(1, short(own))
    [stopped] = folders()
    mean = yaml.safe_load((stopped / "config.yaml").read_text())["data"]["mean"]
    (own / "train/ant/000.png").write_bytes(b"damaged")
    assert solo.pretrain(short(own)) == stopped
    assert "Resuming from step 1" in capsys.readouterr().out
    assert yaml.safe_load((stopped / "config.yaml").read_text())["data"]["mean"] == mean


@pytest.mark.parametrize("overrides", [[], ["run_dir=run"]])
def test_moved_images_and_another_name_resume(own, tmp_path, overrides, caplog):
    whole = solo.pretrain(short(own, **KNN), ["run_dir=whole"])
    stop_after(1, short(own, **KNN), *overrides)
    own.rename(tmp_path / "moved")
    resumed = solo.pretrain(short(tmp_path / "moved", **KNN), ["name=other", *overrides])
    assert_same_run(resumed, whole, 0)
    assert checkpoint(resumed)["run"]["experiment"]["name"] == "other"
    assert "initial_val_knn_acc1" in summary(resumed) and not caplog.text
    assert len(list(tmp_path.rglob("run.json"))) == 2


def test_other_pixels_under_the_same_names_are_another_experiment(own, tmp_path):
    shutil.copytree(own, tmp_path / "mirrored")
    for path in (tmp_path / "mirrored").rglob("*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    stop_after(1, short(own))
    assert solo.pretrain(short(tmp_path / "mirrored")).name in [f.name for f in folders()]
    assert len(folders()) == 2


def test_turning_knn_on_resumes_a_stopped_run_and_repeats_a_finished_one(own):
    stop_after(1, short(own))
    [stopped] = folders()
    assert solo.pretrain(short(own, **KNN)) == stopped and "val_knn_acc1" in summary(stopped)
    assert solo.pretrain(short(own, **KNN), ["knn_eval.k=3"]) != stopped


def test_changed_validation_images_are_not_compared(own):
    stop_after(1, short(own, **KNN))
    (own / "val/ant/000.png").unlink()
    found = summary(solo.pretrain(short(own, **KNN)))
    assert "initial_val_knn_acc1" not in found and "val_knn_acc1" in found
    assert "the validation images have changed" in found["warnings"][0]


def test_scores_of_the_centre_are_not_those_of_the_whole_image(own):
    stop_after(1, short(own, **KNN))
    run = solo.pretrain(short(own, **KNN), ["data.fit=center"])
    assert "initial_val_knn_acc1" not in summary(run)
    assert solo.pretrain(short(own, **KNN), [f"run_dir={run}"]) == run  # which keeps the centre
    with pytest.raises(solo.ConfigError, match=r"\(data.fit\) have changed.*out of date"):
        solo.pretrain(short(own, **KNN), [f"run_dir={run}", "data.fit=whole"])


METHOD = """
from solo.methods import SimCLR, register

@register("edited")
class Edited(SimCLR):
    pass
"""


def test_edited_code_is_reported(own, caplog, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = short(own) | {"method": "edited", "imports": ["tests.extensions", "edited.py"]}
    Path("edited.py").write_text(METHOD)
    with mock.patch.dict(METHODS):
        stop_after(1, config)
        Path("edited.py").write_text(METHOD + "# once")
        first = solo.pretrain(config)
        assert "The code in edited.py has changed since this run began" in caplog.text
        Path("edited.py").write_text(METHOD + "# twice")
        with pytest.raises(solo.ConfigError, match=r"code in edited\.py has changed"):
            solo.pretrain(config, [f"run_dir={first}"])
        assert solo.pretrain(config) != first and "A new run starts" in caplog.text


def test_starting_weights_are_read_once_and_a_checkpoint_stands_alone(own):
    start = saved_backbone("start", "vit_tiny", patch_size=4, embed_dim=12, depth=1)
    teacher = saved_backbone("teacher", "vit_tiny", 24, patch_size=8, embed_dim=6, depth=1)
    config = short(own, "distill", method_kwargs={"teacher": teacher})
    config["backbone"] = {"weights": start}
    with mock.patch.object(store, "_locate", wraps=store._locate) as locate:
        stop_after(1, config)
    assert sorted(Path(call.args[0]).name for call in locate.call_args_list) == ["start", "teacher"]
    whole = solo.pretrain(config, ["run_dir=whole"])
    shutil.rmtree(start)
    shutil.rmtree(teacher)
    with pytest.raises(solo.DataError, match=r"teacher|start"):
        solo.pretrain(config, ["seed=1"])
    assert_same_run(solo.pretrain(config), whole, 0)
    loaded = METHODS["distill"].load_from_checkpoint(whole / "last.ckpt").double()
    expected = checkpoint(whole)["state_dict"]
    torch.testing.assert_close(loaded.state_dict(), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("names_stored", [True, False])
def test_optimizer_state_follows_the_parameters_names(own, names_stored):
    config = short(own, "byol", "vit", optimizer={"name": "adamw", "lr": 0.01})
    whole = checkpoint(solo.pretrain(config, ["run_dir=whole"]))["state_dict"]
    stop_after(1, config, "run_dir=run")
    if not names_stored:
        saved = checkpoint("run")
        for group in saved["optimizer_states"][0]["param_groups"]:
            del group["param_names"]
        torch.save(saved, "run/last.ckpt")
    settings = Optimization.param_settings
    with mock.patch.object(Optimization, "param_settings", lambda self: settings(self)[::-1]):
        resumed = checkpoint(solo.pretrain(config, ["run_dir=run"]))["state_dict"]
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_an_unregistered_subclass_keeps_its_declaration():
    class Mine(SimCLR):
        @dataclasses.dataclass
        class Config(SimCLR.Config):
            temperature: float = 0.9
            margin: float = 0.25

        needs = dataclasses.replace(SimCLR.needs, rate=2 * SimCLR.needs.rate)

    class Greedy(SimCLR):
        needs = dataclasses.replace(SimCLR.needs, views=3)

    config = tiny(None) | {"optimizer": {"global_batch_size": 256}}
    for source in (config, solo.load_config(config)):
        model = Mine(source)
        assert (model.options.temperature, model.options.margin) == (0.9, 0.25)
        assert model.cfg.optimizer.lr == 2 * SimCLR(source).cfg.optimizer.lr
        with pytest.raises(solo.ConfigError, match="needs 3 views"):
            Greedy(source)
    assert Mine(config | {"method_kwargs": {"margin": 1}}).options.margin == 1


def test_a_plan_is_frozen_and_keeps_what_was_asked():
    model = SimCLR(tiny(None) | {"optimizer": {"global_batch_size": 32}})
    assert model.plan.asked.optimizer.lr == "auto" and model.cfg.optimizer.lr > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.cfg.optimizer.lr = 1
