"""What the base promises to every method, in a plain loop."""

import copy
import math
import pickle

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from solo import SoloError
from solo.losses import byol_loss_func
from solo.methods import SimCLR, per_step
from solo.nn.dropout import drop_layers
from tests.support import ALL_METHODS, CASES, WIDE, build, random_batch, take_step, tiny

cases = pytest.mark.parametrize(("method", "backbone"), CASES)
methods = pytest.mark.parametrize("method", ALL_METHODS)


def trained(model, steps=3, relabel=lambda targets: targets):
    optimizer = model.double().prepare(6, steps_per_epoch=2)
    for step in range(steps):
        batch = random_batch(model.cfg, seed=step, dtype=torch.float64)
        take_step(model, optimizer, batch._replace(targets=relabel(batch.targets)))
    return model.state_dict()


@methods
def test_forward_and_pickling(method):
    model, images = build(method).eval(), torch.randn(2, 3, 16, 16)
    out = model(images)
    assert (out["feats"].shape, out["logits"].shape) == ((2, 12), (2, 3))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(images), out)


@pytest.mark.parametrize(("method", "backbone"), [c for c in CASES if c[0] != "supcon"])
def test_labels_never_reach_the_backbone(method, backbone):
    def without_probe(relabel=lambda t: t, **changes):
        state = trained(build(method, backbone, gradient_clip_val=0.01, **changes), relabel=relabel)
        return {
            name: v
            for name, v in state.items()
            if not name.startswith(("classifier", "queue.labels"))
        }

    ours = without_probe()
    for other in (
        without_probe(lambda t: t * 0),
        without_probe(lambda t: None, data={"num_classes": 0}),
    ):
        torch.testing.assert_close(ours, other, atol=0, rtol=0)


def test_the_probe_learns():
    assert trained(build())["classifier.weight"].abs().min() > 0


def test_the_teacher_is_an_average_on_a_cosine_schedule():
    model = build("byol", momentum={"base_tau": 0.5, "final_tau": 0.9})
    optimizer = model.prepare(4)
    expected = model.backbone[0].weight.detach().clone()
    for step in range(4):
        take_step(model, optimizer, random_batch(model.cfg, seed=step))
        tau = 0.9 - 0.4 * (1 + math.cos(math.pi * step / 4)) / 2
        expected = tau * expected + (1 - tau) * model.backbone[0].weight.detach()
        torch.testing.assert_close(model.momentum_backbone[0].weight, expected)
    teacher, student = model.momentum_backbone[1], model.backbone[1]
    assert teacher.num_batches_tracked == 8
    assert not torch.equal(teacher.running_var, student.running_var)


def test_only_the_student_drops_paths_and_afresh_in_each_view_and_step():
    model = build("byol", "vit")
    assert drop_layers(model.backbone) and not drop_layers(model.momentum_backbone)
    indexes, (view, _), targets = random_batch(model.cfg)
    seen = []
    model.backbone.register_forward_hook(lambda *args: seen.append(args[-1].detach()))
    for model.clock.step in (0, 0, 1):
        model.training_step((indexes, [view, view], targets))
    assert torch.equal(seen[0], seen[1])
    assert not torch.allclose(seen[0], seen[2])
    assert not torch.allclose(*seen[0].chunk(2))


def test_byol_predicts_the_other_view():
    model = build("byol")
    batch = _, views, _ = random_batch(model.cfg)
    p = [model(view)["p"] for view in views]
    z = [model.momentum_projector(model.momentum_backbone(view)) for view in views]
    expected = byol_loss_func(p[0], z[1]) + byol_loss_func(p[1], z[0])
    model.training_step(batch)
    assert model.step_log.reduce().metrics["train_neg_cos_sim"] == pytest.approx(expected.item())


def test_dino_freezes_its_last_layer_for_whole_epochs():
    def last_layer(steps):
        return trained(build("dino", method_kwargs={"freeze_last_layer": 1}), steps)[
            "head.last_layer.weight_v"
        ]

    assert torch.equal(last_layer(0), last_layer(2))
    assert not torch.equal(last_layer(2), last_layer(3))


