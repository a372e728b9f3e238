"""A step's `Pairs` under GDN, whose one decay for each token factors out of every product."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.common import gates
from pallas_kernels.mosaic.blocks import BLOCK, STRIP, by_column, by_row, diagonal, last_lane
from pallas_kernels.mosaic.intrinsics import Index
from pallas_kernels.mosaic.layouts import F32, WARP, full, iota
from pallas_kernels.mosaic.products.strip_products import inner
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two, rounded_terms
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.mosaic.warps import sync_warp, warp_cumsum
from pallas_kernels.prefill.pairs import (
    LOG2_E,
    Pairs,
    across_keys,
    read_beta,
    read_gate,
    unit_scale,
)
from pallas_kernels.prefill.problem import F16, Problem, Span
from pallas_kernels.prefill.stage import DECAY, KEY, PREDICTION, QUERY, VALUE, Stage
from pallas_kernels.spec import NEGLIGIBLE


def begin_pairs(span: Span, stage: Stage) -> Callable[[], Pairs]:
    """Starts loading the gates. The function that it returns needs q and k in the `stage`."""
    log_decays, betas = _read_log_decays(span), read_beta(span)
    return lambda: _pairs(span, stage, warp_cumsum(log_decays()), betas())


def _pairs(span: Span, stage: Stage, sums: jax.Array, beta: jax.Array) -> Pairs:
    problem, G = span.problem, sums * LOG2_E
    kk, *of_queries = _grams(problem, stage)
    unit, since = unit_scale(problem, diagonal(kk)), jnp.exp2(G)
    length = 1.0 if problem.rule.l2norm else 1.0 / unit
    weight = -beta * length * length * unit
    # In float16, T / |k| could be subnormal. There the keys give up their power of two.
    shift, unshift = power_of_two(unit) if problem.key_dtype == F16 else (None, 1.0)
    if problem.scales_probes:  # Other workers take k as it is, and may fetch it themselves.
        _scale(problem, stage.k, shift)
    stage.set_scales(VALUE, beta * length)
    stage.set_scales(KEY, since * weight * (unshift if problem.scales_probes else 1.0))
    stage.set_scales(DECAY, gates.decay(sums))
    if problem.keeps_errors:
        stage.set_scales(PREDICTION, since * unit * unshift)
    between, qk, query_unit = jnp.exp2(by_row(G) - by_column(G)) * by_column(unit), None, None
    if problem.outputs:
        qk, qq = of_queries
        query_unit = unit_scale(problem, diagonal(qq))
        query_weight = since * query_unit
        if problem.scales_probes:
            query_shift, rest = power_of_two(query_unit)
            _scale(problem, stage.q, query_shift)
            query_weight *= rest
        stage.set_scales(QUERY, query_weight)
        qk = qk * between * by_row(query_unit)

    def to_state(inverse: jax.Array) -> None:
        to_end = by_column(jnp.exp2(last_lane(G) - G) * (unit * unshift))
        head, tail = rounded_terms(inverse * to_end, problem.key_dtype)
        for column in range(0, problem.key_width, TILE):
            k = stage.k.get_transposed(column, TILE, problem.key_dtype)
            if shift is not None and not problem.scales_probes:
                k = narrow(k.astype(F32) * by_column(shift, TILE), F16)
            Strip(stage.to_state).put(column, inner([(tail, k), (head, k)]))

    kk *= between
    overlaps = kk * by_row(unit) if problem.keeps_errors else None
    return Pairs(kk * by_row(weight), qk, overlaps, length, to_state, beta, unit, query_unit)


def _scale(problem: Problem, strip: Strip, factors: Any) -> None:
    factors = by_row(factors, TILE)
    for column in range(0, problem.key_width, TILE):
        strip.put(column, widen(strip.get(column, TILE, problem.dtype), STRIP.layout) * factors)
    sync_warp()


def _grams(problem: Problem, stage: Stage) -> list[jax.Array]:
    """K K^T, and for the outputs also Q K^T and Q Q^T."""

    def add(column: Index, sums: list[jax.Array]) -> list[jax.Array]:
        for first in (0, TILE // 2):  # A whole tile at once would take too many registers.
            place = column + first, TILE // 2, problem.dtype
            pairs = [(stage.k.get(*place), keys := stage.k.get_right(*place))]
            if problem.outputs:
                pairs += [(q := stage.q.get(*place), keys), (q, stage.q.get_right(*place))]
            sums = [inner([pair], x) for pair, x in zip(pairs, sums, strict=True)]
        return sums

    zeros = [full(BLOCK, 0, STRIP.layout)] * (3 if problem.outputs else 1)
    return across_keys(problem, TILE, add, zeros)


def _read_log_decays(span: Span) -> Callable[[], jax.Array]:
    tokens, gate = span.tokens, read_gate(span, span.gates[0])
    if tokens.A_log is not None:
        A_log, dt_bias = tokens.A_log[span.head], tokens.dt_bias[span.head]

    def log_decays() -> jax.Array:
        g, bound = gate.astype(F32), span.problem.rule.lower_bound
        if tokens.A_log is not None:
            g = gates.log_decay(g, A_log.astype(F32), dt_bias.astype(F32), bound)
        return jnp.where(iota(WARP) < span.length, jnp.maximum(g, NEGLIGIBLE), 0.0)

    return log_decays
