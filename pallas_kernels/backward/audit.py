"""Says whether rounding may have cost a head of a document its gate's gradient, under GDN.

The gradient of a chunk's first token is found twice: by that chunk, and by the one before it, from
states that were rounded apart. Their difference is a sample of the error. A short document has few
samples, so keys that go round in a cycle are reason enough too.

One head in doubt holds up a whole call, so ordinary text must hardly ever raise one.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backward.gdn import FIRST, NEXT, SQUARES, log_decay
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import agree, gather
from pallas_kernels.mosaic.layouts import F32, I32, WARP, full, iota
from pallas_kernels.mosaic.warps import uniform, warp_cumsum, warp_sum
from pallas_kernels.prefill.problem import Span
from pallas_kernels.spec import CHUNK

#: Of the norm. Where keys come again, the samples can miss two thirds of an error.
MOST_ERROR, MOST_ERROR_IF_KEYS_RECUR = 0.008, 0.003
#: A stronger log decay leaves a `NEXT` too small for float16, and the error of that harms no token.
STRONGEST_SAMPLED = -8.0
#: Keys count as the same if their squared cosine is above this.
SAME = 0.99
#: The channels of a key that are read at once. The first so many rule out nearly every cycle.
GROUP = 8


def is_in_doubt(span: Span, audits: Ref) -> jax.Array:
    lane = iota(WARP)
    is_first_key = _are_same(span, 0 * lane, lane + 1, lane + 1 < span.length, GROUP)
    period = 1 + warp_sum((warp_cumsum(is_first_key) == 0).astype(I32))
    recurs = uniform(period) <= WARP
    has_cycle = lax.cond(recurs, lambda: _has_cycle(span, period), lambda: jnp.int32(0))
    is_off = _is_off(span, audits, jnp.where(recurs, MOST_ERROR_IF_KEYS_RECUR, MOST_ERROR))
    return agree(has_cycle | uniform(is_off.astype(I32))) > 0


def _is_off(span: Span, audits: Ref, limit: jax.Array) -> jax.Array:
    def add(i: jax.Array, excess: jax.Array) -> jax.Array:
        def read(kind: int, token: jax.Array, inside: jax.Array) -> jax.Array:
            return gather(audits, [span.first + token, span.head, kind], inside, LANES)

        first = (i * WARP + iota(WARP)) * CHUNK
        goes_on = first + CHUNK < span.length
        error = read(NEXT, first, goes_on) - read(FIRST, first + CHUNK, goes_on)
        gate = gather(span.gates[0], [span.first + first + CHUNK, span.head], goes_on, LANES)
        error = jnp.where(log_decay(span, first + CHUNK, gate) > STRONGEST_SAMPLED, error, 0.0)
        squares = read(SQUARES, first, first < span.length)
        return excess + (CHUNK * error * error - limit * limit * squares)

    rounds = lax.div(span.length + WARP * CHUNK - 1, WARP * CHUNK)
    return warp_sum(lax.fori_loop(0, rounds, add, full((WARP,), 0))) > 0


def _has_cycle(span: Span, period: jax.Array) -> jax.Array:
    """1 if most keys come again a `period` later, as far as one for each lane shows."""
    token = iota(WARP) * jnp.maximum(lax.div(span.length, WARP), 1)
    inside = token + period < span.length
    same = _are_same(span, token, token + period, inside, span.problem.heads.K)
    return uniform((warp_sum(2 * same - inside.astype(I32)) > 0).astype(I32))


def _are_same(
    span: Span, early: jax.Array, late: jax.Array, inside: jax.Array, channels: int
) -> jax.Array:
    """1 in each lane whose two tokens have the same key, in its first `channels`."""
    keys = span.k

    def add(group: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def read(token: jax.Array) -> list[jax.Array]:
            places = ([keys.row + token, keys.column + group * GROUP + i] for i in range(GROUP))
            return [gather(keys.matrix, place, inside, LANES) for place in places]

        for pair in zip(read(early), read(late), strict=True):
            x, y = (each.astype(F32) for each in pair)
            sums = sums[0] + x * y, sums[1] + x * x, sums[2] + y * y
        return sums

    xy, xx, yy = lax.fori_loop(0, channels // GROUP, add, (full((WARP,), 0),) * 3)
    return (xy * xy > SAME * xx * yy).astype(I32)
