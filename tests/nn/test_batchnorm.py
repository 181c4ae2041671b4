"""Sync BatchNorm against torch's layer on the whole batch, and what it costs a step."""

import collections
import copy
import itertools

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.compilers import nop
from torch._functorch.partitioners import min_cut_rematerialization_partition as inductors_partition

from scripts.benchmarks.counting import Counts, fake_ranks
from solo import distributed
from solo.nn import IterNorm, per_view, sync_batchnorm
from solo.nn.batchnorm import batch_norms
from solo.nn.checkpointing import checkpoint_block
from solo.nn.views import joined_views
from tests.support import ALL_METHODS, build, moved, on_ranks, random_batch


def compare_with_whole_batch(layer, shape, dtype, memory_format, mode):
    """Two joined views with 1 row on one rank and 4 on the other, against two calls."""
    torch.manual_seed(0)
    plain = nn.Sequential(copy.deepcopy(layer), nn.ReLU(inplace=not hasattr(layer, "act"))).double()
    for p in plain.parameters():
        nn.init.normal_(p)
    synced = copy.deepcopy(plain).to(torch.promote_types(dtype, torch.float32))
    sync_batchnorm(synced)
    x = torch.stack([torch.randn(shape) + 3, 2 * torch.randn(shape)]).to(dtype)
    weights = torch.randn(x.shape).to(dtype)
    own = slice(0, 1) if distributed.rank() == 0 else slice(1, 5)

    whole = x.double().clone().requires_grad_()
    theirs = torch.stack([plain(view) for view in whole])
    (theirs * weights).sum().backward()

    if "checkpointed" in mode:
        checkpoint_block(synced)
    if "compiled" in mode:
        torch.compiler.reset()
        synced.compile(backend="aot_eager", fullgraph=True)
    part = x[:, own].flatten(0, 1).clone(memory_format=memory_format).requires_grad_()
    with joined_views(batch_norms(synced), 2):
        ours = synced(part)
    (ours * weights[:, own].flatten(0, 1)).sum().backward()

    assert ours.dtype == dtype and ours.is_contiguous(memory_format=memory_format)
    tolerance = 1e-12 if dtype == torch.float64 else 0.02
    close = {"atol": tolerance, "rtol": tolerance, "check_dtype": False}
    torch.testing.assert_close(ours, theirs[:, own].flatten(0, 1), **close)
    torch.testing.assert_close(part.grad, whole.grad[:, own].flatten(0, 1), **close)
    close |= {"atol": min(tolerance, 1e-4), "rtol": min(tolerance, 1e-4)}
    grads = [distributed.all_sum(p.grad) for p in synced.parameters()]
    torch.testing.assert_close(grads, [p.grad for p in plain.parameters()], **close)
    torch.testing.assert_close(list(synced.buffers()), list(plain.buffers()), **close)


def compare_all():
    planes = (5, 3, 2, 4)
    layers = [
        nn.BatchNorm2d(3, affine=False, momentum=None),
        nn.BatchNorm2d(3, track_running_stats=False),
        BatchNormAct2d(3),
    ]
    for dtype, mode in itertools.product([torch.float64, torch.bfloat16], ["", "checkpointed"]):
        compare_with_whole_batch(nn.BatchNorm1d(3), (5, 3), dtype, torch.contiguous_format, mode)
        for layer, form in itertools.product(
            layers, [torch.contiguous_format, torch.channels_last]
        ):
            compare_with_whole_batch(layer, planes, dtype, form, mode)
    for dtype, mode in ((torch.bfloat16, "compiled"), (torch.float64, "checkpointed, compiled")):
        compare_with_whole_batch(nn.BatchNorm2d(3), planes, dtype, torch.channels_last, mode)


@pytest.mark.matrix
def test_joined_views_on_two_ranks_match_separate_calls_on_one():
    on_ranks(2, compare_all)


@pytest.mark.parametrize("method", [m for m in ALL_METHODS if m not in ("ibot", "dinov2")])
def test_a_layer_has_one_collective_for_each_direction_and_size_of_view(method):
    model = build(method).to("meta")
    model.prepare(6)
    batch = moved(random_batch(model.cfg, size=4), "meta")
    sizes = collections.defaultdict(list)
    for layer in model.modules():
        if layer in batch_norms(model) or isinstance(layer, IterNorm):
            layer.register_forward_pre_hook(lambda m, args: sizes[m].append(args[0].shape))
    with fake_ranks(8):
        model.training_step(batch).backward()  # on this device, any look at a value raises
    assert all(len(shapes) == len(set(shapes)) for shapes in sizes.values())


def test_byols_collectives():
    model = build("byol")
    students = len(batch_norms(model.backbone)) + 3
    teachers = len(batch_norms(model.backbone)) + 2
    with fake_ranks(8), Counts() as seen:
        model.training_step(random_batch(model.cfg)).backward()
    assert seen.collectives.total() == 2 * students + teachers


def test_a_cumulative_average_does_not_read_its_counter_in_one_process():
    layer = nn.BatchNorm1d(3, momentum=None, device="meta")
    sync_batchnorm(layer)
    assert layer(torch.empty(4, 3, device="meta")).shape == (4, 3)


def test_the_compiled_layer_keeps_to_its_inputs_dimensions():
    """With a dimension for the views, Inductor stores a float32 copy of each gradient."""
    x = torch.randn(8, 3, 5, 5, requires_grad=True)
    dimensions = set()

    def note(graph, _):
        values = [node.meta.get("val") for node in graph.graph.nodes]
        dimensions.update(v.dim() for v in values if torch.is_tensor(v) and v.numel() == x.numel())
        return make_boxed_func(graph)

    layer = nn.BatchNorm2d(3)
    sync_batchnorm(layer)
    backend = aot_autograd(fw_compiler=nop, bw_compiler=note, partition_fn=inductors_partition)
    with fake_ranks(2), joined_views([layer], 2):
        torch.compile(layer, backend=backend, fullgraph=True)(x).sum().backward()
    assert dimensions == {4}


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("other", [Centre(), nn.BatchNorm1d(3)])
def test_views_are_not_joined_for_a_layer_that_would_mix_them(other):
    head = nn.Sequential(nn.BatchNorm1d(3))
    sync_batchnorm(head)
    head.append(other)
    seen = []
    other.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    with fake_ranks(2):
        per_view(head, [torch.randn(4, 3), torch.randn(4, 3)])
    assert seen == [4, 4]
