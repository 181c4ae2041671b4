import io

import pytest
import timm.optim
import torch

import solo
from solo.config.blocks.optimizer import SHARDABLE
from solo.optim import from_timm
from tests.support import assert_same_run, build, on_ranks, random_batch, take_step, tiny
from tests.train.test_resume import stop_after

NAMES = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "adahessian"])
# One for each way of keeping state: in the parameters, in the groups, and in the optimizer.
QUICK = ["lion", "lamb", "lookahead_adamw", "kron"]
REST = [pytest.param(name, marks=pytest.mark.matrix) for name in NAMES if name not in QUICK]


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", QUICK + REST)
@torch.compiler.set_stance("force_eager")  # kron compiles itself
def test_it_trains_and_its_state_survives_saving(name):
    whole, resumed = (build(optimizer={"name": name, "lr": 0.01}) for _ in range(2))
    start = resumed.projector[0].weight.clone()
    optimizers = [whole.prepare(8), resumed.prepare(8)]
    batch = random_batch(whole.cfg, size=4)
    for _ in range(2):
        take_step(whole, optimizers[0], batch)
    resumed.load_state_dict(whole.state_dict())
    optimizers[1].load_state_dict(saved_and_loaded(optimizers[0].state_dict()))
    for model, optimizer in zip((whole, resumed), optimizers, strict=True):
        for _ in range(4 if "lookahead" in name else 1):
            take_step(model, optimizer, batch)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert not torch.equal(whole.projector[0].weight, start)
    assert [g.get("lookahead_step") for g in optimizers[1].param_groups] == [
        g.get("lookahead_step") for g in optimizers[0].param_groups
    ]


def test_lookahead_is_timms():
    ours, theirs = (torch.ones(3, 2, requires_grad=True) for _ in range(2))
    optimizers = [
        from_timm.build("lookahead_nadamw", [{"params": [ours]}], 0.1, {"betas": [0.5, 0.6]}),
        timm.optim.create_optimizer_v2([theirs], "lookahead_nadamw", 0.1, betas=(0.5, 0.6)),
    ]
    for _ in range(13):
        ours.grad = theirs.grad = torch.randn(3, 2)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours, theirs)


def test_a_run_resumes(images):
    optimizer = {"name": "adan", "lr": "auto", "kwargs": {"betas": [0.9, 0.8, 0.9]}}
    config = tiny(images, "dino", optimizer=optimizer, run_dir="run")
    stop_after(3, config)
    assert_same_run(solo.pretrain(config), solo.pretrain(config, ["run_dir=whole"]), 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.name=lionn", "optimizer.name.*lion"),
        ("optimizer.name=adahessian", "second derivatives"),
        ("optimizer.name=lion optimizer.kwargs.beta=[0.9,0.9]", "kwargs.beta is not.*betas"),
        ("optimizer.name=lion optimizer.kwargs.betas=0.9", r"like \[0.9, 0.99\]"),
        ("optimizer.name=lion optimizer.kwargs.betas=[2,3]", "Invalid beta"),
        ("optimizer.name=lamb optimizer.kwargs.eps=small", "kwargs.eps must be"),
        ("optimizer.name=lamb optimizer.kwargs.weight_decay=1", "set optimizer.weight_decay"),
        ("optimizer.name=adafactor strategy=fsdp", "strategy=ddp"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(solo.ConfigError, match=message):
        solo.load_config(None, overrides.split())


def train_shardable(images, root, *overrides):
    for name in SHARDABLE:
        config = tiny(images, optimizer={"name": name, "lr": 0.01}, max_steps=3)
        solo.pretrain(config, [f"run_dir={root / name}", "~data.val_path", *overrides])


@pytest.mark.matrix
def test_those_that_fsdp_takes_give_the_result_of_one_process(images, tmp_path):
    train_shardable(images, tmp_path / "1")
    on_ranks(2, train_shardable, images, tmp_path / "2", "strategy=fsdp")
    for name in SHARDABLE:
        assert_same_run(tmp_path / "2" / name, tmp_path / "1" / name, 1e-7)
