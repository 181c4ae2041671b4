"""The protocols of linear evaluation, and a finished run as a classifier."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import solo
from solo.eval.classifier import is_classifier, load_classifier
from solo.eval.protocols import AttentionPool
from solo.methods import LinearModel
from tests.support import (
    ROOT,
    assert_same_run,
    on_ranks,
    saved_backbone,
    take_step,
    tiny,
)

close = torch.testing.assert_close
VIT = {"patch_size": 4, "embed_dim": 12, "num_heads": 1, "depth": 5}
PROTOCOLS = {
    "blocks": {"features": "class_token_and_mean_patch", "last_blocks": 4},
    "batch_norm": {"features": "class_token", "batch_norm": True, "init_std": 0.01},
    "attentive": {"attentive": True, "init_std": 0.02},
}


def model(probe, name="vit_tiny", **kwargs):
    backbone = {"name": name, "kwargs": VIT | kwargs if name.startswith("vit") else {}}
    config = {"backbone": backbone, "data": {"num_classes": 3}, "optimizer": {"lr": 0.1}}
    return LinearModel(config | {"augmentations": [{"crop_size": 16}], "probe": probe})


@pytest.mark.parametrize(
    ("name", "registers"), [("vit_tiny", 0), ("vit_tiny", 2), ("vit_small_patch16_dinov3", 4)]
)
@pytest.mark.parametrize("features", ["class_token", "mean_patch", "class_token_and_mean_patch"])
def test_features_are_the_last_blocks_tokens_through_the_final_norm(name, registers, features):
    linear = model({"features": features, "last_blocks": 4}, name, reg_tokens=registers)
    net, images, outputs = linear.backbone, torch.randn(2, 3, 16, 16), []
    for param in net.parameters():
        param.data.add_(0.2 * torch.randn_like(param))
    feats = linear(images)["feats"]
    for block in net.blocks[1:]:
        block.register_forward_hook(lambda _, __, output: outputs.append(net.norm(output)))
    net(images)
    classes = [output[:, 0] for output in outputs]
    means = [output[:, 1 + registers :].mean(1) for output in outputs]
    expected = {"class_token": classes, "mean_patch": means}.get(features, [*classes, means[-1]])
    close(feats, torch.cat(expected, dim=1))


def test_batch_norm_makes_the_scale_of_the_features_irrelevant():
    feats, labels, weights = torch.randn(8, 12), torch.arange(8) % 3, []
    for scaled in (feats, 50 * feats + 7):
        linear = model({"batch_norm": True})
        optimizer = linear.prepare(3)
        for _ in range(3):
            take_step(linear, optimizer, (scaled, labels))
        weights.append(linear.classifier.weight)
    assert weights[0].any() and not list(linear.probe_norm.parameters())
    close(*weights, atol=1e-5, rtol=1e-3)


def test_attention_pooling_is_multi_head_attention_with_one_query():
    pool, tokens = AttentionPool(128).double(), torch.randn(3, 7, 128).double()
    for param in pool.parameters():
        torch.nn.init.normal_(param, std=0.3)
    parts = pool.query.expand(3, 1, 128), pool.key(tokens), pool.value(tokens)
    by_head = [part.unflatten(2, (2, 64)).transpose(1, 2) for part in parts]
    close(pool(tokens), F.scaled_dot_product_attention(*by_head).flatten(1))


@pytest.mark.parametrize(
    ("probe", "name", "said"),
    [
        ({"features": "class_token"}, "small_cnn", "needs a class token"),
        ({"features": "mean_patch", "last_blocks": 2}, "small_cnn", "last_blocks must be 1"),
        ({"features": "class_token", "last_blocks": 6}, "vit_tiny", "has 5 blocks"),
        ({"last_blocks": 4}, "vit_tiny", "needs probe.features"),
        ({"attentive": True, "features": "mean_patch"}, "vit_tiny", "last block's patch tokens"),
        ({"attentive": True, "batch_norm": True}, "vit_tiny", "cannot go with probe.attentive"),
    ],
)
def test_mistakes(probe, name, said):
    with pytest.raises(solo.ConfigError, match=said):
        model(probe, name)


def test_pretraining_refuses_a_protocol():
    with pytest.raises(solo.ConfigError, match="probe is for `solo linear`"):
        solo.load_config({"method": "byol", "probe": {"batch_norm": True}})


def test_the_recipes_grid_has_dinos_rate():
    assert 0.001 in solo.load_config("linear/imagenet").optimizer.lr_grid


def config_for(images, protocol):
    if not Path("model").exists():
        saved_backbone("model", "vit_tiny", **VIT)
    kept = ("data", "precision", "report", "enable_progress_bar", "accelerator")
    config = {key: tiny(images)[key] for key in kept}
    config |= {"pretrained_feature_extractor": str(Path("model").absolute()), "max_steps": 3}
    config |= {"optimizer": {"name": "sgd", "global_batch_size": 32, "lr": [1e-7, 1]}}
    return config | {"probe": PROTOCOLS[protocol], "knn_eval": {"enabled": True}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "overrides"),
    [
        ("blocks", ["precompute=true"]),
        ("batch_norm", []),
        ("attentive", []),
        ("blocks", ["finetune=true", "optimizer.lr=0.1", "backbone.grad_checkpointing=true"]),
    ],
)
def test_a_finished_run_loads_as_its_best_classifier(images, protocol, overrides):
    run = solo.linear(config_for(images, protocol), overrides)
    classifier, pictures = load_classifier(run), torch.randn(5, 3, 16, 16)
    trained = LinearModel.load_from_checkpoint(run / "last.ckpt").eval()
    assert classifier.classes == ["ant", "bee", "cat"] and not classifier.training
    assert json.loads((run / "summary.json").read_text()).get("best_lr", 1) == 1
    assert getattr(trained.classifier, "best", 1) == 1
    close(classifier(pictures), trained(pictures)["logits"])


@pytest.mark.slow
def test_a_run_that_stored_no_class_names_takes_them_from_its_images(images):
    shutil.copytree(images, "own")
    shutil.rmtree("own/val/bee")
    run = solo.linear(config_for(Path("own"), "blocks"), ["precompute=true"])
    summary = json.loads((run / "summary.json").read_text())
    assert summary.pop("classes") == ["ant", "bee", "cat"]
    (run / "summary.json").write_text(json.dumps(summary))
    assert load_classifier(run).classes == ["ant", "bee", "cat"]
    assert not is_classifier("model")
    with pytest.raises(solo.DataError, match="finished run of `solo linear`"):
        load_classifier("model")


def test_the_papers_recipes_take_a_step():
    start = saved_backbone("model", "vit_tiny", **VIT)
    paths = sorted((ROOT / "configs/linear").glob("[!_]*.yaml"))
    configs = [solo.load_config(f"linear/{path.stem}") for path in paths]
    papers = [p.stem for p, cfg in zip(paths, configs, strict=True) if cfg.backbone.network]
    assert {"dino", "ibot", "dinov2", "mae", "ijepa", "capi"} <= set(papers)
    for name in papers:
        assert f"`linear/{name}`" in (ROOT / "docs/reference/methods.md").read_text()
        overrides = [f"pretrained_feature_extractor={start}", "data.num_classes=3"]
        linear = LinearModel(solo.load_config(f"linear/{name}", overrides))
        loss = take_step(
            linear, linear.prepare(40, 2), (torch.randn(3, 3, 16, 16), torch.arange(3))
        )
        assert loss > 0, name


def evaluate_all(configs):
    return {name: solo.linear(config) for name, config in configs.items()}


@pytest.mark.slow
@pytest.mark.matrix
def test_two_processes_give_the_same_run(images):
    configs = {name: config_for(images, name) for name in PROTOCOLS}
    alone = evaluate_all({name: c | {"run_dir": f"one/{name}"} for name, c in configs.items()})
    shared = {name: c | {"run_dir": f"two/{name}"} for name, c in configs.items()}
    shared["blocks"]["strategy"] = "fsdp"
    for name, run in on_ranks(2, evaluate_all, shared).items():
        assert_same_run(run, alone[name])
