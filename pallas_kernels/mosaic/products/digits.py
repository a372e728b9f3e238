"""Exact products of int8 matrices with 16-bit integers, which come as two digits of base 256."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import with_registers
from pallas_kernels.mosaic.layouts import I8, I32, MMA, Tile, full, load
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


def digit_product(left_smem: Ref, digits_smem: Ref, count: int, column: int) -> jax.Array:
    """`left @ right.T` in int32, for `count` rows of `right` and its columns from `column` on.

    The digits are [row, 2, columns], the high one first. They are multiplied as neighbouring rows,
    so that four numbers fill a tensor-core instruction, and a thread gets both halves of a result.
    """
    rows, columns = left_smem.shape[0], pl.ds(column, left_smem.shape[1])
    if interpreting():
        high, low = (digits_smem[:count, i, columns].astype(I32) for i in range(2))
        return jnp.dot(left_smem[...].astype(I32), (high * 256 + low).T)
    right = digits_smem.reshape(-1, digits_smem.shape[2]).at[: 2 * count, columns]
    halves = plgpu.mma(
        full((rows, 2 * count), 0, MMA.layout, I32),
        load(left_smem, plgpu.Layout.MMA_LHS(I8), I8),
        load(right.T, plgpu.Layout.MMA_RHS(I8), I8),
    )
    half = plgpu.ShapeDtypeStruct((rows, count), I32, layout=JOINED.layout)

    @plgpu.inline_mgpu(arg_types=(MMA.layout,), return_type=[half] * 2)
    def part(_: Any, array: Any) -> list[Any]:
        zero = mgpu.c(0, array.mlir_dtype)
        like = mgpu.FragmentedArray.splat(zero, half.shape, JOINED.layout.to_mgpu(), is_signed=True)
        single = like.registers.flat[0].type
        digits = ([vector.extract(x, [], [i]) for x in array.registers.flat] for i in range(2))
        return [
            with_registers(like, [vector.broadcast(single, x) for x in xs], True) for xs in digits
        ]

    high, low = part(halves)
    return high * 256 + low
