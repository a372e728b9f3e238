"""The causal conv."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._xla.indexing import (
    Drafts,
    Spans,
    is_live,
    read,
    read_live,
    take,
    take_live,
    take_tokens,
    targets,
    where_rows,
    write,
)
from jaxgdn._xla.recurrence import F32
from jaxgdn._xla.ring import accepted_path, orphans
from pallas_kernels.spec import InPlace, Links, Saves, Windows


def _convolve(
    windows: jax.Array, weight: jax.Array, bias: jax.Array | None, activation: str | None
) -> jax.Array:
    """From windows [..., C, W], oldest input first."""
    y = jnp.sum(windows * weight.astype(F32), axis=-1) + (0 if bias is None else bias)
    return jax.nn.silu(y) if activation else y


def _extend(history: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.concatenate([history.astype(F32), value.astype(F32)[..., None]], axis=-1)


def _read(state: InPlace, slots: jax.Array, weight: jax.Array) -> jax.Array:
    return read_live(state, slots)[..., : weight.shape[1] - 1]


def _write(state: InPlace, slots: jax.Array, values: jax.Array, keep: Any = True) -> None:
    """Sets the first columns, and leaves those of a wider state."""
    columns = state.value.at[targets(state, slots, keep), :, : values.shape[2]]
    state.value = columns.set(values.astype(state.dtype), mode="drop")


def decode(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: InPlace,
    slots: jax.Array,
    *,
    activation: str | None,
) -> tuple[jax.Array]:
    live = is_live(slots, state)
    windows = _extend(_read(state, slots, weight), where_rows(live, x))
    _write(state, slots, windows[..., 1:])
    out = _convolve(windows, weight, bias, activation)
    return (where_rows(live, out).astype(x.dtype),)


def prefill(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    fresh: jax.Array | None,
    saves: Saves | None,
    *,
    activation: str | None,
) -> tuple[jax.Array]:
    if not len(slots):
        return (jnp.zeros_like(x),)
    width, spans, live = weight.shape[1], Spans.of(cu_seqlens, len(x)), is_live(slots, state)
    starts, ends, sound = spans
    history = _read(state, slots, weight)
    history = history if fresh is None else where_rows(fresh == 0, history)

    def inputs(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """A sequence's input at a packed place, which before its start is its history."""
        since = place - starts[sequence]
        old = history[sequence, :, jnp.clip(since + width - 1, 0, width - 2)]
        return where_rows(since >= 0, take_tokens(x, place).astype(F32), old.astype(F32))

    def keep(targets: jax.Array, places: jax.Array, sound: jax.Array) -> None:
        window = [inputs(rows, places - back) for back in range(width - 1, 0, -1)]
        _write(state, targets, where_rows(sound, jnp.stack(window, axis=-1), jnp.nan), live)

    token, rows = jnp.arange(len(x)), jnp.arange(len(slots))
    owner = jnp.minimum(jnp.searchsorted(lax.cummax(ends), token, side="right"), len(slots) - 1)
    present = (token >= starts[owner]) & (token < ends[owner]) & live[owner]
    windows = jnp.stack([inputs(owner, token - back) for back in reversed(range(width))], axis=-1)
    keep(slots, ends, sound)
    if saves:
        cuts = jnp.clip(saves.save_at, 0, spans.lengths)
        possible = sound & (cuts == saves.save_at) & (saves.save_slots != slots)
        keep(saves.save_slots, starts + cuts, possible)
    out = where_rows(present, _convolve(where_rows(present, windows), weight, bias, activation))
    return (spans.spoil(out.astype(x.dtype), live & ~sound),)


