"""The causal conv."""

import jax
import jax.numpy as jnp

from jaxgdn._xla.indexing import (
    draft_places,
    put_tokens,
    read,
    take,
    take_tokens,
    targets,
    where_rows,
    write,
)
from jaxgdn._xla.recurrence import F32
from jaxgdn._xla.ring import accepted_path
from pallas_kernels.spec import DRAFTS, InPlace, Saves, is_live


def _convolve(
    windows: jax.Array, weight: jax.Array, bias: jax.Array | None, activation: str | None
) -> jax.Array:
    """From windows [..., C, W], oldest input first."""
    y = jnp.sum(windows * weight.astype(F32), axis=-1) + (0 if bias is None else bias)
    return jax.nn.silu(y) if activation else y


def _extend(history: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.concatenate([history.astype(F32), value.astype(F32)[..., None]], axis=-1)


def decode(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: InPlace,
    slots: jax.Array,
    *,
    activation: str | None,
) -> tuple[jax.Array]:
    windows = _extend(read(state, slots), x)
    write(state, slots, windows[..., 1:])
    out = _convolve(windows, weight, bias, activation)
    return (where_rows(is_live(slots, state), out).astype(x.dtype),)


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
    width, bounds = weight.shape[1], jnp.clip(cu_seqlens, 0, len(x))
    starts, ends = bounds[:-1], jnp.maximum(bounds[:-1], bounds[1:])
    history = read(state, slots)
    history = history if fresh is None else where_rows(fresh == 0, history)

    def inputs(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """A sequence's input at a packed place, which before its start is its history."""
        since = place - starts[sequence]
        old = history[sequence, :, jnp.clip(since + width - 1, 0, width - 2)]
        return where_rows(since >= 0, take_tokens(x, place).astype(F32), old.astype(F32))

    def window_before(places: jax.Array) -> jax.Array:
        return jnp.stack([inputs(rows, places - back) for back in range(width - 1, 0, -1)], axis=-1)

    token, rows = jnp.arange(len(x)), jnp.arange(len(slots))
    owner = jnp.minimum(jnp.searchsorted(ends, token, side="right"), len(slots) - 1)
    live = (token >= starts[owner]) & (token < ends[owner]) & is_live(slots[owner], state)
    windows = jnp.stack([inputs(owner, token - back) for back in reversed(range(width))], axis=-1)
    write(state, slots, window_before(ends))
    if saves:
        cuts = starts + jnp.clip(saves.save_at, 0, ends - starts)
        write(state, saves.save_slots, window_before(cuts), is_live(slots, state))
    return (where_rows(live, _convolve(windows, weight, bias, activation)).astype(x.dtype),)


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
    held, draft = state.shape[2], jnp.arange(drafts.shape[1])
    places, present = draft_places(cu_seqlens, len(x), len(draft))
    present &= is_live(slots, state)[:, None]
    values = take_tokens(x, places)
    # A row's inputs are its history and then its drafts. A window walks back through them.
    inputs = jnp.concatenate([take(state, slots).swapaxes(1, 2), values], axis=1, dtype=F32)
    parents = jnp.broadcast_to(draft - 1, places.shape) if parents is None else parents
    parents = jnp.where((parents >= 0) & (parents < draft), parents, -1)
    path = [jnp.broadcast_to(draft, places.shape)]
    for _ in range(held):
        earlier = jnp.take_along_axis(parents, jnp.maximum(path[-1], 0), axis=1)
        path.append(jnp.where(path[-1] < 0, path[-1] - 1, earlier))
    taps = [inputs[jnp.arange(len(slots))[:, None], held + place] for place in reversed(path)]
    out = _convolve(jnp.stack(taps, axis=-1), weight, bias, activation).astype(x.dtype)
    kept = drafts.value.at[targets(drafts, slots[:, None], present), draft]
    drafts.value = kept.set(values.astype(drafts.dtype), mode="drop")
    return (put_tokens(out, places, present, len(x)),)


def commit(
    state: InPlace, drafts: jax.Array, cursors: jax.Array, slots: jax.Array, accepted: jax.Array
) -> tuple[()]:
    pending = jnp.minimum(take(cursors, slots)[:, 0, DRAFTS], drafts.shape[1])
    path, keep = accepted_path(accepted, pending, drafts.shape[1])
    kept = drafts.at[slots[:, None], path].get(mode="clip").swapaxes(1, 2).astype(state.dtype)
    taps = keep.sum(axis=1)[:, None, None] + jnp.arange(state.shape[2])
    inputs = jnp.concatenate([read(state, slots), kept], axis=2)
    write(state, slots, jnp.take_along_axis(inputs, taps, axis=2))
    return ()
