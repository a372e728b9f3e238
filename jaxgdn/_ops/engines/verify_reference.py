"""Drafts for engines that keep a state or a record for each. Tokens go one by one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.indexing import Spans, is_live, take, targets, where_rows, write
from jaxgdn._ops.recurrent.decode_reference import F32, Steps, step, steps
from pallas_kernels.engines.spec import RawRing, Scratch, SplitTokens
from pallas_kernels.spec import Heads, InPlace, Rule, Tokens

#: The arrays that a walk fills, by name.
Held = dict[str, jax.Array]


def record(
    tokens: SplitTokens,
    pool: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    parents: jax.Array | None,
    scratch: Scratch | None,
    raw: RawRing | None,
    *,
    rule: Rule,
    update: bool,
    round_beta: bool,
) -> tuple[jax.Array]:
    heads = Heads.of(tokens, pool)
    qkv = jnp.concatenate([x.reshape(len(x), -1) for x in tokens[:3]], axis=1)
    packed = Tokens(qkv, *tokens[3:])
    cells = (scratch._asdict() if scratch else {}) | (raw._asdict() if raw else {})

    def one(held: Held, state: jax.Array, place: jax.Array, at: jax.Array, live: jax.Array) -> Any:
        token = steps(packed, heads, rule, at)
        if round_beta:
            token = token._replace(beta=token.beta.astype(tokens.b.dtype).astype(F32))
        if scratch and parents is not None:
            parent, (rows, most) = take(parents.T, place), held["snapshots"].shape[:2]
            jumps = (parent >= 0) & (parent < jnp.minimum(place - 1, most))
            jumps &= (scratch.scratch_rows >= 0) & (scratch.scratch_rows < rows)
            earlier = held["snapshots"].at[scratch.scratch_rows, parent].get(mode="clip")
            state = where_rows(jumps, earlier.astype(F32), state)
        state, out, delta = step(state, token)
        g = token.g if heads.kda else token.g[..., 0]
        if scratch:
            kept = {"snapshots": state, "deltas": delta, "keys": token.k, "log_decays": g}
            held = _put(held, kept, scratch.scratch_rows, live, place)
        if raw:
            kept = {"raw_values": token.v, "raw_keys": take(tokens.k, at), "raw_log_decays": g}
            kept |= {"betas": token.beta[..., 0]}
            held = _put(held, kept, raw.ring_rows, live, slice(None), place)
        return held, state, out

    out, state = _walk(one, packed, pool, slots, cu_seqlens, cells)
    if update:
        write(pool, slots, state)
    return (out,)


def into_slots(
    tokens: Tokens,
    pool: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    accepted: jax.Array,
    *,
    rule: Rule,
) -> tuple[jax.Array]:
    def slot_of(places: jax.Array) -> jax.Array:
        chosen = slots.at[jnp.arange(len(slots)), places]
        return chosen.get(mode="fill", fill_value=-1, wrap_negative_indices=False)

    sound = (accepted >= 1) & (accepted <= slots.shape[1])

    def one(held: Held, state: jax.Array, place: jax.Array, at: jax.Array, live: jax.Array) -> Any:
        token: Steps = steps(tokens, Heads.of(tokens, pool), rule, at)
        state, out, _ = step(where_rows(sound, state, jnp.nan), token)
        return _put(held, {"pool": state}, slot_of(place), live), state, out

    first = slot_of(jnp.where(sound, accepted - 1, 0))
    return (_walk(one, tokens, pool, first, cu_seqlens, {"pool": pool})[0],)


def _walk(
    one: Callable[..., Any],
    tokens: Tokens,
    pool: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    cells: dict[str, Any],
) -> tuple[jax.Array, jax.Array]:
    """Calls `one` for the tokens at each place of all rows. Returns the outputs and last states."""
    total, served = len(tokens.qkv), is_live(slots, pool)
    spans = Spans.of(cu_seqlens, total)
    starts, lengths = spans.starts, jnp.where(served & spans.sound, spans.lengths, 0)

    def advance(place: jax.Array, carry: Any) -> Any:
        (held, state, out), live = carry, place < lengths
        held, new, outputs = one(held, state, place, starts + place, live)
        places = jnp.where(live, starts + place, total)
        out = out.at[places].set(outputs.astype(out.dtype), mode="drop")
        return held, where_rows(live, new, state), out

    held = {name: x.value for name, x in cells.items() if isinstance(x, InPlace)}
    out = jnp.zeros((total, *pool.shape[1:3]), tokens.qkv.dtype)
    start = held, take(pool.value, slots).astype(F32), out
    held, state, out = lax.fori_loop(0, lengths.max(initial=0), advance, start)
    for name, x in held.items():
        cells[name].value = x
    return spans.spoil(out, served & ~spans.sound), state


def _put(held: Held, values: Held, rows: jax.Array, live: jax.Array, *index: Any) -> Held:
    def put(x: jax.Array, value: jax.Array) -> jax.Array:
        return x.at[targets(x, rows, live), *index].set(value.astype(x.dtype), mode="drop")

    return held | {name: put(held[name], x) for name, x in values.items() if name in held}
