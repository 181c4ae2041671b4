"""The `imagenet/` recipes, narrowed. These very runs were compared with the authors' code, step by
step, as docs/reference/methods.md says. A change to a stored curve needs that comparison again."""

import json
import os
from pathlib import Path

import pytest
import torch

import solo
from solo.config.convert import leaves
from tests.methods.test_curves import noise, set_weights_to_noise
from tests.support import assert_same_run, on_ranks, take_step

STORED = Path(__file__).with_name("recipe_curves.json")
STEPS_PER_EPOCH = 2
STEPS = 8
IMAGES = 8  # in a step. The learning rate stays that of the recipe's whole batch.

RESNET = {"stem": "standard", "kwargs": {"layers": "[1,2,1,1]", "channels": "[4,8,16,32]"}}
VIT = {"stem": "standard", "kwargs": {"embed_dim": 24, "depth": 3, "num_heads": 2}}
HEAD = {"proj_hidden_dim": 32, "proj_output_dim": 16}
DINO_HEAD = HEAD | {"num_prototypes": 40, "freeze_last_layer": 1}
WARMING_HEAD = DINO_HEAD | {"warmup_teacher_temperature_epochs": 3}
# recipe: (backbone, method_kwargs, the size of each entry of `augmentations`)
NARROWED = {
    "barlow_twins": (RESNET, HEAD, [33, 33]),
    "byol": (RESNET, HEAD | {"pred_hidden_dim": 32}, [33, 33]),
    "dino": (VIT, DINO_HEAD, [64, 64, 32]),
    "dinov2": (VIT, WARMING_HEAD, [64, 64, 32]),
    "ibot": (VIT, WARMING_HEAD, [64, 64, 32]),
    "ijepa": (VIT, {"predictor_dim": 16, "predictor_depth": 2, "predictor_num_heads": 2}, [84]),
    "lejepa": (VIT, HEAD | {"embedding_size": 20, "num_slices": 32}, [56, 28]),
    "mae": (VIT, {"decoder_embed_dim": 16, "decoder_depth": 2, "decoder_num_heads": 2}, [64]),
    "mocov2plus": (RESNET, {"proj_hidden_dim": 128, "proj_output_dim": 16, "queue_size": 32}, [33]),
    "mocov3": (VIT, HEAD | {"pred_hidden_dim": 32}, [64, 64]),
    "simclr": (RESNET, {"proj_hidden_dim": 128, "proj_output_dim": 16}, [33]),
}


def narrowed_config(recipe, *overrides):
    """Four epochs, of which two are warmup."""
    backbone, options, sizes = NARROWED[recipe]
    changes = {
        "backbone": backbone,
        "method_kwargs": options,
        "data": {"no_labels": True},
        "scheduler": {"warmup_epochs": 2},
        "max_epochs": STEPS // STEPS_PER_EPOCH,
    }
    crops = [f"augmentations.{entry}.crop_size={size}" for entry, size in enumerate(sizes)]
    stated = [f"{key}={value}" for key, value in leaves(changes)]
    return solo.load_config(f"imagenet/{recipe}", [*stated, *crops, *overrides])


def narrowed(recipe, *overrides):
    return solo.methods.METHODS[recipe](narrowed_config(recipe, *overrides)).double()


def batch_at(model, step):
    sizes = [view.crop_size for view in model.cfg.augmentations for _ in range(view.count)]
    views = [noise(torch.empty(IMAGES, 3, size, size), step, v) for v, size in enumerate(sizes)]
    return torch.arange(IMAGES), views, torch.zeros(IMAGES, dtype=torch.long)


def start_from_noise(model):
    set_weights_to_noise(model)
    for name, buffer in model.named_buffers():
        if name.endswith("center"):
            buffer.zero_()
    if model.cfg.method == "simclr":
        model.projector[-1].bias.zero_()  # it never learns a shift


def curve(recipe):
    """Each step's loss, and then a number that depends on all weights."""
    model = narrowed(recipe)
    start_from_noise(model)
    optimizer = model.prepare(STEPS, STEPS_PER_EPOCH)
    losses = [take_step(model, optimizer, batch_at(model, step)) for step in range(STEPS)]
    parts = [(param * noise(param, name, 1)).sum() for name, param in model.named_parameters()]
    return [*losses, sum(parts).item()]


@pytest.mark.parametrize("recipe", NARROWED)
def test_the_recipes_curve_is_the_one_that_was_compared_with_the_authors(recipe):
    stored = json.loads(STORED.read_text())
    found = curve(recipe)
    if os.environ.get("SOLO_RENEW_RECIPE_CURVES"):
        stored[recipe] = [float(f"{value:.12g}") for value in found]
        rows = (f'  "{name}": {json.dumps(stored[name])}' for name in sorted(stored))
        STORED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    assert found == pytest.approx(stored[recipe], rel=1e-7, abs=1e-7)


