"""Takes a band through a chunk one token at a time, in float32, where 16 bits would not do.

A write of strength s = beta |k|^2 adds a rounding error in proportion to s, and leaves 1 - s of the
errors before it along its key. Near s = 2 that is a reflection, so only the decay makes errors
fade, and they build up to about s / (2 - s + decay) roundings. A chunk's strain is the sum of that
over its tokens. It depends on nothing outside the chunk, so prefill stays deterministic.

A strained chunk is prepared so that it changes no state, and the tensor cores still go through it.
So an ordinary chunk never waits to learn which way it takes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import gather, sync
from pallas_kernels.mosaic.layouts import F32, I32, MMA, THREADS, WARP, full, iota, load, per_thread
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, put
from pallas_kernels.mosaic.warps import uniform, warp_max, warp_sum
from pallas_kernels.mosaic.windows import Window, await_fetches
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.problem import DECAY, F16, Chunk, Problem, Span
from pallas_kernels.spec import CHUNK, TINY

#: The most strain for the tensor cores, and the share of a chunk's log decay that counts in it.
#: At this limit a constant beta of 1.77 on a repeated key is about 0.5% off after 8,192 tokens.
MOST_STRAIN, DECAY_SHARE = 500, 0.125
Tiles = list[jax.Array]


def is_strained(problem: Problem, scales: Ref) -> jax.Array:
    """From a prepared chunk's strengths, and the decay of its slowest channel. Each warp sums."""
    lane = iota(THREADS) & (WARP - 1)

    def entries(row: int, first: int) -> jax.Array:
        return gather(scales, [row, first + lane], lane >= 0, per_thread())

    slowest = entries(DECAY, 0)
    if problem.heads.kda:
        for first in range(WARP, problem.heads.K, WARP):
            slowest = jnp.maximum(slowest, entries(DECAY + first // TILE, first % TILE))
        slowest = lax.bitcast_convert_type(warp_max(lax.bitcast_convert_type(slowest, I32)), F32)
    fading = jnp.maximum(-DECAY_SHARE * jnp.log(slowest + TINY), TINY)
    early, late = (
        s * lax.square(lax.rsqrt(jnp.maximum(2.0 - s, 0.0) + fading))
        for s in (entries(problem.strengths, x) for x in (0, WARP))
    )
    return uniform(warp_sum(jnp.minimum(early + late, 2 * MOST_STRAIN).astype(I32))) > MOST_STRAIN


def mark(problem: Problem, chunk: Chunk, strained: jax.Array) -> None:
    """After a `sync` that follows `is_strained`. A strained chunk neither writes nor decays."""
    chunk.scales[problem.strengths, 0] = strained.astype(F32)

    @pl.when(strained)
    def _leave_the_state() -> None:
        for i in range(problem.key_tiles):
            put(chunk.mixers.at[i], full(SQUARE, 0, MMA.layout, F16))
        for row in range(DECAY, problem.strengths):
            store(chunk.scales.at[row], full((CHUNK,), 1, MMA.per_row))


def is_marked(problem: Problem, scales: Ref) -> jax.Array:
    return scales[problem.strengths, 0] != 0


class Token(NamedTuple):
    """In the dtypes that it is stored in, because a cast would wait for the load."""

    q: Tiles
    k: Tiles
    #: A scalar for GDN, and tiles for KDA.
    gate: Any
    strength: jax.Array

    @classmethod
    def load(cls, span: Span, t: jax.Array) -> "Token":
        def scalar(ref: Ref) -> jax.Array:
            return ref[span.first + t, span.head]

        q, k = ([window.read_row(t) for window in x] for x in (span.q, span.k))
        kda = span.problem.heads.kda
        gate = [window.read_row(t) for window in span.decays] if kda else scalar(span.gates[0])
        return cls(q, k, gate, scalar(span.gates[1]))


def advance(span: Span, number: jax.Array, band: Band, tile: Ref) -> tuple[Band, jax.Array]:
    """For band `number`. Returns it and its output [rows, tokens]. It overwrites `tile`."""
    problem, rule = span.problem, span.problem.rule
    sync()  # Slower warps may still be sending the tensor cores' output from that tile.
    span.v(number).fetch(tile)
    await_fetches()
    values = get(tile, problem.dtype, transposed=True).astype(F32)

    def step(t: jax.Array, carry: tuple[Tiles, jax.Array, Token]) -> tuple[Any, ...]:
        """A token's output takes the place of its value, in its column of `values`."""
        state, values, token = carry
        upcoming = Token.load(span, jnp.minimum(t + 1, span.length - 1))
        is_own = MMA.columns(iota(TILE, MMA.per_column), SQUARE) == t
        beta = token.strength.astype(F32)
        beta = beta if span.tokens.b is None else rule.beta_scale * gates.sigmoid(beta)
        k, k_scale = _widened(problem, token.k, span.k)
        state = [x * decay for x, decay in zip(state, _decays(span, token.gate), strict=True)]
        value = jnp.sum(jnp.where(is_own, values, 0.0), axis=1)
        change = MMA.rows(beta * (value - k_scale * _times(state, k)) * k_scale, SQUARE)
        state = [x + change * MMA.columns(y, SQUARE) for x, y in zip(state, k, strict=True)]
        q, q_scale = _widened(problem, token.q, span.q)
        output = _times(state, q) * (q_scale * rule.query_scale(problem.heads.K))
        return state, jnp.where(is_own, MMA.rows(output, SQUARE), values), upcoming

    first = band.values, values, Token.load(span, jnp.int32(0))
    state, outputs, _ = lax.fori_loop(0, span.length, step, first)
    return Band.of(problem, state), outputs


def _times(state: Tiles, vector: Tiles) -> jax.Array:
    first, *rest = (x * MMA.columns(y, SQUARE) for x, y in zip(state, vector, strict=True))
    return jnp.sum(sum(rest, first), axis=1)


def _widened(problem: Problem, stored: Tiles, windows: list[Window]) -> tuple[Tiles, Any]:
    """A token's q or k in float32, and what normalises it."""
    first, *rest = vector = [
        jnp.where(iota(TILE, MMA.per_column) < window.columns, x.astype(F32), 0.0)
        for x, window in zip(stored, windows, strict=True)
    ]
    squares = jnp.sum(sum((x * x for x in rest), first * first))
    return vector, gates.inverse_norm(squares) if problem.rule.l2norm else 1.0


def _decays(span: Span, gate: Any) -> Tiles:
    """A token's decay, for each tile of the state."""
    problem, tokens = span.problem, span.tokens

    def decay(g: jax.Array, bias: Window | None = None) -> jax.Array:
        if tokens.A_log is None:
            return gates.decay(g.astype(F32))
        dt_bias = bias.read_row() if bias else tokens.dt_bias[span.head]
        A_log = load(tokens.A_log.at[span.head])
        return gates.decay(
            gates.log_decay(g.astype(F32), A_log, dt_bias.astype(F32), problem.rule.lower_bound)
        )

    if not problem.heads.kda:
        return [decay(gate)] * problem.key_tiles
    biases = problem.along_keys(tokens.dt_bias, span.head, 0, 1)
    return [MMA.columns(decay(*pair), SQUARE) for pair in zip(gate, biases, strict=True)]
