"""`solo sweep`."""

import csv
import json
import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import solo
from solo.cli import main
from solo.config.files import sweep_names
from solo.data.sources import holdout
from solo.serialization import write_csv
from solo.sweeps import runner, slurm_array
from solo.sweeps.definition import RandomSearch, _drawn, load_sweep
from tests.support import (
    ALL_METHODS,
    ROOT,
    assert_same_run,
    finish,
    members,
    start,
    tiny,
    wait_for,
)
from tests.train.test_resume import stopped_after


@pytest.fixture
def write(images, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def write(**keys):
        Path("base.yaml").write_text(yaml.dump(tiny(images, knn_eval={"enabled": True})))
        Path("s.yaml").write_text(yaml.dump({"base": "base.yaml", **keys}, sort_keys=False))
        return "s.yaml"

    return write


def results(folder="out"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_points_grid_draws_and_seeds_multiply(write):
    random = {"samples": 3, "space": {"optimizer.weight_decay": {"log_uniform": [1e-6, 1e-2]}}}
    points = [{"optimizer": {"name": "lars"}}, {"augmentations.0.crop_size": 24}]
    file = write(points=points, grid={"optimizer.lr": [0.1, "1e-4"]}, random=random, seeds=[1, 2])
    sweep = load_sweep(file, ["max_steps=9"])
    cfgs = [point.cfg for point in sweep.points]
    assert len({point.name for point in sweep.points}) == 24
    assert len({cfg.optimizer.weight_decay for cfg in cfgs}) == 3
    kinds = {(c.optimizer.name, c.augmentations[0].crop_size, c.optimizer.lr, c.seed) for c in cfgs}
    assert len(kinds) == 8 and ("sgd", 24, 1e-4, 2) in kinds
    assert {(cfg.max_steps, cfg.wandb.group) for cfg in cfgs} == {(9, "s")}
    more = load_sweep(
        write(
            points=points,
            grid={"optimizer.lr": [0.3, "1e-4", 0.1]},
            random=random | {"samples": 4},
            seeds=[1, 2],
        )
    )
    assert {point.name for point in sweep.points} < {point.name for point in more.points}


@given(st.floats(1e-9, 1e3), st.floats(1, 1e6), st.integers(0, 99))
def test_draws_keep_to_their_range(low, ratio, seed):
    space = {kind: {kind: [low, low * ratio]} for kind in ("uniform", "log_uniform")}
    values = _drawn(RandomSearch(1, space | {"n": {"int_uniform": [2, 3]}}, seed), 0)
    assert values.pop("n") in (2, 3) and all(low <= v <= low * ratio for v in values.values())


def test_log_uniform_is_uniform_in_the_logarithm():
    search = RandomSearch(1, {"x": {"log_uniform": [1e-4, 1]}})
    assert 170 < sum(_drawn(search, n)["x"] < 1e-2 for n in range(400)) < 230


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"gird": {}}, "line 2: Unknown key gird. Did you mean grid"),
        ({}, "sweeps nothing"),
        ({"grid": {"seed": 3}}, "grid.seed must be a list"),
        ({"grid": {"seed": [1]}, "seeds": [2]}, "seed is swept in two places"),
        ({"grid": {"optimizer.lr": [0.1, -1]}}, "at optimizer.lr=-1"),
        ({"grid": {"optimizer.lrr": [1]}}, "optimizer.lr?"),
        ({"grid": {"backbone.name": ["tiny_cnn", "resnet81"]}}, "At backbone.name=resnet81"),
        ({"grid": {"optimizer.global_batch_size": [32, 512]}}, "fewer than one batch"),
        (
            {"overrides": {"data.val_path": None}, "grid": {"scheduler.name": ["none", "reduce"]}},
            "At scheduler.name=reduce",
        ),
        ({"grid": {f"k{n}": [1] * 10 for n in range(9)}}, "more than 10,000"),
        ({"random": {"samples": 1, "space": {"seed": {"uniform": [2, 1]}}}}, "random.space.seed"),
    ],
)
def test_a_mistake_in_any_point_stops_all_before_the_first(write, capsys, keys, said):
    assert main(["sweep", write(**keys), "--out", "out"]) == 2
    assert said in capsys.readouterr().err and not Path("out").exists()


def test_a_point_that_began_on_an_earlier_split_keeps_it(write, images, caplog):
    paths = sorted(Path(tiny(images)["data"]["train_path"]).glob("*/*"))
    write_csv(Path("twice.csv"), [("path", "label"), *[(p, p.parent.name) for p in paths] * 2])
    data = {"train_path": "twice.csv", "val_path": None, "val_fraction": 0.25}
    file = write(overrides={"data": data}, seeds=[1])
    [point] = load_sweep(file).points
    with mock.patch.object(holdout, "held_units", holdout.held_rows):
        slurm_array(file, "out")
        with stopped_after(1):
            solo.pretrain(point.cfg, [f"run_dir=out/{point.name}"])
    slurm_array(file, "out")
    assert "keeps its validation images" in caplog.text


