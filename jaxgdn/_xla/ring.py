"""Replay decode, flush, verify and commit: each rebuilds the state from its checkpoint and ring."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxgdn._xla.indexing import (
    draft_places,
    put,
    put_tokens,
    take,
    take_tokens,
    targets,
    where_rows,
)
from jaxgdn._xla.recurrence import F32, Tokens, step, unpack
from pallas_kernels.gates import NEGLIGIBLE
from pallas_kernels.launch import Results
from pallas_kernels.model import DRAFT_START, DRAFTS, LENGTH, Rule, is_live

RINGS = ("deltas", "keys", "log_decays")
Arrays = Mapping[str, jax.Array]


def cursor(x: Arrays, field: int) -> jax.Array:
    """One field of each row's cursor, on which all heads agree."""
    return jnp.clip(take(x["cursors"], x["slots"])[:, 0, field], 0, x["deltas"].shape[2])


def current_state(x: Arrays, count: jax.Array) -> jax.Array:
    """Each row's checkpoint, advanced by its first `count` records."""
    live = (jnp.arange(x["deltas"].shape[2]) < count[:, None])[:, None]
    deltas, keys, g = (where_rows(live, take(x[name], x["slots"]).astype(F32)) for name in RINGS)
    g = g if g.ndim == 4 else g[..., None]
    since = lax.cumsum(g, axis=2, reverse=True)
    later = jnp.concatenate([since[:, :, 1:], jnp.zeros_like(g[:, :, :1])], axis=2)
    keys = jnp.repeat(keys, deltas.shape[1] // keys.shape[1], axis=1) * jnp.exp(later)
    added = jnp.einsum("bhjv,bhjk->bhvk", deltas, keys, precision=lax.Precision.HIGHEST)
    return take(x["pool"], x["slots"]).astype(F32) * jnp.exp(since[:, :, :1]) + added


def replay_decode(*, rule: Rule, out_dtype: DTypeLike | None = None, **x: jax.Array) -> Results:
    slots, ring_length = x["slots"], x["deltas"].shape[2]
    live = is_live(slots, x["pool"])
    if "cursors" in x:
        count = cursor(x, LENGTH)
    else:
        count = x["write_pos"]
        live &= (count >= 0) & (count < ring_length)
    flushes = (count >= ring_length - 1) | (x.get("force_flush", 0) != 0)
    token = unpack(x, rule)
    state, out, delta = step(current_state(x, count), token)
    records = _records(x, token, delta)
    results = _write(x, count[:, None], [r[:, None] for r in records], (live & ~flushes)[:, None])
    if "cursors" in x:
        results |= _set_cursors(x, {LENGTH: jnp.where(flushes, 0, count + 1), DRAFTS: 0 * count})
    out = where_rows(live, out)[:, None].astype(out_dtype or x["qkv"].dtype)
    return results | {"out": out, "pool": put(x["pool"], slots, state, live & flushes)}


def flush(**x: jax.Array) -> Results:
    count = cursor(x, LENGTH)
    pool = put(x["pool"], x["slots"], current_state(x, count), count > 0)
    return {name: x[name] for name in RINGS} | {"pool": pool} | _set_cursors(x, {LENGTH: 0 * count})


def ancestry(x: Arrays, max_draft: int) -> jax.Array:
    """[rows, t, s]: whether draft s is draft t or an ancestor of it."""
    eye, rows = jnp.eye(max_draft, dtype=bool), x["slots"].shape[0]
    if "parents" not in x:
        return jnp.broadcast_to(jnp.tri(max_draft, dtype=bool), (rows, max_draft, max_draft))
    lines = jnp.broadcast_to(eye, (rows, max_draft, max_draft))
    for t in range(1, max_draft):
        is_parent = x["parents"][:, t, None] == jnp.arange(t)
        lines = lines.at[:, t].set(eye[t] | (is_parent[..., None] & lines[:, :t]).any(axis=1))
    return lines


def verify(*, rule: Rule, max_draft: int, **x: jax.Array) -> Results:
    slots, tokens = x["slots"], x["qkv"].shape[0]
    places, present = draft_places(x, tokens, max_draft)
    present &= is_live(slots, x["pool"])[:, None]
    drafts = unpack(x | {k: take_tokens(x[k], places) for k in ("qkv", "a", "b")}, rule)
    count = cursor(x, LENGTH)
    state = current_state(x, count)
    out, deltas = _solve(state, drafts, ancestry(x, max_draft))

    length = present.sum(axis=1, dtype=jnp.int32)
    folds = count + length > x["deltas"].shape[2]
    first = jnp.where(folds, 0, count)
    entries = first[:, None] + jnp.arange(max_draft)
    return {
        "out": put_tokens(out.astype(x["qkv"].dtype), places, present, tokens),
        "pool": put(x["pool"], slots, state, folds),
        **_write(x, entries, _records(x, drafts, deltas), present),
        **_set_cursors(x, {LENGTH: first, DRAFTS: length, DRAFT_START: first}),
    }


def accepted_path(accepted: jax.Array, drafts: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """For each row the accepted drafts' places, and which of those entries count."""
    if accepted.ndim == 1:
        path = jnp.broadcast_to(jnp.arange(most, dtype=jnp.int32), (accepted.shape[0], most))
        return path, path < jnp.minimum(accepted, drafts)[:, None]
    previous = jnp.pad(accepted, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    valid = (accepted > previous) & (accepted < drafts[:, None])
    return accepted, jnp.cumsum(~valid, axis=1) == 0


def commit(**x: jax.Array) -> Results:
    ring_length = x["deltas"].shape[2]
    length, start = cursor(x, LENGTH), cursor(x, DRAFT_START)
    drafts = jnp.minimum(cursor(x, DRAFTS), ring_length - jnp.maximum(start, length))
    path, keep = accepted_path(x["accepted"], drafts, ring_length)
    sources = x["slots"][:, None], slice(None), start[:, None] + path
    records = [x[name].at[sources].get(mode="clip") for name in RINGS]
    entries = length[:, None] + jnp.arange(path.shape[1])
    cursors = {LENGTH: length + keep.sum(axis=1, dtype=jnp.int32), DRAFTS: 0 * length}
    return _write(x, entries, records, keep) | _set_cursors(x, cursors)


def _solve(state: jax.Array, drafts: Tokens, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Outputs and deltas [rows, draft, HV, V], with no state but the one they all start from."""
    steps = jnp.maximum(drafts.g, NEGLIGIBLE)
    paths = where_rows(lines, steps[:, None]).sum(axis=2)

    def one(deltas: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        since = jnp.exp(jnp.minimum(paths[:, t, None] - paths, 0.0))

        def read(probe: jax.Array, deltas: jax.Array) -> jax.Array:
            dots = jnp.sum(drafts.k * since * probe[:, None], axis=-1, keepdims=True)
            old = jnp.sum(state * (probe * jnp.exp(paths[:, t]))[..., None, :], axis=-1)
            return old + where_rows(lines[:, t], deltas * dots).sum(axis=1)

        delta = drafts.beta[:, t] * (drafts.v[:, t] - read(drafts.k[:, t], deltas))
        deltas = deltas.at[:, t].set(delta)
        return deltas, read(drafts.q[:, t], deltas)

    deltas, out = lax.scan(one, jnp.zeros_like(drafts.v), jnp.arange(lines.shape[1]))
    return out.swapaxes(0, 1), deltas


def _records(x: Arrays, tokens: Tokens, deltas: jax.Array) -> list[jax.Array]:
    group = x["deltas"].shape[1] // x["keys"].shape[1]
    g = tokens.g if x["log_decays"].ndim == 4 else tokens.g[..., 0]
    return [deltas, tokens.k[..., ::group, :], g]


def _write(x: Arrays, entries: jax.Array, records: list[jax.Array], keep: jax.Array) -> Results:
    """Stores records [rows, n, heads, ...] at `entries` [rows, n]."""
    index = targets(x["deltas"], x["slots"][:, None], keep), slice(None), entries
    return {
        name: x[name].at[index].set(record.astype(x[name].dtype), mode="drop")
        for name, record in zip(RINGS, records, strict=True)
    }


def _set_cursors(x: Arrays, fields: Mapping[int, jax.Array]) -> Results:
    cursors, slots = x["cursors"], targets(x["cursors"], x["slots"])
    for field, value in fields.items():
        cursors = cursors.at[slots, :, field].set(value[:, None], mode="drop")
    return {"cursors": cursors}
