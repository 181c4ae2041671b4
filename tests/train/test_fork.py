"""`fork_from`: a new run that continues another's whole state."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import solo
from solo.cli import main
from solo.config.dump import to_yaml
from solo.data.provenance import trained_on
from solo.errors import ConfigError, DataError
from solo.exports import history
from solo.runs.parent import find_parent, with_parents_choices
from tests.support import (
    ALL_METHODS,
    assert_same_run,
    checkpoint,
    on_ranks,
    pretrain_all,
    rows,
    saved_backbone,
    tiny,
)

KEEP = {"checkpoint": {"keep_prev": True, "every_n_steps": 1}}


def config(images, method="mocov2plus", **changes):
    return tiny(images, method, **{"knn_eval": {"enabled": True}} | changes)


@pytest.fixture(scope="module")
def parent(images, tmp_path_factory):
    """It has an EMA teacher, a queue and a probe. Its epochs have four steps."""
    return solo.pretrain(config(images, run_dir=str(tmp_path_factory.mktemp("parent")), **KEEP))


def fork(images, parent, step=3, run_dir="fork", **changes):
    start = str(parent / f"step-{step}.ckpt")
    return solo.pretrain(config(images, fork_from=start, run_dir=run_dir, **changes))


def record(run):
    return json.loads((run / "run.json").read_text())


class Stop(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, model, *_):
        if model.step == self.step:
            raise KeyError("stopped")


@pytest.mark.parametrize("step", [1, 4, 6])
def test_with_no_key_changed_it_ends_as_its_parent_does(images, parent, step):
    before = {path: path.stat().st_mtime_ns for path in parent.rglob("*")}
    run = fork(images, parent, step)
    assert_same_run(run, parent, tolerance=0)
    ours, theirs = (json.loads((each / "summary.json").read_text()) for each in (run, parent))
    assert ours["initial_val_knn_acc1"] == theirs["initial_val_knn_acc1"]
    assert ours["verdict"] == theirs["verdict"]
    assert record(run)["fork"] == {
        "parent": str(parent / f"step-{step}.ckpt"),
        "run_id": record(parent)["run_id"],
        "step": step,
        "changed": {},
    }
    assert record(run)["run_id"] != record(parent)["run_id"]
    assert {path: path.stat().st_mtime_ns for path in parent.rglob("*")} == before


@pytest.mark.matrix
@pytest.mark.parametrize("method", ALL_METHODS)
def test_every_method_forks(images, method):
    first = solo.pretrain(tiny(images, method, run_dir="first", **KEEP))
    second = solo.pretrain(tiny(images, method, run_dir="second", fork_from="first/step-5.ckpt"))
    assert_same_run(second, first, tolerance=0)


def test_a_changed_key_acts_from_the_fork_on_and_is_recorded(images, parent, capsys):
    run = fork(images, parent, optimizer={"lr": 0.1}, seed=6)
    assert record(run)["fork"]["changed"] == {"optimizer.lr": [0.2, 0.1], "seed": [5, 6]}
    assert "optimizer.lr: 0.2 to 0.1" in capsys.readouterr().out
    [stage] = history.of_model(run)
    assert stage.facts["Forked"] == "at step 3, from a run with other values of optimizer.lr, seed"
    for ours, theirs in zip(rows(run), rows(parent), strict=True):
        if ours["step"] <= 3:
            assert ours == theirs
        else:
            assert ours["lr"] == pytest.approx(theirs["lr"] / 2)
            assert ours["train_loss"] != theirs["train_loss"]


def test_a_fork_reports_neither_its_parents_score_nor_its_warnings(images):
    ended = solo.pretrain(config(images, run_dir="ended"), callbacks=EndAt(2))
    assert json.loads((ended / "summary.json").read_text())["warnings"]
    cfg = config(images, fork_from="ended", run_dir="fork", check_val_every_n_epoch=0)
    summary = json.loads((solo.pretrain(cfg) / "summary.json").read_text())
    assert summary["step"] == 6 and not any("ended" in text for text in summary["warnings"])
    assert [name for name in summary if "val_" in name] == []


def test_the_same_words_may_ask_for_other_values_and_other_code(images, monkeypatch):
    Path("edited.py").write_text("A = 1")
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setenv("RATE", "0.2")
    cfg = tiny(
        images, optimizer={"lr": "${oc.env:RATE}"}, imports=["tests.extensions", "edited.py"]
    )
    first = solo.pretrain(cfg, ["run_dir=first", "checkpoint.keep_prev=true"])
    monkeypatch.setenv("RATE", "0.1")
    Path("edited.py").write_text("A = 2")
    second = solo.pretrain(cfg, ["run_dir=second", "fork_from=first/step-4.ckpt"])
    assert rows(second)[-1]["lr"] == pytest.approx(rows(first)[-1]["lr"] / 2)
    assert list(record(second)["fork"]["changed"]) == ["optimizer.lr", "the code in edited.py"]


def test_a_dry_run_refuses_what_the_fork_would(parent, capsys):
    words = ["pretrain", "--config", str(parent / "config.yaml"), "--dry-run"]
    words.append(f"fork_from={parent / 'step-2.ckpt'}")
    assert main(words) == 0
    assert main([*words, "method_kwargs.queue_size=64"]) == 2
    assert "cannot change method_kwargs.queue_size" in capsys.readouterr().err


def test_a_cooldown_equals_a_run_that_had_it_from_the_start(images):
    """Muon's automatic learning rate and weight decay depend on the length, but not in a fork."""
    optimizer = {"name": "muon", "lr": "auto", "weight_decay": "auto"}
    common = {"optimizer": optimizer, "check_val_every_n_epoch": 0}
    constant = {"name": "none", "warmup_epochs": 0.5}
    trunk = solo.pretrain(
        tiny(images, run_dir="trunk", max_steps=2000, scheduler=constant, **common, **KEEP),
        callbacks=EndAt(4),
    )
    cooling = constant | {"name": "warmup_stable_decay", "decay_steps": 3}
    common |= {"scheduler": cooling, "max_steps": 6}
    cooled = solo.pretrain(tiny(images, run_dir="cool", fork_from="trunk/step-3.ckpt", **common))
    assert set(record(cooled)["fork"]["changed"]) == {
        "max_steps",
        "scheduler.name",
        "scheduler.decay_steps",
    }
    peak = rows(trunk)[-1]["lr"]
    assert [row["lr"] / peak for row in rows(cooled)[-4:]] == pytest.approx([1, 1, 2 / 3, 1 / 3])
    chosen = record(trunk)["experiment"]
    optimizer |= {key: chosen[f"optimizer.{key}"] for key in ("lr", "weight_decay")}
    whole = solo.pretrain(tiny(images, run_dir="whole", **common))
    torch.testing.assert_close(
        checkpoint(cooled)["state_dict"], checkpoint(whole)["state_dict"], atol=0, rtol=0
    )


class EndAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, model, *_):
        trainer.should_stop = model.step >= self.step


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"method_kwargs": {"queue_size": 64, "temperature": 0.3}}, "method_kwargs.queue_size"),
        ({"method_kwargs": {"proj_output_dim": 8}, "seed": 1}, "method_kwargs.proj_output_dim"),
        ({"optimizer": {"name": "adamw"}}, "optimizer.name"),
        ({"backbone": {"name": "small_cnn"}}, "backbone.name"),
        ({"backbone": {"train_last_blocks": 1}}, "backbone.train_last_blocks"),
        ({"scheduler": {"name": "reduce"}}, "scheduler.name"),
        ({"max_steps": 2}, "max_steps"),
        ({"max_steps": 3}, "max_steps"),
        ({"optimizer": {"global_batch_size": 16}, "max_epochs": 2}, "optimizer.global_batch_size"),
    ],
)
def test_a_change_that_cannot_fit_names_its_key(images, parent, changes, key):
    with pytest.raises(ConfigError, match=key) as caught:
        fork(images, parent, **changes)
    assert caught.value.key == key
    assert not any(other in str(caught.value) for other in ("temperature", "seed"))
    assert not Path("fork").exists()


def test_another_method_is_refused_unless_it_has_the_same_state(images, parent):
    with pytest.raises(ConfigError, match="cannot change method from 'mocov2plus' to 'byol'"):
        solo.pretrain(tiny(images, "byol", fork_from=str(parent)))
    solo.pretrain(tiny(images, "byol", run_dir="byol", max_steps=2))
    with pytest.raises(ConfigError, match="only the fork has queue"):
        solo.pretrain(tiny(images, "nnbyol", fork_from="byol"))


def test_another_batch_size_says_that_the_place_in_the_data_is_lost(images, parent, caplog):
    run = fork(images, parent, optimizer={"global_batch_size": 16})
    assert "cannot keep its place in the data" in caplog.text
    assert checkpoint(run)["global_step"] == 6


def test_what_is_no_checkpoint_of_a_run(images, parent):
    torch.save({"state_dict": checkpoint(parent)["state_dict"]}, "theirs.ckpt")
    torch.save({k: v for k, v in checkpoint(parent).items() if "optim" not in k}, "weights.ckpt")
    Path("text.ckpt").write_text("hello")
    for given, message in {
        "theirs.ckpt": "not written by solo.*backbone.weights",
        "weights.ckpt": "whole state.*backbone.weights",
        "text.ckpt": "is damaged, or is not a checkpoint",
        parent / "step-9.ckpt": "Its folder has last.ckpt, previous.ckpt, step-1.ckpt",
        parent / "backbone": "there is no checkpoint",
    }.items():
        with pytest.raises(DataError, match=f"fork_from: .*{message}"):
            solo.pretrain(config(images, fork_from=str(given)))
    with pytest.raises(ConfigError, match="holds a different experiment"):
        fork(images, parent, run_dir=str(parent))


