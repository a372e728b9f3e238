"""Tiles of 64 x 64, in shared memory and in the registers of the tensor cores' layout."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import SCALAR, ptx_function, run_ptx
from pallas_kernels.mosaic.layouts import BF16, F32, I32, MMA, iota, swizzle_transforms, swizzled
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.registers import with_registers
from pallas_kernels.mosaic.target import has, interpreting

TILE = 64
SQUARE = TILE, TILE
TILE_TYPE = plgpu.RefType(swizzle_transforms(BF16))


def tiles(*counts: int, dtype: DTypeLike) -> Any:
    """Shared memory for a stack of 16-bit tiles."""
    return swizzled((*counts, *SQUARE), dtype)


def get(tile: Ref, dtype: DTypeLike, transposed: bool = False, rows: int = TILE) -> jax.Array:
    """A tile's bits as `dtype`, in the tensor cores' layout.

    Unless it is `transposed`, each warp reads only its own 16 rows. It may then also read just the
    first `rows`, a power of two, which repeat.
    """
    if interpreting():
        whole = tile[...] if rows == TILE else jnp.tile(tile[...][:rows], (TILE // rows, 1))
        return lax.bitcast_convert_type(whole.T if transposed else whole, dtype)
    result = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype(dtype), layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=(TILE_TYPE,), return_type=result)
    def run(_: Any, memref: ir.Value) -> Any:
        element, ptx = mgpu.utils.dtype_to_ir_type(dtype), _matrix_ptx("ld", transposed, rows)
        words = run_ptx(ptx, [mgpu.utils.memref_ptr(memref)], "=r," * 16 + "r,~{memory}")
        like = mgpu.FragmentedArray.splat(mgpu.c(0, element), SQUARE, MMA.layout.to_mgpu())
        return with_words(like, words)

    return run(tile)


def put(tile: Ref, value: jax.Array, transposed: bool = False) -> None:
    """The reverse of `get`. float32 is rounded to the tile's dtype, and the rest keeps its bits."""
    value = narrow(value, tile.dtype) if value.dtype == F32 else value
    if interpreting():
        tile[...] = lax.bitcast_convert_type(value.T if transposed else value, tile.dtype)
        return
    ptx = _matrix_ptx("st", transposed) if has("wgmma") else _store_words_ptx(transposed)

    @plgpu.inline_mgpu(arg_types=(TILE_TYPE, MMA.layout))
    def run(_: Any, memref: ir.Value, array: Any) -> None:
        run_ptx(ptx, [*words_of(array), mgpu.utils.memref_ptr(memref)], "r," * 17 + "~{memory}")

    run(tile, value)


