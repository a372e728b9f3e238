"""Products `left @ right.T` of float32 accuracy, with both operands in registers.

The tensor cores read only the first 11 significant bits of a float32 operand (TF32). Those hold any
16-bit number, and two such terms hold a float32 one to about its last bit. The columns may meet in
any order, so a thread's own serve as they are.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.mosaic.compat import Layout, Ref, ref_type
from pallas_kernels.mosaic.intrinsics import run_ptx
from pallas_kernels.mosaic.layouts import EIGHTS, F32, I32, MMA, RIGHT_EIGHTS
from pallas_kernels.mosaic.products.tensor_cores import significant_pairs
from pallas_kernels.mosaic.registers import elements_of, from_elements
from pallas_kernels.mosaic.target import interpreting

Terms = Sequence[jax.Array]
#: The columns of the operands of `panel_product`.
PANEL = 32
_UNREAD_BITS = 13
_MMA = """mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
    {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"""


def terms(x: jax.Array, exact: DTypeLike) -> list[jax.Array]:
    """Those of float32 `x`, largest first. `exact` is a dtype that holds it."""
    if exact != F32:
        return [x]
    head = _as_read(x, rounding=1 << (_UNREAD_BITS - 1))
    return [head, x - head]


def panel_product(left: Terms, right: Terms) -> jax.Array:
    """From `EIGHTS` and `RIGHT_EIGHTS`, in the tensor cores' layout."""
    pairs = significant_pairs(left, right)
    if interpreting():
        return _plain(pairs)
    shape = len(left[0]), len(right[0])
    result = plgpu.ShapeDtypeStruct(shape, F32, layout=MMA.layout)

    @plgpu.inline_mgpu(
        arg_types=([(EIGHTS.layout, RIGHT_EIGHTS)] * len(pairs),), return_type=result
    )
    def run(_: Any, arrays: Any) -> Any:
        return from_elements(
            [x for *_, half in _multiply(arrays, PANEL // 4) for x in half], result
        )

    return run(pairs)


def quarters(width: int) -> Layout:
    """For `store_shares`: four lanes share a row, and each warp has a quarter of it."""
    size = math.gcd(8, width // 16)
    tiling = plgpu.Tiling(((8, 16 * size), (4 * size,), (size,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1)


def store_shares(first_smem: Ref, others_smem: Ref, left: Terms, right: Terms) -> None:
    """From `quarters`. Each warp stores its share of the sum: one matrix, and a stack of three."""
    pairs, width = significant_pairs(left, right), left[0].shape[1]
    if interpreting():
        first_smem[...] = share = _plain(pairs) / 4
        others_smem[...] = jnp.broadcast_to(share, others_smem.shape)
        return

    types = [ref_type(writes=True)] * 2, [(quarters(width),) * 2] * len(pairs)

    @plgpu.inline_mgpu(arg_types=types)
    def run(_: Any, memrefs: Any, arrays: Any) -> None:
        (warp, row, _), _ = ir.MemRefType(memrefs[1].type).get_strides_and_offset()
        place = f"""{{ .reg .b32 t, x, y; .reg .pred p; mov.b32 t, %tid.x;
            shr.u32 x, t, 5; setp.eq.u32 p, x, 3; mad.lo.s32 y, x, {4 * warp}, $2;
            selp.b32 y, $1, y, p; and.b32 x, t, 3; mad.lo.s32 y, x, 8, y;
            bfe.u32 x, t, 2, 3; mad.lo.s32 $0, x, {4 * row}, y; }}"""
        i32 = ir.IntegerType.get_signless(32)
        corner = llvm.inline_asm(i32, [*map(mgpu.utils.memref_ptr, memrefs)], place, "=r,r,r")
        for i, j, half in _multiply(arrays, width // 16):
            ptx = f"st.shared.v2.f32 [$0 + {32 * (i * row + j)}], {{$1, $2}};"
            run_ptx(ptx, [corner, *half], "r,f,f,~{memory}")

    run([first_smem, others_smem], pairs)


def _multiply(pairs: Any, columns: int) -> Iterator[tuple[int, int, list[ir.Value]]]:
    """For inline code, in which a thread has so many `columns` of one row in every eight.

    It gives the place of each 8 x 8 block of the warp's product, and the thread's two elements.
    """

    def rows(array: Any) -> list[tuple[ir.Value, ...]]:
        return [*zip(*[iter(elements_of(array))] * columns, strict=True)]

    operands = [(rows(x), rows(y)) for x, y in pairs]
    height, width = map(len, operands[0])
    for i, j in itertools.product(range(0, height, 2), range(width)):
        total = [mgpu.c(0, ir.F32Type.get())] * 4
        for (left, right), k in itertools.product(operands, range(0, columns, 2)):
            upper, lower = left[i], left[min(i + 1, height - 1)]
            words = upper[k], lower[k], upper[k + 1], lower[k + 1], *right[j][k : k + 2]
            bits = [mgpu.utils.bitcast(x, ir.IntegerType.get_signless(32)) for x in words]
            total = [*run_ptx(_MMA, [*bits, *total], "=f," * 4 + "r," * 6 + "f,f,f,f")]
        for half in range(min(2, height - i)):
            yield i + half, j, total[2 * half : 2 * half + 2]


def _as_read(x: jax.Array, rounding: int = 0) -> jax.Array:
    bits = lax.bitcast_convert_type(x, I32) + rounding
    return lax.bitcast_convert_type(bits & (-1 << _UNREAD_BITS), F32)


def _plain(pairs: Sequence[Any]) -> jax.Array:
    first, *rest = (jnp.dot(_as_read(x), _as_read(y).T) for x, y in pairs)
    return sum(rest, first)