def test_dino_warms_up_clips_centres_and_learns_from_small_crops():
    model = build(
        "dino",
        method_kwargs={
            "warmup_teacher_temperature_epochs": 2,
            "teacher_temperature": 0.07,
            "clip_grad": 1e-4,
        },
    )
    trained(model, 2)
    assert model.step_log.reduce().metrics["train_teacher_temp"] == pytest.approx(0.04 + 0.03 / 4)
    assert model.dino_loss_func.center.abs().min() > 0
    batch = random_batch(model.cfg, dtype=torch.float64)
    small = batch[1][-1].requires_grad_()
    model.training_step(batch).backward()
    model.before_step()
    assert small.grad.abs().sum() > 0
    norms = [p.grad.norm() for part in (model.backbone, model.head.mlp) for p in part.parameters()]
    assert max(norms) == pytest.approx(1e-4, rel=1e-3)


@methods
@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_loop_that_forgets_after_step_is_stopped(method, own_optimizer):
    model = build(method)
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if own_optimizer else model.prepare(6)
    batch = random_batch(model.cfg)
    model.training_step(batch).backward()
    model.training_step(batch).backward()  # accumulating is fine
    optimizer.step()
    if own_optimizer and not model.needs.teacher:
        model.training_step(batch)
        assert model.step == 1
    else:
        with pytest.raises(SoloError, match="after_step"):
            model.training_step(batch)


def test_a_loader_with_another_batch_size_is_noticed(caplog):
    model = build()
    take_step(model, model.prepare(6), random_batch(model.cfg, size=8))
    assert "optimizer.global_batch_size=8" in caplog.text


@cases
def test_checkpointing_changes_nothing(method, backbone):
    ours = trained(build(method, backbone, backbone={"grad_checkpointing": True}))
    torch.testing.assert_close(ours, trained(build(method, backbone)), atol=1e-12, rtol=0)


@methods
@pytest.mark.parametrize("checkpointing", [False, True] if WIDE else [False])
def test_chunks_give_the_whole_batchs_gradient(method, checkpointing):
    changes = {
        "optimizer": {"micro_batch_size": 5},
        "backbone": {"grad_checkpointing": checkpointing},
    }
    torch.testing.assert_close(
        trained(build(method, "vit", **changes)), trained(build(method, "vit")), atol=1e-9, rtol=0
    )


@pytest.mark.parametrize(
    "changes", [{"optimizer": {"micro_batch_size": 4}}, {"backbone": {"grad_checkpointing": True}}]
)
def test_recomputing_keeps_fewer_activations(changes):
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()), lambda t: t
        ):
            model.training_step(random_batch(model.cfg))
        return sum(sizes)

    assert kept(build("simclr", "vit", **changes)) < kept(build("simclr", "vit")) / 3


def test_chunks_update_batchnorm_once_each():
    state = trained(build(optimizer={"micro_batch_size": 8}), steps=1)
    assert state["backbone.1.num_batches_tracked"] == 2 * 4


@cases
@pytest.mark.parametrize("optimizer_name", ["adamw", "lars"] if WIDE else ["lars"])
def test_a_step_keeps_to_its_device_and_never_waits_for_it(method, backbone, optimizer_name):
    """On fake tensors, a stray CPU operand raises, and so does any look at a value."""
    real = build(method, backbone, optimizer={"name": optimizer_name}, gradient_clip_val=1.0)
    batch = random_batch(real.cfg)
    model = copy.deepcopy(real).to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        model._apply(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        batch = tree_map(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), batch)
        optimizer = model.prepare(6)
        for _ in range(2):
            loss = model.training_step(batch)
            loss.backward()
            model.before_step()
            optimizer.step()
            model.after_step()
    assert loss.device.type == "meta" and model.step == 2


def test_a_per_step_value_is_a_tensor_inside_the_step_and_follows_it():
    seen = []

    class Scheduled(SimCLR):
        @per_step
        def weight(self):
            return 0.5 + self.step

        def compute_loss(self, batch):
            seen.append(self.weight())
            return super().compute_loss(batch)

    model = Scheduled(tiny(None))
    trained(model, steps=2)
    torch.testing.assert_close(torch.stack(seen), torch.tensor([0.5, 1.5], dtype=torch.float64))
    assert model.weight() == 2.5 and isinstance(model.weight(), float)
