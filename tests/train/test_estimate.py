"""`--estimate`: its memory against real tensors and a real process, and when it times steps."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile

import solo
from solo import machine
from solo.cli import main
from solo.methods import SimCLR
from solo.train.estimates import estimator, timing, tracing
from solo.train.estimates.tracking import LiveBytes
from solo.train.overview import preview
from tests.support import ALL_METHODS, ROOT, build, random_batch, saved_backbone, tiny

MODEL_PARTS = ["Weights, with teachers and queues", "Gradients", "Optimizer state", "Activations"]
ONE_BLOCK = {"name": "vit_tiny", "kwargs": {"patch_size": 4, "embed_dim": 12, "depth": 1}}


def memory(images, method="simclr", backbone=None, /, **changes):
    return solo.estimate(tiny(images, method, backbone, **changes), timed=False)


def test_live_bytes_follow_storages():
    before = torch.zeros(1000)
    with LiveBytes() as tracked:
        before.add_(1).view(10, 100)
        assert tracked.peak == 0
        row = (before * 2).view(10, 100)[0]  # keeps all ten rows
        (before + 1).sum()
        assert tracked.live == 4000
        del row
    assert (tracked.live, tracked.peak) == (0, 8004)


def allocators_peak(method, backbone, changes):
    """Of a model and two of its steps, in Lightning's order, as torch's profiler records it."""
    with profile(profile_memory=True) as recorded:
        model = build(method, backbone, **changes)
        optimizer = model.prepare(6)
        batch = random_batch(model.cfg)
        for _ in range(2):
            with torch.autocast("cpu", enabled=changes["precision"] == "bf16-mixed"):
                loss = model.training_step(batch)
            optimizer.zero_grad()
            loss.backward()
            model.before_step()
            optimizer.step()
            model.after_step()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes_in_order = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
    return int(torch.tensor(changes_in_order).cumsum(0).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "backbone", "precision"), [("byol", "cnn", "32-true"), ("dino", "vit", "32-true")]
)
def test_tensors_are_within_a_quarter_of_the_allocators_peak(method, backbone, precision, images):
    changes = {"precision": precision, "optimizer": {"name": "adamw", "lr": 1e-3}}
    parts = memory(images, method, backbone, **changes).device
    estimate = sum(parts[name] for name in MODEL_PARTS) + parts["Batches of views"] // 2
    assert estimate == pytest.approx(allocators_peak(method, backbone, changes), rel=0.25)


@pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=[] if m == "simclr" else [pytest.mark.matrix]) for m in ALL_METHODS],
)
def test_every_method_is_traced_at_its_full_batch(method, images, caplog):
    run, _ = preview(solo.load_config(tiny(images, method, devices=2)))
    weights = {name: value.clone() for name, value in run.model.state_dict().items()}
    sizes = tracing.trace(run)
    assert "extrapolated" not in caplog.text
    assert sizes.activations > sizes.views > 0
    assert sizes.optimizer_state == sizes.gradients  # SGD's momentum
    assert not dist.is_initialized()
    torch.testing.assert_close(run.model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.matrix
def test_the_keys_that_save_memory_show(images):
    def activations(**changes):
        return memory(images, "simclr", "vit", **{"precision": "32-true"} | changes).device[
            "Activations"
        ]

    plain = activations()
    assert activations(precision="64-true") == pytest.approx(2 * plain, rel=0.05)
    assert activations(accumulate_grad_batches=2) == pytest.approx(plain / 2, rel=0.1)
    assert activations(precision="bf16-mixed", accelerator="gpu") < 0.8 * plain
    assert activations(backbone={"grad_checkpointing": True}) < 0.8 * plain
    assert activations(optimizer={"micro_batch_size": 32}) < 0.7 * plain


def test_negatives_come_from_all_ranks(images):
    def activations(nodes):
        batch = {"global_batch_size": 128 * nodes}
        data = {"dataset": "imagenet", "train_path": None, "val_path": None}
        changes = {"optimizer": batch, "data": data, "num_nodes": nodes, "backbone": ONE_BLOCK}
        return memory(images, **changes).device["Activations"]

    logits = (2 * 128) * (2 * 128 * 1000) * 8
    assert activations(1) < logits < activations(1000)


@pytest.mark.slow
def test_fsdp_shards_and_cpu_ranks_add_up(images):
    ddp = memory(images, devices=2, backbone=ONE_BLOCK)
    fsdp = memory(images, devices=2, backbone=ONE_BLOCK, strategy="fsdp")
    assert fsdp.device["Optimizer state"] == ddp.device["Optimizer state"] // 2
    assert fsdp.device["Weights that FSDP gathers"] > 0
    assert ddp.host["Tensors of all processes"] == 2 * ddp.device_bytes


@pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine without GPUs")
def test_gpus_and_images_that_are_not_here(images):
    data = {"dataset": "imagenet", "train_path": None, "val_path": None, "num_workers": 4}
    changes = {"accelerator": "gpu", "devices": 8, "data": data, "precision": "auto"}
    estimate = solo.estimate(tiny(images, **changes, knn_eval={"enabled": True}))
    width = build().features_dim
    assert estimate.device["Validation, beyond a step's memory"] > 1_281_167 * width * 4 / 8
    assert estimate.host["Loader workers and their batches"] > 0
    assert "Tensors of all processes" not in estimate.host
    assert estimate.total_seconds is None
    assert "lacks the run's GPUs" in estimate.notes[0] and "real GPU" in estimate.notes[1]


def test_a_method_that_reads_values_is_extrapolated(images, monkeypatch, caplog):
    traced = memory(images).device["Activations"]
    compute_loss = SimCLR.compute_loss

    def reading(self, batch):
        assert batch.views[0].sum().item() != 0
        return compute_loss(self, batch)

    monkeypatch.setattr(SimCLR, "compute_loss", reading)
    assert memory(images).device["Activations"] == pytest.approx(traced, rel=0.25)
    assert "extrapolated" in caplog.text


def test_a_run_that_does_not_fit_takes_no_step(images, monkeypatch):
    monkeypatch.setattr(machine, "usable_ram", lambda: 10**6)
    monkeypatch.setattr(estimator, "time_steps", lambda *_: pytest.fail("it ran a step"))
    estimate = solo.estimate(tiny(images))
    assert estimate.step_seconds is None
    assert "does not fit" in estimate.notes[0] and "micro_batch_size" in estimate.notes[0]


def test_the_time_is_that_of_all_steps_and_validations(images, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(timing._Stopwatch, "_now", lambda _: 3.0 * next(ticks))
    changes = {"max_steps": 400, "knn_eval": {"enabled": True}, "accumulate_grad_batches": 2}
    estimate = solo.estimate(tiny(images, **changes))
    assert estimate.step_seconds == 3
    assert "from 3 steps" in estimate.notes[0]
    # 100 epochs and the validation before training, each of 141 images in 9 batches of 16.
    assert estimate.total_seconds == 400 * 3 + 101 * 9 * 3
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["pretrain", "linear"])
def test_the_command_prints_totals_and_writes_nothing(command, images, capsys):
    model = saved_backbone("model", "vit_tiny", patch_size=4, embed_dim=12, depth=1)
    words = [f"data.train_path={images}/train", f"data.val_path={images}/val", "max_steps=2"]
    words += [f"backbone.weights={model}", "optimizer.global_batch_size=8", "accelerator=cpu"]
    words += ["method=simclr"] if command == "pretrain" else []
    assert main([command, *words, "--estimate"]) == 0
    out = capsys.readouterr().out
    assert "Memory of the host:" in out and "Time of the run:" in out
    assert list(Path().iterdir()) == [Path("model")]


@pytest.mark.matrix
def test_two_processes_are_timed(images):
    estimate = solo.estimate(tiny(images, devices=2, strategy="fsdp"))
    assert estimate.total_seconds > 6 * estimate.step_seconds > 0
    assert list(Path().iterdir()) == []


@pytest.mark.matrix
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_against_a_real_process(images, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = runpy.run_path(ROOT / "scripts/rehearsal.py")
    sample = script["sample_of"](images, tmp_path / "images")
    smaller = ["optimizer.global_batch_size=8", "max_steps=2", "report.enabled=false"]
    assert script["compare"]("vit", sample, tmp_path, 0, smaller)


@pytest.mark.real_gpu
@pytest.mark.parametrize("recipe", ["imagenet/byol", "imagenet/dino"])
def test_against_a_real_gpu(recipe, images):
    keys = ["data.dataset=custom", f"data.train_path={images}/train", "data.val_path=null"]
    keys += ["optimizer.global_batch_size=64", "max_steps=3", "devices=1", "compile=false"]
    parts = solo.estimate(recipe, keys, timed=False).device
    tensors = sum(size for name, size in parts.items() if "allowance" not in name)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    solo.pretrain(recipe, [*keys, "deterministic=true"])  # cuDNN's search takes what is free
    assert tensors == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.25)
