"""Waiting for the first rank, and FSDP's precision."""

import time
from datetime import timedelta

import pytest
import torch
from torch import nn

from scripts.benchmarks.counting import fake_ranks
from solo import distributed
from tests.support import on_ranks


def wait_for_slow_work():
    distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    return distributed.gather_objects(distributed.on_first_rank(lambda: time.sleep(7) or "done"))


@pytest.mark.matrix
def test_the_first_ranks_work_may_outlast_the_timeout():
    assert on_ranks(2, wait_for_slow_work) == ["done", "done"]


@pytest.mark.slow
def test_fsdp_gathers_blocks_in_bf16_and_keeps_float32_shards():
    plain = nn.Sequential(nn.Linear(4, 4))
    with_batch_norm = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    root = nn.Sequential(plain, with_batch_norm)
    seen = []
    for block in root:
        block[0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    with fake_ranks(2):
        distributed.shard(root, list(root), (), torch.device("cpu"), bf16=True)
        with torch.autocast("cpu"):
            root(torch.ones(3, 4)).sum().backward()
        assert seen == [torch.bfloat16, torch.float32]
        assert {(p.dtype, p.grad.dtype) for p in root.parameters()} == {(torch.float32,) * 2}
