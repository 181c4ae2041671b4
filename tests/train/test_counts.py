"""The counts of `make bench ARGS=counts`: a step asks no more of a GPU than it must."""

import pytest
import torch

from scripts.benchmarks import counts
from scripts.benchmarks.counting import Counts, as_if_cuda, fake_ranks
from solo.nn.batchnorm import batch_norms
from tests.support import ALL_METHODS


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.sum() > 0),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1.0], device=x.device),
    ],
)
def test_the_counter_sees_each_kind_of_wait(wait):
    with as_if_cuda(), Counts() as counted:
        wait(torch.empty(3, device="meta"))
    assert counted.waits.total() == 1


def test_the_counter_sees_the_waits_of_torchs_own_sync_batchnorm():
    from torch.nn.modules._functions import SyncBatchNorm

    x = torch.empty(2, 4, device="meta")
    with fake_ranks(8), as_if_cuda(), Counts() as counted:
        group = torch.distributed.group.WORLD
        SyncBatchNorm.apply(x, None, None, None, None, 1e-5, 0.1, group, 8)
    assert (counted.waits.total(), counted.collectives.total()) == (3, 1)


@pytest.mark.slow
def test_byol_never_waits_and_has_one_collective_for_each_layer_and_direction():
    model = counts.model_of("imagenet/byol")
    step = counts.count_step(model, ranks=8)
    layers = batch_norms(model)
    learning = [layer for layer in layers if layer.weight.requires_grad]
    assert not step.waits
    assert step.collectives.total() == len(layers) + len(learning) == 164


@pytest.mark.matrix
@pytest.mark.parametrize("method", ALL_METHODS)
def test_no_method_waits_on_eight_gpus(method, tmp_path):
    assert not counts.count_step(counts.tiny_model(method, tmp_path), images=8, ranks=8).waits


@pytest.mark.slow
def test_drop_path_adds_few_operators():
    assert 1 < counts.operators_of_dino(0.1) / counts.operators_of_dino(0) <= 1.15


@pytest.mark.matrix
def test_the_knn_bank_keeps_one_vector_for_each_image():
    assert 1 <= counts.bank_vectors_per_image() <= 1.05


def by_speed(values, quick):
    return [
        pytest.param(value, marks=pytest.mark.slow if value == quick else pytest.mark.matrix)
        for value in values
    ]


@pytest.mark.matrix
@pytest.mark.parametrize("method", by_speed(ALL_METHODS, quick="dino"))
def test_the_whole_step_compiles_no_graph_after_the_third_step(method, tmp_path):
    graphs = counts.graphs_of_whole_step(counts.tiny_model(method, tmp_path))
    assert graphs.at_first >= 1
    if method in ("dinov2", "dinov3", "ibot", "ijepa"):  # their masks come in a few lengths
        assert graphs.later <= 3
    else:
        assert graphs.later == 0


@pytest.mark.parametrize("setting", by_speed(counts.BESIDE, quick=None))
def test_auto_compiles_block_by_block_beside(setting):
    found = counts.graphs_beside(*counts.BESIDE[setting])
    # ResNet-50 has two kinds of block in each of four stages, and a ViT one. The projector adds 1.
    assert found == ((16, 9, 0) if setting == "sync BatchNorm" else (12, 2, 0))
