import copy
from unittest import mock

import pytest
import torch
from torch import nn

import solo
from solo import distributed
from solo.optim import Muon, orthogonal
from solo.optim.muon import stacked_matrices
from solo.optim.orthogonal import Blocks, newton_schulz
from tests.support import assert_same_run, build, on_ranks, tiny
from tests.train.test_resume import stop_after

MUON = {"name": "muon", "lr": 0.02, "kwargs": {"block_size": 5}}


def first_update(gradient, **group):
    weight = torch.zeros_like(gradient, requires_grad=True)
    weight.grad = gradient
    Muon([{"params": [weight], **group}], lr=1.0).step()
    return -weight.detach()


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_the_iteration_keeps_singular_vectors_and_evens_out_the_values():
    u, _, vt = torch.linalg.svd(random(6, 20), full_matrices=False)
    matrix = u * torch.logspace(0, -2, 6) @ vt
    values = u.T @ newton_schulz(matrix[None], 5)[0] @ vt.T
    torch.testing.assert_close(values, values.diag().diag())
    assert values.diag().min() > 0.65 and values.max() < 1.25


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_a_matrix_moves_as_under_torchs_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    options = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9}
    optimizers = [
        Muon([ours], **options),
        torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **options),
    ]
    for _ in range(4):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # theirs iterates in bf16


def test_the_rest_moves_as_under_adamw():
    ours = [random(5).requires_grad_(), random(4, 3).requires_grad_()]
    theirs = copy.deepcopy(ours)
    groups = [{"params": ours[:1]}, {"params": ours[1:], "matrices": 0}]
    optimizers = [Muon(groups, 0.1, 0.2), torch.optim.AdamW(theirs, 0.1, weight_decay=0.2)]
    for _ in range(3):
        for p, q in zip(ours, theirs, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_convolution_is_one_matrix_in_any_memory_format():
    gradient = random(8, 4, 3, 3)
    expected = first_update(gradient.flatten(1)).view_as(gradient)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        found = first_update(gradient.contiguous(memory_format=memory_format))
        torch.testing.assert_close(found, expected)


def test_a_fused_qkv_is_three_matrices():
    parts = [random(8, 8), 100 * random(8, 8).T, 0.01 * random(8, 8).flip(0)]
    expected = torch.cat([first_update(part) for part in parts])
    torch.testing.assert_close(first_update(torch.cat(parts), matrices=3), expected)


def test_a_large_matrix_goes_in_blocks_of_its_shorter_side():
    gradient = random(11, 30)
    expected = torch.cat([first_update(block) for block in gradient.split(4)])
    torch.testing.assert_close(first_update(gradient, block_size=5), expected)
    torch.testing.assert_close(first_update(gradient.T, block_size=5), expected.T)
    assert expected.square().mean().sqrt() == pytest.approx(0.2, rel=0.2)


def test_a_zero_gradient_moves_nothing():
    assert not first_update(torch.zeros(4, 6)).any()


def test_which_weights_are_matrices():
    net = nn.ModuleDict(
        {
            "embedding": nn.Embedding(9, 8),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8),
            "grouped": nn.Conv2d(8, 8, 3, groups=2),
            "attention": nn.MultiheadAttention(8, 2),
            "prototypes": nn.Linear(8, 20),
        }
    )
    found = stacked_matrices(net)
    assert {name: found[p] for name, p in net.named_parameters() if p in found} == {
        "grouped.weight": 2,
        "attention.in_proj_weight": 3,
        "attention.out_proj.weight": 1,
    }


def test_a_methods_tokens_prototypes_and_probe_are_left_to_adamw():
    groups = build("ibot", optimizer=MUON).prepare(5).param_groups
    counts = {name: group["matrices"] for group in groups for name in group["param_names"]}
    assert counts["backbone.blocks.0.attn.qkv.weight"] == 3
    assert counts["backbone.blocks.0.mlp.fc1.weight"] == counts["head.mlp.0.weight"] == 1
    others = ("backbone.pos_embed", "backbone.cls_token", "head.last_layer.weight_v", "mask_token")
    assert not any(counts[name] for name in (*others, "classifier.weight"))


def test_ranks_get_equal_work():
    cuts = [Blocks(torch.Size([64, 64 * k]), 1, 32) for k in (1, 1, 2, 2, 3, 3, 4, 8)]
    work = [sum(cuts[n].cost for n in numbers) for numbers in orthogonal._assign(cuts, 3)]
    assert len(set(work)) == 1


def test_resuming_is_bit_identical(images):
    config = tiny(images, "dino", "vit", optimizer=MUON, precision="bf16-mixed", run_dir="run")
    stop_after(3, config)
    assert_same_run(solo.pretrain(config), solo.pretrain(config, ["run_dir=whole"]), 0)


def configs(images):
    """Three ranks get uneven shards."""
    schedule = [{"until": 0.5, "size": 0.7, "strength": 0.5}]
    shared = {"optimizer": MUON | {"global_batch_size": 30}, "view_schedule": schedule}
    views = [{"crop_size": 24, "num_crops": 2, "color_jitter": {"prob": 0.8}}]
    # Without biases whose gradient is only rounding noise, which AdamW would blow up.
    vit = {"kwargs": {"qkv_bias": False}, "token_dropout": 0.5}
    return {
        "cnn": tiny(images, "simclr", "cnn", augmentations=views, **shared),
        "vit": tiny(images, "dino", "vit", augmentations=views, backbone=vit, **shared),
    }


def train_on_ranks(images, root):
    """Returns how many numbers each rank orthogonalised."""
    spy = mock.patch.object(orthogonal, "newton_schulz", side_effect=newton_schulz)
    with spy as calls, mock.patch.object(orthogonal, "_BUCKET", 1500):
        for name, config in configs(images).items():
            solo.pretrain(config, [f"run_dir={root / name}"])
        work = sum(call.args[0].numel() for call in calls.call_args_list)
        for name, config in configs(images).items() if distributed.world_size() > 1 else ():
            sharded = [f"run_dir={root / name}-fsdp", "strategy=fsdp"]
            stop_after(2, config, *sharded)
            solo.pretrain(config, sharded)
    return distributed.gather_objects(work)


@pytest.mark.slow
@pytest.mark.matrix
def test_any_layout_gives_one_result_and_shares_the_work(images, tmp_path):
    [alone] = train_on_ranks(images, tmp_path / "1")
    shares = on_ranks(3, train_on_ranks, images, tmp_path / "3")
    assert sum(shares) == alone and max(shares) < 0.7 * alone
    for name in configs(images):
        assert_same_run(tmp_path / "3" / name, tmp_path / "1" / name, 1e-7)
        assert_same_run(tmp_path / "3" / f"{name}-fsdp", tmp_path / "1" / name, 1e-7)
