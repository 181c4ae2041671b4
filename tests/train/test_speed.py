"""Fast paths change nothing, and a step does no more than it must."""

import contextlib
import copy
import functools
import json
import logging
import pickle
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.compilers import nop
from torch._subclasses.fake_tensor import FakeTensorMode

import solo
from solo.data.augment import device, draws
from solo.errors import Interrupted
from solo.methods import METHODS, BaseMethod
from solo.train.compiling.compile import compile_networks, tuned, wants_compiling
from solo.train.launch.layout import Layout, find_layout
from tests.data.test_augmentations import EVERYTHING
from tests.data.test_loader import by_sample
from tests.support import (
    CASES,
    assert_same_run,
    build,
    on_ranks,
    photo,
    random_batch,
    take_step,
    tiny,
)
from tests.train.test_resume import stop_after


def compiles(*overrides):
    cfg = solo.load_config("cifar10/simclr", ["accelerator=cpu", *overrides])
    model = METHODS[cfg.method](cfg)
    model.prepare(steps_per_epoch=195)
    return wants_compiling(model, find_layout(cfg))


@pytest.mark.slow
def test_when_auto_compiles(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "sh")
    assert compiles() and compiles("max_steps=20", "compile=true")
    assert compiles("devices=2", "backbone.grad_checkpointing=true", "strategy=fsdp")
    assert not (compiles("max_steps=20") or compiles("compile=false"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not compiles() and "without torch.compile" in caplog.text
    with pytest.raises(solo.ConfigError, match="no-such-compiler"):
        compiles("compile=true")


def compiling_with(backend):
    return mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend))


def break_the_compiler(monkeypatch, stage, first=lambda: None):
    def fail(*_, **__):
        first()
        raise RuntimeError("pages of the compiler's output")

    torch.compiler.reset()
    monkeypatch.setenv("CXX", "sh")
    backend = fail if stage == "forward" else aot_autograd(fw_compiler=nop, bw_compiler=fail)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


STAGES = [pytest.param("forward", marks=pytest.mark.matrix), "backward"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_to_compile_is_one_line_and_changes_nothing(images, monkeypatch, caplog, stage):
    break_the_compiler(monkeypatch, stage)
    monkeypatch.setattr("solo.train.compiling.compile._WORTH_COMPILING", {"cpu": 0})
    monkeypatch.setattr(
        logging.getLogger("torch._dynamo.convert_frame"), "handlers", [caplog.handler]
    )
    run = solo.pretrain(tiny(images, run_dir="auto"))
    [warning] = json.loads((run / "summary.json").read_text())["warnings"]
    assert "torch.compile failed" in warning and "pages of" not in caplog.text
    assert_same_run(run, solo.pretrain(tiny(images, run_dir="eager", compile=False)))
    torch.compiler.reset()
    with pytest.raises(Exception, match="pages of"):
        solo.pretrain(tiny(images, run_dir="asked", compile=True))


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_a_signal_that_ends_the_compiler_is_an_ordinary_stop(images, monkeypatch, stage):
    break_the_compiler(monkeypatch, stage, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted, match=r"SIGTERM\. Step 1 is saved"):
        solo.pretrain(tiny(images, run_dir="run", compile=True))
    assert not torch._dynamo.config.suppress_errors
    run = solo.pretrain(tiny(images, run_dir="run", compile=False))
    assert not json.loads((run / "summary.json").read_text())["warnings"]
    assert_same_run(run, solo.pretrain(tiny(images, run_dir="whole", compile=False)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, marks=[] if c == ("dino", "vit") else pytest.mark.matrix)
        for c in CASES
        if c[0] in ("simclr", "byol", "dino")
    ],
    ids="-".join,
)
def test_compiling_has_no_break_and_no_recompile(images, case):
    torch.compiler.reset()
    counters.clear()
    graphs, finish = [], BaseMethod.after_step

    def count(self):
        graphs.append(counters["stats"]["unique_graphs"])
        finish(self)

    with compiling_with("aot_eager"), mock.patch.object(BaseMethod, "after_step", count):
        compiled = solo.pretrain(tiny(images, *case, compile=True, run_dir="compiled"))
    assert graphs[0] >= 2 and set(graphs) == {graphs[0]} and not counters["graph_break"]
    assert_same_run(compiled, solo.pretrain(tiny(images, *case)))


@pytest.mark.parametrize("name", ["resnet18", "small_cnn"])
def test_a_student_that_gives_patches_is_compiled(name, monkeypatch):
    model = build("distill", backbone={"name": name})
    ran = []

    def noted(forward, **_):
        return lambda *args: ran.extend(forward.__self__.parameters()) or forward(*args)

    monkeypatch.setattr(torch, "compile", noted)
    compile_networks(model)
    model.encode([torch.zeros(2, 3, 16, 16)], tokens=True)
    assert sum(p.numel() for p in ran) > 0.99 * sum(p.numel() for p in model.backbone.parameters())


@pytest.mark.parametrize(("name", "whole"), [("resnet18", True), ("resnet34", False)])
def test_only_a_large_network_is_split_into_blocks(name, whole):
    model = build("byol", backbone={"name": name})
    compile_networks(model)
    for net in (model.backbone, model.momentum_backbone):
        assert ("forward" in vars(net)) == whole
        assert ("forward" in vars(net.layer1[0])) != whole
    assert "forward" in vars(model.predictor) and "forward" in vars(model.momentum_projector)


def test_a_copy_of_a_compiled_network_uses_its_own_weights():
    model = build()
    compile_networks(model)
    images = torch.randn(2, 3, 16, 16)
    for twin in (copy.deepcopy(model.backbone), pickle.loads(pickle.dumps(model.backbone))):
        twin(images).sum().backward()
        assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.backbone.parameters())


