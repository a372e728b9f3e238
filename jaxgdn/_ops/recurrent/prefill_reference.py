"""Chunked prefill in float32, by the equations in `pallas_kernels.prefill`, with a gate a channel.

Chunks are taken a fixed number at a time. That bounds the temporaries, and gives every chunk the
same arithmetic whatever else is in the batch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._core.transforms import without_gradient
from jaxgdn._ops.indexing import Spans, clear, is_live, put, take, where_rows
from jaxgdn._ops.recurrent.decode_reference import F32, Steps, step, steps
from pallas_kernels.spec import (
    CHUNK,
    NEGLIGIBLE,
    Heads,
    InPlace,
    ReadyTokens,
    Rule,
    Saves,
    Tokens,
    Tracks,
    state_rows,
)

GROUP = 4
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Chunk(NamedTuple):
    """What does not depend on the state. Axes: [HV, token, ...]."""

    #: q and k times the decay since the chunk began, and k times the decay until it ends.
    q: jax.Array
    k: jax.Array
    k_to_end: jax.Array
    v: jax.Array
    decay: jax.Array
    #: From what the old state does not predict to the deltas, and from the deltas to the output.
    mixer: jax.Array
    scores: jax.Array


def prefill(
    tokens: Tokens | ReadyTokens,
    pool: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    fresh: jax.Array | None,
    saves: Saves | None,
    tracks: Tracks | None = None,
    *,
    rule: Rule,
    chunk_states: bool,
    inplace_update: bool = True,
) -> tuple[jax.Array, jax.Array | None]:
    heads, total, dtype = Heads.of(tokens, pool), len(tokens[0]), tokens[0].dtype
    starts, ends, sound = spans = Spans.of(cu_seqlens, total)
    if fresh is not None:
        clear(pool, slots, fresh != 0)
    _spoil(pool, slots, ~sound)
    capacity, state = state_rows(total, len(slots)), jnp.zeros_like(pool.value, F32, pool.shape[1:])
    out = jnp.zeros_like(state, dtype, (total, heads.HV, heads.V))
    states = jnp.zeros_like(state, dtype, (capacity, *state.shape)) if chunk_states else None
    if saves:
        cuts, live = saves.save_at, is_live(slots, pool)
        possible = (cuts >= 0) & (cuts <= spans.lengths) & (saves.save_slots != slots)
        _copy(pool, slots, saves.save_slots, live & (cuts == 0))
        _spoil(pool, saves.save_slots, live & ~possible)
    if not total or not len(slots):
        return out, states
    counts = (ends - starts + CHUNK - 1) // CHUNK
    stops, may_reflect = jnp.cumsum(counts), rule.may_reflect(tokens.b is not None)

    def group(index: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        numbers = index * GROUP + jnp.arange(GROUP, dtype=jnp.int32)
        sequence = jnp.minimum(jnp.searchsorted(stops, numbers, side="right"), len(slots) - 1)
        within = numbers - (stops - counts)[sequence]
        places = (starts[sequence] + within * CHUNK)[:, None] + jnp.arange(CHUNK)
        slot = jnp.where(numbers < stops[-1], slots[sequence], -1)
        present = (places < ends[sequence, None]) & is_live(slot, pool)[:, None]
        # [chunk, HV, token, ...], with zeros past the end of a sequence.
        padded = (where_rows(present, x).swapaxes(1, 2) for x in steps(tokens, heads, rule, places))
        given = Steps(*padded)
        chunks = jax.vmap(_prepare)(given)

        def one(i: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            pool, out, states, tracked, state = carry
            state = jnp.where(within[i] == 0, take(pool, slot[i]).astype(F32), state)
            if chunk_states:
                states = put(states, jnp.where(is_live(slot[i], pool), numbers[i], -1), state)
            if tracks:
                wanted = is_live(slot[i], pool) & (within[i] == tracks.track_chunk_idx[sequence[i]])
                tracked = put(tracked, sequence[i], state, wanted)
            own, chunk = jax.tree.map(lambda y: y[i], (given, chunks))
            if saves:
                count = cuts[sequence[i]] - within[i] * CHUNK
                here = (
                    is_live(slot[i], pool) & possible[sequence[i]] & (count > 0) & (count <= CHUNK)
                )
                saved = lax.cond(here, _after, lambda state, *_: state, state, own, count)
                pool = put(pool, saves.save_slots[sequence[i]], saved, here)
            ways = lambda: _by_token(state, own), lambda: _advance(state, chunk)
            state, outputs = lax.cond(_reflects(own), *ways) if may_reflect else ways[1]()
            if inplace_update:
                pool = put(pool, slot[i], state, numbers[i] == stops[sequence[i]] - 1)
            return pool, put(out, places[i], outputs, present[i]), states, tracked, state

        return lax.fori_loop(0, GROUP, one, carry)

    groups = (jnp.minimum(stops[-1], capacity) + GROUP - 1) // GROUP
    tracked = tracks.track_state if tracks else InPlace(None)
    start = pool.value, out, states, tracked.value, state
    pool.value, out, states, tracked.value, _ = lax.fori_loop(0, groups, group, start)
    # The loop's length is data.
    pool.value, out, states = without_gradient("prefill", (pool.value, out, states))
    return out, states


def _copy(pool: InPlace, sources: jax.Array, destinations: jax.Array, wanted: jax.Array) -> None:
    _fill(pool, destinations, wanted, lambda held, row: take(held, sources[row]))


def _spoil(pool: InPlace, slots: jax.Array, wanted: jax.Array) -> None:
    _fill(pool, slots, wanted, lambda *_: jnp.float32(jnp.nan))


def _fill(pool: InPlace, slots: jax.Array, wanted: jax.Array, value: Callable[..., Any]) -> None:
    """One slot at a time, so that the temporaries do not grow with the rows."""
    if not len(slots):
        return
    wanted &= is_live(slots, pool)
    rows = jnp.flatnonzero(wanted, size=len(wanted))

    def one(i: jax.Array, pool: jax.Array) -> jax.Array:
        return put(pool, slots[rows[i]], value(pool, rows[i]))

    pool.value = lax.fori_loop(0, wanted.sum(), one, pool.value)


def _prepare(tokens: Steps) -> Chunk:
    q, k, v, g, beta = tokens
    G = jnp.cumsum(jnp.maximum(g, NEGLIGIBLE), axis=1)
    between = jnp.exp(jnp.minimum(G[:, :, None] - G[:, None], 0.0))

    def pairs(x: jax.Array) -> jax.Array:
        if g.shape[-1] == 1:
            return _einsum("htk,hsk->hts", x, k) * between[..., 0]
        return jnp.sum(x[:, :, None] * k[:, None] * between, axis=-1)

    lower, scaled = jnp.tril(beta * pairs(k), -1), beta * jnp.eye(CHUNK, dtype=F32)
    mixer = lax.platform_dependent(lower, scaled, cpu=_substitute, default=_solve)
    since, last = jnp.exp(G), G[:, -1:]
    return Chunk(
        q * since, k * since, k * jnp.exp(last - G), v, jnp.exp(last), mixer, jnp.tril(pairs(q))
    )


_solve = functools.partial(
    lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True
)


def _substitute(lower: jax.Array, right: jax.Array) -> jax.Array:
    """`_solve` a row at a time. JAX 0.10's deadlocks when several CPU devices call it at once."""

    def row(t: jax.Array, x: jax.Array) -> jax.Array:
        return x.at[:, t].add(-_einsum("hs,hsu->hu", lower[:, t], x))

    return lax.fori_loop(1, CHUNK, row, right)


