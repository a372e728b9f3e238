"""Says whether rounding may have cost a head of a document its gate's gradient, under GDN.

The gradient of a chunk's first token is found twice: by that chunk, and by the one before it, from
states that were rounded apart. Their difference is a sample of the error. A short document has few
samples, so one key that repeats is reason enough too.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import agree, gather
from pallas_kernels.mosaic.layouts import F32, I32, WARP, full, iota
from pallas_kernels.mosaic.warps import uniform, warp_sum
from pallas_kernels.prefill.problem import Span
from pallas_kernels.spec import CHUNK

#: What a chunk reports of dg: its first token's, the next chunk's first, and the sum of squares.
FIRST, NEXT, SQUARES = KINDS = range(3)
#: Of the norm. The samples can miss two thirds of an error, and random keys give under 0.002.
MOST_ERROR = 0.003
#: Keys count as the same if their squared cosine is above this.
REPEATED = 0.99


def is_in_doubt(span: Span, audits: Ref) -> jax.Array:
    doubts = _repeats_its_key(span) | _is_off(span, audits)
    return agree(uniform(doubts.astype(I32))) > 0


def _is_off(span: Span, audits: Ref) -> jax.Array:
    def add(i: jax.Array, excess: jax.Array) -> jax.Array:
        def read(kind: int, token: jax.Array, inside: jax.Array) -> jax.Array:
            return gather(audits, [span.first + token, span.head, kind], inside, LANES)

        first = (i * WARP + iota(WARP)) * CHUNK
        goes_on = first + CHUNK < span.length
        error = read(NEXT, first, goes_on) - read(FIRST, first + CHUNK, goes_on)
        squares = read(SQUARES, first, first < span.length)
        return excess + (CHUNK * error * error - MOST_ERROR**2 * squares)

    rounds = lax.div(span.length + WARP * CHUNK - 1, WARP * CHUNK)
    return warp_sum(lax.fori_loop(0, rounds, add, full((WARP,), 0))) > 0


def _repeats_its_key(span: Span) -> jax.Array:
    """As far as its first, its middle and its last token show."""
    lane, keys = iota(WARP), span.k
    has_several = (lane >= 0) & (span.length > 1)

    def key(t: jax.Array | int) -> list[jax.Array]:
        places = ([keys.row + t, keys.column + i + lane] for i in range(0, keys.columns, WARP))
        return [gather(keys.matrix, x, has_several, LANES) for x in places]

    def dot(x: list[jax.Array], y: list[jax.Array]) -> jax.Array:
        first, *rest = (a.astype(F32) * b.astype(F32) for a, b in zip(x, y, strict=True))
        return warp_sum(sum(rest, first))

    first, *others = (key(t) for t in (0, span.length >> 1, span.length - 1))
    limit = REPEATED * dot(first, first)
    return jnp.logical_and(*(lax.square(dot(first, x)) > limit * dot(x, x) for x in others))
