"""Masks, sums and peaks of a tile in the tensor cores' layout, in few instructions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, run_ptx
from pallas_kernels.mosaic.layouts import BF16, F32, I32, MMA, full
from pallas_kernels.mosaic.registers import elements_of, from_elements, from_words, words_of
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, peak


def columns_between(first: Index, stop: Index) -> jax.Array:
    """Float16 ones from each row's `first` column up to its `stop`, and zeros elsewhere.

    A comparison and a select for each element would take three times as long, and all predicates.
    """
    first, stop = (x + full((TILE,), 0, MMA.per_row, I32) for x in (first, stop))
    if interpreting():
        column = jnp.arange(TILE)
        return ((column >= first[:, None]) & (column < stop[:, None])).astype(jnp.float16)
    # A column is inside if its distance from the middle is below the reach, and then by 1 or more.
    ptx = """.reg .b32 t, own, early, late, from<2>, reach<2>;
        mov.b32 t, %laneid; and.b32 t, t, 3; shl.b32 t, t, 1; cvt.rn.f32.s32 own, t;"""
    for half in range(2):
        ptx += f"""sub.f32 early, own, ${16 + half}; add.f32 late, early, 0f3F800000;
            cvt.rn.f16x2.f32 from{half}, late, early;
            cvt.rn.f16x2.f32 reach{half}, ${18 + half}, ${18 + half};"""
    for i in range(16):
        block, half = divmod(i, 2)
        ptx += f"""mov.b32 t, {0x10001 * int(np.float16(8 * block).view(np.uint16))};
            add.f16x2 t, from{half}, t; abs.f16x2 t, t; sub.sat.f16x2 ${i}, reach{half}, t;"""
    result = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype("float16"), layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=[MMA.per_row] * 2, return_type=result)
    def run(_: Any, *rows: Any) -> Any:
        operands = [x for array in rows for x in elements_of(array)]
        return from_words(run_ptx(f"{{ {ptx} }}", operands, "=r," * 16 + "f,f,f,f"), result)

    return run((first + stop - 1).astype(F32) * 0.5, (stop - first + 1).astype(F32) * 0.5)


def row_dots(*pairs: tuple[jax.Array, jax.Array]) -> jax.Array:
    """The sum of each row of the pairs' products. Mosaic would not fuse the multiplications."""
    if interpreting():
        return sum(jnp.sum(x * y, axis=1) for x, y in pairs)  # type: ignore[return-value]
    result = plgpu.ShapeDtypeStruct((TILE,), F32, layout=MMA.per_row)

    @plgpu.inline_mgpu(arg_types=[(MMA.layout,) * 2] * len(pairs), return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        sums = [mgpu.c(0, ir.F32Type.get())] * 4
        for pair in arrays:
            for i, (x, y) in enumerate(zip(*map(elements_of, pair), strict=True)):
                sums[i % 4] = math.fma(x, y, sums[i % 4])
        rows = [arith.addf(*sums[:2]), arith.addf(*sums[2:])]
        for distance in (1, 2):
            rows = [arith.addf(x, mgpu.utils.shfl_bfly(x, distance)) for x in rows]
        return from_elements(rows, result)

    return run(*pairs)


def put_column_sums(sums_smem: Ref, x: jax.Array) -> None:
    """Each warp sets its row of float32 [4, 64], to the sums over its own 16 rows."""
    if interpreting():
        sums_smem[...] = x.reshape(4, -1, TILE).sum(axis=1)
        return
    # Eight lanes hold the same 16 columns. At each step a lane gives half of its sums away.
    ptx = ".reg .b32 t, y, z, x<16>; .reg .pred p; mov.b32 t, %tid.x;"
    ptx += "".join(f"add.f32 x{i}, ${2 * i - i % 2}, ${2 * i - i % 2 + 2};" for i in range(16))
    for half in (8, 4, 2):
        ptx += f"and.b32 y, t, {2 * half}; setp.ne.u32 p, y, 0;"
        for i in range(half):
            ptx += f"""selp.b32 y, x{i}, x{i + half}, p; selp.b32 z, x{i + half}, x{i}, p;
                shfl.sync.bfly.b32 y, y, {2 * half}, 31, -1; add.f32 x{i}, y, z;"""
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
