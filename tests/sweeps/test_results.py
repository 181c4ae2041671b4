"""A sweep's table and curves, from runs whose files are made up."""

import csv
import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import solo
from solo.cli import main
from solo.config.dump import to_yaml
from solo.sweeps.curves import over_seeds
from solo.sweeps.definition import load_sweep
from tests.support import tiny


def collect(runs, **keys):
    """`runs` has each point's summary, or else its error, or None while it is unfinished."""
    Path("base.yaml").write_text(yaml.dump(tiny(None)))
    Path("s.yaml").write_text(yaml.dump({"base": "base.yaml", **keys}, sort_keys=False))
    Path("out/points").mkdir(parents=True, exist_ok=True)
    for point, run in zip(load_sweep("s.yaml").points, runs, strict=True):
        folder = Path("out", point.name)
        (folder / "backbone").mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text(to_yaml(point.cfg))
        rows = [f"{step},0,{point.cfg.seed / step},9,0.1,1,1\n" for step in (10, 20)]
        header = "step,epoch,train_loss,images_per_second,data_wait,stage,../my/gap\n"
        (folder / "metrics.csv").write_text("".join([header, *rows]))
        if isinstance(run, dict):
            (folder / "backbone/config.json").touch()
            (folder / "summary.json").write_text(json.dumps({"format_version": 1, **run}))
        elif run:
            Path("out/points", f"{point.name}.error").write_text(run)
    assert main(["sweep", "s.yaml", "--out=out", "--collect"]) == 0
    return list(csv.DictReader(Path("out/table.csv").read_text().splitlines()))


def texts(name):
    return [element.text for element in ElementTree.parse(f"out/curves/{name}.svg").iter()]


def test_the_table_and_the_legend_say_which_seeds_count(capsys):
    collapsed = {
        "val_acc1": 10,
        "warnings": ["The features have collapsed by step 9: they are all alike."],
    }
    runs = [{"val_acc1": 70}, {"val_acc1": 72}, {"val_acc1": 77}]
    runs += [
        {"val_acc1": 80},
        "It diverged.",
        None,
        collapsed,
        {"val_acc1": None},
        {"val_acc1": 20},
    ]
    table = collect(runs, grid={"optimizer.lr": [0.1, 0.2, 0.3]}, seeds=[1, 2, 3])
    assert [list(row.values()) for row in table] == [
        ["0.2", "80.0", "", "1", "1 failed, 1 finished, 1 unfinished"],
        ["0.1", "73.0", str(math.sqrt(13)), "3", "3 finished"],
        ["0.3", "15.0", str(math.sqrt(50)), "3", "3 finished, 1 collapsed, val_acc1 of 2"],
    ]
    assert r"optimizer.lr & Linear & seeds & status" in Path("out/table.tex").read_text()
    assert r"0.2 & \textbf{80.00} & 1 & 1 failed" in Path("out/table.tex").read_text()
    assert "| 0.1 | 73.00 ± 3.61 | 3 | 3 finished |" in Path("out/table.md").read_text()
    legend = {"lr=0.2 (1 of 3 seeds)", "lr=0.1 (3 seeds)", "lr=0.3 (3 seeds, collapsed)"}
    assert legend < set(texts("train_loss"))
    assert sorted(path.name[:6] for path in Path("out/curves").glob("*.svg")) == [
        "my-gap",
        "train_",
    ]
    best = Path("out", load_sweep("s.yaml").points[3].name).absolute()
    assert f"Best run: {best}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("metric", "rank_by", "first"),
    [
        ("lidar", "auto", "0.2"),
        ("rankme", "auto", "0.2"),
        ("val_loss", "val_loss", "0.1"),
        ("val_mae", "val_mae", "0.1"),
        ("val_map", "val_map", "0.2"),
    ],
)
def test_the_order(metric, rank_by, first):
    runs = [{metric: value, "effective_rank": -value} for value in (5, 9, 7)]
    table = collect(runs, grid={"optimizer.lr": [0.1, 0.2, 0.3]}, rank_by=rank_by)
    assert [row["optimizer.lr"] for row in table[:2]] == [first, "0.3"]
    assert "**" in Path("out/table.md").read_text().splitlines()[2]


