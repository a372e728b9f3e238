"""A chunk's `Pairs` under GDN, whose one decay for each token factors out of every product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import commit_smem, scatter, sync
from pallas_kernels.mosaic.layouts import F32, MMA, THREADS, WARP, full, iota, load, per_thread
from pallas_kernels.mosaic.products.tensor_cores import power_of_two, rounded_terms
from pallas_kernels.mosaic.products.tile_products import (
    Product,
    begin,
    compute_here,
    finish,
    gram,
    row_squares,
)
from pallas_kernels.mosaic.tiles import SQUARE, above_diagonal, get, put
from pallas_kernels.mosaic.warps import sync_warp, warp_cumsum, warp_sum
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.pairs import (
    LOG2_E,
    Pairs,
    note_strengths,
    read_beta,
    read_gate,
    restore_queries,
    unit_scale,
)
from pallas_kernels.prefill.problem import DECAY, F16, KEY, QUERY, VALUE, Chunk, Span
from pallas_kernels.spec import CHUNK, NEGLIGIBLE

#: The rows of the scratch, with a number for each token.
VECTORS = SUMS, BETAS, UNITS, TO_END = range(4)


def pairs(span: Span, chunk: Chunk, scratch: Ref, same_keys: jax.Array | bool) -> Pairs:
    problem = span.problem
    q, k = ([ref.at[i] for i in range(problem.key_tiles)] for ref in (chunk.q, chunk.k))

    @pl.when(jnp.logical_not(same_keys))
    def _fetch() -> None:
        for window, tile in zip(span.q + span.k, q + k, strict=True):
            window.fetch(tile)

    share_gates = _read_gates(span)
    compute_here(())  # Or the gates' loads would start only after the wait.
    await_fetches()

    squares = compute_here([row_squares([get(tile, problem.dtype) for tile in x]) for x in (k, q)])
    grams = [begin(gram(left, k)) for left in (k, q)]
    share_gates(scratch)
    unit, q_unit = (unit_scale(problem, x) for x in squares)
    length = 1.0 if problem.rule.l2norm else 1.0 / unit
    G, beta = (load(scratch.at[i], MMA.per_row) for i in (SUMS, BETAS))
    last, since, weight = scratch[SUMS, CHUNK - 1], jnp.exp2(G), -beta * length * length * unit
    store(scratch.at[UNITS], unit)
    # In float16, T / |k| could be subnormal. There the keys give up their power of two.
    shift, unshift = power_of_two(unit) if problem.dtype == F16 else (None, 1.0)
    store(scratch.at[TO_END], jnp.exp2(last - G) * (unit * unshift))
    store(chunk.scales.at[VALUE], beta * length)
    store(chunk.scales.at[KEY], since * weight)
    store(chunk.scales.at[QUERY], since * q_unit)
    store(chunk.scales.at[DECAY], full((CHUNK,), gates.decay(last * (1 / LOG2_E)), MMA.per_row))
    restore_queries(problem, chunk.scales, q_unit)
    note_strengths(problem, chunk.scales, beta, unit)
    sync()

    def by_column(i: int) -> jax.Array:
        return MMA.load_columns(scratch.at[i], SQUARE)

    def to_state(head: jax.Array, tail: jax.Array) -> list[list[Product]]:
        terms = rounded_terms(
            (head.astype(F32) + tail.astype(F32)) * by_column(TO_END), 2, problem.dtype
        )
        keys = k if shift is None else _shifted(k, shift, chunk.mixers)
        return [[Product(term, tile) for term in reversed(terms)] for tile in keys]

    above = above_diagonal()
    between = jnp.exp2(MMA.rows(G, SQUARE) - by_column(SUMS)) * by_column(UNITS)
    between = jnp.where(above <= 0, between, 0.0)
    kk, qk = finish(grams)
    put(chunk.mixers.at[problem.key_tiles], qk * between * MMA.rows(q_unit, SQUARE))
    keys = jnp.where(above == 0, -1.0, kk * between * MMA.rows(weight, SQUARE))
    spare = [chunk.mixers.at[i] for i in range(4) if i != min(problem.key_tiles, 3)]
    return Pairs(keys, spare, to_state)


def _shifted(keys: list[Ref], shift: jax.Array, mixers: Ref) -> list[Ref]:
    """Each key times its `shift`, in the place of the state's mixer."""
    sync()  # Slower warps may still be using those tiles for the inverse.
    for i, key in enumerate(keys):
        put(mixers.at[i], get(key, F16).astype(F32) * MMA.rows(shift, SQUARE))
    commit_smem()
    return [mixers.at[i] for i in range(len(keys))]


def _read_gates(span: Span) -> Callable[[Ref], None]:
    """Starts the loads. The function that it returns fills in G, in base 2, and beta.

    Each warp does so for itself, with two tokens in a lane.
    """
    layout, tokens = per_thread(), span.tokens
    places = [(iota(THREADS) & 31) + first for first in (0, WARP)]
    inside = [token < span.length for token in places]
    raw = [read_gate(span, span.gates[0], token, layout) for token in places]
    betas = [read_beta(span, token, layout) for token in places]
    if tokens.A_log is not None:
        A_log, dt_bias = load(tokens.A_log.at[span.head]), load(tokens.dt_bias.at[span.head])

    def share(scratch: Ref) -> None:
        before: jax.Array | float = 0.0
        for token, mask, gate, beta in zip(places, inside, raw, betas, strict=True):
            g = gate.astype(F32)
            if tokens.A_log is not None:
                g = gates.log_decay(g, A_log, dt_bias, span.problem.rule.lower_bound)
            g = jnp.where(mask, jnp.maximum(g, NEGLIGIBLE), 0.0) * LOG2_E
            scatter(scratch, [SUMS, token], before + warp_cumsum(g), token >= 0, layout)
            scatter(scratch, [BETAS, token], beta(), token >= 0, layout)
            before = warp_sum(g)
        sync_warp()

    return share
