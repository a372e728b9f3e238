"""Products of a tile in a warpgroup's registers with one in shared memory, on any GPU."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import run_ptx, size_of, vector_ptx
from pallas_kernels.mosaic.layouts import F32, MMA, full
from pallas_kernels.mosaic.products.tile_products import Right, finish, issue, kind_of
from pallas_kernels.mosaic.registers import elements_of, from_elements, words_of
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.tiles import BLOCK_PLACE, SQUARE, TILE_TYPE


def begin(
    *pairs: tuple[jax.Array, Ref], start: jax.Array | None = None, transposed: bool = False
) -> jax.Array:
    """Starts adding each left times its right, or that `transposed`. `finish` follows.

    A right one's bits are taken for the dtype of its left.
    """
    if has("wgmma") and not interpreting():
        offsets = [(32 if transposed else 2048) * step for step in range(4)]
        rights = [
            Right(x, TILE_TYPE, offsets, None if transposed else size_of(x)) for _, x in pairs
        ]
        return issue([x for x, _ in pairs], rights, [SQUARE], [] if start is None else [start])[0]
    total = full(SQUARE, 0, MMA.layout) if start is None else start
    for left, right in pairs:
        total = _by_warps(left, right, total, transposed)
    return total


def multiply(*pairs: tuple[jax.Array, Ref], **options: Any) -> jax.Array:
    return finish([begin(*pairs, **options)])[0]


def _by_warps(left: jax.Array, right: Ref, start: jax.Array, transposed: bool) -> jax.Array:
    if interpreting():
        matrix = lax.bitcast_convert_type(right[...], left.dtype).astype(F32)
        matrix = matrix.T if transposed else matrix
        return start + jnp.dot(left.astype(F32), matrix, precision="highest")
    # The sums are $0 to $31, the right operand $32, and the left one's words follow.
    ptx, kind = f".reg .b32 b<4>; {BLOCK_PLACE}", kind_of(left.dtype)
    for inner, outer in itertools.product(range(4), repeat=2):
        row, column = (outer, inner) if transposed else (inner, outer)
        how, words = ("", "{b0, b2, b1, b3}") if transposed else (".trans", "{b0, b1, b2, b3}")
        ptx += f"""xor.b32 x, own, {32 * column}; add.s32 x, x, $32;
            ldmatrix.sync.aligned.m8n8.x4{how}.shared.b16 {words}, [x + {2048 * row}];"""
        lefts = vector_ptx(range(33 + 4 * inner, 37 + 4 * inner))
        for half in range(2):
            sums = vector_ptx(range(first := 8 * outer + 4 * half, first + 4))
            ptx += f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {sums}, {lefts},
                {{b{2 * half}, b{2 * half + 1}}}, {sums};"""
    result = plgpu.ShapeDtypeStruct(SQUARE, F32, layout=MMA.layout)
    constraints = ",".join(["=f"] * 32 + ["r"] * 17 + [*map(str, range(32)), "~{memory}"])

    @plgpu.inline_mgpu(arg_types=(MMA.layout, TILE_TYPE, MMA.layout), return_type=result)
    def run(_: Any, array: Any, memref: ir.Value, sums: Any) -> Any:
        operands = [mgpu.utils.memref_ptr(memref), *words_of(array), *elements_of(sums)]
        return from_elements([*run_ptx(f"{{ {ptx} }}", operands, constraints)], result)

    return run(left, right, start)
