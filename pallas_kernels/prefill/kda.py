"""A step's `Pairs` under KDA, where each channel decays at a rate of its own.

The decay between two tokens factors into each one's decay to a common boundary. Under a gentle
gate that is the step's start, and bfloat16's exponent holds the factors. Otherwise it is the middle
of their half of the step, and for tokens in different halves the gap between those.

Sums of the log decay come from the tensor cores too, as products with a matrix of zeros and ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.blocks import BLOCK, LANES, STRIP, by_row, diagonal
from pallas_kernels.mosaic.intrinsics import Index, gather, scatter
from pallas_kernels.mosaic.layouts import BF16, F32, I32, WARP, full, iota, load
from pallas_kernels.mosaic.products.strip_products import inner
from pallas_kernels.mosaic.products.tensor_cores import (
    narrow,
    power_of_two,
    rounded_terms,
    significant_pairs,
    split,
)
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.mosaic.warps import sync_warp, warp_max
from pallas_kernels.prefill.pairs import LOG2_E, Pairs, across_keys, read_beta, unit_scale
from pallas_kernels.prefill.problem import F16, STEP, Problem, Span
from pallas_kernels.prefill.stage import DECAY, KEY, VALUE, Stage

#: Log decays are kept times this, so that float16 holds the weakest.
GAIN = 256.0
#: log2(1 + y) / y for y from 0 to 1, to 6e-5. The highest power comes first.
LOGARITHM = 0.059652, -0.227122, 0.441902, -0.716988, 1.442613


def begin_pairs(span: Span, stage: Stage) -> Callable[[], Pairs]:
    """Starts loading the gates, which wait in the place of the state's mixer.

    The function that it returns needs them, q and k in the `stage`.
    """
    if span.decays.matrix.dtype != F32:
        Strip(stage.to_state).fetch(span.decays)
    betas = read_beta(span)
    A_log = None if span.tokens.A_log is None else load(span.tokens.A_log.at[span.head])
    return lambda: _pairs(span, stage, betas(), A_log)


def _pairs(span: Span, stage: Stage, beta: jax.Array, A_log: Any) -> Pairs:
    problem, gentle = span.problem, span.problem.is_gentle
    g, (row, column) = Strip(stage.to_state), STRIP.indices(BLOCK)
    strips = [stage.k, stage.q][: 1 + problem.outputs]
    _activate(span, g, A_log)
    # Keys are scaled by a power of two, which rounds nothing. The rest goes to the scales.
    unit, *query_unit = (_unit(problem, strip) for strip in strips)
    shift, length = power_of_two(unit)
    length = length * unit if problem.rule.l2norm else length
    stage.set_scales(VALUE, beta * length)
    stage.set_scales(KEY, weight := -beta * length * length)
    sync_warp()

    def passed(boundary: Any, sign: Any = 1.0) -> jax.Array:
        """Sums, for each token, the log decay between it and the gap before token `boundary`."""
        return narrow(jnp.where((column <= row) == (column >= boundary), sign / GAIN, 0.0), F16)

    middle, width = (row & -8) + 4, TILE if interpreting() else STEP
    from_start, to_end, across = passed(0), passed(STEP), passed(STEP // 2)
    about_middle = passed(middle, jnp.where(row < middle, -1.0, 1.0))
    units = [by_row(x, width) for x in (shift, *query_unit)]

    def add(first: Index, sums: tuple[list[jax.Array], ...]) -> tuple[list[jax.Array], ...]:
        """Leaves k and q times exp(G), and two terms of the keys for the state's mixer."""
        (near, far), gates = sums, g.get_transposed(first, width, F16)
        vectors = [x.get(first, width, problem.dtype) for x in strips]
        vectors = [widen(x, STRIP.layout) * y for x, y in zip(vectors, units, strict=True)]
        G = inner([(from_start, gates)])
        since, exponent = jnp.exp2(G), G if gentle else inner([(about_middle, gates)])
        later, earlier = jnp.exp2(exponent), split(vectors[0] * jnp.exp2(-exponent), 2)
        lefts = [split(vectors[0] * later, 2), *([narrow(x * later, BF16)] for x in vectors[1:])]
        near = [inner(significant_pairs(x, earlier), y) for x, y in zip(lefts, near, strict=True)]
        for strip, x in zip(strips, vectors, strict=True):
            strip.put(first, x * since)
        token, channel = STRIP.indices(since.shape)
        scatter(stage.decays, [first + channel], since, token == STEP - 1, STRIP.layout)
        if not gentle:
            factor = jnp.exp2(inner([(across, gates)]))
            rounded = [narrow(x * factor, F16) for x in vectors]
            far = [inner([(x, rounded[0])], y) for x, y in zip(rounded, far, strict=True)]
            earlier = split(vectors[0] * jnp.exp2(inner([(to_end, gates)])), 2)
        for strip, term in zip((g, Strip(stage.spare)), earlier, strict=True):
            strip.put(first, term)
        return near, far

    def to_state(inverse: jax.Array) -> None:
        terms = rounded_terms(inverse, BF16)
        sync_warp()

        def mix(first: Index, _: None) -> None:
            keys = [x.get_transposed(first, TILE, BF16) for x in (g, Strip(stage.spare))]
            mixer = inner(significant_pairs(terms, keys))
            if gentle:  # Those keys were taken back to the step's start.
                mixer *= STRIP.load_columns(stage.decays.at[pl.ds(first, TILE)], mixer.shape)
            g.put(first, mixer)

        across_keys(problem, TILE, mix)
        if problem.may_reflect or problem.summarizes:
            stage.set_scales(DECAY, _slowest(problem, stage))

    zeros = [full(BLOCK, 0, STRIP.layout) for _ in strips]
    sums, far = across_keys(problem, width, add, (zeros, [] if gentle else zeros))
    if far:
        sums = [jnp.where(row ^ column < 8, x, y) for x, y in zip(sums, far, strict=True)]
    keys = sums[0] * by_row(weight)
    return Pairs(keys, sums[-1], sums[0], length, to_state, beta, unit, *query_unit)


