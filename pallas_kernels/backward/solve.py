"""N = (I + B beta)^-1 B for a chunk's strictly lower B, to twice float16's precision.

Then I - N beta undoes the tokens' effect on one another, and I - N^T beta its transpose, with no
division by beta. Given N for the diagonal blocks of some size, the block that joins two of them is
that block of (I - N beta) B (I - beta N). That is in float16, and Newton's method then squares its
error. Where keys repeat, the terms of a product with N cancel, and one term would not do.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backward.chunk import BETA, Memory, at_level, by_row, indices, repeat
from pallas_kernels.mosaic.intrinsics import commit_smem, sync
from pallas_kernels.mosaic.layouts import F32, MMA, full
from pallas_kernels.mosaic.products.square_products import multiply
from pallas_kernels.mosaic.products.tensor_cores import narrow, split
from pallas_kernels.mosaic.tiles import SQUARE, get_transposed, peak, put
from pallas_kernels.mosaic.windows import publish
from pallas_kernels.prefill.problem import F16

#: A larger one takes a second step of Newton's method. Only a repeated key has that.
MOST_RESIDUAL = 2.0**-10


class Solution(NamedTuple):
    """The terms of -N and of its transpose, the smaller first."""

    lower: list[jax.Array]
    upper: list[jax.Array]


def solve(memory: Memory, pairs: jax.Array, beta: jax.Array) -> Solution:
    """It works in the spare tile, and in the first one of D."""
    first, second = memory.spare, memory.d.at[0]

    def inverse(negative: jax.Array, strengths: jax.Array) -> jax.Array:
        row, column = indices()
        return narrow(jnp.where(row == column, 1.0, negative * strengths), F16)

    def join(level: jax.Array, negative: jax.Array) -> jax.Array:
        put(second, inverse(negative, by_row(beta)))
        commit_smem()
        left = multiply((inverse(negative, memory.by_column(BETA)), first))
        joins = multiply((narrow(left, F16), second))
        sync()
        return jnp.where(at_level(2 << level), joins, negative)

    def refine(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, head, tail = carry
        put(first, head := head + tail)
        commit_smem()
        rounded, strengths = head.astype(F32), memory.by_column(BETA)
        terms = reversed(split(pairs * strengths, 2, F16))
        residual = -multiply(*((x, first) for x in terms), start=pairs + rounded)
        put(second, residual)
        publish()
        [worst] = memory.largest(peak(residual * strengths))
        tail = narrow(multiply((inverse(rounded, strengths), second)), F16)
        sync()
        return jnp.where(worst > MOST_RESIDUAL, count - 1, 0), head, tail

    sync()
    put(first, -pairs)
    guess = narrow(repeat(5, join, jnp.where(at_level(1), -pairs, 0.0)), F16)
    start = jnp.int32(2), guess, full(SQUARE, 0, MMA.layout, F16)
    _, head, tail = lax.while_loop(lambda carry: carry[0] > 0, refine, start)
    put(second, tail)
    sync()
    return Solution([tail, head], [get_transposed(x, F16) for x in (second, first)])
