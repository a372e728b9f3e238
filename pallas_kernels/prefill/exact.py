"""Takes a band through a step one token at a time, in float32, where 16 bits would not do.

A write of strength s = beta |k|^2 adds a rounding error in proportion to s, and leaves 1 - s of the
errors before it along its key. Near s = 2 that is a reflection, so only the decay makes errors
fade, and they build up to about s / (2 - s + decay) roundings. A step's strain is the sum of that
over its tokens. It depends on nothing outside the step, so prefill stays deterministic.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.layouts import F32, MMA, WARP, full, iota
from pallas_kernels.mosaic.products.tensor_cores import nearest
from pallas_kernels.mosaic.strips import Place, Strip
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.mosaic.warps import sync_warp, warp_sum
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.problem import F16, STEP, Span
from pallas_kernels.prefill.stage import DECAY, STRAIN, Stage
from pallas_kernels.prefill.token import Tiles, Token, before, decayed, times, widened, written
from pallas_kernels.spec import TINY

#: The most strain for the tensor cores, and the share of a step's log decay that counts in it.
#: At this limit a constant beta of 1.77 is about 0.5% off after 8,192 tokens.
MOST_STRAIN, DECAY_SHARE = 125.0, 0.5
#: Where a key repeats, its rows of the mixer are rounded apart, and no later write removes that. So
#: if a write's strength along an earlier key passes the first of these, the strain counts so many
#: times. That keeps the same error, at a beta of 1.55.
REPEATED, REPEATED_SHARE = 1.5, 2.25
#: The most that a write leaves of the state along its key. `advance` expects it not to grow, and
#: this allows for rounding.
MOST_LEFT = 1.03


def strain(stage: Stage, strengths: jax.Array, overlap: jax.Array) -> jax.Array:
    """In all `LANES`, for a prepared step. `overlap` is the peak of its `Pairs.keys`."""
    sync_warp()
    lane, slowest = iota(WARP), stage.scales[DECAY, STEP - 1]
    fading = jnp.maximum(-DECAY_SHARE * jnp.log(slowest + TINY), TINY)
    each = strengths * lax.square(lax.rsqrt(jnp.maximum(2.0 - strengths, 0.0) + fading))
    each = jnp.where(jnp.abs(1.0 - strengths) > MOST_LEFT, jnp.inf, each)
    each *= jnp.where(overlap > REPEATED, REPEATED_SHARE, 1.0)
    return warp_sum(jnp.where(lane < STEP, each, 0.0))


def is_strained(stage: Stage) -> jax.Array:
    return stage.scales[STRAIN, 0] > MOST_STRAIN


class _Kept(NamedTuple):
    """A step's columns for `Stage.keep`, rounded as that will round them.

    Each takes on what the one before it has lost. Where a key repeats, their sum is then exact.
    """

    columns: jax.Array
    lost: jax.Array

    @classmethod
    def empty(cls) -> "_Kept":
        return cls(full((TILE, STEP), 0, MMA.layout), full((TILE,), 0, MMA.per_row))

    def with_column(self, t: jax.Array, x: jax.Array) -> "_Kept":
        rounded = nearest(x := x + self.lost, F16)
        return _Kept(_with_column(self.columns, t, rounded), x - rounded)


def advance(span: Span, band: Band, stage: Stage, place: Place) -> Band:
    """As `advance.advance`, but it takes only the values from the `stage`."""
    problem = span.problem

    def step(t: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        """A token's output takes the place of its value, in its column of `values`."""
        (state, values, kept), token = carry, Token.load(span, t)
        beta, state = span.beta(token.strength), decayed(span, token, state)
        k, k_scale = widened(problem, token.k)
        error = _column(values, t) - k_scale * times(state, k)
        state = written(state, beta * error * k_scale, k)
        q, q_scale = widened(problem, token.q)
        output = times(state, q) * (q_scale * problem.rule.query_scale(problem.heads.K))
        return state, _with_column(values, t, output), kept and kept.with_column(t, error)

    values = Strip(stage.values).get_band(place, problem.dtype).astype(F32)
    first = band.values, values, _Kept.empty() if problem.keeps else None
    state, outputs, kept = lax.fori_loop(0, span.length, step, first)
    Strip(stage.values).put_band(place, outputs)
    if kept:
        stage.keep(place, kept.columns)
    return Band.of(state)


def retreat(span: Span, band: Band, stage: Stage, place: Place) -> Band:
    """Likewise for `retreat.retreat`."""
    problem = span.problem

    def step(i: jax.Array, carry: tuple[Tiles, _Kept]) -> tuple[Tiles, _Kept]:
        (gradient, kept), token = carry, Token.load(span, t := span.length - 1 - i)
        q, q_scale = widened(problem, token.q)
        read = _column(d_out, t) * (q_scale * problem.rule.query_scale(problem.heads.K))
        gradient, along, _ = before(span, token, written(gradient, read, q))
        return gradient, kept.with_column(t, along)

    d_out = Strip(stage.values).get_band(place, problem.dtype).astype(F32)
    gradient, kept = lax.fori_loop(0, span.length, step, (band.values, _Kept.empty()))
    stage.keep(place, kept.columns)
    return Band.of(gradient)


def summarize(span: Span, linear: Tiles) -> tuple[Tiles, jax.Array]:
    """Takes a band of a `Summary`'s M^T back through a step. Also returns Y^T, times beta."""

    def step(i: jax.Array, carry: tuple[Tiles, jax.Array]) -> tuple[Tiles, jax.Array]:
        (linear, mixed), t = carry, span.length - 1 - i
        linear, _, own = before(span, Token.load(span, t), linear)
        return linear, _with_column(mixed, t, own)

    return lax.fori_loop(0, span.length, step, (linear, full((TILE, STEP), 0, MMA.layout)))


def _with_column(values: jax.Array, t: jax.Array, column: jax.Array) -> jax.Array:
    return jnp.where(_is_column(t), MMA.rows(column, values.shape), values)


def _column(values: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(_is_column(t), values, 0.0), axis=1)


def _is_column(t: jax.Array) -> jax.Array:
    return MMA.columns(iota(STEP, MMA.per_column), (TILE, STEP)) == t