def scaled(x: jax.Array, weight: jax.Array, plus_one: bool) -> jax.Array:
    """`x * weight` or `x * (1 + weight)` for bfloat16 tiles, with one rounding and no unpacking."""
    if interpreting():
        return (x.astype(F32) * (weight.astype(F32) + plus_one)).astype(BF16)
    ptx = "fma.rn.bf16x2 $0, $1, $2, $1;" if plus_one else "mul.rn.bf16x2 $0, $1, $2;"
    result = plgpu.ShapeDtypeStruct(SQUARE, jnp.dtype(BF16), layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * 2, return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        pairs = zip(*map(words_of, arrays), strict=True)
        return with_words(arrays[0], [next(run_ptx(ptx, pair, "=r,r,r")) for pair in pairs])

    return run(x, weight)


def words_of(array: Any) -> list[ir.Value]:
    """For inline code: the registers of a 16-bit tile."""
    return [mgpu.utils.bitcast(x, ir.IntegerType.get_signless(32)) for x in array.registers.flat]


def with_words(like: Any, words: Iterable[ir.Value]) -> Any:
    """The reverse, for a tile of the type of `like`."""
    pair = like.registers.flat[0].type
    return with_registers(like, [mgpu.utils.bitcast(x, pair) for x in words], None)


def peak(*values: jax.Array) -> jax.Array:
    """The largest magnitude in float32 or float16 tiles, NaN aside.

    On the GPU each warp gets that of its own rows, so it may decide only what a warp does alone.
    """
    if interpreting():
        return jnp.nanmax(jnp.abs(jnp.stack(values)), initial=0.0).astype(F32)
    result = plgpu.ShapeDtypeStruct((), F32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=[MMA.layout] * len(values), return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        pairs = [pair for array in arrays for pair in array.registers.flat]
        if values[0].dtype == F32:
            kind, own = "f32", [vector.extract(pair, [], [i]) for pair in pairs for i in (0, 1)]
        else:
            kind, own = "f16x2", [word for array in arrays for word in words_of(array)]
        ptx = ".reg .b32 t, x<4>; .reg .b16 low, high;"
        ptx += "".join(f"mov.b32 x{i}, 0;" for i in range(4))
        for i in range(len(own)):
            ptx += f"abs.{kind} t, ${i + 1}; max.{kind} x{i % 4}, x{i % 4}, t;"
        ptx += f"max.{kind} x0, x0, x1; max.{kind} x2, x2, x3; max.{kind} x0, x0, x2;"
        if kind != "f32":
            ptx += "mov.b32 {low, high}, x0; max.f16 low, low, high; cvt.f32.f16 x0, low;"
        ptx += "redux.sync.max.u32 $0, x0, -1;"
        top = llvm.inline_asm(
            ir.F32Type.get(), own, f"{{ {ptx} }}", "=r" + ",r" * len(own), has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(top, ())

    return run(*values)


def row_numbers() -> jax.Array:
    """Each row's number in the tensor cores' layout, worked out afresh like `above_diagonal`."""
    if interpreting():
        return iota(TILE, MMA.per_row)
    zero = "{ .reg .b32 t; mov.b32 t, %laneid; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    return iota(TILE, MMA.per_row) + ptx_function(zero, "=r")()


def above_diagonal() -> jax.Array:
    """Each element's column minus its row, in the tensor cores' layout.

    Every call works it out afresh. The compiler would otherwise keep each mask that is made from
    it in registers, from its first use to its last.
    """
    row, column = MMA.indices(SQUARE)
    if interpreting():
        return column - row
    result = plgpu.ShapeDtypeStruct(SQUARE, I32, layout=MMA.layout)

    @plgpu.inline_mgpu(arg_types=(MMA.layout,), return_type=result)
    def run(_: Any, like: Any) -> Any:
        ptx = """{
            .reg .b32 t, x; mov.b32 t, %tid.x; and.b32 x, t, 3; shl.b32 $0, x, 1;
            bfe.u32 x, t, 2, 3; sub.s32 $0, $0, x; bfe.u32 x, t, 5, 2; mad.lo.s32 x, x, -16, $0;
            shfl.sync.bfly.b32 $0, x, 0, 31, -1;
        }"""
        i32, pair = like.mlir_dtype, like.registers.flat[0].type
        [first] = run_ptx(ptx, [], "=r")

        def at(offset: int) -> ir.Value:
            return llvm.add(first, mgpu.c(offset, i32), llvm.IntegerOverflowFlags.nsw)

        # Register 2 c + h has two of the columns from 8 c on, in half h of its warp's rows.
        offsets = [8 * (c - h) for c in range(8) for h in range(2)]
        pairs = [vector.from_elements(pair, [at(x), at(x + 1)]) for x in offsets]
        return with_registers(like, pairs, True)

    return run(row)


def _matrix_ptx(way: str, transposed: bool, rows: int = TILE) -> str:
    """Between the registers $0 to $15 and the tile $16, 16 of a warp's columns at a time.

    Each lane names 16 bytes. Mosaic's own code would keep every such address in a register.
    """
    ptx = ".reg .b32 t, x, row, piece, first; mov.b32 t, %tid.x; bfe.u32 x, t, 5, 2;"
    if transposed:
        ptx += """bfe.u32 piece, t, 3, 1; mad.lo.s32 piece, x, 2, piece;
            and.b32 row, t, 7; bfe.u32 x, t, 4, 1; mad.lo.s32 row, x, 8, row;"""
    else:
        ptx += "bfe.u32 piece, t, 4, 1; and.b32 row, t, 15; mad.lo.s32 row, x, 16, row;"
    if rows < TILE:
        ptx += f"and.b32 row, row, {rows - 1}; mov.b32 t, row;"
    ptx += """and.b32 x, t, 7; xor.b32 piece, piece, x;
        mad.lo.s32 x, row, 8, piece; shl.b32 first, x, 4;"""
    if way == "st":  # It cannot add a base itself. The shuffle keeps the sums from being reused.
        ptx += "add.s32 x, first, $16; shfl.sync.bfly.b32 first, x, 0, 31, -1;"
    for i in range(4):
        ptx += f"add.s32 x, first, {2048 * i};" if transposed else f"xor.b32 x, first, {32 * i};"
        ptx += "add.s32 x, x, $16;" if way == "ld" else ""
        words = f"{{{', '.join(f'${4 * i + j}' for j in range(4))}}}"
        ends = f"{words}, [x]" if way == "ld" else f"[x], {words}"
        ptx += f"{way}matrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {ends};"
    return f"{{ {ptx} }}"


def _store_words_ptx(transposed: bool) -> str:
    """`_matrix_ptx`'s store, for a GPU without `stmatrix`. Register 2 c + h is an 8 x 8 block."""
    ptx = """.reg .b32 t, x, row, warp, first, word; mov.b32 t, %tid.x;
        bfe.u32 row, t, 2, 3; bfe.u32 warp, t, 5, 2; and.b32 t, t, 3;
        mad.lo.s32 first, t, 4, $16; mad.lo.s32 first, row, 144, first;"""
    if transposed:
        ptx += "shl.b32 x, warp, 5; xor.b32 first, first, x;"
    else:
        ptx += "mad.lo.s32 first, warp, 2048, first;"
    ptx += "shfl.sync.bfly.b32 first, first, 0, 31, -1;"  # It keeps the sums from being reused.
    for i in range(16):
        piece, rows = divmod(i, 2)[:: -1 if transposed else 1]
        move = "movmatrix.sync.aligned.m8n8.trans.b16" if transposed else "mov.b32"
        ptx += f"""{move} word, ${i}; xor.b32 x, first, {16 * piece};
            st.shared.b32 [x + {1024 * rows}], word;"""
    return f"{{ {ptx} bar.warp.sync -1; }}"
