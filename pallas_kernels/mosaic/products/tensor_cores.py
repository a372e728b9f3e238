"""Matrix products on the tensor cores, and float32 accuracy from their bfloat16 inputs.

A float32 number is exactly the sum of three bfloat16 numbers, and the tensor cores multiply
those exactly and add in float32.
"""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import BF16, F32, I32, MMA, full, load
from pallas_kernels.mosaic.target import has, interpreting

Operand = jax.Array | Ref
Pair = tuple[Operand, Operand]


def exact_terms(dtype: DTypeLike) -> int:
    """How many bfloat16 terms hold any value of `dtype`."""
    return {"bfloat16": 1, "float16": 2, "float32": 3}[jnp.dtype(dtype).name]


def narrow(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`astype`, two elements at a time. After a select, the compiler would use a slower unit."""
    return lax.optimization_barrier(x).astype(dtype)


def split(x: jax.Array, terms: int, dtype: DTypeLike = BF16) -> list[jax.Array]:
    """16-bit arrays, largest first, whose sum is `x` to the precision of them all."""
    parts, kept = [], -1 << (23 - jnp.finfo(dtype).nmant)
    for _ in range(terms - 1):
        # Masking, where rounding and widening again would take the GPU's slow conversions.
        top = lax.bitcast_convert_type(lax.bitcast_convert_type(x, I32) & kept, F32)
        parts.append(top.astype(dtype))
        x -= top
    return [*parts, x.astype(dtype)]


def nearest(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Float32 with the precision of `dtype`, but not its range."""
    dropped = 23 - jnp.finfo(dtype).nmant
    bits = (lax.bitcast_convert_type(x, I32) + (1 << (dropped - 1))) & (-1 << dropped)
    return lax.bitcast_convert_type(bits, F32)


def rounded_terms(x: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
    """Like a `split` in two, but a bit more exact: the first term is the nearest to `x`."""
    top = nearest(x, dtype)
    return [top.astype(dtype), (x - top).astype(dtype)]


def power_of_two(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest one that a positive `x` reaches, and its inverse. Scaling by them is exact."""
    bits = lax.bitcast_convert_type(x, I32) & 0x7F800000
    return lax.bitcast_convert_type(bits, F32), lax.bitcast_convert_type(0x7F000000 - bits, F32)


def fitting(top: jax.Array, level: float) -> tuple[jax.Array, jax.Array]:
    """A scale and its inverse, which takes a peak of `top` to between `level` and twice that."""
    return power_of_two(top * (1 / level) + 2.0**-100)


def significant_pairs(left: Sequence[Operand], right: Sequence[Operand]) -> list[Pair]:
    """The products of two splits that reach the precision of the longer one.

    Smallest first, because the tensor cores truncate the running sum.
    """
    orders = reversed(range(max(len(left), len(right))))
    return [
        (x, right[order - i])
        for order in orders
        for i, x in enumerate(left)
        if 0 <= order - i < len(right)
    ]


def matmul(pairs: Iterable[Pair], start: jax.Array | None = None) -> jax.Array:
    """`start` plus each `left @ right`. All are in shared memory."""
    pairs = list(pairs)
    if start is None:
        start = full((pairs[0][0].shape[0], pairs[0][1].shape[1]), 0, MMA.layout)
    if interpreting():
        return sum((jnp.dot(x[...], y[...], preferred_element_type=F32) for x, y in pairs), start)
    if not has("wgmma"):
        return functools.reduce(_add_by_warps, pairs, start)

    def accumulate(total: Ref) -> None:
        for left, right in pairs:
            plgpu.wgmma(total, left, right)

    return pl.run_state(accumulate)(plgpu.ACC.init(start))


def _add_by_warps(total: jax.Array, pair: Pair) -> jax.Array:
    """Each warp loads its own rows of the left operand, and all of the right one."""
    left, right = pair
    left = load(left, plgpu.Layout.MMA_LHS(BF16), BF16)
    return plgpu.mma(total, left, load(right, plgpu.Layout.MMA_RHS(BF16), BF16))