def _advance(state: jax.Array, chunk: Chunk) -> tuple[jax.Array, jax.Array]:
    deltas = _einsum("hts,hsv->htv", chunk.mixer, chunk.v - _einsum("htk,hvk->htv", chunk.k, state))
    out = _einsum("htk,hvk->thv", chunk.q, state) + _einsum("hts,hsv->thv", chunk.scores, deltas)
    return state * chunk.decay + _einsum("htv,htk->hvk", deltas, chunk.k_to_end), out


def _reflects(tokens: Steps) -> jax.Array:
    """Whether a head's writes often have a strength near 2, so that no error fades.

    The rounding of k . k is then the same in every chunk, and adds up over thousands of tokens.
    """
    strengths = tokens.beta[..., 0] * jnp.sum(tokens.k * tokens.k, axis=-1)
    return ((strengths > 1.99).sum(axis=1) > CHUNK // 4).any()


def _by_token(state: jax.Array, tokens: Steps) -> tuple[jax.Array, jax.Array]:
    return lax.scan(lambda *x: step(*x)[:2], state, Steps(*(x.swapaxes(0, 1) for x in tokens)))


def _after(state: jax.Array, tokens: Steps, count: jax.Array) -> jax.Array:
    """The state after the first `count` tokens of a chunk, whatever the later ones hold."""
    first = Steps(*(jnp.where(jnp.arange(CHUNK)[:, None] < count, x, 0) for x in tokens))
    return _advance(state, _prepare(first))[0]
