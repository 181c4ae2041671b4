"""Stopping anywhere and continuing, on the same layout and on another."""

import contextlib
import os
import shutil
import signal
from unittest import mock

import pytest

import solo
from solo import distributed
from solo.methods import BaseMethod
from tests.support import CASES, WIDE, assert_same_run, checkpoint, on_ranks, rows, tiny

pytestmark = pytest.mark.slow


def signalled(hook, step, rank=0):
    """One rank gets a real SIGTERM when it first enters `hook` with `step` steps done."""
    original, sent = getattr(BaseMethod, hook), []

    def wrapper(self, *args):
        if self.step == step and distributed.rank() == rank and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))
        return original(self, *args)

    return mock.patch.object(BaseMethod, hook, wrapper)


@contextlib.contextmanager
def stopped_after(step, rank=0):
    with (
        signalled("training_step", step - 1, rank),
        pytest.raises(solo.Interrupted, match=f"Step {step} is saved"),
    ):
        yield


def stop_after(step, config, *overrides, rank=0):
    with stopped_after(step, rank):
        solo.pretrain(config, overrides)


def usual(images, method, backbone, **changes):
    """Float32 and AdamW, where a difference in rounding shows."""
    optimizer = {"name": "adamw", "lr": 0.01}
    return tiny(
        images,
        method,
        backbone,
        precision="32-true",
        optimizer=optimizer,
        knn_eval={"enabled": True},
        **changes,
    )


@pytest.mark.parametrize(("method", "backbone"), CASES)
@pytest.mark.parametrize("stops", [(1, 2, 3, 4, 5) if WIDE else (2, 4)])
def test_resuming_is_bit_identical(images, method, backbone, stops):
    config = usual(images, method, backbone, log_every_n_steps=3)
    for step in stops:
        stop_after(step, config)
    assert_same_run(solo.pretrain(config), solo.pretrain(config, ["run_dir=whole"]), 0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["accumulate_grad_batches=2", "data.num_workers=2"],
        ["precision=16-mixed"],
        ["precision=bf16-mixed", "data.executor=device", "optimizer.name=lars"],
        ["checkpoint.enabled=false", "~max_steps", "max_epochs=2"],
    ],
    ids=" ".join,
)
def test_resuming_with(images, overrides):
    config = usual(images, "dino", "vit")
    stop_after(3, config, *overrides)
    resumed, whole = (solo.pretrain(config, overrides + more) for more in ([], ["run_dir=whole"]))
    assert_same_run(resumed, whole, 0)
    assert checkpoint(resumed).get("MixedPrecision") == checkpoint(whole).get("MixedPrecision")


@pytest.mark.parametrize("step", [32, 34])
def test_a_stop_during_validation(images, step):
    config = tiny(
        images, optimizer={"global_batch_size": 4}, max_steps=34, knn_eval={"enabled": True}
    )
    with signalled("bank_step", step), pytest.raises(solo.Interrupted):
        solo.pretrain(config, ["run_dir=a"])
    assert rows("a")[-1]["step"] == step - 1
    assert_same_run(solo.pretrain(config, ["run_dir=a"]), solo.pretrain(config, ["run_dir=b"]), 0)


def test_a_stop_among_the_validation_images(images, monkeypatch):
    monkeypatch.setattr("solo.train.loop.validation.BATCHES_BETWEEN_CHECKS", 1)
    config = tiny(images, max_steps=3, val_check_interval=2)
    with signalled("validation_step", 2), pytest.raises(solo.Interrupted):
        solo.pretrain(config, ["run_dir=a"])
    assert rows("a")[-1]["step"] == 1
    assert_same_run(solo.pretrain(config, ["run_dir=a"]), solo.pretrain(config, ["run_dir=b"]), 0)


def sharded_cases(images):
    found = {f"{m}-{b}": tiny(images, m, b) for m, b in CASES}
    lars = {
        "name": "lars",
        "lr": 2.0,
        "micro_batch_size": 7,
        "kwargs": {"exclude_bias_n_norm": True},
    }
    found["lars-chunks"] = tiny(images, "byol", "vit", optimizer=lars, gradient_clip_val=0.1)
    adamw = {"optimizer": {"name": "adamw", "lr": 0.01}, "backbone": {"grad_checkpointing": True}}
    found["adamw-parts"] = tiny(
        images, "dino", "vit", accumulate_grad_batches=2, knn_eval={"enabled": True}, **adamw
    )
    return found


