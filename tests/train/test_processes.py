"""The command itself, with real processes and real signals."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import solo
import solo.cli
from tests.reports.test_loggers import wandb_history
from tests.support import (
    ROOT,
    assert_same_run,
    checkpoint,
    finish,
    members,
    rows,
    start,
    tiny,
    wait_for,
)

pytestmark = pytest.mark.slow
FAULTY = ["method=faulty", "imports=[tests.extensions, tests.faults]"]


@pytest.fixture
def command(images, tmp_path):
    config = tiny(images, "byol", run_dir=str(tmp_path / "run"))
    (tmp_path / "tiny.yaml").write_text(yaml.dump(config))
    return ["pretrain", "--config", str(tmp_path / "tiny.yaml")]


def reference(*overrides):
    return solo.pretrain("tiny.yaml", [*overrides, "run_dir=reference"])


def assert_nothing_left(process):
    wait_for(lambda: not members(process.pid), seconds=10)


def logged_steps():
    path = Path("run/metrics.csv")
    return path.read_text().count("\n") - 1 if path.exists() else 0


def second_rank(process):
    """Not one of its loader workers, which have its environment too."""
    for pid in members(process.pid):
        parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        if parent == process.pid and b"\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes():
            return pid
    raise AssertionError


TARGETS = {"group": lambda p: -p.pid, "command": lambda p: p.pid, "one-rank": second_rank}
MATRIX = pytest.mark.matrix


@pytest.mark.parametrize(
    ("name", "target", "devices"),
    [
        ("SIGINT", "group", 1),
        ("SIGTERM", "group", 2),
        pytest.param("SIGUSR1", "one-rank", 2, marks=MATRIX),
        pytest.param("SIGTERM", "command", 2, marks=MATRIX),
        pytest.param("SIGINT", "group", 2, marks=MATRIX),
        pytest.param("SIGINT", "one-rank", 2, marks=MATRIX),
        pytest.param("SIGUSR1", "group", 1, marks=MATRIX),
        pytest.param("SIGTERM", "command", 1, marks=MATRIX),
    ],
)
def test_a_signal_saves_and_stops(command, name, target, devices):
    options = "max_steps=100000", "checkpoint.enabled=false", "data.num_workers=1"
    process = start(*command, f"devices={devices}", *options)
    wait_for(lambda: logged_steps() >= 2, process)
    os.kill(TARGETS[target](process), getattr(signal, name))
    sent_at = logged_steps()
    _, err = finish(process, 130 if name == "SIGINT" else 143)
    assert err.count(f"Stopped by {name}") == 1 and "Traceback" not in err
    assert sent_at <= checkpoint("run")["global_step"] <= sent_at + 3
    assert_nothing_left(process)


@MATRIX
def test_a_signal_does_not_wait_for_a_distant_log_step(command):
    options = "max_steps=100000", "log_every_n_steps=99999", "check_val_every_n_epoch=0"
    process = start(*command, "devices=2", "checkpoint.enabled=false", *options)
    wait_for(Path("run/metrics.csv").exists, process)
    os.kill(second_rank(process), signal.SIGTERM)
    finish(process, 143)
    assert 0 < checkpoint("run")["global_step"] < 2000


@pytest.mark.matrix
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=MATRIX)])
def test_a_live_run_is_not_shared_and_sigkill_loses_nothing(command, devices):
    same = "max_steps=60", "checkpoint.every_n_steps=3"
    process = start(*command, *same, f"devices={devices}", "data.num_workers=1")
    wait_for(lambda: logged_steps() >= 5, process)
    os.killpg(process.pid, signal.SIGSTOP)
    with pytest.raises(solo.SoloError, match="in use by another run"):
        solo.pretrain("tiny.yaml", same)
    process.kill()
    os.killpg(process.pid, signal.SIGCONT)
    finish(process, -9)
    assert_nothing_left(process)
    assert_same_run(solo.pretrain("tiny.yaml", same), reference(*same), 0 if devices == 1 else 1e-9)


def test_sigkill_in_the_middle_of_a_save(command):
    finish(start(*command, *FAULTY, env={"SOLO_FAULT": "die-saving:6:0"}), -9)
    assert checkpoint("run")["global_step"] == 4 and len(rows("run")) == 6
    assert_same_run(solo.pretrain("tiny.yaml", FAULTY), reference(*FAULTY), 0)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan:5:1", "not finite at step 5"),
        pytest.param("die:5:1", "Rank 1 was killed by SIGKILL", marks=MATRIX),
        pytest.param("die:5:0", "Rank 0 was killed by SIGKILL", marks=MATRIX),
        pytest.param("raise:5:1", "a bug in the method", marks=MATRIX),
    ],
)
def test_a_fault_in_one_rank_ends_all(command, fault, message):
    process = start(*command, *FAULTY, "devices=2", "data.num_workers=1", env={"SOLO_FAULT": fault})
    assert finish(process, 1)[1].count(message) >= 1
    assert checkpoint("run")["global_step"] == 4
    assert_nothing_left(process)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@MATRIX
def test_two_torchrun_nodes(command):
    options = (
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    torchrun = "-m", "torch.distributed.run", *options
    nodes = [
        start(
            *command[1:],
            program=(*torchrun, f"--node-rank={n}", ROOT / "main_pretrain.py"),
            env=LOOPBACK,
        )
        for n in (0, 1)
    ]
    first, second = (finish(node)[0] for node in nodes)
    assert "(2 × 16)" in first and not second
    assert_same_run("run", reference())


NODE_VARIABLES = {
    "by hand": "NODE_RANK={node}",
    "slurm": "SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_PROCID={node} SLURM_LOCALID=0 SLURM_STEP_ID=0",
    "kubernetes": "RANK={node} WORLD_SIZE=2",
}


@MATRIX
@pytest.mark.parametrize(
    ("launcher", "override", "shares"),
    [
        ("by hand", "num_nodes=2", "2 × 16"),
        ("slurm", "devices=2", "4 × 8"),
        ("kubernetes", "devices=auto", "2 × 16"),
    ],
)
def test_two_nodes_by_environment(command, launcher, override, shares):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **LOOPBACK}
    nodes = []
    for node in (0, 1):
        settings = NODE_VARIABLES[launcher].format(node=node).split()
        own = dict(setting.split("=") for setting in settings)
        nodes.append(start(*command, override, env=shared | own))
    first, second = (finish(node)[0] for node in nodes)
    assert f"({shares})" in first and not second
    assert_same_run("run", reference())


def test_wandb_continues_the_same_run(command):
    from tests.train.test_resume import stop_after

    stop_after(3, "tiny.yaml", "wandb.enabled=true")
    solo.pretrain("tiny.yaml", ["wandb.enabled=true"])
    # wandb's service may still be writing when the run returns.
    wait_for(lambda: any(6 in steps for steps in wandb_history("run").values()), seconds=30)
    [steps] = wandb_history("run").values()
    assert sorted(steps) == [1, 2, 3, 4, 5, 6]


@pytest.mark.matrix
@pytest.mark.parametrize("strategy", ["ddp_spawn", pytest.param("ddp_notebook", marks=MATRIX)])
def test_spawned_ranks_and_workers_with_wandb(command, strategy):
    same = ["check_val_every_n_epoch=0"]
    workers = "data.num_workers=1", "data.worker_start_method=spawn"
    solo.pretrain(
        "tiny.yaml", [f"strategy={strategy}", "devices=2", "wandb.enabled=true", *workers, *same]
    )
    assert_same_run("run", reference(*same))
    assert list(wandb_history("run").values()) == [[1, 2, 3, 4, 5, 6]]


@MATRIX
def test_a_method_defined_in_a_script_without_a_main_guard(command):
    script = (
        "import solo; from solo.methods import BYOL, register\n"
        "@register('mine')\nclass Mine(BYOL): pass\n"
        "print('once'); solo.pretrain('tiny.yaml', ['method=mine', 'devices=2'])"
    )
    assert finish(start(program=("-c", script)))[0].count("once") == 1
    assert_same_run("run", reference())


@pytest.mark.matrix
def test_verify_catches_a_method_that_forgets_to_gather(command, capsys):
    overrides = ["method=forgetful", "~method_kwargs", FAULTY[1], "devices=2"]
    assert solo.cli.main(["verify", *command[1:], *overrides]) == 1
    assert "first in backbone.0.weight" in capsys.readouterr().out


@pytest.mark.matrix
def test_verify_passes_a_right_one(command):
    verdict = solo.verify("tiny.yaml", ["precision=32-true", "optimizer.name=adamw"])
    assert verdict and verdict.processes == 2 and 0 < verdict.largest_difference < 1e-12
    assert not Path("run").exists()


@MATRIX
def test_a_wheel_runs_outside_the_checkout(tmp_path):
    import shutil

    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "trained_models", "datasets")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", "site", "./source"], check=True, capture_output=True)
    shutil.rmtree(tmp_path / "source")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    script = "from solo.config.files import RECIPES; print(RECIPES)"
    assert finish(start(program=("-c", script), env=env))[0] == f"{tmp_path}/site/solo/configs\n"
    out, _ = finish(
        start(
            "pretrain", "--config", "quickstart", "max_steps=2", program=["site/bin/solo"], env=env
        )
    )
    assert "Finished" in out
