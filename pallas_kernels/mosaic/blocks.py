"""Matrices of 16 rows in the registers of one warp, which works on them alone.

Pallas knows only warpgroups, so these layouts tell it that four warps hold the same values. On a
GPU each may hold its own. The interpreter runs one warp for a warpgroup.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Layout
from pallas_kernels.mosaic.intrinsics import run_ptx
from pallas_kernels.mosaic.layouts import F32, WARP, Tile, per_thread
from pallas_kernels.mosaic.registers import elements_of, from_elements, from_words, widen, words_of
from pallas_kernels.mosaic.target import interpreting

ROWS = 16
BLOCK = ROWS, ROWS
#: A warp's share of `MMA`. Lane 4 r + p has the rows r and r + 8, and pairs of columns from 2 p on.
STRIP = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((16, 8), (8, 8), (2,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )
)
#: A number in each lane. The first 16 stand for the rows or the columns of a block.
LANES = per_thread(WARP)


def transpose(block: jax.Array) -> jax.Array:
    """Of 16 x 16 numbers of 16 bits."""
    if interpreting():
        return block.T
    result = plgpu.ShapeDtypeStruct(BLOCK, block.dtype, layout=STRIP.layout)

    @plgpu.inline_mgpu(arg_types=(STRIP.layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        ptx, words = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", words_of(array)
        return from_words([next(run_ptx(ptx, [words[i]], "=r,r")) for i in (0, 2, 1, 3)], result)

    return run(block)


def row_peaks(x: jax.Array) -> jax.Array:
    """From 16 bits, float32 [16, 8] whose rows have the same largest magnitudes, NaN aside."""
    if interpreting():
        return jnp.nanmax(jnp.abs(x.astype(F32)).reshape(ROWS, -1, 8), axis=1, initial=0.0)
    result = plgpu.ShapeDtypeStruct((ROWS, 8), x.dtype, layout=STRIP.layout)

    @plgpu.inline_mgpu(arg_types=(STRIP.layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        # Up to 2^121 the bits of bfloat16 compare as float16's do, which have a faster instruction.
        words = words_of(array)
        ptx = "".join(f"abs.f16x2 t, ${i + 1}; max.f16x2 x, x, t;" for i in range(len(words) // 2))
        ptx, constraints = (
            f"{{ .reg .b32 t, x; mov.b32 x, 0; {ptx} mov.b32 $0, x; }}",
            "=r" + ",r" * (len(words) // 2),
        )
        return from_words([next(run_ptx(ptx, words[i::2], constraints)) for i in range(2)], result)

    return widen(run(x), STRIP.layout)


def by_row(x: jax.Array, width: int = ROWS) -> jax.Array:
    """Spreads the numbers of the first 16 `LANES` over the rows of [16, width]."""
    return STRIP.rows(_from_lanes(x, STRIP.per_row, "shr.u32 t, t, 2;", (0, 8)), (ROWS, width))


def by_column(x: jax.Array, height: int = ROWS) -> jax.Array:
    first = "and.b32 t, t, 3; shl.b32 t, t, 1;"
    return STRIP.columns(_from_lanes(x, STRIP.per_column, first, (0, 1, 8, 9)), (height, ROWS))


def last_lane(x: jax.Array) -> jax.Array:
    """Gives all `LANES` the number of the sixteenth."""
    if interpreting():
        return jnp.full_like(x, x[ROWS - 1])
    return _from_lanes(x, LANES, "mov.b32 t, 0;", (ROWS - 1,))


def diagonal(block: jax.Array) -> jax.Array:
    """Of 16 x 16 float32 numbers, in the first 16 `LANES` and again in the others."""
    if interpreting():
        return jnp.tile(jnp.diagonal(block), 2)
    # Row r's is in lane 4 r + r / 2, as its element r % 2. Row r + 8's is six elements on.
    ptx = """{
        .reg .b32 t, x, lane, early, late; .reg .pred p; mov.b32 t, %laneid;
        and.b32 x, t, 4; setp.ne.u32 p, x, 0; selp.b32 early, $2, $1, p; selp.b32 late, $4, $3, p;
        and.b32 lane, t, 7; shr.u32 x, lane, 1; mad.lo.s32 lane, lane, 4, x;
        shfl.sync.idx.b32 early, early, lane, 31, -1; shfl.sync.idx.b32 late, late, lane, 31, -1;
        and.b32 x, t, 8; setp.ne.u32 p, x, 0; selp.b32 $0, late, early, p;
    }"""
    result = plgpu.ShapeDtypeStruct((WARP,), F32, layout=LANES)

    @plgpu.inline_mgpu(arg_types=(STRIP.layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        own = elements_of(array)
        return from_elements([*run_ptx(ptx, [*own[:2], *own[6:]], "=f,f,f,f,f")], result)

    return run(block)


def _from_lanes(x: jax.Array, layout: Layout, first: str, offsets: tuple[int, ...]) -> jax.Array:
    """A lane's elements come from those `offsets` past the lane that `first` makes of its own."""
    if interpreting():
        return x[:ROWS]
    result = plgpu.ShapeDtypeStruct((WARP if layout is LANES else ROWS,), F32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(LANES,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        def shuffle(offset: int) -> ir.Value:
            ptx = f"""{{ .reg .b32 t; mov.b32 t, %laneid; {first} add.s32 t, t, {offset};
                shfl.sync.idx.b32 $0, $1, t, 31, -1; }}"""
            return next(run_ptx(ptx, elements_of(array), "=f,f"))

        return from_elements([*map(shuffle, offsets)], result)

    return run(x)
