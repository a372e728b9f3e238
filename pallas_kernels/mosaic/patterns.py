"""Masks, sums and peaks of a tile in the tensor cores' layout, in few instructions."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, run_ptx, vector_ptx
from pallas_kernels.mosaic.layouts import BF16, F32, I32, MMA, WARPS, full
from pallas_kernels.mosaic.products.tile_products import kind_of
from pallas_kernels.mosaic.registers import elements_of, from_elements, from_words, words_of
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, peak
from pallas_kernels.mosaic.warps import column_sums_ptx

_HALVES = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype("float16"), layout=MMA.layout)
_ROWS = plgpu.ShapeDtypeStruct((TILE,), F32, layout=MMA.per_row)


def columns_between(first: Index, stop: Index) -> jax.Array:
    """Float16 ones from each row's `first` column up to its `stop`, and zeros elsewhere."""
    return columns_before(stop) - columns_before(first)


def columns_before(stop: Index) -> jax.Array:
    """A comparison and a select for each element would take far longer, and all predicates."""
    stop += full((TILE,), 0, MMA.per_row, I32)
    if interpreting():
        return (jnp.arange(TILE) < stop[:, None]).astype(jnp.float16)
    ptx = """.reg .b32 t, own, early, late, room<2>;
        mov.b32 t, %laneid; and.b32 t, t, 3; shl.b32 own, t, 1;"""
    for half in range(2):
        ptx += f"""sub.s32 t, ${16 + half}, own; cvt.rn.f32.s32 early, t;
            sub.f32 late, early, 0f3F800000; cvt.rn.f16x2.f32 room{half}, late, early;"""
    for i in range(16):
        block, half = divmod(i, 2)
        ptx += f"""mov.b32 t, {0x10001 * int(np.float16(8 * block).view(np.uint16))};
            sub.sat.f16x2 ${i}, room{half}, t;"""

    @plgpu.inline_mgpu(arg_types=(MMA.per_row,), return_type=_HALVES)
    def run(_: Any, rows: Any) -> Any:
        return from_words(run_ptx(f"{{ {ptx} }}", elements_of(rows), "=r," * 16 + "r,r"), _HALVES)

    return run(stop)


def by_block(smem: Ref, band: Index) -> jax.Array:
    """A float16 tile whose blocks of 16 x 16 are the numbers of a `band`, in float32 [4, 16]."""
    if interpreting():
        numbers = lax.dynamic_slice_in_dim(smem[...], WARPS * band, WARPS, 1)
        return numbers.repeat(16, 0).repeat(16, 1).astype(jnp.float16)
    ptx = """.reg .b32 t, x<4>; mov.b32 t, %tid.x; and.b32 t, t, 96; mad.lo.s32 t, t, 2, $4;
        mad.lo.s32 t, $5, 16, t; ld.shared.v4.b32 {x0, x1, x2, x3}, [t];"""
    ptx += "".join(f"cvt.rn.f16x2.f32 ${i}, x{i}, x{i};" for i in range(4))

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True), SCALAR), return_type=_HALVES)
    def run(_: Any, memref: ir.Value, number: Any) -> Any:
        operands = [mgpu.utils.memref_ptr(memref), number.registers.item()]
        words = run_ptx(f"{{ {ptx} }}", operands, "=r," * 4 + "r,r,~{memory}")
        return from_words([x for x in words for _ in range(4)], _HALVES)

    return run(smem, jnp.asarray(band, I32))


