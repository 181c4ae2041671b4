"""Drop-path for all layers and views from one table, and activation checkpointing around it."""

import copy
import pickle

import pytest
import timm
import torch
from torch._dynamo.testing import CompileCounter

from scripts.benchmarks.counting import Counts
from solo import rng
from solo.backbones.encoder import Encoder
from solo.nn.dropout import DropTable, KeyedDrop, key_dropout
from tests.support import build, random_batch


def vit(**kwargs):
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 6, "depth": 3, "num_classes": 0}
    net = timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.5, **shape, **kwargs)
    key_dropout(net)
    return net


def test_the_table_holds_what_each_layer_would_draw_by_itself():
    layers = [KeyedDrop(p, f"layer {p}", whole_samples=True) for p in (0.0, 0.1, 0.7, 1.0)]
    keys = rng.split(5, torch.arange(500))
    for layer, row in zip(layers, DropTable(layers).draw(keys, torch.float64), strict=True):
        keep = rng.uniform(rng.split(layer.key, keys.numpy()), 1)[:, 0] >= layer.p
        assert row.tolist() == (keep / (1 - layer.p or 1)).tolist()


def test_drop_path_adds_few_operators_to_dino():
    def operators(rate):
        model = build("dino", "vit", backbone={"kwargs": {"depth": 12, "drop_path_rate": rate}})
        batch = random_batch(model.cfg, size=2)
        with Counts() as seen:
            model.training_step(batch).backward()
        return seen.operators.total()

    assert operators(0.1) <= 1.15 * operators(0.0)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_all_blocks_share_one_compiled_graph(checkpointing):
    torch.compiler.reset()
    net, counter = vit(proj_drop_rate=0.1), CompileCounter()
    plain = Encoder(copy.deepcopy(net), None, checkpointing=False)
    for block in net.blocks:
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True, dynamic=False)
    compiled = Encoder(net, None, checkpointing)
    views = [torch.randn(4, 3, 8, 8)] * 2
    for step in range(3):
        for encoder in (plain, compiled):
            torch.cat(encoder(views, [step, 9], torch.arange(4)))[:, 0].sum().backward()
    assert counter.frame_count == 1
    torch.testing.assert_close(net.cls_token.grad, plain.net.cls_token.grad)


def test_keys_may_be_numbers_or_tensors():
    encoder, views = Encoder(vit(), None, False), [torch.randn(8, 3, 8, 8)] * 2
    expected = encoder(views, [3, -4], torch.arange(8))
    for keys in (torch.tensor([3, -4]), [torch.tensor(3), -4]):
        torch.testing.assert_close(encoder(views, keys, torch.arange(8)), expected, atol=0, rtol=0)


def test_a_checkpointed_network_can_be_copied_and_go_backward_twice():
    net, images = vit(), torch.randn(8, 3, 8, 8)
    Encoder(net, None, checkpointing=True)
    for copied in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        [feats] = Encoder(copied, None, checkpointing=True)([images], [1], torch.arange(8))
        weight = copied.blocks[2].mlp.fc1.weight
        first = torch.autograd.grad(feats[:, 0].sum(), weight, retain_graph=True)
        torch.testing.assert_close(first, torch.autograd.grad(feats[:, 0].sum(), weight))
