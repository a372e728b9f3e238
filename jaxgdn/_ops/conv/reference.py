"""The causal conv."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.gradients import as_shares, pull_back
from jaxgdn._ops.indexing import (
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
from jaxgdn._ops.recurrent.decode_reference import F32
from jaxgdn._ops.recurrent.ring_reference import accepted_path, orphans
from pallas_kernels.spec import CONV_SPAN, InPlace, Saves


def convolve(
    windows: jax.Array, weight: jax.Array, bias: jax.Array | None, activation: str | None
) -> jax.Array:
    """From windows [..., C, W], oldest input first."""
    y = jnp.sum(windows * weight.astype(F32), axis=-1) + (0 if bias is None else bias)
    return jax.nn.silu(y) if activation else y


def read_history(state: InPlace, slots: jax.Array, weight: jax.Array) -> jax.Array:
    return read_live(state, slots)[..., : weight.shape[1] - 1]


def write_columns(state: InPlace, slots: jax.Array, values: jax.Array, keep: Any = True) -> None:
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
    inputs = read_history(state, slots, weight), where_rows(live, x)[..., None]
    windows = jnp.concatenate(inputs, axis=-1, dtype=F32)
    write_columns(state, slots, windows[..., 1:])
    out = convolve(windows, weight, bias, activation)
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
    inverted: bool,
    split: int | None,
) -> tuple[jax.Array]:
    def laid_out(out: jax.Array) -> jax.Array:
        return out.reshape(len(x), x.shape[1] // split, split).swapaxes(0, 1) if split else out

    if not len(slots):
        return (laid_out(jnp.zeros_like(x)),)
    if inverted:
        fresh = jnp.ones_like(slots) if fresh is None else fresh == 0
    width, spans, live = weight.shape[1], Spans.of(cu_seqlens, len(x)), is_live(slots, state)
    starts, ends, sound = spans
    history = read_history(state, slots, weight)
    history = history if fresh is None else where_rows(fresh == 0, history)

    def inputs(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """A sequence's input at a packed place, which before its start is its history."""
        since = place - starts[sequence]
        old = history[sequence, :, jnp.clip(since + width - 1, 0, width - 2)]
        return where_rows(since >= 0, take_tokens(x, place).astype(F32), old.astype(F32))

    def keep(targets: jax.Array, places: jax.Array, sound: jax.Array) -> None:
        window = [inputs(rows, places - back) for back in range(width - 1, 0, -1)]
        write_columns(state, targets, where_rows(sound, jnp.stack(window, axis=-1), jnp.nan), live)

    token, rows = jnp.arange(len(x)), jnp.arange(len(slots))
    owner = jnp.minimum(jnp.searchsorted(lax.cummax(ends), token, side="right"), len(slots) - 1)
    present = (token >= starts[owner]) & (token < ends[owner]) & live[owner]
    windows = jnp.stack([inputs(owner, token - back) for back in reversed(range(width))], axis=-1)
    keep(slots, ends, sound)
    if saves:
        cuts = jnp.clip(saves.save_at, 0, spans.lengths)
        possible = sound & (cuts == saves.save_at) & (saves.save_slots != slots)
        keep(saves.save_slots, starts + cuts, possible)
    out = where_rows(present, convolve(where_rows(present, windows), weight, bias, activation))
    return (laid_out(spans.spoil(out.astype(x.dtype), live & ~sound)),)


def windows_along(history: jax.Array, values: jax.Array, parents: jax.Array | None) -> jax.Array:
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
    out = convolve(
        windows_along(take_live(state, slots), values, parents), weight, bias, activation
    )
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


def documents(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    links: jax.Array,
    *,
    activation: str | None,
) -> tuple[jax.Array]:
    inputs = [where_rows(links > 0, x).astype(F32)]
    for _ in range(weight.shape[1] - 1):
        inputs.insert(0, where_rows(links > 1, jnp.pad(inputs[0], ((1, 0), (0, 0)))[:-1]))
    out = convolve(jnp.stack(inputs, axis=-1), weight, bias, activation)
    return (where_rows(links > 0, out).astype(x.dtype),)


def documents_backward(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    links: jax.Array,
    d_out: jax.Array,
    *,
    activation: str | None,
) -> tuple[jax.Array | None, ...]:
    forward = functools.partial(documents, links=links, activation=activation)
    d_x, d_weight, d_bias = pull_back(forward, (x, weight, bias), d_out)
    return d_x.astype(x.dtype), *as_shares((d_weight.T, d_bias), len(x), CONV_SPAN)
