"""Groups, masks and a caller's weights are part of an experiment. A user's files are not ours."""

import contextlib
import copy
import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import solo
from solo import rng
from solo.cli import main
from solo.runs import own_weights, resume
from tests.support import assert_same_run, checkpoint, photo, tiny
from tests.train.test_resume import stop_after, stopped_after

pytestmark = pytest.mark.slow


def short(images, *case, **changes):
    return tiny(images, *case, **{"max_steps": 2, "check_val_every_n_epoch": 0} | changes)


def test_other_groups_are_another_experiment(images):
    paths = sorted((images / "train").rglob("*.png"))[:40]

    def write(group):
        rows = [f"{path},{group(number)}" for number, path in enumerate(paths)]
        Path("t.csv").write_text("\n".join(["path,patient", *rows]))

    config = short(None, data={"train_path": "t.csv", "group_column": "patient"})
    write(lambda number: f"a{number // 2}")
    stop_after(1, config)
    write(lambda number: f"a{number % 20}")
    with pytest.raises(solo.ConfigError, match=r"data\.group_column points to has changed"):
        solo.pretrain(config)
    write(lambda number: f"renamed{number // 2}")
    assert [solo.pretrain(config)] == list(Path("trained_models").absolute().iterdir())


def test_other_masks_are_another_experiment():
    def save_mask(number, edge):
        mask = np.tile(np.arange(16) >= edge, (16, 1)).astype(np.uint8)
        Image.fromarray(mask).save(f"set/masks/{number}.png")

    for folder in ("images", "masks"):
        Path("set", folder).mkdir(parents=True)
    for number in range(32):
        Image.fromarray(photo(16, 16, number)).save(f"set/images/{number}.png")
        save_mask(number, 8)
    config = short(None, "detcon", data={"train_path": "set"}, run_dir="run")
    stop_after(1, config)
    save_mask(17, 4)
    with pytest.raises(solo.ConfigError, match=r"data\.masks points to has changed"):
        solo.pretrain(config)
    save_mask(17, 8)
    assert checkpoint(solo.pretrain(config))["global_step"] == 2


def network(seed, learned=None):
    with rng.seeded(seed):
        net = nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.ReLU(), nn.Conv2d(64, 8, 1))
    if learned:  # one direction stands out, as after training
        with rng.seeded(learned):
            net[0].weight.data = 0.05 * torch.randn(64, 1, 1, 1) * torch.randn(3, 8, 8)
    return net


def test_a_network_with_other_weights_gets_a_run_of_its_own(images):
    config, a, b = short(images), network("a"), network("b")
    first, second = (solo.pretrain(config, backbone=net) for net in (a, b))
    assert first != second and not torch.equal(a[0].weight, b[0].weight)
    for net in (network("a"), a, copy.deepcopy(a).half()):  # as it began, and as it came back
        assert solo.pretrain(config, backbone=net) == first
    other = network("c")
    with pytest.raises(solo.ConfigError, match="backbone=: 'weights"):
        solo.pretrain(config, [f"run_dir={first}"], backbone=other)
    assert torch.equal(other[0].weight, network("c")[0].weight)
    assert solo.pretrain(config, [f"run_dir={first}", "max_steps=3"], backbone=a) == first


def test_a_stopped_run_goes_on_with_other_draws_but_not_with_other_learned_weights(images):
    config = short(images, run_dir="run")
    with stopped_after(1):
        solo.pretrain(config, backbone=network("a", learned="cats"))
    for learned in (None, "dogs"):
        with pytest.raises(solo.ConfigError, match="backbone="):
            solo.pretrain(config, backbone=network("a", learned))
    run = solo.pretrain(config, backbone=network("b", learned="cats"))
    assert "other random weights" in (run / "summary.json").read_text()