def resume(*operands: Any, activation: str | None, split: int | None) -> tuple[jax.Array]:
    x, weight, bias, state, slots, cu_seqlens, resumes, saves = operands
    fresh = jnp.ones_like(slots) if resumes is None else resumes == 0
    [out] = prefill(x, weight, bias, state, slots, cu_seqlens, fresh, saves, activation=activation)
    return (out.reshape(len(out), out.shape[1] // split, split).swapaxes(0, 1) if split else out,)


def _along(history: jax.Array, values: jax.Array, parents: jax.Array | None) -> jax.Array:
    """The windows [rows, drafts, C, W] of `values` [rows, drafts, C], through their ancestors."""
    (rows, _, held), draft = history.shape, jnp.arange(values.shape[1])
    # A row's inputs are its history and then its drafts. A window walks back through them.
    inputs = jnp.concatenate([history.swapaxes(1, 2), values], axis=1, dtype=F32)
    parents = jnp.broadcast_to(draft - 1, values.shape[:2]) if parents is None else parents
    parents = jnp.where((parents >= 0) & (parents < draft), parents, -1)
    path = [jnp.broadcast_to(draft, parents.shape)]
    for _ in range(held):
        earlier = jnp.take_along_axis(parents, jnp.maximum(path[-1], 0), axis=1)
        path.append(jnp.where(path[-1] < 0, path[-1] - 1, earlier))
    taps = [inputs[jnp.arange(rows)[:, None], held + place] for place in reversed(path)]
    return jnp.stack(taps, axis=-1)


def verify(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: jax.Array,
    drafts: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    parents: jax.Array | None,
    *,
    activation: str | None,
) -> tuple[jax.Array]:
    given = Drafts.of(cu_seqlens, is_live(slots, state), len(x), drafts.shape[1])
    values, place = take_tokens(x, given.places), jnp.arange(drafts.shape[1])
    values = where_rows(~orphans(parents, given.present), values, jnp.nan)
    out = _convolve(_along(take_live(state, slots), values, parents), weight, bias, activation)
    kept = drafts.value.at[targets(drafts, slots[:, None], given.present), place]
    drafts.value = kept.set(values.astype(drafts.dtype), mode="drop")
    return (given.pack(out.astype(x.dtype)),)


def commit(
    state: InPlace, drafts: jax.Array, cursors: jax.Array, slots: jax.Array, accepted: jax.Array
) -> tuple[()]:
    _, pending, start = take(cursors, slots)[:, 0].T
    pending = jnp.minimum(pending, drafts.shape[1])
    path, keep, sound = accepted_path(accepted, pending, start, drafts.shape[1])
    kept = drafts.at[slots[:, None], path].get(mode="clip").swapaxes(1, 2).astype(state.dtype)
    taps = keep.sum(axis=1)[:, None, None] + jnp.arange(state.shape[2])
    inputs = jnp.concatenate([read(state, slots), kept], axis=2)
    write(state, slots, where_rows(sound, jnp.take_along_axis(inputs, taps, axis=2), jnp.nan))
    return ()


def _roll(
    state: InPlace,
    slots: jax.Array,
    accepted: jax.Array,
    values: jax.Array,
    counts: jax.Array | int,
    held: int,
) -> jax.Array:
    """Returns the history up to the last accepted draft, and puts `counts` new drafts after it."""
    old = read(state, slots)
    first = jnp.clip(accepted, 1, old.shape[2] - held + 1) - 1
    history = jnp.take_along_axis(old, first[:, None, None] + jnp.arange(held), axis=2)
    history = where_rows(accepted == first + 1, history, jnp.nan)
    new = jnp.concatenate([history[..., 1:], values.swapaxes(1, 2).astype(old.dtype)], axis=2)
    counts, column = jnp.reshape(counts, (-1, 1, 1)), jnp.arange(new.shape[2])
    fills = (counts > 0) & (column < held - 1 + counts)
    _write(state, slots, jnp.where(fills, new, old[..., : len(column)]))
    return history


def roll(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: InPlace,
    slots: jax.Array,
    cu_seqlens: jax.Array,
    accepted: jax.Array,
    *,
    max_draft: int,
    activation: str | None,
) -> tuple[jax.Array]:
    given = Drafts.of(cu_seqlens, is_live(slots, state), len(x), max_draft)
    values = take_tokens(x, given.places)
    history = _roll(state, slots, accepted, values, given.counts, weight.shape[1] - 1)
    out = _convolve(_along(history, values, None), weight, bias, activation)
    return (given.pack(out.astype(x.dtype)),)


def _parents(links: Links) -> jax.Array:
    """Goes back through a draft's elder siblings, to the draft whose first child is the eldest."""
    draft = jnp.arange(links.children.shape[1], dtype=jnp.int32)

    def step(found: tuple[jax.Array, jax.Array], t: jax.Array) -> tuple[Any, None]:
        (eldest, parent), (child, sibling) = found, (x[:, t, None] for x in links)
        parent = jnp.where((child == eldest) & (t < eldest), t, parent)
        return (jnp.where((sibling == eldest) & (t < eldest), t, eldest), parent), None

    roots = jnp.zeros_like(links.children)
    return lax.scan(step, (roots + draft, roots), draft, reverse=True)[0][1]


def speculate(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: InPlace,
    slots: jax.Array,
    accepted: jax.Array | None,
    kept: Windows | None,
    links: Links | None,
    *,
    activation: str | None,
) -> tuple[jax.Array | None, jax.Array]:
    values, held, live = x.swapaxes(1, 2), weight.shape[1] - 1, is_live(slots, state)
    if accepted is None:
        history = _read(state, slots, weight)
        _write(state, slots, jnp.concatenate([history, x], axis=2, dtype=F32)[..., -held:])
    else:
        history = _roll(state, slots, accepted, values, x.shape[2], held)
    parents = links and _parents(links)
    windows = _along(history, values, parents)
    if kept and kept.trails:
        trails = jnp.concatenate([history[..., 1:], x], axis=2, dtype=F32)
        _write(kept.trails, kept.scratch_rows, trails, live)
    elif kept and kept.windows:
        steps = kept.windows.value.at[targets(kept.windows, kept.scratch_rows, live), : x.shape[2]]
        kept.windows.value = steps.set(windows[..., 1:].astype(kept.windows.dtype), mode="drop")
    return parents, where_rows(live, _convolve(windows, weight, bias, activation)).astype(x.dtype)
