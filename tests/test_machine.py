"""A rank's share of the cores, under launchers and CPU quotas."""

import os

import pytest
import torch

from solo import machine


@pytest.fixture
def cores(monkeypatch, tmp_path):
    """Sets the cores that this process and its parent may use, with no quota and no launcher."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path / "cgroup")

    def allow(own, parent=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parent if pid else own))

    return allow


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("allowed", "slurm", "ranks", "share"),
    [
        (40, "", 4, 10),
        (2, "", 4, 1),
        (10, "STEP_ID=0 NTASKS=8 NNODES=2 CPUS_PER_TASK=10", 4, 10),  # scripts/slurm.sbatch
        (40, "STEP_ID=0 NTASKS=8 NNODES=2 CPUS_PER_TASK=10", 4, 10),  # tasks that are not bound
        (40, "STEP_ID=0 NTASKS=4 CPUS_ON_NODE=40", 4, 10),
        (10, "STEP_ID=0 NTASKS=4 CPUS_ON_NODE=40", 4, 10),
        (32, "STEP_ID=0 NTASKS=2 NNODES=2 CPUS_PER_TASK=32 CPUS_ON_NODE=128", 8, 4),
        (40, "JOB_GID=1 NTASKS=4 CPUS_PER_TASK=10", 2, 20),  # a batch script, without srun
    ],
)
def test_a_ranks_share_of_the_cores(cores, monkeypatch, allowed, slurm, ranks, share):
    cores(allowed)
    for setting in f"{slurm} PROCID=0".split() if slurm else ():
        monkeypatch.setenv(*f"SLURM_{setting}".split("="))
    assert machine.cores_for_rank(ranks) == share


@pytest.mark.parametrize("own", [64, 32, 8])
def test_torchrun_may_bind_its_ranks(cores, monkeypatch, own):
    cores(own, parent=64)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert machine.cores_for_rank(8) == 8


V1 = "cgroup/cpu/cpu.cfs_quota_us", "cgroup/cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({"own": "0::/", "cgroup/cpu.max": "800000 100000"}, 8),
        ({"own": "0::/", "cgroup/cpu.max": "50000 100000"}, 1),
        ({"own": "0::/", "cgroup/cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cgroup/cpu.max": "9900000 100000"}, 64),
        ({"own": "0::/a/b", "cgroup/a/b/cpu.max": "max 1000", "cgroup/a/cpu.max": "4000 1000"}, 4),
        ({"own": "5:cpuset:/\n4:cpu,cpuacct:/docker/f00", V1[0]: 600000, V1[1]: 100000}, 6),
        ({"own": "4:cpu:/\n0::/", V1[0]: -1, V1[1]: 100000}, 64),
    ],
)
def test_a_cpu_quota_is_shared_by_the_ranks(cores, tmp_path, files, usable):
    cores(64)
    write(tmp_path, files)
    assert machine.usable_cores() == usable
    assert machine.cores_for_rank(2) == max(1, usable // 2)


@pytest.mark.parametrize(("chosen", "expected"), [(None, [4]), ("64", [])])
def test_threads_keep_to_the_share_unless_the_user_chose(cores, monkeypatch, chosen, expected):
    cores(8)
    monkeypatch.delenv("OMP_NUM_THREADS")
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    calls = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    machine.limit_threads(2)
    assert calls == expected
