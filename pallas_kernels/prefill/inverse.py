"""(I - N)^-1 for a strictly upper triangular 64 x 64 matrix N, to twice float16's precision.

If X inverts the diagonal blocks of some size, the block that joins two of them is that block of
X N X. No intermediate outgrows the inverse, as the powers in repeated squaring would. Each warp
has 16 rows, so it gets to blocks of 16 alone; two steps of the whole warpgroup finish. All that is
in float16, and a step of Newton's method then squares its error.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import commit_smem, run_ptx, sync
from pallas_kernels.mosaic.layouts import F32, MMA
from pallas_kernels.mosaic.products.tensor_cores import narrow, split
from pallas_kernels.mosaic.products.tile_products import Product, multiply
from pallas_kernels.mosaic.registers import select_vectors
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import above_diagonal, get, put, with_words, words_of
from pallas_kernels.prefill.problem import F16


def invert(lower: jax.Array, tiles: Sequence[Ref], size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From N^T - I in float32, the inverse as the sum of two float16 arrays.

    It works in three `tiles`. N is zero beyond its first `size` rows and columns.
    """
    (rounded, rest, shared), (row, column) = tiles, MMA.indices(lower.shape)
    for tile, term in zip((rounded, rest), split(lower, 2, F16), strict=True):
        put(tile, term, transposed=True)
    sync()
    inverse = _invert_blocks_of_16(get(rounded, F16))
    put(shared, inverse)
    commit_smem()

    def join(half: int, inverse: jax.Array) -> jax.Array:
        joins = narrow(_product(narrow(_product(inverse, rounded), F16), shared), F16)
        inverse = select_vectors(((row ^ column) & -half) == half, joins, inverse, MMA.layout)
        sync()
        put(shared, inverse)
        commit_smem()
        return inverse

    for half in (16, 32):
        inverse = lax.cond(size > half, functools.partial(join, half), lambda x: x, inverse)
    [residual] = multiply([Product(inverse, rounded), Product(inverse, rest)])
    residual = narrow(jnp.where(above_diagonal() == 0, 0.0, residual), F16)
    return inverse, narrow(_product(residual, shared), F16)


def _product(left: jax.Array, right: Ref) -> jax.Array:
    return multiply([Product(left, right)])[0]


def _invert_blocks_of_16(upper: jax.Array) -> jax.Array:
    """From N - I."""
    if interpreting():
        block = jnp.arange(len(upper)) // 16
        blocks = jnp.where(block[:, None] == block, upper, 0).astype(F32)
        eye = jnp.eye(len(upper), dtype=F32)
        return jax.scipy.linalg.solve_triangular(-blocks, eye, lower=False).astype(F16)

    result = plgpu.ShapeDtypeStruct(upper.shape, F16, layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=(MMA.layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        constraints = ",".join(["=r"] * 16 + ["r"] * 16)
        return with_words(array, run_ptx(_warp_ptx(), words_of(array), constraints))

    return run(upper)


def _warp_ptx() -> str:
    """From the registers $16 to $31 to $0 to $15.

    A register holds a warp's 8 x 8 tile: number 2 c + h has columns from 8 c and the half h of
    its rows. Lane 4 r + p has row r and the columns 2 p and 2 p + 1. A warp's diagonal block is
    [[na, nb], [0, nc]], and its inverse [[xa, xb], [0, xc]].
    """

    def products(results: tuple[str, str], left: tuple[str, str], right: tuple[str, str]) -> str:
        """Two 8 x 8 products, as one of a block-diagonal matrix."""
        return f"""
            movmatrix.sync.aligned.m8n8.trans.b16 b0, {right[0]};
            movmatrix.sync.aligned.m8n8.trans.b16 b1, {right[1]};
            mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {{{results[0]}, {results[1]}}},
                {{{left[0]}, zero, zero, {left[1]}}}, {{b0, b1}}, {{zero, zero}};"""

    ptx = """
        .reg .b32 na, nb, nc, xa, xb, xc, b0, b1, h0, h1, j0, j1, zero, warp, row, distance, t;
        .reg .pred p, is<4>;
        mov.b32 zero, 0; mov.b32 t, %tid.x; bfe.u32 warp, t, 5, 2; bfe.u32 row, t, 2, 3;
        and.b32 t, t, 3; shl.b32 t, t, 1; xor.b32 distance, row, t;"""
    for warp in range(4):
        ptx += f"setp.eq.u32 is{warp}, warp, {warp};"
        for name, tile in (("na", 0), ("nb", 2), ("nc", 3)):
            ptx += (
                f"selp.b32 {name}, ${16 + 4 * warp + tile}, {name if warp else 'zero'}, is{warp};"
            )
    # Blocks of 2 are N - I plus 2 I, and the diagonal reaches no other block. 0x4000 is 2 in
    # float16, in the lane's second column on odd rows.
    ptx += """
        and.b32 t, row, 1; shl.b32 t, t, 4; shl.b32 t, 0x4000, t; setp.lt.u32 p, distance, 2;
        add.f16x2 xa, na, t; add.f16x2 xc, nc, t;
        selp.b32 xa, xa, zero, p; selp.b32 xc, xc, zero, p;"""
    for size in (2, 4):
        ptx += products(("h0", "h1"), ("xa", "xc"), ("na", "nc"))
        ptx += products(("j0", "j1"), ("h0", "h1"), ("xa", "xc"))
        ptx += f"and.b32 t, distance, {8 - size}; setp.eq.u32 p, t, {size};"
        ptx += "selp.b32 xa, j0, xa, p; selp.b32 xc, j1, xc, p;"
    ptx += products(("h0", "h1"), ("xa", "xa"), ("nb", "nb"))
    ptx += products(("xb", "j1"), ("h0", "h0"), ("xc", "xc"))
    for warp in range(4):
        for tile, name in enumerate(("xa", "zero", "xb", "xc")):
            ptx += f"selp.b32 ${4 * warp + tile}, {name}, zero, is{warp};"
    return f"{{ {ptx} }}"
