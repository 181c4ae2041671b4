"""Orthogonalising the updates of many weight matrices, with the work shared between ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed

# Jordan et al.'s (2024) polynomial. Five steps take each singular value that is above about 0.002
# of the Frobenius norm to between 0.7 and 1.2, which trains as well as exactly 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-12
_BUCKET = 2**26  # numbers that are exchanged at a time, unless a single weight has more


def newton_schulz(matrices: Tensor, steps: int) -> Tensor:
    """About U·Vᵀ for each U·S·Vᵀ of the (N, m, n) `matrices`, where m ≤ n."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp(min=_SMALLEST_NORM)
    for _ in range(steps):
        gram = torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=_LINEAR)
    return x


@dataclass(frozen=True)
class Blocks:
    """How a weight is cut into the matrices that are orthogonalised, each by itself.

    A convolution is a matrix with a row for each output channel. Its rows hold `stacked` matrices,
    such as three in a fused `qkv`. The shorter side of each is cut into blocks of at most `limit`,
    which bounds the work at 6 × `limit` operations for each number and step.
    """

    shape: torch.Size  # of the whole weight
    stacked: int
    limit: int

    @property
    def rows(self) -> int:
        return self.shape[0] // self.stacked

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def short(self) -> int:
        return min(self.rows, self.columns)

    @property
    def long(self) -> int:
        return max(self.rows, self.columns)

    @property
    def height(self) -> int:
        """A block is `height` × `long`. The last is filled with zeros, which stay zeros."""
        return math.ceil(self.short / math.ceil(self.short / self.limit))

    @property
    def cost(self) -> int:
        return self.shape.numel() * self.height

    def cut(self, weight: Tensor) -> Tensor:
        matrices = weight.reshape(self.stacked, self.rows, self.columns)
        if self.rows > self.columns:
            matrices = matrices.mT
        if self.short % self.height:
            matrices = F.pad(matrices, (0, 0, 0, -self.short % self.height))
        return matrices.reshape(-1, self.height, self.long)

    def join(self, blocks: Tensor) -> Tensor:
        matrices = blocks.reshape(self.stacked, -1, self.long)[:, : self.short]
        if self.rows > self.columns:
            matrices = matrices.mT
        return matrices.reshape(self.shape)


def orthogonalised(
    updates: Sequence[Tensor], cuts: Sequence[Blocks], steps: int, sharded: bool
) -> Iterator[Tensor]:
    """Each of `updates`, orthogonalised by one rank. Every rank must run through all of them.

    If they are `sharded` by FSDP, each goes in and comes out as this rank's rows.
    """
    if distributed.world_size() == 1:
        yield from _orthogonalise(updates, cuts, steps)
        return
    for bucket in _buckets(cuts):
        yield from _shared(updates[bucket], cuts[bucket], steps, sharded)


def _orthogonalise(updates: Sequence[Tensor], cuts: Sequence[Blocks], steps: int) -> list[Tensor]:
    """Blocks of one shape go through the iteration as one batch."""
    alike: dict[tuple[int, int], list[int]] = {}
    for number, cut in enumerate(cuts):
        alike.setdefault((cut.height, cut.long), []).append(number)
    results = list(updates)
    for numbers in alike.values():
        blocks = [cuts[number].cut(updates[number]) for number in numbers]
        done = newton_schulz(torch.cat(blocks), steps).split([len(part) for part in blocks])
        for number, part in zip(numbers, done, strict=True):
            results[number] = cuts[number].join(part)
    return results


def _buckets(cuts: Sequence[Blocks]) -> Iterator[slice]:
    start = 0
    size = 0
    for number, cut in enumerate(cuts):
        if size and size + cut.shape.numel() > _BUCKET:
            yield slice(start, number)
            start = number
            size = 0
        size += cut.shape.numel()
    yield slice(start, len(cuts))


def _assign(cuts: Sequence[Blocks], ranks: int) -> list[list[int]]:
    """The weights of each rank: the costliest goes first, to the rank with the least work."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for number in sorted(range(len(cuts)), key=lambda number: -cuts[number].cost):
        rank = work.index(min(work))
        assigned[rank].append(number)
        work[rank] += cuts[number].cost
    return assigned


def _shared(
    updates: Sequence[Tensor], cuts: Sequence[Blocks], steps: int, sharded: bool
) -> list[Tensor]:
    assigned = _assign(cuts, distributed.world_size())
    own = assigned[distributed.rank()]
    inputs = _unsharded(updates, cuts, own) if sharded else [updates[number] for number in own]
    done = _orthogonalise(inputs, [cuts[number] for number in own], steps)

    sizes = [[cuts[number].shape.numel() for number in numbers] for numbers in assigned]
    padding = updates[0].new_zeros(max(map(sum, sizes)) - sum(sizes[distributed.rank()]))
    sent = torch.cat([*(result.flatten() for result in done), padding])
    results = list(updates)
    for numbers, counts, row in zip(assigned, sizes, distributed.gather(sent[None]), strict=True):
        for number, flat in zip(numbers, row[: sum(counts)].split(counts), strict=True):
            results[number] = flat.view(cuts[number].shape)
    return [_own_shard(result) for result in results] if sharded else results


def _shard_rows(rows: int) -> int:
    """FSDP gives each rank this many rows, until none are left."""
    return math.ceil(rows / distributed.world_size())


def _own_shard(whole: Tensor) -> Tensor:
    rows = _shard_rows(len(whole))
    return whole[distributed.rank() * rows :][:rows]


def _unsharded(shards: Sequence[Tensor], cuts: Sequence[Blocks], wanted: list[int]) -> list[Tensor]:
    """The whole of the `wanted` tensors, in one collective."""
    sizes = [_shard_rows(cut.shape[0]) * cut.columns for cut in cuts]
    padded = [
        F.pad(shard.flatten(), (0, size - shard.numel()))
        for shard, size in zip(shards, sizes, strict=True)
    ]
    gathered = distributed.gather(torch.cat(padded)[None]).split(sizes, dim=1)
    return [gathered[n].flatten()[: cuts[n].shape.numel()].view(cuts[n].shape) for n in wanted]
