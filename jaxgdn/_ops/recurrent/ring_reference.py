"""Replay decode, flush, verify and commit: each rebuilds the state from its checkpoint and ring."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.indexing import (
    Drafts,
    is_live,
    read,
    read_live,
    take,
    take_live,
    targets,
    where_rows,
    write,
)
from jaxgdn._ops.recurrent.decode_reference import F32, Steps, step, steps, without_padding
from jaxgdn._state import compressed
from jaxgdn._state.compressed import Pending
from pallas_kernels.spec import (
    BRANCH_BIT,
    DRAFT_START,
    DRAFTS,
    LENGTH,
    NEGLIGIBLE,
    Heads,
    InPlace,
    Ring,
    Rule,
    Tokens,
    is_compressed,
)


def cursors_of(ring: Ring, slots: jax.Array) -> jax.Array:
    """[field, row], with zeros for padding. All heads agree on them."""
    return read_live(ring.cursors, slots)[:, 0].T


def pending(ring: Ring, which: jax.Array, count: jax.Array) -> Pending:
    """The first `count` records of each row's ring. A count that does not fit it gives NaN."""
    live = (jnp.arange(ring.length) < count[:, None])[:, None]
    rows = take(ring.deltas.value, which), read(ring.keys, which), read(ring.log_decays, which)
    deltas, keys, g = (where_rows(live, x.astype(F32)) for x in rows)
    g = g if g.ndim == 4 else g[..., None]
    since = lax.cumsum(g, axis=2, reverse=True)
    later = jnp.concatenate([since[:, :, 1:], jnp.zeros_like(g[:, :, :1])], axis=2)
    keys = jnp.repeat(keys, deltas.shape[1] // keys.shape[1], axis=1) * jnp.exp(later)
    sound = (count >= 0) & (count <= ring.length)
    return Pending(where_rows(sound, jnp.exp(since[:, :, :1]), jnp.nan), deltas, keys)


def current_state(pool: InPlace, slots: jax.Array, records: Pending) -> jax.Array:
    rows = take_live(pool.value, slots)
    return records.apply(compressed.widen(rows) if is_compressed(pool) else rows.astype(F32))


def read_states(pool: jax.Array, ring: Ring, slots: jax.Array) -> tuple[jax.Array]:
    ring = Ring(*map(InPlace, ring))
    records = pending(ring, slots, cursors_of(ring, slots)[LENGTH])
    return (current_state(InPlace(pool), slots, records),)


def _fold(
    pool: InPlace, slots: jax.Array, records: Pending, states: jax.Array, wanted: jax.Array
) -> None:
    """Makes `states`, which `records` have led to, the checkpoints of the `wanted` rows."""
    if is_compressed(pool):
        heads = read(pool, slots)
        states = lax.cond(wanted.any(), compressed.fold, lambda x, *_: x, heads, records, states)
    write(pool, slots, states, wanted)


def _rings_of(pool: InPlace, ring: Ring, slots: jax.Array, requests: jax.Array | None) -> jax.Array:
    """Each slot has its own ring, unless those go with `requests`."""
    if requests is None:
        return slots
    return jnp.where(is_live(slots, pool), jnp.clip(requests, 0, ring.deltas.shape[0] - 1), -1)


def replay_decode(
    tokens: Tokens,
    pool: InPlace,
    ring: Ring,
    slots: jax.Array,
    force_flush: jax.Array | None,
    write_pos: jax.Array | None = None,
    *,
    rule: Rule,
    out_dtype: str | None,
    requests: jax.Array | None = None,
) -> tuple[jax.Array]:
    heads, live = Heads.of(tokens, pool), is_live(slots, pool)
    which = _rings_of(pool, ring, slots, requests)
    filler = jnp.where(live, jnp.nan, 0)[:, None, None]
    if write_pos is None:
        count = cursors_of(ring, which)[LENGTH]
    else:
        live &= (write_pos >= 0) & (write_pos < ring.length)
        count = jnp.where(live, write_pos, 0)
    flushes = (count >= ring.length - 1) | (force_flush is not None and force_flush != 0)
    token, history = steps(without_padding(tokens, live), heads, rule), pending(ring, which, count)
    count = jnp.clip(count, 0, ring.length)
    state, out, delta = step(current_state(pool, slots, history), token)
    records = [record[:, None] for record in _records(heads, token, delta)]
    _append(ring, which, count[:, None], records, (live & ~flushes)[:, None])
    if write_pos is None:
        set_cursors(ring, which, {LENGTH: jnp.where(flushes, 0, count + 1), DRAFTS: 0 * count})
    _fold(pool, slots, history.then(jnp.exp(token.g), delta, token.k), state, live & flushes)
    return (where_rows(live, out, filler)[:, None].astype(out_dtype or tokens.qkv.dtype),)


def flush(pool: InPlace, ring: Ring, slots: jax.Array, *, drop_drafts: bool) -> tuple[()]:
    count = cursors_of(ring, slots)[LENGTH]
    history = pending(ring, slots, count)
    _fold(pool, slots, history, current_state(pool, slots, history), count != 0)
    set_cursors(ring, slots, dict.fromkeys([LENGTH, *[DRAFTS] * drop_drafts], 0 * count))
    return ()


def ancestry(parents: jax.Array | None, rows: int, max_draft: int) -> jax.Array:
    """[rows, t, s]: whether draft s is draft t or an ancestor of it."""
    eye = jnp.eye(max_draft, dtype=bool)
    if parents is None:
        return jnp.broadcast_to(jnp.tri(max_draft, dtype=bool), (rows, max_draft, max_draft))
    lines = jnp.broadcast_to(eye, (rows, max_draft, max_draft))
    for t in range(1, max_draft):
        is_parent = parents[:, t, None] == jnp.arange(t)
        lines = lines.at[:, t].set(eye[t] | (is_parent[..., None] & lines[:, :t]).any(axis=1))
    return lines


def orphans(parents: jax.Array | None, present: jax.Array) -> jax.Array:
    """[rows, max_draft]: the drafts, but for the first, whose parent is not an earlier one."""
    place = jnp.arange(present.shape[1])
    return present & (place > 0) & (parents is not None and parents >= place)


def verify(
    tokens: Tokens,
    pool: InPlace,
    ring: Ring,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    parents: jax.Array | None,
    requests: jax.Array | None = None,
    *,
    rule: Rule,
    max_draft: int,
) -> tuple[jax.Array]:
    given = Drafts.of(cu_seqlens, is_live(slots, pool), len(tokens.qkv), max_draft)
    heads, place = Heads.of(tokens, pool), jnp.arange(max_draft)
    which = _rings_of(pool, ring, slots, requests)
    drafts, count = steps(tokens, heads, rule, given.places), cursors_of(ring, which)[LENGTH]
    drafts = drafts._replace(v=where_rows(~orphans(parents, given.present), drafts.v, jnp.nan))
    history, count = pending(ring, which, count), jnp.clip(count, 0, ring.length)
    state = current_state(pool, slots, history)
    out, deltas = _solve(state, drafts, ancestry(parents, len(slots), max_draft))

    folds = count + given.counts > ring.length
    first = jnp.where(folds, 0, count)
    _fold(pool, slots, history, state, folds)
    _append(ring, which, first[:, None] + place, _records(heads, drafts, deltas), given.present)
    start = first
    if parents is not None:
        branched = jnp.cumsum((parents != place - 1) & (place > 0), axis=1) > 0
        start += (branched & given.present).sum(axis=1, dtype=jnp.int32) << BRANCH_BIT
    set_cursors(ring, which, {LENGTH: first, DRAFTS: given.counts, DRAFT_START: start})
    return (given.pack(out.astype(tokens.qkv.dtype)),)


def accepted_path(
    accepted: jax.Array, drafts: jax.Array, start: jax.Array, most: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row: the accepted drafts' places, which of those count, and whether all can.

    `drafts` and `start` are the cursors' fields.
    """
    chain = jnp.maximum(drafts - (start >> BRANCH_BIT), 0)
    if accepted.ndim == 1:
        path = jnp.broadcast_to(jnp.arange(most, dtype=jnp.int32), (accepted.shape[0], most))
        sound = (accepted >= 0) & (accepted <= chain)
        return path, path < jnp.minimum(accepted, drafts)[:, None], sound
    previous = jnp.pad(accepted, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    keep = jnp.cumsum((accepted <= previous) | (accepted >= drafts[:, None]), axis=1) == 0
    linked = (accepted == jnp.arange(accepted.shape[1])) | (accepted >= chain[:, None])
    return accepted, keep, ((accepted < 0) | (keep & linked)).all(axis=1)


def commit(ring: Ring, slots: jax.Array, accepted: jax.Array) -> tuple[()]:
    spoil(ring, jnp.where(keep_drafts(ring, slots, accepted), -1, slots))
    return ()


def spoil(ring: Ring, slots: jax.Array) -> None:
    """Makes the states NaN, through their first record."""
    first = ring.deltas.value.at[targets(ring.deltas, slots), :, 0]
    ring.deltas.value = first.set(jnp.nan, mode="drop")
    set_cursors(ring, slots, {LENGTH: jnp.ones_like(slots)})


def keep_drafts(ring: Ring, slots: jax.Array, accepted: jax.Array) -> jax.Array:
    """Returns whether each row could keep all that it accepts."""
    length, drafts, start = cursors_of(ring, slots)
    length, first = (jnp.clip(x, 0, ring.length) for x in (length, start % (1 << BRANCH_BIT)))
    drafts = jnp.clip(drafts, 0, ring.length - jnp.maximum(first, length))
    path, keep, sound = accepted_path(accepted, drafts, start, ring.length)
    sources = jnp.arange(len(slots))[:, None], slice(None), first[:, None] + path
    records = [read(x, slots).at[sources].get(mode="clip") for x in ring[:3]]
    _append(ring, slots, length[:, None] + jnp.arange(path.shape[1]), records, keep)
    kept = keep.sum(axis=1, dtype=jnp.int32)
    set_cursors(ring, slots, {LENGTH: length + kept, DRAFTS: 0 * length})
    return sound


def _solve(state: jax.Array, drafts: Steps, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Outputs and deltas [rows, draft, HV, V], with no state but the one they all start from."""
    paths = where_rows(lines, jnp.maximum(drafts.g, NEGLIGIBLE)[:, None]).sum(axis=2)

    def one(deltas: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        since = jnp.exp(jnp.minimum(paths[:, t, None] - paths, 0.0))

        def times(probe: jax.Array, deltas: jax.Array) -> jax.Array:
            dots = jnp.sum(drafts.k * since * probe[:, None], axis=-1, keepdims=True)
            old = jnp.sum(state * (probe * jnp.exp(paths[:, t]))[..., None, :], axis=-1)
            return old + where_rows(lines[:, t], deltas * dots).sum(axis=1)

        delta = drafts.beta[:, t] * (drafts.v[:, t] - times(drafts.k[:, t], deltas))
        deltas = deltas.at[:, t].set(delta)
        return deltas, times(drafts.q[:, t], deltas)

    deltas, out = lax.scan(one, jnp.zeros_like(drafts.v), jnp.arange(lines.shape[1]))
    return out.swapaxes(0, 1), deltas


def _records(heads: Heads, tokens: Steps, deltas: jax.Array) -> list[jax.Array]:
    return [deltas, tokens.k[..., :: heads.group, :], tokens.g if heads.kda else tokens.g[..., 0]]


def _append(
    ring: Ring, slots: jax.Array, entries: jax.Array, records: list[jax.Array], keep: jax.Array
) -> None:
    """Stores records [rows, n, heads, ...] at `entries` [rows, n]."""
    index = targets(ring.deltas, slots[:, None], keep), slice(None), entries
    for x, record in zip(ring[:3], records, strict=True):
        x.value = x.value.at[index].set(record.astype(x.dtype), mode="drop")


def set_cursors(ring: Ring, slots: jax.Array, fields: dict[int, jax.Array]) -> None:
    for field, value in fields.items():
        place = ring.cursors.value.at[targets(ring.cursors, slots), :, field]
        ring.cursors.value = place.set(value[:, None], mode="drop")
