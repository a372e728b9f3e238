"""Chunked prefill in float32, by the equations in `pallas_kernels.prefill`, with a gate a channel.

Chunks are taken a fixed number at a time. That bounds the temporaries, and gives every chunk the
same arithmetic whatever else is in the batch.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._xla.indexing import clear, put, take, take_tokens, where_rows
from jaxgdn._xla.recurrence import F32, Tokens, prepare, unpack
from pallas_kernels.gates import NEGLIGIBLE
from pallas_kernels.launch import Results
from pallas_kernels.model import Rule, is_live
from pallas_kernels.prefill.problem import CHUNK, state_rows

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


def prefill(*, rule: Rule, chunk_states: bool, **x: jax.Array) -> Results:
    pool, slots, like = x["pool"], x["slots"], x["qkv"] if "qkv" in x else x["v"]
    tokens, (_, HV, V, K) = like.shape[0], pool.shape
    if "fresh" in x:
        pool = clear(pool, slots, x["fresh"] != 0)
    capacity = state_rows(tokens, len(slots))
    results = {"pool": pool, "out": jnp.zeros_like(pool, like.dtype, (tokens, HV, V))}
    if chunk_states:
        results["states"] = jnp.zeros_like(pool, like.dtype, (capacity, HV, V, K))
    if not tokens or not len(slots):
        return results
    starts = jnp.clip(x["cu_seqlens"][:-1], 0, tokens)
    ends = jnp.clip(x["cu_seqlens"][1:], starts, tokens)
    counts = (ends - starts + CHUNK - 1) // CHUNK
    stops = jnp.cumsum(counts)

    def group(index: jax.Array, carry: tuple[jax.Array, Results]) -> tuple[jax.Array, Results]:
        numbers = index * GROUP + jnp.arange(GROUP, dtype=jnp.int32)
        sequence = jnp.minimum(jnp.searchsorted(stops, numbers, side="right"), len(slots) - 1)
        within = numbers - (stops - counts)[sequence]
        places = (starts[sequence] + within * CHUNK)[:, None] + jnp.arange(CHUNK)
        slot = jnp.where(numbers < stops[-1], slots[sequence], -1)
        present = (places < ends[sequence, None]) & is_live(slot, pool)[:, None]
        chunks = jax.vmap(_prepare)(_tokens(x, places, present, rule))

        def step(i: jax.Array, carry: tuple[jax.Array, Results]) -> tuple[jax.Array, Results]:
            state, results = carry[0], dict(carry[1])
            state = jnp.where(within[i] == 0, take(results["pool"], slot[i]).astype(F32), state)
            if chunk_states:
                number = jnp.where(is_live(slot[i], pool), numbers[i], -1)
                results["states"] = put(results["states"], number, state)
            state, out = _advance(state, jax.tree.map(lambda y: y[i], chunks))
            results["out"] = put(results["out"], places[i], out, present[i])
            is_last = numbers[i] == stops[sequence[i]] - 1
            return state, results | {"pool": put(results["pool"], slot[i], state, is_last)}

        return lax.fori_loop(0, GROUP, step, carry)

    groups = (jnp.minimum(stops[-1], capacity) + GROUP - 1) // GROUP
    return lax.fori_loop(0, groups, group, (jnp.zeros_like(pool, F32, (HV, V, K)), results))[1]


def _tokens(x: dict[str, jax.Array], places: jax.Array, present: jax.Array, rule: Rule) -> Tokens:
    """[chunk, HV, token, ...], with zeros past the end of a sequence."""
    if "qkv" in x:
        tokens = unpack(x | {k: take_tokens(x[k], places) for k in ("qkv", "a", "b")}, rule)
    else:
        q, k, v, g, beta = (take_tokens(x[name], places) for name in Tokens._fields)
        tokens = prepare(q, k, v, g, beta, rule)
    return Tokens(*(where_rows(present, y).swapaxes(1, 2) for y in tokens))


def _prepare(tokens: Tokens) -> Chunk:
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