@pytest.mark.parametrize(
    "init", ["kaiming_normal_", "xavier_uniform_", "trunc_normal_", "uniform_", "orthogonal_"]
)
def test_no_usual_initialisation_counts_as_learned(init):
    shapes = [(1, 1), (2, 3), (1, 500), (64, 3, 7, 7), (256, 1, 3, 3), (384, 128), (1, 50, 32)]
    net = nn.ParameterList(torch.empty(shape) for shape in shapes)
    found = []
    for seed in range(20):
        with rng.seeded(seed):
            for param in net:
                getattr(nn.init, init)(param)
        found.append(own_weights.fingerprints(net))
    assert len({each["all"] for each in found}) == 20
    assert len({each["learned"] for each in found}) == 1


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_while_reopening(operations):
    """After so many renames and removals. Gives a list that is empty if there were no more."""
    counts, killed, reopen = itertools.count(), [], resume.reopen

    def counted(real):
        def call(*args, **kwargs):
            if next(counts) >= operations:
                killed.append(real)
                raise Killed
            return real(*args, **kwargs)

        return call

    def dying(stored):
        with mock.patch.multiple(os, replace=counted(os.replace), unlink=counted(os.unlink)):
            reopen(stored)
        raise Killed

    with mock.patch.object(resume, "reopen", dying), pytest.raises(Killed):
        yield killed


@pytest.mark.matrix
def test_a_kill_while_a_finished_run_is_reopened_loses_nothing(images):
    finished = solo.pretrain(short(images, max_steps=1, run_dir="finished"))
    longer = short(images, run_dir="run")
    whole = solo.pretrain(longer, [f"run_dir={shutil.copytree(finished, 'whole')}"])
    states = set()
    for operations in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(finished, "run")
        with killed_while_reopening(operations) as killed:
            solo.pretrain(longer)
        state = (*sorted(map(str, Path("run").glob("[!.]*"))), Path("run/run.json").read_text())
        if state not in states:
            states.add(state)
            assert_same_run(solo.pretrain(longer), whole, 0)
            assert json.loads(Path("run/summary-step-1.json").read_text())["step"] == 1
            assert torch.load("run/step-1.ckpt")["global_step"] == 1
        if not killed:
            break
    assert len(states) > 3


@pytest.mark.parametrize(
    "name", ["report.html", "skipped_images.csv", "step-2.ckpt", "head.safetensors"]
)
def test_a_run_replaces_no_file_of_the_users(images, name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    with pytest.raises(solo.ConfigError, match=f"would overwrite its {name}"):
        solo.pretrain(short(images, run_dir="run"))
    assert Path("run", name).read_text() == "mine"


def test_the_sheet_of_views_replaces_only_itself(images, capsys):
    Path("c.yaml").write_text(json.dumps(short(images)))
    check = ["check", str(images / "train"), "--config", "c.yaml"]
    assert main(check) == main(check) == 0
    Image.fromarray(photo(8, 8)).save("views.png")
    mine = Path("views.png").read_bytes()
    assert main(check) == 2
    os.remove(".views.png.solo-record")
    assert main(check) == 2
    assert Path("views.png").read_bytes() == mine and "views.png" in capsys.readouterr().err


def test_a_pack_keeps_a_shard_that_was_added_to(images):
    folder = solo.pack(images / "val", "pack", shard_size=6)
    with (folder / "shard-000001.tar").open("ab") as shard:
        shard.write(b"mine")
    with pytest.raises(solo.ConfigError, match=r"shard-000001\.tar, which has changed"):
        solo.pack(images / "val", "pack", shard_size=6)
    assert (folder / "shard-000001.tar").read_bytes().endswith(b"mine")


@pytest.mark.parametrize(
    "name",
    [
        "results.csv",
        pytest.param("report.html", marks=pytest.mark.matrix),
        "sweep.sbatch",
        "points/*.yaml",
    ],
)
def test_a_sweep_keeps_what_was_edited(images, name):
    from solo.sweeps.runner import slurm_array

    Path("base.yaml").write_text(json.dumps(short(images, max_steps=1)))
    Path("s.yaml").write_text("base: base.yaml\ngrid: {seed: [1]}")

    def repeat():
        slurm_array("s.yaml", "out")
        solo.sweep("s.yaml", "out", run=False)

    repeat()
    [config] = Path("out/points").glob("*.yaml")
    if name == "report.html":
        solo.pretrain(config, [f"run_dir=out/{config.stem}"])
    repeat()
    [path] = Path("out").glob(name)
    edited = path.read_text() + "# a note\n"
    path.write_text(edited)
    with pytest.raises(solo.ConfigError, match="has changed since"):
        repeat()
    assert path.read_text() == edited