def row_dots_of_halves(x: jax.Array, y: jax.Array) -> jax.Array:
    """`row_dots` for 16 bits, as the diagonal of a product on the tensor cores."""
    if interpreting():
        return row_dots((x.astype(F32), y.astype(F32)))
    kind, ptx = kind_of(x.dtype), ".reg .b32 t, x, c<8>; .reg .pred odd;"
    ptx += "".join(f"mov.b32 c{i}, 0;" for i in range(8))
    for first, half in itertools.product(range(2, 18, 4), range(2)):
        sums = f"{{{', '.join(f'c{4 * half + i}' for i in range(4))}}}"
        left, right = (vector_ptx(first + i for i in x) for x in (range(4), (16 + half, 18 + half)))
        ptx += f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
            {sums}, {left}, {right}, {sums};"""
    ptx += """mov.b32 t, %laneid; and.b32 x, t, 4; setp.ne.u32 odd, x, 0;
        shr.u32 x, t, 3; and.b32 t, t, 28; or.b32 t, t, x;"""
    for half in range(2):
        ptx += f"""selp.b32 x, c{6 * half + 1}, c{6 * half}, odd;
            shfl.sync.idx.b32 ${half}, x, t, 31, -1;"""

    @plgpu.inline_mgpu(arg_types=(MMA.layout,) * 2, return_type=_ROWS)
    def run(_: Any, *arrays: Any) -> Any:
        words = [word for array in arrays for word in words_of(array)]
        return from_elements([*run_ptx(f"{{ {ptx} }}", words, "=f,=f" + ",r" * 32)], _ROWS)

    return run(x, y)


def row_dots(*pairs: tuple[jax.Array, jax.Array]) -> jax.Array:
    """The sum of each row of the pairs' products. Mosaic would not fuse the multiplications."""
    if interpreting():
        return sum(jnp.sum(x * y, axis=1) for x, y in pairs)  # type: ignore[return-value]

    @plgpu.inline_mgpu(arg_types=[(MMA.layout,) * 2] * len(pairs), return_type=_ROWS)
    def run(_: Any, *arrays: Any) -> Any:
        sums = [mgpu.c(0, ir.F32Type.get())] * 4
        for pair in arrays:
            for i, (x, y) in enumerate(zip(*map(elements_of, pair), strict=True)):
                sums[i % 4] = math.fma(x, y, sums[i % 4])
        rows = [arith.addf(*sums[:2]), arith.addf(*sums[2:])]
        for distance in (1, 2):
            rows = [arith.addf(x, mgpu.utils.shfl_bfly(x, distance)) for x in rows]
        return from_elements(rows, _ROWS)

    return run(*pairs)


def put_column_sums(sums_smem: Ref, x: jax.Array) -> None:
    """Each warp sets its row of float32 [4, 64], to the sums over its own 16 rows."""
    if interpreting():
        sums_smem[...] = x.reshape(4, -1, TILE).sum(axis=1)
        return
    ptx = ".reg .b32 t, y, z, x<16>; .reg .pred p; mov.b32 t, %tid.x;"
    ptx += "".join(f"add.f32 x{i}, ${2 * i - i % 2}, ${2 * i - i % 2 + 2};" for i in range(16))
    ptx += column_sums_ptx(16)
    ptx += "and.b32 y, t, 127; mad.lo.s32 y, y, 8, $32; st.shared.v2.b32 [y], {x0, x1};"

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True), MMA.layout))
    def run(_: Any, memref: ir.Value, array: Any) -> None:
        operands = [*elements_of(array), mgpu.utils.memref_ptr(memref)]
        run_ptx(f"{{ {ptx} }}", operands, "f," * 32 + "r,~{memory}")

    run(sums_smem, x)


def peak_of_halves(x: jax.Array) -> jax.Array:
    """`tiles.peak` for 16 bits."""
    if interpreting():
        return peak(x.astype(F32))
    ptx = ".reg .b32 t, x; .reg .b16 a, b; mov.b32 x, 0;"
    ptx += "".join(f"abs.f16x2 t, ${i + 1}; max.f16x2 x, x, t;" for i in range(16))
    ptx += "mov.b32 {a, b}, x; max.f16 a, a, b;"  # bfloat16 compares alike, up to 2^121.
    ptx += "mov.b16 b, 0; mov.b32 x, {b, a};" if x.dtype == BF16 else "cvt.f32.f16 x, a;"
    ptx += "redux.sync.max.u32 $0, x, -1;"

    @plgpu.inline_mgpu(
        arg_types=(MMA.layout,), return_type=plgpu.ShapeDtypeStruct((), F32, layout=SCALAR)
    )
    def run(_: Any, array: Any) -> Any:
        [top] = run_ptx(f"{{ {ptx} }}", words_of(array), "=f" + ",r" * 16)
        return mgpu.FragmentedArray.splat(top, ())

    return run(x)
