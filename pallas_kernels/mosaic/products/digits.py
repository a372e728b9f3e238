"""What the integer tensor cores do with int8 codes: multiply them, and unpack them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import run_ptx
from pallas_kernels.mosaic.layouts import EIGHTS, F32, I8, I32, MMA, Tile, full, load
from pallas_kernels.mosaic.registers import elements_of, from_elements
from pallas_kernels.mosaic.target import interpreting

#: The tensor cores' layout, with one column in place of each thread's two.
JOINED = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))),
        warp_dims=(-7,),
        lane_dims=(-3, -2),
        vector_dim=-1,
    )
)
#: A small integer that is added to the bits of this float32 is added to its value.
MAGIC = 1.5 * 2**23
#: A right operand whose columns 2 t and 2 t + 1 pick the first two bytes of a quad's thread t.
_ONES = """{ .reg .b32 t, x, y; .reg .pred p; mov.b32 t, %tid.x; and.b32 x, t, 3;
    bfe.u32 y, t, 3, 2; setp.eq.u32 p, x, y; and.b32 x, t, 4; shl.b32 x, x, 1;
    selp.b32 y, 1, 0, p; shl.b32 $0, y, x; }"""
#: From two words and `_ONES`, each of their eight bytes plus `MAGIC`.
_DEAL = """{ .reg .b32 m, up, x<8>; mov.b32 m, 0x4B400000; shl.b32 up, $10, 16;
    mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {x0, x1, x4, x5}, {$8, $9}, {$10}, {m, m, m, m};
    mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {x2, x3, x6, x7}, {$8, $9}, {up}, {m, m, m, m};
    mov.b32 $0, x0; mov.b32 $1, x1; mov.b32 $2, x2; mov.b32 $3, x3;
    mov.b32 $4, x4; mov.b32 $5, x5; mov.b32 $6, x6; mov.b32 $7, x7; }"""


def digit_product(codes_smem: Ref, digits_smem: Ref, count: int, column: int) -> jax.Array:
    """`codes @ right.T` in int32, for `count` rows of `right` and its columns from `column` on.

    `right` has 16-bit integers, as digits of base 256: [row, 2, column], the high one first. They
    are multiplied as neighbouring rows, so that four numbers fill a tensor-core instruction, and a
    thread gets both halves of a result.
    """
    rows, columns = codes_smem.shape[0], pl.ds(column, codes_smem.shape[1])
    if interpreting():
        high, low = (digits_smem[:count, i, columns].astype(I32) for i in range(2))
        return jnp.dot(codes_smem[...].astype(I32), (high * 256 + low).T)
    right = digits_smem.reshape(-1, digits_smem.shape[2]).at[: 2 * count, columns]
    halves = plgpu.mma(
        full((rows, 2 * count), 0, MMA.layout, I32),
        load(codes_smem, plgpu.Layout.MMA_LHS(I8), I8),
        load(right.T, plgpu.Layout.MMA_RHS(I8), I8),
    )
    half = plgpu.ShapeDtypeStruct((rows, count), I32, layout=JOINED.layout)

    @plgpu.inline_mgpu(arg_types=(MMA.layout,), return_type=[half] * 2)
    def part(_: Any, array: Any) -> list[Any]:
        return [from_elements(elements_of(array)[i::2], half) for i in range(2)]

    high, low = part(halves)
    return high * 256 + low


def scaled_codes(codes_smem: Ref, steps: jax.Array) -> jax.Array:
    """Codes in float32 and in `EIGHTS`, times a bfloat16 value for each row.

    Converting them would take a slow unit. Instead a product with ones and zeros adds each of a
    thread's bytes to `MAGIC`. Its two words of a row stand for the instruction's two rows.
    """
    steps = EIGHTS.rows(steps, codes_smem.shape)
    if interpreting():
        return codes_smem[...].astype(F32) * steps
    result = plgpu.ShapeDtypeStruct(steps.shape, F32, layout=EIGHTS.layout)

    @plgpu.inline_mgpu(arg_types=(EIGHTS.layout,) * 3, return_type=result)
    def run(_: Any, codes: Any, factors: Any, offsets: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        ones = llvm.inline_asm(i32, [], _ONES, "=r")
        sums: list[ir.Value] = []
        for row in codes.registers.reshape(-1, 2):
            words = (llvm.bitcast(i32, x) for x in row)
            sums += run_ptx(_DEAL, [*words, ones], "=f," * 8 + "r,r,r")
        scaled = map(llvm.intr_fma, sums, elements_of(factors), elements_of(offsets))
        return from_elements([*scaled], result)

    return run(load(codes_smem, EIGHTS.layout, I8), steps, steps * -MAGIC)
