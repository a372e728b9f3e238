"""Tiles of 64 x 64, in shared memory and in the registers of the tensor cores' layout."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Layout, Ref
from pallas_kernels.mosaic.intrinsics import SCALAR, run_ptx, vector_ptx
from pallas_kernels.mosaic.layouts import BF16, F32, FOURS, MMA, Tile, swizzle_transforms, swizzled
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.registers import (
    elements_of,
    from_elements,
    from_words,
    relabel,
    words_of,
)
from pallas_kernels.mosaic.target import has, interpreting

TILE = 64
SQUARE = TILE, TILE
TILE_TYPE = plgpu.RefType(swizzle_transforms(BF16))
#: For thread `t`, the offset of the 16 bytes that it names in a tile's first block of 16 x 16.
BLOCK_PLACE = """.reg .b32 t, x, own; mov.b32 t, %tid.x; and.b32 x, t, 15; and.b32 own, t, 16;
    mad.lo.s32 own, x, 128, own; and.b32 x, t, 7; shl.b32 x, x, 4; xor.b32 own, own, x;"""


def type_of(tile: Ref) -> Any:
    """`TILE_TYPE`, for a tile that may have only 16 or 32 columns."""
    return plgpu.RefType(swizzle_transforms(BF16, 2 * tile.shape[-1]))


def tiles(*counts: int, dtype: DTypeLike) -> Any:
    """Shared memory for a stack of 16-bit tiles."""
    return swizzled((*counts, *SQUARE), dtype)


def get(tile: Ref, dtype: DTypeLike, rows: int = TILE) -> jax.Array:
    """A tile's bits as `dtype`, in the tensor cores' layout.

    Each warp reads only its own 16 rows, or else the first `rows`, a power of two, which repeat.
    """
    if interpreting():
        whole = tile[...] if rows == TILE else jnp.tile(tile[...][:rows], (TILE // rows, 1))
        return lax.bitcast_convert_type(whole, dtype)
    result = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype(dtype), layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=(TILE_TYPE,), return_type=result)
    def run(_: Any, memref: ir.Value) -> Any:
        operands, constraints = [mgpu.utils.memref_ptr(memref)], "=r," * 16 + "r,~{memory}"
        return from_words(run_ptx(_matrix_ptx("ld", rows), operands, constraints), result)

    return run(tile)


def get_transposed(tile: Ref, dtype: DTypeLike) -> jax.Array:
    """Each warp reads 16 columns, so it needs the rows of all four."""
    if interpreting():
        return lax.bitcast_convert_type(tile[...].T, dtype)
    result = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype(dtype), layout=MMA.layout)
    ptx = f"{BLOCK_PLACE} and.b32 x, t, 96; xor.b32 own, own, x; add.s32 own, own, $16;"
    for i in range(4):
        words = vector_ptx(4 * i + j for j in (0, 2, 1, 3))
        ptx += f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {words}, [own + {2048 * i}];"

    @plgpu.inline_mgpu(arg_types=(TILE_TYPE,), return_type=result)
    def run(_: Any, memref: ir.Value) -> Any:
        operands, constraints = [mgpu.utils.memref_ptr(memref)], "=r," * 16 + "r,~{memory}"
        return from_words(run_ptx(f"{{ {ptx} }}", operands, constraints), result)

    return run(tile)


def put(tile: Ref, value: jax.Array) -> None:
    """The reverse of `get`. float32 is rounded to the tile's dtype, and the rest keeps its bits."""
    value = narrow(value, tile.dtype) if value.dtype == F32 else value
    if interpreting():
        tile[...] = lax.bitcast_convert_type(value, tile.dtype)
        return
    ptx = _matrix_ptx("st") if has("wgmma") else _store_words_ptx()

    @plgpu.inline_mgpu(arg_types=(TILE_TYPE, MMA.layout))
    def run(_: Any, memref: ir.Value, array: Any) -> None:
        run_ptx(ptx, [*words_of(array), mgpu.utils.memref_ptr(memref)], "r," * 17 + "~{memory}")

    run(tile, value)