@pytest.mark.matrix
def test_a_failure_stops_no_other_and_only_the_unfinished_run_again(write, images, capsys):
    file = write(grid={"optimizer.lr": [1e200, 0.2, 0]}, rank_by="train_loss")
    assert main(["sweep", file, "--out", "out", "--jobs", "2"]) == 1
    good, still, bad = results()
    assert [row["status"] for row in (good, still, bad)] == ["finished", "finished", "failed"]
    assert float(good["train_loss"]) < float(still["train_loss"]) and "not finite" in bad["error"]
    assert_same_run(
        good["run_dir"], solo.pretrain("base.yaml", [f"optimizer.lr={good['optimizer.lr']}"])
    )
    assert (
        "failed" in capsys.readouterr().out
        and "optimizer.lr" in Path("out/report.html").read_text()
    )

    def ends_at_once(point, *_):
        started.append(point.values)
        return subprocess.Popen(["false"])

    started = []
    with mock.patch.object(runner, "_start", ends_at_once):
        assert not solo.sweep(file, "out")
    assert started == [{"optimizer.lr": 1e200}]
    with pytest.raises(solo.ConfigError, match="different experiment"):
        solo.sweep(file, "out", ["max_steps=7"])


@pytest.mark.slow
@pytest.mark.matrix
def test_a_signal_saves_the_running_point_and_starts_no_other(write):
    process = start("sweep", write(seeds=[1, 2]), "--out=out", "max_steps=99999")
    wait_for(lambda: list(Path("out").glob("*/last.ckpt")), process)
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    assert [row["status"] for row in results()] == ["unfinished"] * 2
    assert len(list(Path("out").glob("*/last.ckpt"))) == 1 and not members(process.pid)


@pytest.mark.matrix
def test_the_slurm_array_runs_each_point_and_keeps_text_as_text(write):
    text = "=1+1'; touch sprung; $(touch sprung)"
    file = write(grid={"wandb.entity": ["other", text]})
    script = slurm_array(file, "o u't $(touch sprung)")
    assert "--array=0-1" in script.read_text()
    subprocess.run(["bash", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, check=True)
    solo.sweep(file, script.parent, run=False)
    cells = [(row["wandb.entity"], row["status"]) for row in results(script.parent)]
    assert cells == [(f"'{text}", "finished"), ("other", "unfinished")]
    assert not Path("sprung").exists()


def test_seeds_are_averaged_and_ranked(write):
    file = write(grid={"optimizer.lr": [0.1, 0.2]}, seeds=[1, 2])
    for point, accuracy in zip(load_sweep(file).points, (10, 70, 44, 46), strict=True):
        (folder := Path("out", point.name, "backbone")).mkdir(parents=True)
        (folder / "config.json").touch()
        (folder.parent / "summary.json").write_text(
            json.dumps({"format_version": 1, "val_acc1": accuracy})
        )
    _, first, second = solo.sweep(file, "out", run=False).table.splitlines()
    assert first.split()[:5] == ["1.", "0.2", "45", "±", "1.4"] and "40 ±" in second
    assert [row["val_acc1"] for row in results()] == ["70", "46", "44", "10"]


def test_jobs_get_separate_gpus(write, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.init", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    points = load_sweep(write(seeds=[1]), ["accelerator=gpu", "devices=2"]).points
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in runner._slots(points, 2)] == ["7,5", "3,1"]
    with pytest.raises(solo.ConfigError, match="leaves 1 of 4 GPUs"):
        runner._slots(points, 3)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")))
def test_no_cell_is_a_formula(text):
    write_csv(Path("t.csv"), [[text, -1.5]])
    with open("t.csv", newline="", encoding="utf-8") as file:
        [[cell, number]] = csv.reader(file)
    assert cell in (text, f"'{text}") and number == "-1.5"
    assert not cell.lstrip(" ").startswith(tuple("=+-@\t\r"))


@pytest.mark.parametrize("name", sweep_names())
def test_shipped_sweeps_load(name):
    methods = [point.cfg.method for point in load_sweep(name).points]
    assert sorted(methods) == ALL_METHODS if name == "sweeps/methods" else len(methods) > 1


def test_the_wandb_sweep_file_makes_a_command_that_works(capsys):
    file = yaml.safe_load((ROOT / "scripts/wandb_sweep.yaml").read_text())
    assert (ROOT / file["program"]).exists()
    assert file["command"][:3] + file["command"][-1:] == [
        "${env}",
        "${interpreter}",
        "${program}",
        "${args}",
    ]
    drawn = [f"--{key}={v.get('min') or v['values'][0]}" for key, v in file["parameters"].items()]
    assert main([*file["command"][3:-1], *drawn, "--dry-run"], "pretrain") == 0
    cfg = yaml.safe_load(capsys.readouterr().out)
    assert (
        cfg["wandb"]["enabled"]
        and cfg["optimizer"]["lr"] == file["parameters"]["optimizer.lr"]["min"]
    )