def relay(images, root):
    """Steps 2 and 5 under DDP and FSDP, and the rest under the other; one rank gets the signal."""
    sharded = []
    step = BaseMethod.after_step

    def note_sharding(self):
        sharded.append(all(map(distributed.is_sharded, self.parameters())))
        step(self)

    for name, config in sharded_cases(images).items():
        folder = f"run_dir={root / name}"
        stop_after(2, config, folder, "strategy=ddp", rank=1)
        with mock.patch.object(BaseMethod, "after_step", note_sharding):
            stop_after(5, config, folder, "strategy=fsdp")
        solo.pretrain(config, [folder, "strategy=ddp"])
    return sharded


@pytest.fixture(scope="module")
def relayed(images, tmp_path_factory):
    root = tmp_path_factory.mktemp("relay")
    for name, config in sharded_cases(images).items():
        stop_after(1, config, f"run_dir={root / name}")
    sharded = on_ranks(2, relay, images, root)
    assert len(sharded) == 3 * len(sharded_cases(images)) and all(sharded)
    return root


@pytest.mark.parametrize("name", sharded_cases(None))
def test_one_process_then_ddp_then_fsdp_then_ddp(relayed, images, name):
    assert_same_run(relayed / name, solo.pretrain(sharded_cases(images)[name]))


def interrupted_and_whole(images, root):
    for method in ("byol", "dino", "simclr"):
        config = usual(images, method, None, max_steps=4)
        config["optimizer"]["global_batch_size"] = 30
        stop_after(2, config, f"run_dir={root / method}-a", rank=2)
        for which in "ab":
            solo.pretrain(config, [f"run_dir={root / method}-{which}"])


@pytest.mark.matrix
def test_bit_identical_where_the_order_of_a_sum_matters(images, tmp_path):
    on_ranks(3, interrupted_and_whole, images, tmp_path)
    for method in ("byol", "dino", "simclr"):
        assert_same_run(tmp_path / f"{method}-a", tmp_path / f"{method}-b", 0)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    weight = checkpoint(path.parent)["state_dict"]["backbone.0.weight"].numpy().tobytes()
    content[content.index(weight)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda p: os.truncate(p, 5000), lambda p: os.truncate(p, 0), os.remove]
)
def test_a_damaged_checkpoint_falls_back(images, tmp_path, damage, caplog):
    config = tiny(images, checkpoint={"every_n_steps": 2}, run_dir="a")
    stop_after(3, config)
    damage(tmp_path / "a/last.ckpt")
    with (tmp_path / "a/metrics.csv").open("a") as file:
        file.write("1")  # the torn start of a row
    assert_same_run(solo.pretrain(config), solo.pretrain(config, ["run_dir=b"]), 0)
    assert "Continuing from previous.ckpt, at step 2" in caplog.text


def test_with_no_whole_checkpoint_nothing_is_overwritten(images, tmp_path):
    stop_after(1, tiny(images, run_dir="a"))
    os.truncate("a/last.ckpt", 5000)
    with pytest.raises(solo.DataError, match=r"last\.ckpt is damaged"):
        solo.pretrain(tiny(images, run_dir="a"))
    assert (tmp_path / "a/last.ckpt").stat().st_size == 5000 and len(rows("a")) == 1


def test_a_checkpoint_alone_is_enough(images):
    stop_after(3, tiny(images, run_dir="a"))
    os.mkdir("b")
    shutil.copy("a/last.ckpt", "b")
    assert [row["step"] for row in rows(solo.pretrain(tiny(images, run_dir="b")))] == [4, 5, 6]


def test_auto_precision_stays_what_the_first_machine_chose(images, caplog):
    config = tiny(images, precision="auto")
    with mock.patch("solo.machine.has_bf16", return_value=False):
        stop_after(2, config)
        whole = solo.pretrain(config, ["run_dir=whole"])
    with mock.patch("solo.machine.has_bf16", return_value=True):
        assert_same_run(solo.pretrain(config), whole, 0)
    assert "began with precision=32-true" in caplog.text