def _slowest(problem: Problem, stage: Stage) -> jax.Array:
    """In all `LANES`, the largest of the step's decays."""
    lane, firsts = iota(WARP), range(0, problem.heads.K, WARP)
    decays = [gather(stage.decays, [first + lane], lane >= 0, LANES) for first in firsts]
    bits = lax.bitcast_convert_type(functools.reduce(jnp.maximum, decays), I32)
    return lax.bitcast_convert_type(warp_max(bits), F32)


def _unit(problem: Problem, strip: Strip) -> jax.Array:
    squares: Any = None
    for first in range(0, problem.key_width, TILE):
        place = first, TILE, problem.dtype
        squares = inner([(strip.get(*place), strip.get_right(*place))], squares)
    return unit_scale(problem, diagonal(squares))


def _activate(span: Span, g: Strip, A_log: Any) -> None:
    """Leaves the log decays in `g`, in base 2 and times GAIN."""
    window, strongest = span.decays, F16(span.problem.strongest * LOG2_E * GAIN)

    def activate(first: Index, _: None) -> None:
        if window.matrix.dtype == F32:
            gates = window.tile(first // TILE).read_nearest(STRIP, (STEP, TILE))
        else:
            gates = widen(g.get(first, TILE, window.matrix.dtype), STRIP.layout)
        if A_log is None:
            log_decays = jnp.maximum(gates, span.problem.strongest) * _gains(span, LOG2_E)
            g.put(first, log_decays)
        else:
            g.put(first, jnp.maximum(narrow(_rule(span, gates, A_log, first), F16), strongest))

    across_keys(span.problem, TILE, activate)


def _gains(span: Span, factor: Any) -> jax.Array:
    """GAIN times a `factor`, and zero for padding."""
    gains = jnp.where(iota(STEP, STRIP.per_row) < span.length, GAIN, 0.0)
    return STRIP.rows(gains * factor, (STEP, TILE))


def _rule(span: Span, a: jax.Array, A_log: jax.Array, first: Index) -> jax.Array:
    """There is a gate for every element of k, so this does only the work that float16 can show."""
    K, bound = span.problem.heads.K, span.problem.rule.lower_bound
    channel = first + iota(TILE, STRIP.per_column)
    if K % TILE:  # The zeros that fill the last tile may take any bias.
        channel = jnp.where(channel < K, channel, channel - TILE // 2)
    bias = gather(span.tokens.dt_bias.at[span.head], [channel], channel >= 0, STRIP.per_column)
    rate = jnp.exp(A_log)
    slope = LOG2_E if bound is None else -LOG2_E * rate
    x = a * slope + STRIP.columns(bias.astype(F32) * slope, a.shape)
    if bound is not None:
        root = lax.rsqrt(1.0 + jnp.exp2(x))
        return root * root * _gains(span, bound * LOG2_E)
    y = jnp.exp2(-jnp.abs(x))
    series: Any = LOGARITHM[0]
    for coefficient in LOGARITHM[1:]:
        series = series * y + coefficient
    softplus = jnp.maximum(x, 0.0) + y * series
    return softplus * _gains(span, -rate)
