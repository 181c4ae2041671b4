"""What a run says of itself: its columns, its alarms, a loss that is not finite, and its log."""

import csv
import json
import math
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import solo
from solo.data.loader import Pipeline
from solo.methods import BYOL, DINO, METHODS, SimCLR
from solo.reports.run import Run
from tests.support import (
    build,
    on_ranks,
    pretrain_all,
    random_batch,
    rows,
    take_step,
    tiny,
)
from tests.train.test_resume import stop_after

QUICK = {"rank_eval": {"enabled": False}}


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def column(path, name):
    with Path(path).open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


class Gradients(Callback):
    """A callback's hook comes before the method's, which clips."""

    def __init__(self):
        self.norms = []
        self.decays = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        named = model.named_parameters()
        grads = [p.grad for n, p in named if p.grad is not None and not n.startswith("classifier")]
        self.norms.append(float(torch.cat([grad.flatten() for grad in grads]).norm()))

    def on_train_batch_end(self, trainer, *_):
        self.decays.append(trainer.optimizers[0].param_groups[0]["weight_decay"])


def test_the_norm_is_from_before_clipping_and_the_decay_is_the_optimizers(images):
    seen = Gradients()
    changes = {"gradient_clip_val": 1e-3, "optimizer": {"final_weight_decay": 0.1}}
    table = rows(solo.pretrain(tiny(images, **changes, **QUICK), callbacks=[seen]))
    assert [row["grad_norm"] for row in table] == pytest.approx(seen.norms, rel=1e-9)
    assert [row["weight_decay"] for row in table] == seen.decays
    assert min(seen.norms) > 1e-2 and len(set(seen.decays)) == 6


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_users_trainer_logs_them_and_the_norm_is_unscaled():
    model, seen = (
        build("dino", precision="32-true", method_kwargs={"freeze_last_layer": 0}),
        Gradients(),
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    logger = CSVLogger("logs")
    Trainer(
        accelerator="cpu",
        max_steps=2,
        log_every_n_steps=1,
        logger=logger,
        callbacks=[seen],
        plugins=[MixedPrecision("16-mixed", "cpu", scaler)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader([random_batch(model.cfg, 4)] * 2, batch_size=None))
    table = Path(logger.log_dir, "metrics.csv")
    assert column(table, "grad_norm") == pytest.approx(seen.norms, rel=1e-4)
    assert column(table, "weight_decay") == pytest.approx(seen.decays)
    assert [0 <= share <= 1 for share in column(table, "data_wait")] == [True, True]
    assert len(column(table, "train_prototypes_used")) == 2


@pytest.mark.parametrize("slow", ["data", "callback"])
def test_only_the_loaders_time_is_waiting(images, slow):
    """On a clock that jumps by an hour in each step, so that no real time matters."""
    jumps, real, training = [0], time.perf_counter, Pipeline.training

    def batches(*args):
        for batch in training(*args):
            jumps[0] += 3600 * (slow == "data")
            yield batch

    class Slow(Callback):
        def on_train_batch_start(self, *_):
            jumps[0] += 1200

        def on_validation_start(self, *_):
            jumps[0] += 1e5

    with (
        mock.patch("time.perf_counter", lambda: real() + jumps[0]),
        mock.patch.object(Pipeline, "training", batches),
    ):
        run = solo.pretrain(tiny(images, log_every_n_steps=2, **QUICK), callbacks=[Slow()])
    expected = [0.75 if slow == "data" else 0] * 2
    assert column(run / "metrics.csv", "data_wait")[1:] == pytest.approx(expected, abs=0.01)


def test_the_teachers_figures_are_those_of_its_targets():
    model = build("dino").double()
    optimizer, batch = model.prepare(4), random_batch(model.cfg, dtype=torch.float64)
    logits = []
    model.momentum_head.register_forward_hook(lambda _, __, out: logits.append(out))
    take_step(model, optimizer, batch)
    targets = torch.distributions.Categorical(logits=logits[0] / 0.04)
    mean = torch.distributions.Categorical(targets.probs.mean(0))
    found = model.step_log.reduce().metrics
    assert found["train_teacher_entropy"] == pytest.approx(float(targets.entropy().mean()))
    assert found["train_prototypes_used"] == len(logits[0].argmax(1).unique()) > 1
    information = mean.entropy() - targets.entropy().mean()
    assert found["train_teacher_information"] == pytest.approx(float(information))


def test_every_method_with_prototypes_logs_them():
    names = [n for n, cls in METHODS.items() if "num_prototypes" in cls.Config.__dataclass_fields__]
    assert len(names) >= 10
    for name in names:
        model = build(name, precision="32-true")
        take_step(model, model.prepare(4), random_batch(model.cfg))
        found = model.step_log.reduce().metrics
        assert 0 <= found["train_teacher_entropy"] <= math.log(16) + 1e-5, name
        assert 1 <= found["train_prototypes_used"] <= 16, name


def with_a_bad_term(images, step):
    """The error of a run in which the last rank's second term is NaN in that `step`."""
    compute_loss = BYOL.compute_loss

    def faulty(model, batch):
        output = compute_loss(model, batch)
        is_last = solo.distributed.rank() == solo.distributed.world_size() - 1
        term = output.loss * (math.nan if model.step + 1 == step and is_last else 0)
        output.metrics |= {"extra": term, "never_finite": output.loss.detach() * math.nan}
        output.loss = output.loss + term
        return output

    config = tiny(images, "byol", log_every_n_steps=50, run_dir="bad", **QUICK)
    with (
        mock.patch.object(BYOL, "compute_loss", faulty),
        pytest.raises(solo.TrainingError) as error,
    ):
        solo.pretrain(config)
    return str(error.value)


def test_a_bad_loss_names_its_term_and_leaves_the_rows_before_it(images):
    assert "not finite at step 3, in its term train_extra. " in with_a_bad_term(images, 3)
    whole = rows(solo.pretrain(tiny(images, "byol", **QUICK)))
    assert [row["step"] for row in rows("bad")] == [1, 2]
    for name in ("train_loss", "grad_norm", "lr", "epoch"):
        assert [row[name] for row in rows("bad")] == [row[name] for row in whole[:2]]


def on_each_layout(images, configs):
    return pretrain_all(configs), with_a_bad_term(images, 3)


@pytest.mark.matrix
def test_any_layout_logs_the_same(images):
    config = tiny(images, "dino", "vit", max_steps=3, **QUICK)
    layouts = {"fsdp": {"strategy": "fsdp"}, "parts": {"accumulate_grad_batches": 2}}
    configs = {name: config | keys | {"run_dir": name} for name, keys in layouts.items()}
    runs, error = on_ranks(2, on_each_layout, images, configs)
    alone = rows(solo.pretrain(config))
    assert {"grad_norm", "train_prototypes_used", "embedding_dims"} <= alone[0].keys()
    for run in runs.values():
        torch.testing.assert_close(rows(run), alone, atol=1e-8, rtol=1e-8)
    assert "at step 3, in its term train_extra. " in error
    assert [row["step"] for row in rows("bad")] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "key"),
    [
        ("one prototype", {"center_momentum": 1.0}, "center_momentum"),
        (
            "uniform teacher",
            {"teacher_temperature": 1, "warmup_teacher_temperature": 1},
            "teacher_temperature",
        ),
    ],
)
def test_a_collapse_reaches_the_verdict_through_a_resume(images, kind, options, key):
    config = tiny(
        images,
        "dino",
        method_kwargs=options,
        max_steps=38,
        optimizer={"name": "adamw", "lr": 0.05, "lr_scaling": "none", "global_batch_size": 16},
        check_val_every_n_epoch=100,
        checkpoint={"enabled": False},
        **QUICK,
    )
    stop_after(33, config)  # a watch that began anew would need until step 38
    found = summary(solo.pretrain(config))
    [warning] = [text for text in found["warnings"] if f"({kind})" in text]
    assert "by step 34 " in warning and f"method_kwargs.{key}" in warning
    assert "did not learn" in found["verdict"] and found["verdict_outcome"] == "worse"


