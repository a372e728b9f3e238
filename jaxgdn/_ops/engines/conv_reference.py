"""The forms in which vLLM and SGLang convolve drafts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._ops.conv.reference import convolve, read_history, windows_along, write_columns
from jaxgdn._ops.indexing import Drafts, is_live, read, take_tokens, targets, where_rows
from jaxgdn._ops.recurrent.decode_reference import F32
from pallas_kernels.engines.spec import Links, Windows
from pallas_kernels.spec import InPlace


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
    write_columns(state, slots, jnp.where(fills, new, old[..., : len(column)]))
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
    out = convolve(windows_along(history, values, None), weight, bias, activation)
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
        history = read_history(state, slots, weight)
        write_columns(state, slots, jnp.concatenate([history, x], axis=2, dtype=F32)[..., -held:])
    else:
        history = _roll(state, slots, accepted, values, x.shape[2], held)
    parents = links and _parents(links)
    windows = windows_along(history, values, parents)
    if kept and kept.trails:
        trails = jnp.concatenate([history[..., 1:], x], axis=2, dtype=F32)
        write_columns(kept.trails, kept.scratch_rows, trails, live)
    elif kept and kept.windows:
        steps = kept.windows.value.at[targets(kept.windows, kept.scratch_rows, live), : x.shape[2]]
        kept.windows.value = steps.set(windows[..., 1:].astype(kept.windows.dtype), mode="drop")
    return parents, where_rows(live, convolve(windows, weight, bias, activation)).astype(x.dtype)