def test_compiling_says_what_it_is_doing(monkeypatch, capsys):
    def slow_compiler(forward, **_):
        return lambda *args: time.sleep(0.05) or forward(*args)

    monkeypatch.setenv("CXX", "sh")
    monkeypatch.setattr(torch, "compile", slow_compiler)
    monkeypatch.setattr("solo.progress.SHOWN_AFTER", 0.01)
    model = build(compile=True)
    optimizer = model.prepare(6)
    with tuned(model, Layout((), 1, 1)):
        for _ in range(2):
            take_step(model, optimizer, random_batch(model.cfg))
    assert capsys.readouterr().err.count("Compiling the networks") == 1


@pytest.mark.slow
@pytest.mark.matrix
def test_compiled_runs_keep_the_layout_and_resume_guarantees(images):
    config = tiny(images, "simclr", "vit", compile=True, backbone={"kwargs": {"depth": 2}})
    stop_after(3, config, "run_dir=a")
    assert_same_run(solo.pretrain(config, ["run_dir=a"]), solo.pretrain(config, ["run_dir=b"]), 0)
    assert_same_run(solo.pretrain(config, ["run_dir=c", "devices=2"]), "b")
    assert_same_run(solo.pretrain(config, ["run_dir=d", "compile=false"]), "b")


def compiled_runs(configs):
    """Each config stopped, resumed and uninterrupted, with blocks traced as Inductor gets them."""
    with (
        compiling_with("aot_eager"),
        mock.patch("solo.train.compiling.compile._WORTH_SPLITTING", 0),
    ):
        for config in configs:
            stop_after(3, config, f"run_dir={config['run_dir']}-resumed")
            torch.compiler.reset()
            solo.pretrain(config, [f"run_dir={config['run_dir']}-resumed"])
            solo.pretrain(config)
    return sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]


@pytest.mark.matrix
def test_compiled_blocks_keep_the_guarantees_on_two_ranks(images, tmp_path):
    """Beside sync BatchNorm with FSDP and checkpointing, and beside micro-batches with DDP."""
    cnn = tiny(images, "byol", backbone={"name": "small_cnn", "grad_checkpointing": True})
    vit = tiny(images, "simclr", "vit", optimizer={"micro_batch_size": 8})
    configs = [
        cnn | {"compile": True, "strategy": "fsdp", "run_dir": str(tmp_path / "cnn")},
        vit | {"compile": True, "run_dir": str(tmp_path / "vit")},
    ]
    breaks, graphs = on_ranks(2, compiled_runs, configs)
    assert graphs and not breaks
    for plain, config in zip((cnn, vit), configs, strict=True):
        assert_same_run(config["run_dir"], f"{config['run_dir']}-resumed", 0)
        assert_same_run(config["run_dir"], solo.pretrain(plain))


def collectives_by_step(images, root):
    """Of the second and third step, other than DDP's own reduction of the gradients."""
    found = {}
    steps = []
    begin = BaseMethod.training_step
    calls = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "broadcast")
    calls += ("barrier", "broadcast_object_list", "all_gather_object")

    def counted(function, *args, **kwargs):
        if steps:
            steps[-1] += 1
        return function(*args, **kwargs)

    def training_step(self, *args):
        steps.append(0)
        return begin(self, *args)

    with contextlib.ExitStack() as stack:
        for name in filter(functools.partial(hasattr, dist), calls):
            counting = functools.partial(counted, getattr(dist, name))
            stack.enter_context(mock.patch.object(dist, name, counting))
        stack.enter_context(mock.patch.object(BaseMethod, "training_step", training_step))
        stack.enter_context(mock.patch("solo.train.loop.metrics.STOP_WITHIN", 1e6))
        for method, options in (
            ("simclr", {"proj_batchnorm": False}),
            ("byol", {"proj_last_batchnorm": False}),
            ("dino", {}),
        ):
            steps.clear()
            config = tiny(images, method, "vit", method_kwargs=options, log_every_n_steps=3)
            solo.pretrain(config, [f"run_dir={root / method}"])
            found[method] = steps[1], steps[2]
    return found


@pytest.mark.matrix
def test_a_step_has_only_the_collectives_of_its_mathematics(images, tmp_path):
    # SimCLR: a gather and its gradient. DINO: the centre. BYOL: BatchNorm forward in three heads
    # and backward in two. A step that logs has one more, and DINO's another for its prototypes.
    expected = {"simclr": (2, 3), "byol": (5, 6), "dino": (1, 3)}
    assert on_ranks(2, collectives_by_step, images, tmp_path) == expected


def test_threads_change_no_pixel(tmp_path):
    (tmp_path / "train").mkdir()
    for i in range(32):
        Image.fromarray(photo(200, 150 + i, i)).save(tmp_path / "train" / f"{i}.jpg")
    config = tiny(tmp_path, data={"val_path": None})
    with mock.patch("torch.get_num_threads", return_value=3):
        threaded = by_sample(config)
    torch.testing.assert_close(threaded, by_sample(config), atol=0, rtol=0)


def test_the_device_executor_keeps_to_its_device_and_never_waits():
    with FakeTensorMode():
        rows = torch.empty(4, draws.COLUMNS, device="meta")
        views = device.crop(torch.empty(4, 3, 20, 30, device="meta"), rows, 16)
        operations = device.Operations.of([EVERYTHING], (16, 16))
        assert device.apply(views, rows, operations).shape == (4, 3, 16, 16)