def test_step_0_is_on_the_curves_once_and_a_log_has_plain_lines(images, capsys):
    changes = {"log_every_n_steps": 2, "enable_progress_bar": True, "knn_eval": {"enabled": True}}
    config = tiny(images, **changes, **QUICK)
    with (
        mock.patch.object(SimCLR, "compute_loss", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        solo.pretrain(config)
    capsys.readouterr()
    logger = CSVLogger("logs")
    run = solo.pretrain(config, logger=logger)
    out, err = capsys.readouterr()
    assert re.findall(r"^Step (\d)/6: epoch \d/2, loss .*, \d:\d\d:\d\d left$", out, re.M) == [
        *"246"
    ]
    assert not re.search("[\r\x1b]", out + err)

    initial = summary(run)["initial_val_knn_acc1"]
    assert [row["step"] for row in rows(run)] == [0, 2, 4, 6]
    assert rows(run)[0]["val_knn_acc1"] == initial
    assert column(Path(logger.log_dir, "metrics.csv"), "val_knn_acc1")[0] == initial
    curves = Run.read(run).curves
    assert [step for step, _ in curves["val_knn_acc1"]] == [0, 4, 6]
    assert "val_acc1" in curves and "val_acc5" not in curves  # of three classes


def test_the_logged_loss_is_what_training_step_returns(images):
    def training_step(model, *args):
        return solo.methods.BaseMethod.training_step(model, *args) + 100

    config = tiny(images, "dino", max_steps=2, accumulate_grad_batches=2, **QUICK)
    with mock.patch.object(DINO, "training_step", training_step, create=True):
        table = rows(solo.pretrain(config))
    assert [row["train_loss"] - row["train_dino_loss"] for row in table] == pytest.approx([100] * 2)
