"""Fast paths change nothing, and a step does no more than it must."""

import collections
import contextlib
import functools
import json
import logging
import signal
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
from solo.config.auto import PUBLISHED
from solo.data.augment import device, draws
from solo.errors import Interrupted
from solo.methods import BaseMethod
from solo.train.launch.layout import find_layout
from solo.train.loop.compile import compile_networks, wants_compiling
from solo.train.plan import make_plan
from tests.data.test_augmentations import EVERYTHING
from tests.data.test_loader import by_sample
from tests.support import CASES, assert_same_run, build, on_ranks, photo, tiny
from tests.train.test_resume import stop_after


def compiles(*overrides):
    cfg = solo.load_config("cifar10/simclr", ["accelerator=cpu", *overrides])
    return wants_compiling(make_plan(cfg, find_layout(cfg), PUBLISHED["cifar10"]))


@pytest.mark.slow
def test_when_auto_compiles(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "sh")
    assert compiles() and compiles("max_steps=20", "compile=true")
    assert not (compiles("max_steps=20") or compiles("compile=false") or compiles("devices=2"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not compiles() and "without torch.compile" in caplog.text
    with pytest.raises(solo.ConfigError, match="no-such-compiler"):
        compiles("compile=true")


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
    monkeypatch.setattr("solo.train.loop.compile._WORTH_COMPILING", {"cpu": 0})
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

    traced = functools.partialmethod(torch.nn.Module.compile, backend="aot_eager")
    with (
        mock.patch.object(torch.nn.Module, "compile", traced),
        mock.patch.object(BaseMethod, "after_step", count),
    ):
        compiled = solo.pretrain(tiny(images, *case, compile=True, run_dir="compiled"))
    assert graphs[0] >= 2 and set(graphs) == {graphs[0]} and not counters["graph_break"]
    assert_same_run(compiled, solo.pretrain(tiny(images, *case)))


@pytest.mark.parametrize("name", ["resnet18", "small_cnn"])
def test_a_student_that_gives_patches_is_compiled(name, monkeypatch):
    model, compiled, ran = build("distill", backbone={"name": name}), [], []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda part, **_: compiled.append(part))
    compile_networks(model)
    for part in compiled:
        part.register_forward_hook(lambda part, *_: ran.extend(part.parameters()))
    model.encode([torch.zeros(2, 3, 16, 16)], tokens=True)
    assert sum(p.numel() for p in ran) > 0.99 * sum(p.numel() for p in model.backbone.parameters())


@pytest.mark.slow
@pytest.mark.matrix
def test_compiled_runs_keep_the_layout_and_resume_guarantees(images):
    config = tiny(images, "simclr", "vit", compile=True, backbone={"kwargs": {"depth": 2}})
    stop_after(3, config, "run_dir=a")
    assert_same_run(solo.pretrain(config, ["run_dir=a"]), solo.pretrain(config, ["run_dir=b"]), 0)
    assert_same_run(solo.pretrain(config, ["run_dir=c", "devices=2"]), "b")
    assert_same_run(solo.pretrain(config, ["run_dir=d", "compile=false"]), "b")


def collectives_by_step(images, root):
    """Calls into torch.distributed, by step. DDP's own reduction of the gradients is not one."""
    found, calls, step = {}, collections.Counter(), [0]
    begin = BaseMethod.training_step

    def counted(function, *args, **kwargs):
        calls[step[0]] += 1
        return function(*args, **kwargs)

    def training_step(self, *args):
        step[0] = self.step + 1
        return begin(self, *args)

    with contextlib.ExitStack() as stack:
        for name in ("all_reduce", "all_gather", "broadcast", "barrier", "broadcast_object_list"):
            stack.enter_context(
                mock.patch.object(dist, name, functools.partial(counted, getattr(dist, name)))
            )
        stack.enter_context(mock.patch.object(BaseMethod, "training_step", training_step))
        stack.enter_context(mock.patch("solo.train.loop.callbacks.STOP_WITHIN", 1e6))
        for method, options in (
            ("simclr", {"proj_batchnorm": False}),
            ("byol", {"proj_last_batchnorm": False}),
            ("dino", {}),
        ):
            calls.clear()
            solo.pretrain(
                tiny(
                    images,
                    method,
                    "vit",
                    method_kwargs=options,
                    log_every_n_steps=3,
                    run_dir=str(root / method),
                )
            )
            found[method] = calls[2], calls[3]
    return found


@pytest.mark.slow
def test_a_step_has_only_the_collectives_of_its_mathematics(images, tmp_path):
    # SimCLR: a gather and its gradient. DINO: the centre. BYOL: for each of two views, BatchNorm
    # forward in three heads and backward in two. A step that logs has one more.
    expected = {"simclr": (2, 3), "byol": (10, 11), "dino": (1, 2)}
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
        assert device.recolour(views, rows, EVERYTHING).shape == (4, 3, 16, 16)
