"""N = (I + B beta)^-1 B for a chunk's strictly lower B, to twice float16's precision.

Then I - N beta undoes the tokens' effect on one another, and I - N^T beta its transpose, with no
division by beta. Given N for the diagonal blocks of some size, the block that joins two of them is
that block of (I - N beta) B (I - beta N). That is in float16, and Newton's method then squares its
error. Where keys repeat, the terms of a product with N cancel, and one term would not do.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backward.chunk import BETA, Memory, at_level, halves_by_row, repeat, tokens
from pallas_kernels.mosaic.intrinsics import commit_smem, sync
from pallas_kernels.mosaic.layouts import F32, MMA, full
from pallas_kernels.mosaic.patterns import columns_between, peak_of_halves
from pallas_kernels.mosaic.products.square_products import begin, multiply
from pallas_kernels.mosaic.products.tensor_cores import narrow, split
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.tiles import SQUARE, put
from pallas_kernels.mosaic.windows import publish
from pallas_kernels.prefill.problem import F16

#: A larger one takes a second step of Newton's method. Only a repeated key has that.
MOST_RESIDUAL = 2.0**-10


def solve(memory: Memory, pairs: jax.Array, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two terms of -N. B is what `pairs` has below its diagonal."""
    (first, second), token = memory.work, tokens()

    def factors() -> tuple[jax.Array, jax.Array]:
        return columns_between(token, token + 1), narrow(memory.by_column(BETA), F16)

    identity, by_column = factors()

    def join(level: jax.Array, negative: jax.Array) -> jax.Array:
        put(second, identity + negative * halves_by_row(beta))
        commit_smem()
        left = begin((identity + negative * by_column, first))
        mask = at_level(2 << level)
        joins = narrow(multiply((narrow(finish([left])[0], F16), second)), F16)
        sync()
        return negative + joins * mask

    def refine(carry: Any) -> Any:
        count, head, tail = carry
        put(first, head := head + tail)
        commit_smem()
        lower, strengths = columns_between(0, token), memory.by_column(BETA)
        terms = [(x * lower, first) for x in reversed(split(pairs * strengths, 2, F16))]
        residual = narrow(-multiply(*terms, start=pairs + head.astype(F32)), F16) * lower
        put(second, residual)
        publish()
        identity, by_column = factors()  # Anew, which spares registers.
        [worst] = memory.largest(peak_of_halves(residual * by_column))
        tail = narrow(multiply((identity + head * by_column, second)), F16)
        sync()
        return jnp.where(worst > MOST_RESIDUAL, count - 1, 0), head, tail

    sync()
    put(first, negative := narrow(-pairs, F16) * columns_between(0, token))
    guess = repeat(5, join, negative * at_level(1))
    start = jnp.int32(2), guess, full(SQUARE, 0, MMA.layout, F16)
    _, head, tail = lax.while_loop(lambda carry: carry[0] > 0, refine, start)
    return head, tail
