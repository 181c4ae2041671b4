"""Running out of memory gives a short message, and a model that cannot fit is refused."""

import weakref

import pytest
import torch

import solo
from solo import machine
from solo.methods import SimCLR
from solo.train import failures
from tests.support import finish, start, tiny

CUDA = "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 79.11 GiB"
KEYS = (
    "optimizer.micro_batch_size",
    "backbone.grad_checkpointing",
    "strategy=fsdp",
    "optimizer.global_batch_size",
    "--estimate",
)


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("error", "start_of_message"),
    [
        (torch.OutOfMemoryError(CUDA), "The GPU ran out of memory when 1.50 GiB more was needed."),
        (RuntimeError("CUDA error: out of memory"), "The GPU ran out of memory."),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "The GPU ran out"),
        (MemoryError(), "The machine ran out of memory."),
        (OSError(12, "Cannot allocate memory"), "The machine ran out of memory."),
    ],
)
def test_each_allocator_is_understood(error, start_of_message):
    with pytest.raises(solo.TrainingError) as caught, failures.explaining_out_of_memory():
        raise error
    assert str(caught.value).startswith(start_of_message)
    assert all(key in str(caught.value) for key in KEYS)


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="shapes"), failures.explaining_out_of_memory():
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")


def test_the_error_does_not_keep_the_steps_tensors():
    seen = []

    def step():
        activations = torch.zeros(3)
        seen.append(weakref.ref(activations))
        allocate_too_much()

    with pytest.raises(solo.TrainingError) as caught, failures.explaining_out_of_memory():
        step()
    assert caught.value and seen[0]() is None


@pytest.mark.parametrize("stage", ["compute_loss", "validation_step"])
def test_a_run_that_runs_out(stage, images, monkeypatch):
    monkeypatch.setattr(SimCLR, stage, allocate_too_much)
    with pytest.raises(solo.TrainingError, match=r"machine ran out of memory when .* GB more"):
        solo.pretrain(tiny(images, max_steps=1))


def test_running_out_while_building(images, monkeypatch):
    def build(*_):
        raise MemoryError

    monkeypatch.setattr(SimCLR, "build", build)
    with pytest.raises(solo.TrainingError, match="machine ran out of memory"):
        solo.pretrain(tiny(images))


@pytest.mark.matrix
def test_one_rank_of_two_runs_out(images, tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import torch\n"
        "from solo import distributed\n"
        "from solo.methods import SimCLR\n"
        "loss = SimCLR.compute_loss\n"
        "def greedy(self, batch):\n"
        "    torch.empty(2**58 * distributed.rank())\n"
        "    return loss(self, batch)\n"
        "SimCLR.compute_loss = greedy\n"
    )
    words = ["--config", "quickstart", "devices=2", "imports=[greedy]", "knn_eval.enabled=false"]
    _, err = finish(start("pretrain", *words, "method=simclr", "accelerator=cpu"), status=1)
    assert "ran out of memory" in err and "--estimate" in err and "Traceback" not in err


def test_a_model_that_cannot_fit_is_refused_untouched(images, monkeypatch):
    initialise = torch.nn.Linear.reset_parameters

    def only_small(layer):
        assert layer.weight.numel() < 10**8
        initialise(layer)

    monkeypatch.setattr(failures, "total_ram", lambda: 16 * 10**9)
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", only_small)
    widths = {"proj_hidden_dim": 60_000, "proj_output_dim": 60_000}
    with pytest.raises(solo.ConfigError, match=r"does not fit .* 16.00 GB .* method_kwargs"):
        solo.pretrain(tiny(images, method_kwargs=widths))


def test_a_tensor_that_the_system_refuses_is_a_config_error():
    with pytest.raises(solo.ConfigError, match="its tensors"), failures.parameters_must_fit():
        torch.nn.Linear(10**8, 10**8)


def test_live_parameters_add_up_over_layers_and_processes(monkeypatch):
    monkeypatch.setattr(failures, "total_ram", lambda: 100_000)
    with failures.parameters_must_fit():
        for _ in range(5):
            torch.nn.Linear(100, 100)  # 40 kB, and freed at once
        with pytest.raises(solo.ConfigError):
            [torch.nn.Linear(100, 100) for _ in range(2)]
    with pytest.raises(solo.ConfigError, match="3 copies"), failures.parameters_must_fit(2):
        torch.nn.Linear(100, 100)
    assert torch.nn.Linear(1000, 1000).weight.nbytes > 100_000  # the hook is gone


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_jobs_limit_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("5000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    assert machine.total_ram() == machine.usable_ram() == 5_000_000


@pytest.mark.matrix
def test_sizes_of_a_billion_are_refused_under_a_cap_on_memory():
    keys = ["method_kwargs.proj_hidden_dim", "data.num_classes", "augmentations.0.num_crops"]
    overrides = [f"{key}={size}" for key in keys for size in (10**9, 10**8 - 1)]
    program = (
        "import resource, sys; from solo.cli import main;"
        "resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30));"
        "print([main(['pretrain', '--config', 'quickstart', key]) for key in sys.argv[1:]])"
    )
    out, err = finish(start(*overrides, program=("-c", program)))
    assert out.splitlines()[-1] == str([2] * len(overrides))
    assert all(key in err for key in keys) and "Traceback" not in err