@pytest.mark.parametrize("then", ["gone", "trained on"])
def test_a_stopped_fork_resumes_without_its_parent(images, parent, then):
    """It stops before its first step, and has no run_dir."""
    Path("trunk").mkdir()
    shutil.copy(parent / "step-2.ckpt", "trunk/last.ckpt")
    cfg = config(images, fork_from="trunk")
    with pytest.raises(KeyError, match="stopped"):
        solo.pretrain(cfg, callbacks=Stop(2))
    if then == "gone":
        shutil.rmtree("trunk")
    else:
        shutil.copy(parent / "step-5.ckpt", "trunk/last.ckpt")
    run = solo.pretrain(cfg)
    assert [run] == [path.absolute() for path in Path("trained_models").iterdir()]
    assert record(run)["fork"]["step"] == 2
    assert rows(run) == [row for row in rows(parent) if row["step"] > 2]
    torch.testing.assert_close(
        checkpoint(run)["state_dict"], checkpoint(parent)["state_dict"], atol=0, rtol=0
    )


@pytest.mark.parametrize("changes", [{}, {"seed": 1}])
def test_a_callbacks_arguments_reach_a_fork_whole(images, parent, changes):
    kwargs = {"none": [], "by.name": {0: "a"}}
    callbacks = [{"name": "a:B", "kwargs": kwargs}]
    cfg = solo.load_config(config(images, fork_from=str(parent), callbacks=callbacks, **changes))
    assert with_parents_choices(cfg, find_parent(cfg)).callbacks[0].kwargs == kwargs


def test_forks_of_two_steps_are_two_runs(images, parent):
    first, second, again = (fork(images, parent, step, run_dir=None) for step in (4, 5, 4))
    assert first == again != second


def test_the_parents_starting_weights_may_be_gone_and_its_labels_stay_on_record(images):
    start = {"weights": saved_backbone("start", "tiny_cnn"), "name": "auto"}
    first = solo.pretrain(tiny(images, "supcon", run_dir="first", backbone=start, **KEEP))
    shutil.rmtree("start")
    cfg = tiny(images, "supcon", run_dir="second", backbone=start, fork_from="first/step-3.ckpt")
    assert_same_run(solo.pretrain(cfg), first, tolerance=0)
    fewer = solo.pretrain(cfg, ["run_dir=third", "data.fraction=0.5"])
    assert len(trained_on(fewer).labelled) == 130


def test_solo_learns_key_and_the_stored_config_fork(parent, capsys):
    start = f"resume_from_checkpoint={parent / 'step-2.ckpt'}"
    assert main(["pretrain", "--config", str(parent / "config.yaml"), start, "run_dir=fork"]) == 0
    assert_same_run("fork", parent, tolerance=0)
    assert "Changed:       nothing" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="are one key"):
        solo.load_config(None, [start, "fork_from=other"])


def test_a_linear_evaluation_forks(images):
    cfg = tiny(images, backbone={"weights": saved_backbone("start", "tiny_cnn")}, **KEEP)
    cfg = {key: cfg[key] for key in cfg.keys() - {"method", "method_kwargs", "augmentations"}}
    first = solo.linear(cfg, ["run_dir=first"])
    assert_same_run(solo.linear(cfg, ["run_dir=second", "fork_from=first/step-3.ckpt"]), first, 0)


def test_a_fork_in_a_bucket_of_a_run_in_a_bucket(images, parent, bucket):
    bucket.put_folder(parent, "parent")
    cfg = config(images, fork_from=f"{bucket}/parent/step-3.ckpt", run_dir=f"{bucket}/fork")
    solo.pretrain(cfg)
    again = solo.pretrain(config(images, fork_from=f"{bucket}/fork", run_dir="again"))
    assert_same_run(again, parent, tolerance=0)


@pytest.mark.matrix
def test_forks_on_other_layouts(images, parent):
    start = str(parent / "step-2.ckpt")
    sharded = {"strategy": "fsdp", **KEEP}
    configs = {
        "ddp": config(images, fork_from=start, run_dir="ddp"),
        "fsdp": config(images, fork_from=start, run_dir="fsdp", **sharded),
        "again": config(images, fork_from="fsdp/step-3.ckpt", run_dir="again", **sharded),
    }
    for run in on_ranks(2, pretrain_all, configs).values():
        assert_same_run(run, parent)
    assert_same_run("again", "fsdp", tolerance=0)
    assert_same_run(fork(images, Path("fsdp"), step=5), parent)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_sweep_of_cooldowns(images, parent):
    Path("base.yaml").write_text(to_yaml(solo.load_config(config(images))))
    points = [{"fork_from": str(parent / f"step-{n}.ckpt"), "max_steps": n + 2} for n in (2, 4)]
    overrides = {"scheduler": {"name": "warmup_stable_decay", "decay_steps": 2}}
    sweep = {"base": "base.yaml", "overrides": overrides, "points": points}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    outcome = solo.sweep("sweep.yaml", "out")
    assert outcome and sorted(row["step"] for row in outcome.rows) == [4, 6]
    assert solo.sweep("sweep.yaml", "out").rows == outcome.rows
    with pytest.raises(ConfigError, match=r"At fork_from=.*queue_size from 80 to 64"):
        solo.sweep("sweep.yaml", "other", ["method_kwargs.queue_size=64"])