def trade_pairs(x: jax.Array, source: Tile, target: Tile) -> jax.Array:
    """Takes a float32 tile from `MMA` to `FOURS`, or back. It then moves in half the accesses."""
    if interpreting():
        return x
    ptx = """{
        .reg .b32 t, a, b; .reg .pred odd; mov.b32 t, %laneid; and.b32 t, t, 1;
        setp.ne.u32 odd, t, 0; selp.b32 a, $4, $6, odd; selp.b32 b, $5, $7, odd;
        shfl.sync.bfly.b32 a, a, 1, 31, -1; shfl.sync.bfly.b32 b, b, 1, 31, -1;
        selp.b32 $0, a, $4, odd; selp.b32 $1, b, $5, odd;
        selp.b32 $2, $6, a, odd; selp.b32 $3, $7, b, odd;
    }"""
    result = plgpu.ShapeDtypeStruct(SQUARE, F32, layout=FOURS.layout)

    @plgpu.inline_mgpu(arg_types=(FOURS.layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        own, constraints = elements_of(array), "=f,=f,=f,=f,f,f,f,f"
        fours = (run_ptx(ptx, own[i : i + 4], constraints) for i in range(0, len(own), 4))
        return from_elements([*itertools.chain(*fours)], result)

    return relabel(run(relabel(x, source.layout, FOURS.layout)), FOURS.layout, target.layout)


def scaled(x: jax.Array, weight: jax.Array, plus_one: bool) -> jax.Array:
    """`x * weight` or `x * (1 + weight)` for bfloat16 tiles, with one rounding and no unpacking."""
    if interpreting():
        return (x.astype(F32) * (weight.astype(F32) + plus_one)).astype(BF16)
    ptx = "fma.rn.bf16x2 $0, $1, $2, $1;" if plus_one else "mul.rn.bf16x2 $0, $1, $2;"
    result = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype(BF16), layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * 2, return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        pairs = zip(*map(words_of, arrays), strict=True)
        return from_words([next(run_ptx(ptx, pair, "=r,r,r")) for pair in pairs], result)

    return run(x, weight)


def peak(*values: jax.Array, layout: Layout = MMA.layout) -> jax.Array:
    """The largest magnitude in float32 arrays, NaN aside.

    On the GPU each warp gets that of its own rows, so it may decide only what a warp does alone.
    """
    if interpreting():
        return jnp.nanmax(jnp.abs(jnp.stack(values)), initial=0.0)
    result = plgpu.ShapeDtypeStruct((), F32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=[layout] * len(values), return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        own = [x for array in arrays for x in elements_of(array)]
        ptx = ".reg .b32 t, x<4>;" + "".join(f"mov.b32 x{i}, 0;" for i in range(4))
        for i in range(len(own)):
            ptx += f"abs.f32 t, ${i + 1}; max.f32 x{i % 4}, x{i % 4}, t;"
        ptx += "max.f32 x0, x0, x1; max.f32 x2, x2, x3; max.f32 x0, x0, x2;"
        ptx += "redux.sync.max.u32 $0, x0, -1;"
        [top] = run_ptx(f"{{ {ptx} }}", own, "=f" + ",f" * len(own))
        return mgpu.FragmentedArray.splat(top, ())

    return run(*values)


def _matrix_ptx(way: str, rows: int = TILE) -> str:
    """Between the registers $0 to $15 and the tile $16, 16 of a warp's columns at a time.

    Each lane names 16 bytes. Mosaic's own code would keep every such address in a register.
    """
    ptx = ".reg .b32 t, x, row, piece, first; mov.b32 t, %tid.x; bfe.u32 x, t, 5, 2;"
    ptx += "bfe.u32 piece, t, 4, 1; and.b32 row, t, 15; mad.lo.s32 row, x, 16, row;"
    if rows < TILE:
        ptx += f"and.b32 row, row, {rows - 1}; mov.b32 t, row;"
    ptx += """and.b32 x, t, 7; xor.b32 piece, piece, x;
        mad.lo.s32 x, row, 8, piece; shl.b32 first, x, 4;"""
    if way == "st":  # It cannot add a base itself. The shuffle keeps the sums from being reused.
        ptx += "add.s32 x, first, $16; shfl.sync.bfly.b32 first, x, 0, 31, -1;"
    for i in range(4):
        ptx += f"xor.b32 x, first, {32 * i};"
        ptx += "add.s32 x, x, $16;" if way == "ld" else ""
        words = vector_ptx(range(4 * i, 4 * i + 4))
        ends = f"{words}, [x]" if way == "ld" else f"[x], {words}"
        ptx += f"{way}matrix.sync.aligned.m8n8.x4.shared.b16 {ends};"
    return f"{{ {ptx} }}"


def _store_words_ptx() -> str:
    """`_matrix_ptx`'s store, for a GPU without `stmatrix`. Register 2 c + h is an 8 x 8 block."""
    ptx = """.reg .b32 t, x, row, warp, first; mov.b32 t, %tid.x;
        bfe.u32 row, t, 2, 3; bfe.u32 warp, t, 5, 2; and.b32 t, t, 3;
        mad.lo.s32 first, t, 4, $16; mad.lo.s32 first, row, 144, first;"""
    ptx += "mad.lo.s32 first, warp, 2048, first;"
    ptx += "shfl.sync.bfly.b32 first, first, 0, 31, -1;"  # It keeps the sums from being reused.
    for i in range(16):
        piece, rows = divmod(i, 2)
        ptx += f"xor.b32 x, first, {16 * piece}; st.shared.b32 [x + {1024 * rows}], ${i};"
    return f"{{ {ptx} bar.warp.sync -1; }}"