@pytest.mark.parametrize("recipe", ["barlow_twins", "byol", "simclr"])
def test_residual_branches_start_at_zero(recipe):
    backbone = narrowed(recipe).backbone
    at_zero = [name for name, param in backbone.named_parameters() if not param.any()]
    scales = [name.split(".")[-2] for name in at_zero if name.endswith("weight")]
    assert scales == ["bn3"] * 5


@pytest.mark.parametrize("recipe", ["byol", "simclr"])
def test_the_online_probe_learns_under_the_recipes_lars(recipe):
    """The two classes differ in brightness, which even a fresh network shows. The first epoch's
    labels are swapped: LARS's own steps would be too small to take that back."""
    model = narrowed(recipe, "data.no_labels=false", "data.num_classes=2", "optimizer.lr=0")
    optimizer = model.prepare(STEPS, STEPS_PER_EPOCH)
    labels = torch.arange(IMAGES) % 2
    for step in range(STEPS):
        indexes, views, _ = batch_at(model, step)
        views = [view + 3 * labels.view(-1, 1, 1, 1) for view in views]
        given = 1 - labels if step < STEPS_PER_EPOCH else labels
        take_step(model, optimizer, (indexes, views, given))
    assert torch.nn.functional.cross_entropy(model(views[0])["logits"], labels) < 0.3


def test_a_resnet_recipe_takes_another_kind_of_backbone():
    overrides = ["backbone.name=small_cnn", "augmentations.0.crop_size=16"]
    cfg = solo.load_config("imagenet/simclr", [*overrides, "method_kwargs.proj_hidden_dim=8"])
    assert solo.methods.SimCLR(cfg).spec.architecture == "small_cnn"


@pytest.mark.parametrize(
    ("recipe", "name", "std"),
    [
        ("dino", "backbone.cls_token", 0.02),
        ("ibot", "backbone.cls_token", 0.02),
        ("mae", "backbone.cls_token", 0.02),
        ("dinov2", "backbone.cls_token", 1e-6),
        ("ijepa", "predictor.blocks.1.mlp.fc2.weight", 0.02),
        ("ijepa", "backbone.patch_embed.proj.bias", 0),
        ("mocov3", "backbone.blocks.0.attn.qkv.weight", 96**-0.5),
    ],
)
def test_weights_start_as_the_authors_do(recipe, name, std):
    weight = narrowed(recipe, "backbone.kwargs.embed_dim=96").get_parameter(name)
    assert weight.square().mean().sqrt().item() == pytest.approx(std, rel=0.2)


@pytest.mark.parametrize("recipe", ["dinov2", "ibot", "ijepa", "simclr"])
def test_a_recipes_step_never_waits_for_the_device(recipe):
    """The meta device has no values to look at."""
    model = narrowed(recipe).float().to("meta")
    optimizer = model.prepare(STEPS, STEPS_PER_EPOCH)
    indexes, views, targets = batch_at(model, 0)
    views = [view.float().to("meta") for view in views]
    model.training_step((indexes.to("meta"), views, targets.to("meta"))).backward()
    model.before_step()
    optimizer.step()
    model.after_step()
    assert model.step == 1


# Groups that straddle the ranks, and a limit that clips at every step.
SPLIT = {
    "dinov2": ["method_kwargs.koleo_group_size=3", "method_kwargs.clip_grad=0.01"],
    "ibot": [],
    "ijepa": ["method_kwargs.mask_group_size=3"],
    "simclr": [],
}


def train_recipes(images, root, *overrides):
    for recipe, own in SPLIT.items():
        data = ["data.dataset=custom", f"data.train_path={images}/train", "data.val_path=null"]
        launch = ["accelerator=cpu", "precision=64-true", "data.num_workers=0", "max_steps=4"]
        quiet = ["enable_progress_bar=false", "report.enabled=false", "log_every_n_steps=1"]
        batch = ["optimizer.global_batch_size=8", "scheduler.warmup_epochs=0.1"]
        words = [*data, *launch, *quiet, *batch, *own, f"run_dir={root / recipe}", *overrides]
        solo.pretrain(narrowed_config(recipe, *words))


def train_in_both_ways(images, root):
    train_recipes(images, root / "ddp")
    train_recipes(images, root / "fsdp", "strategy=fsdp")


@pytest.mark.slow
@pytest.mark.matrix
def test_recipes_give_one_result_on_any_layout(images, tmp_path):
    train_recipes(images, tmp_path / "one")
    on_ranks(2, train_in_both_ways, images, tmp_path)
    for recipe in SPLIT:
        assert_same_run(tmp_path / "ddp" / recipe, tmp_path / "one" / recipe)
        assert_same_run(tmp_path / "fsdp" / recipe, tmp_path / "one" / recipe)
