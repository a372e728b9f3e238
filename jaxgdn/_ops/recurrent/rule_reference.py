"""The delta rule in plain chunked JAX, which JAX can differentiate on any device.

The equations are those of `pallas_kernels.prefill`, in float32. A scan takes the chunks in turn,
and keeps only each one's first state for the backward pass, which computes the rest again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxgdn._core.signature import Signature
from jaxgdn._ops.indexing import Spans, take_tokens, where_rows
from jaxgdn._ops.recurrent.decode_reference import F32, steps
from pallas_kernels.spec import CHUNK, NEGLIGIBLE, Heads, ReadyTokens, Rule, kept_types, state_rows

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def forward(
    tokens: ReadyTokens,
    initial_state: jax.Array,
    cu_seqlens: jax.Array | None,
    segment_ids: jax.Array | None,
    *,
    rule: Rule,
    keeps: bool,
    together: bool = True,
) -> tuple[Any, ...]:
    types = kept_types(len(tokens.q), *initial_state.shape)
    kept = [jnp.zeros(*x) if keeps else None for x in types]
    if not tokens.v.size or not initial_state.size:
        return jnp.zeros_like(tokens.v), initial_state, *kept
    # Their gradients are summed over the chunks, which needs more than 16 bits.
    A_log, dt_bias = jax.tree.map(lambda x: x.astype(F32), (tokens.A_log, tokens.dt_bias))
    heads = Heads.of(tokens, initial_state)

    def advance(state: jax.Array, arrays: Any, live: jax.Array, starts: jax.Array) -> Any:
        given = ReadyTokens._make([*arrays, A_log, dt_bias])
        chunk = jax.checkpoint(functools.partial(_chunk, heads, rule), prevent_cse=False)
        return chunk(checkpoint_name(state, "gated_delta_rule"), given, live, starts)

    if cu_seqlens is None:
        run = _rows if together else _in_turn
        return *run(advance, tokens[:6], initial_state, segment_ids), *kept
    return *_sequences(advance, tokens[:6], initial_state, cu_seqlens), *kept


def backward(
    tokens: ReadyTokens,
    initial_state: jax.Array,
    cu_seqlens: jax.Array | None,
    segment_ids: jax.Array | None,
    kept: Any,
    d_out: jax.Array,
    d_final: jax.Array,
    *,
    rule: Rule,
    together: bool = True,
) -> tuple[Any, ...]:
    def outputs(tokens: ReadyTokens, states: jax.Array) -> tuple[Any, ...]:
        operands = tokens, states, cu_seqlens, segment_ids
        return forward(*operands, rule=rule, keeps=False, together=together)[:2]

    A_log = None if tokens.A_log is None else tokens.A_log.astype(F32)
    g = tokens.g if tokens.g.ndim == 3 else tokens.g.astype(F32)
    _, pull_back = jax.vjp(outputs, tokens._replace(g=g, A_log=A_log), initial_state)
    d, d_initial = pull_back((d_out, d_final))
    strength = d.beta if d.b is None else d.b
    shares = None if A_log is None else jnp.zeros(strength.shape, F32).at[:1].set(d.A_log)
    return *d[:4], strength, shares, d_initial


def row_by_row(signature: Signature, function: Any, arrays: Any, options: Sequence[Any]) -> Any:
    """For deterministic mode, because XLA picks the order of a sum from the shapes around it."""
    return signature.call(functools.partial(function, together=False), [*arrays, *options])


def _rows(advance: Any, arrays: Any, states: jax.Array, segment_ids: jax.Array | None) -> Any:
    """Rows of one length advance together."""
    rows, length = len(states), len(arrays[0]) // len(states)
    ids = jnp.ones((rows, length)) if segment_ids is None else segment_ids.reshape(rows, length)
    live, size = ids != 0, min(length, CHUNK)
    # A row's first document is no start, for it continues the row's state.
    starts = live & (ids != jnp.roll(ids, 1, axis=1)) & (jnp.cumsum(live, axis=1) > 1)

    def chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    batched = jax.tree.map(lambda x: x.reshape(rows, length, *x.shape[1:]), arrays)
    given = jax.tree.map(chunks, (batched, live, starts))
    states, out = lax.scan(lambda state, x: advance(state, *x), states, given)
    out = out.swapaxes(0, 1).reshape(rows, -1, *out.shape[3:])[:, :length]
    return out.reshape(arrays[2].shape), states


def _in_turn(advance: Any, arrays: Any, states: jax.Array, segment_ids: jax.Array | None) -> Any:
    def rows(x: jax.Array) -> jax.Array:
        """A last row of zeros keeps XLA from treating a batch of one as a special case."""
        x = x.reshape(len(states), -1, *x.shape[1:])
        return jnp.concatenate([x, jnp.zeros_like(x[:1])])

    given = jax.tree.map(rows, (arrays, states, segment_ids))
    out, final = lax.map(lambda row: _rows(advance, *row), given)
    return out[:-1].reshape(arrays[2].shape), final[:-1, 0]


def _sequences(advance: Any, arrays: Any, states: jax.Array, cu_seqlens: jax.Array) -> Any:
    """Each sequence gets chunks of its own. There are as many as any offsets could need."""
    total, spans = len(arrays[0]), Spans.of(cu_seqlens, len(arrays[0]))
    counts = (spans.lengths + CHUNK - 1) // CHUNK
    stops, numbers = jnp.cumsum(counts), jnp.arange(state_rows(total, len(states)))
    sequence = jnp.minimum(jnp.searchsorted(stops, numbers, side="right"), len(states) - 1)
    firsts = spans.starts[sequence] + (numbers - (stops - counts)[sequence]) * CHUNK
    places = firsts[:, None] + jnp.arange(CHUNK)
    live = places < spans.ends[sequence, None]
    places = jnp.where(live, places, total)

    def one(states: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        n, arrays, live = chunk
        state, out = advance(lax.dynamic_slice_in_dim(states, n, 1), arrays, live, live & False)
        return lax.dynamic_update_slice_in_dim(states, state, n, 0), out[0]

    gathered = jax.tree.map(lambda x: take_tokens(x, places[:, None]), arrays)
    states = where_rows(spans.sound, states, jnp.nan)
    states, out = lax.scan(one, states, (sequence, gathered, live[:, None]))
    return jnp.zeros_like(arrays[2]).at[places].set(out, mode="drop"), states


def _chunk(
    heads: Heads,
    rule: Rule,
    state: jax.Array,
    tokens: ReadyTokens,
    live: jax.Array,
    starts: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The next states and the outputs, for tokens [rows, token, ...].

    Those that are not `live` change nothing, and those that are `starts` find a state of zero.
    """
    # Masking only the activated tokens would let a NaN reach a gradient.
    arrays = jax.tree.map(functools.partial(where_rows, live), tokens[:6])
    activated = steps(ReadyTokens._make([*arrays, *tokens[6:]]), heads, rule)
    q, k, v, g, beta = (where_rows(live, x).swapaxes(1, 2) for x in activated)

    document = jnp.cumsum(starts, axis=1)[:, None, :, None]
    before = jnp.tril(document == document.mT, -1)
    diagonal = jnp.eye(live.shape[1], dtype=bool)
    # The log decay within a token's document, up to that token and after it.
    g = jnp.where(g < NEGLIGIBLE, NEGLIGIBLE, g)
    since, until = (_einsum("bts,bhsk->bhtk", x[:, 0], g) for x in (before | diagonal, before.mT))
    # A token's pair with itself stays out of these differences. Its two terms in the gate's
    # gradient would cancel, and at strong decay their rounding exceeds all the others.
    logs = since[:, :, :, None] - since[:, :, None]
    between = jnp.exp(jnp.where(before[..., None], logs, -jnp.inf))

    def pairs(x: jax.Array) -> jax.Array:
        if heads.kda:
            return jnp.sum(x[:, :, :, None] * k[:, :, None] * between, axis=-1)
        return _einsum("bhtk,bhsk->bhts", x, k) * between[..., 0]

    from_state = jnp.where(document == 0, jnp.exp(since), 0)
    to_end = jnp.where(document == document[:, :, -1:], jnp.exp(until), 0)
    unpredicted = beta * (v - _einsum("bhtk,bhvk->bhtv", k * from_state, state))
    deltas = _product(_inverse(beta * pairs(k)), unpredicted)
    out = _einsum("bhtk,bhvk->bhtv", q * from_state, state) + _product(pairs(q), deltas)
    out += jnp.sum(q * k, axis=-1, keepdims=True) * deltas
    state = state * from_state[:, :, -1:] + _einsum("bhtv,bhtk->bhvk", deltas, k * to_end)
    return state, where_rows(live, out.swapaxes(1, 2)).astype(tokens.v.dtype)


_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """(I + lower)^-1 for a strictly lower matrix, from diagonal blocks that double in size."""
    size = lower.shape[-1]
    apart = jnp.arange(size)[:, None] ^ jnp.arange(size)
    inverse = (identity := jnp.eye(size, dtype=F32)) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _product(_product(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    # Where a repeated key has a beta of 2, no error fades. A Newton step removes most of it.
    return inverse + _product(inverse, identity - inverse - _product(lower, inverse))


@_inverse.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_product(_product(inverse, *tangents), inverse)
