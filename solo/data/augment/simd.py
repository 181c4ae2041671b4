"""The two operations of the kernels that the compiler does not vectorise well by itself.

All arrays are flat and contiguous, and all but `rows` are float32. No bound is checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE = 8  # the lanes of a vector
GROUP = 3  # the vectors that `mix_group` sums at once: the colours of a pixel

_FLOAT, _INDEX, _LANE = ir.FloatType(), ir.IntType(64), ir.IntType(32)


class _Memory:
    """Vector loads and stores on one array argument."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any) -> None:
        self.builder = builder
        self.data = context.make_array(kind)(context, builder, array).data

    def _pointer(self, kind: Any, terms: tuple[Any, ...]) -> Any:
        pointer = self.data
        for term in terms:
            pointer = self.builder.gep(pointer, [_INDEX(term) if isinstance(term, int) else term])
        return self.builder.bitcast(pointer, kind.as_pointer())

    def load(self, kind: Any, *terms: Any) -> Any:
        """What lies at the sum of `terms`."""
        return self.builder.load(self._pointer(kind, terms), align=4)

    def store(self, value: Any, *terms: Any) -> None:
        self.builder.store(value, self._pointer(value.type, terms), align=4)


def _arguments(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        _Memory(context, builder, kind, value) if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, args, strict=True)
    ]


def _signature(*kinds: Any) -> Any:
    return types.void(*(kind if isinstance(kind, types.Array) else types.int64 for kind in kinds))


def _transpose_tile(
    _: Any, source: Any, rows: Any, first: Any, column: Any, target: Any, start: Any, stride: Any
) -> Any:
    """target[start + j * stride + i] = source[rows[first + i] + column + j], for i, j < TILE."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read, rows, first, column, written, start, stride = _arguments(
            context, builder, signature, args
        )

        def shuffled(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(_LANE, TILE)(lanes))

        # A shuffle across the halves of a vector is slow, so the loads put each half in its place.
        half = TILE // 2
        offsets = [rows.load(_INDEX, first, i) for i in range(TILE)]
        for left in (0, half):
            parts = [read.load(ir.VectorType(_FLOAT, half), row, column, left) for row in offsets]
            lines = [shuffled(parts[i], parts[i + half], list(range(TILE))) for i in range(half)]
            # Interleaving line i with line i + 2, twice over, transposes both halves.
            picks = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
            for _ in range(2):
                lines = [shuffled(lines[i], lines[i + 2], p) for i in range(2) for p in picks]
            for j, line in enumerate(lines, left):
                written.store(line, start, builder.mul(stride, _INDEX(j)))
        return context.get_dummy_value()

    return _signature(source, rows, first, column, target, start, stride), generate


def _mix_group(
    _: Any,
    source: Any,
    start: Any,
    stride: Any,
    weights: Any,
    first: Any,
    count: Any,
    target: Any,
    place: Any,
    gap: Any,
) -> Any:
    """For g < GROUP and i < TILE, target[place + g * gap + i] is the sum over k < count of
    weights[first + k] * source[start + k * stride + g * TILE + i]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read, start, stride, weights, first, count, written, place, gap = _arguments(
            context, builder, signature, args
        )
        vector, everywhere = ir.VectorType(_FLOAT, TILE), ir.VectorType(_LANE, TILE)(None)
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(GROUP)]
        with cgutils.for_range(builder, count) as loop:
            weight = builder.insert_element(
                vector(None), weights.load(_FLOAT, first, loop.index), _LANE(0)
            )
            weight = builder.shuffle_vector(weight, weight, everywhere)
            line = builder.mul(loop.index, stride)
            for g, total in enumerate(sums):
                term = builder.fmul(weight, read.load(vector, start, line, g * TILE))
                builder.store(builder.fadd(builder.load(total), term), total)
        for g, total in enumerate(sums):
            written.store(builder.load(total), place, builder.mul(gap, _INDEX(g)))
        return context.get_dummy_value()

    return _signature(source, start, stride, weights, first, count, target, place, gap), generate


# Callers leave out the first argument.
transpose_tile: Any = intrinsic(_transpose_tile)
mix_group: Any = intrinsic(_mix_group)