def test_without_a_metric_the_order_means_nothing(capsys, caplog):
    collect([{"effective_rank": 3}, {"effective_rank": 9}], grid={"optimizer.lr": [0.1, 0.2]})
    assert "means nothing" in caplog.text and "means nothing" in Path("out/table.md").read_text()
    assert "Best run" not in capsys.readouterr().out


def test_ranks_of_different_methods_come_with_a_caution(caplog):
    collect([{"lidar": 3}, {"lidar": 9}], grid={"method": ["simclr", "dcl"]})
    assert "one method" in caplog.text and "one method" in Path("out/table.md").read_text()


def test_a_swept_path_is_cut_to_what_tells_it_from_the_others():
    paths = ["/home/alice/a/last.ckpt", "/home/alice/b/last.ckpt", "s3://alice/c/step-9.ckpt"]
    table = collect([{"val_acc1": 3 - n} for n in range(3)], grid={"fork_from": paths})
    assert [row["fork_from"] for row in table] == ["a/last.ckpt", "b/last.ckpt", "c/step-9.ckpt"]
    assert "fork_from=b/last.ckpt" in texts("train_loss")
    for path in (*Path("out").glob("table.*"), *Path("out/curves").iterdir()):
        assert "alice" not in path.read_text() and str(Path.cwd()) not in path.read_text()


def test_the_score_before_training_stands_beside_the_last(capsys):
    runs = [{"initial_val_knn_acc1": a, "val_knn_acc1": b} for a, b in ((60, 50), (62, 70))]
    table = collect([*runs, {"val_knn_acc1": 40}], grid={"optimizer.lr": [0.1, 0.2, 0.3]})
    assert [row["initial_val_knn_acc1"] for row in table] == ["62.0", "60.0", ""]
    assert "initial_val_knn_acc1  val_knn_acc1" in capsys.readouterr().out
    assert "| 0.2 | 62.00 | **70.00** |" in Path("out/table.md").read_text()
    assert "optimizer.lr & kNN before & kNN & seeds" in Path("out/table.tex").read_text()


PARENT = "/data/projects/experiments/method=dino,seed=0-03886f"
FORKS = [{"fork_from": f"{PARENT}/step-{step}.ckpt", "seed": 1} for step in (50, 100)]


def test_a_folders_name_has_the_end_of_a_long_path():
    collect([None, None], points=FORKS)
    assert sorted(path.name[:-7] for path in Path("out").glob("fork_from*")) == [
        f"fork_from=method=dino,seed=0-03886f-step-{step}.ckpt,seed=1" for step in (100, 50)
    ]


def test_a_stored_point_keeps_the_name_that_it_was_given():
    collect([{"val_acc1": 70}, None], points=FORKS)
    points = load_sweep("s.yaml").points
    stored = Path("out/fork_from=-data-projects-experiments-method=dino-" + points[0].name[-6:])
    Path("out", points[0].name).rename(stored)
    rows = solo.sweep("s.yaml", "out", run=False).rows
    assert [(Path(row["run_dir"]).name, row["status"]) for row in rows] == [
        (stored.name, "finished"),
        (points[1].name, "unfinished"),
    ]


def test_an_edited_table_stays_and_stops_the_sweep_before_it_runs():
    collect([None], seeds=[1])
    assert "simclr (unfinished)" in texts("train_loss")
    Path("out/table.tex").write_text("mine")
    with pytest.raises(solo.ConfigError, match=r"table\.tex, which has changed"):
        solo.sweep("s.yaml", "out")
    assert Path("out/table.tex").read_text() == "mine"


def test_every_point_of_a_band_has_all_seeds():
    a = {0: 9.0, 10: 1.0, 30: 3.0, 40: math.nan, 50: 5.0, 60: 9.0}
    b = {10: 3.0, 20: 6.0, 30: 3.0, 50: 9.0}
    root = math.sqrt(2)
    expected = [
        (10, 2, 2 - root, 2 + root),
        (20, 4, 4 - 2 * root, 4 + 2 * root),
        (30, 3, 3, 3),
        (40, math.nan, math.nan, math.nan),
        (50, 7, 7 - 2 * root, 7 + 2 * root),
    ]
    assert over_seeds([a, b]) == [pytest.approx(point, nan_ok=True) for point in expected]
