"""The one operation of the kernels that the compiler does not vectorise by itself."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

TILE = 8


def _typed(
    _: Any, source: Any, rows: Any, column: Any, target: Any, start: Any, stride: Any
) -> Any:
    """target[start + j * stride + i] = source[rows[i] + column + j], for i and j below TILE.

    All three arrays are flat and contiguous, the outer two float32. No bound is checked.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read, offsets, written = (
            context.make_array(signature.args[n])(context, builder, args[n]).data for n in (0, 1, 3)
        )
        vector, number = ir.VectorType(ir.FloatType(), TILE), ir.IntType(64)

        def at(base: Any, index: Any) -> Any:
            return builder.bitcast(builder.gep(base, [index]), vector.as_pointer())

        lines = []
        for i in range(TILE):
            index = builder.add(builder.load(builder.gep(offsets, [number(i)])), args[2])
            lines.append(builder.load(at(read, index), align=4))
        # Interleaving line i with line i + 4, three times over, is the transposition.
        half, lanes = TILE // 2, ir.VectorType(ir.IntType(32), TILE)
        picks = [lanes([low + k // 2 + k % 2 * TILE for k in range(TILE)]) for low in (0, half)]
        for _ in range(3):
            lines = [
                builder.shuffle_vector(lines[i], lines[i + half], p)
                for i in range(half)
                for p in picks
            ]
        for j, line in enumerate(lines):
            index = builder.add(args[4], builder.mul(args[5], number(j)))
            builder.store(line, at(written, index), align=4)
        return context.get_dummy_value()

    return types.void(source, rows, types.int64, target, types.int64, types.int64), generate


transpose_tile: Any = intrinsic(_typed)  # callers leave out the first argument
