"""Which processes a run has under each launcher, and when the SLURM script requeues."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import solo
from solo import slurm
from solo.train.launch.layout import Layout, find_layout
from tests.support import ROOT

MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=23456"
FOUR = (0, 1, 2, 3)


def under_slurm(settings):
    return " ".join(f"SLURM_{setting}" for setting in f"JOB_GID=1 JOB_ID=7 {settings}".split())


def layout_under(variables, *overrides, gpus=4, terminal=False):
    env = dict(setting.split("=") for setting in variables.split())
    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch("torch.cuda.device_count", return_value=gpus),
        mock.patch("torch.cuda.init"),
        mock.patch.object(slurm, "_has_terminal", return_value=terminal),
    ):
        return find_layout(solo.load_config({}, overrides))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "job",
    [
        "JOB_NAME=bash STEP_ID=0",
        "JOB_NAME=interactive STEP_ID=0",
        "JOB_NAME=interactive STEP_ID=0 PTY_PORT=1",  # inherited from salloc's shell
        "JOB_NAME=bash STEP_ID=1 PTY_PORT=1",
    ],
)
def test_the_tasks_of_an_srun_inside_salloc_are_ranks(job, rank):
    variables = under_slurm(f"{job} NTASKS=4 PROCID={rank} LOCALID={rank}")
    assert layout_under(variables) == Layout(FOUR, 4, 4, local_rank=rank)


@pytest.mark.parametrize(
    ("job", "terminal"),
    [
        ("JOB_NAME=train", False),  # a batch script
        ("JOB_NAME=mine STEP_ID=4294967290", True),  # the shell of salloc
        ("JOB_NAME=bash STEP_ID=0 PTY_PORT=1", False),  # a notebook, started under srun --pty bash
        ("JOB_NAME=mine STEP_ID=3 PTY_PORT=1", True),
        ("JOB_NAME=train STEP_ID=0 STEP_NUM_TASKS=1", False),
    ],
)
def test_a_script_or_shell_starts_its_own_ranks(job, terminal):
    variables = under_slurm(f"{job} NTASKS=4 PROCID=0 LOCALID=0")
    assert layout_under(variables, terminal=terminal) == Layout(FOUR, 4, 4)


SECOND_OF_TWO_NODES = [
    under_slurm("STEP_ID=0 NTASKS=2 NNODES=2 PROCID=1 LOCALID=0"),
    f"{MASTER} RANK=1 WORLD_SIZE=2",
    f"{MASTER} RANK=1 WORLD_SIZE=8 PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=auto",
    "PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=23456 PET_NODE_RANK=1 PET_NNODES=2",
]


@pytest.mark.parametrize("variables", SECOND_OF_TWO_NODES)
def test_one_process_for_each_node_uses_all_its_gpus(variables):
    every_gpu = Layout(FOUR, 4, 8, first_rank=4)
    assert layout_under(variables) == every_gpu
    assert layout_under(variables, "devices=4", "num_nodes=2") == every_gpu
    assert layout_under(variables, "devices=[1,3]") == Layout((1, 3), 2, 4, first_rank=2)
    assert layout_under(variables, gpus=1) == Layout((0,), 1, 2, first_rank=1, local_rank=0)
    with pytest.raises(solo.ConfigError, match="the job has 2 nodes"):
        layout_under(variables, "num_nodes=3")


def test_nodes_may_have_different_numbers_of_tasks():
    step = "STEP_ID=0 NTASKS=10 NNODES=3 STEP_TASKS_PER_NODE=4(x2),2 NODEID=2 PROCID=9 LOCALID=1"
    assert layout_under(under_slurm(step), gpus=2) == Layout((0, 1), 2, 10, 8, 1)


def test_torchrun_wins_over_the_job_around_it():
    torchrun = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
    for variables in SECOND_OF_TWO_NODES:
        assert layout_under(f"{variables} {torchrun}") == Layout(FOUR, 4, 8, 4, 1)


def test_a_wrapper_may_copy_slurms_variables():
    step = under_slurm("STEP_ID=0 NTASKS=8 NNODES=2 PROCID=5 LOCALID=1")
    assert layout_under(f"{step} RANK=5 WORLD_SIZE=8 LOCAL_RANK=1") == Layout(FOUR, 4, 8, 4, 1)


@pytest.mark.parametrize("overrides", [[], ["devices=4"]])
def test_torchruns_ranks_cannot_share_one_gpu(overrides):
    torchrun = "RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4"
    with pytest.raises(solo.ConfigError, match=r"see 1 GPU\. Start one process for each"):
        layout_under(torchrun, *overrides, gpus=1)


@pytest.mark.parametrize(
    "variables",
    [
        under_slurm("STEP_ID=0 NTASKS=4 PROCID=3 LOCALID=3"),  # srun --gpus-per-task=1
        "RANK=3 WORLD_SIZE=4 LOCAL_RANK=0",  # a pod for each GPU
    ],
)
def test_a_scheduler_may_show_each_rank_only_its_own_gpu(variables):
    layout = layout_under(variables, gpus=1)
    assert (layout.rank, layout.world_size, layout.device) == (3, 4, "cuda:0")


def test_idle_gpus_and_a_node_on_its_own_are_not_passed_over(caplog):
    layout_under(under_slurm("STEP_ID=0 NTASKS=2 PROCID=0 LOCALID=0"))
    assert "has 4 GPUs and the run uses 2" in caplog.text
    layout_under(f"{MASTER} NODE_RANK=1")
    assert "trains alone" in caplog.text


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        ("RANK=1 WORLD_SIZE=2", [], "MASTER_ADDR is not set"),
        (f"{MASTER} NODE_RANK=2", ["num_nodes=2"], "from 0 to 1"),
        (f"{MASTER} NODE_RANK=one", ["num_nodes=2"], "NODE_RANK must be a whole number"),
        ("RANK=0 WORLD_SIZE=8 LOCAL_RANK=0", [], "one process for each GPU"),
        ("RANK=0 WORLD_SIZE=4 LOCAL_RANK=0", ["devices=2"], "Leave both keys out"),
    ],
)
def test_a_wrong_environment_is_named(variables, overrides, message):
    with pytest.raises(solo.ConfigError, match=message):
        layout_under(variables, *overrides)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],big[1-2]", "gpu07"), ("r[1,3]n[05-06]", "r1n05")],
)
def test_ranks_meet_on_the_first_node_of_their_step(monkeypatch, hosts, first):
    monkeypatch.setenv("SLURM_NODELIST", "elsewhere")
    monkeypatch.setenv("SLURM_STEP_NODELIST", hosts)
    assert slurm.first_host() == first


def run_job(srun, restarts=0, **variables):
    """scripts/slurm.sbatch, with stand-ins for srun and scontrol."""
    for name, body in (("srun", srun), ("scontrol", 'echo "$@"')):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    env = {
        "PATH": f"{Path.cwd()}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_RESTART_COUNT": str(restarts),
    }
    script = ROOT / "scripts/slurm.sbatch"
    return subprocess.run(["bash", script], env=env | variables, capture_output=True, text=True)


def test_the_slurm_script_hands_the_cores_of_each_task_on_to_srun():
    """SLURM 22.05 to 23.11 would give each task one core."""
    assert "--cpus-per-task=12 " in run_job('echo "$@"', SLURM_CPUS_PER_TASK="12").stdout
    assert "--cpus-per-task" not in run_job('echo "$@"').stdout


def saving(step):
    return f'echo {step} > "$SOLO_PROGRESS_FILE"'


@pytest.mark.parametrize(
    ("ending", "requeued"),
    [("exit 0", False), ("exit 1", False), ("exit 143", True), ("kill $PPID; exit 143", False)],
)
def test_the_slurm_script_requeues_only_at_the_time_limit(ending, requeued):
    job = run_job(f"{saving(5)}; {ending}")
    assert job.stdout == "requeue 7\n" * requeued
    assert job.returncode == int(ending.split()[-1])
    assert Path(".solo-progress-7").exists() == requeued


def test_the_slurm_script_does_not_requeue_for_ever():
    job = run_job("exit 143")
    assert not job.stdout and "no new step" in job.stderr
    assert run_job(f"{saving(5)}; exit 143").stdout
    assert run_job(f"{saving(9)}; exit 143", restarts=1).stdout
    assert not run_job(f"{saving(9)}; exit 143", restarts=2).stdout  # stopped in one validation
    job = run_job(f"{saving(12)}; exit 143", restarts=100)
    assert not job.stdout and "SOLO_MAX_RESTARTS" in job.stderr
