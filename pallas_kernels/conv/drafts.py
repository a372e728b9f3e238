"""The conv of drafts that leaves the state alone, and the commit of those that were accepted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Packing
from pallas_kernels.conv.channels import Channels, Filter, Window, launch_rows
from pallas_kernels.conv.runs import Runs
from pallas_kernels.conv.trees import for_each_window
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.ring.commit import accepted_count, accepted_draft, is_sound_commit
from pallas_kernels.spec import DRAFT_START, DRAFTS, Array, InPlace


def verify(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: Array,
    conv_drafts: InPlace,
    slots: Array,
    cu_seqlens: Array,
    parents: Array | None,
    *,
    activation: str | None,
) -> tuple[Array, ...]:
    """Convolves each draft along its ancestors, and keeps its input for `commit`."""
    (C, W), max_draft = weight.shape, conv_drafts.shape[1]

    def body(row: jax.Array, channels: Channels, packing: Packing, *refs: Ref) -> None:
        x, weight, bias, state, kept, slots, parents, out = refs
        slot, start = slots[row], packing.start(row)
        convolve, live = Filter(channels, weight, bias, activation), is_live(slot, state)
        drafts = packing.served(row, live, max_draft)

        def read(t: jax.Array) -> jax.Array:
            return channels.get(x, start + t)

        def write(t: Any, window: Window, exists: jax.Array) -> None:
            channels.set(out, start + t, to=convolve(window), where=exists)
            channels.set(kept, slot, t, to=window[-1], where=exists)

        @pl.when(drafts > 0)
        def _convolve() -> None:
            inputs = channels.columns(state, slot, count=W - 1)
            if parents is not None:
                return for_each_window(inputs, drafts, parents.at[row], read, write)
            inputs += [read(jnp.minimum(t, drafts - 1)) for t in range(max_draft)]
            for t in range(max_draft):
                write(t, inputs[t : t + W], t < drafts)

        packing.fill_others(row, live, drafts, functools.partial(channels.fill, out))

    floats = x, weight, bias, conv_state, conv_drafts
    runs = Runs.of(C, x.dtype, 2 * W + max_draft, *floats)
    buffers = Packing.of(cu_seqlens, x.shape[0]), *floats, slots, parents, Output(x.shape, x.dtype)
    rows = slots.shape[0]
    return launch_rows(body, *buffers, name="conv_verify", rows=rows, channels=C, runs=runs)


def commit(
    conv_state: InPlace, conv_drafts: Array, cursors: Array, slots: Array, accepted: Array
) -> tuple[Array, ...]:
    """Shifts the accepted drafts' inputs into the state. The cache's `cursors` count them."""
    _, C, held = conv_state.shape

    def body(row: jax.Array, channels: Channels, *refs: Ref) -> None:
        state, kept, cursors, slots, accepted = refs
        slot = slots[row]

        def shift(i: jax.Array, window: Window) -> Window:
            return [*window[1:], channels.get(kept, slot, accepted_draft(accepted, row, i))]

        @pl.when(is_live(slot, state))
        def _live() -> None:
            drafts = jnp.clip(cursors[slot, 0, DRAFTS], 0, kept.shape[1])
            count = accepted_count(accepted, row, drafts)
            window = lax.fori_loop(0, count, shift, channels.columns(state, slot, count=held))
            sound = is_sound_commit(accepted, row, count, drafts, cursors[slot, 0, DRAFT_START])
            channels.set_columns(state, slot, to=[jnp.where(sound, x, jnp.nan) for x in window])

    runs = Runs.of(C, conv_state.dtype, held, conv_state, conv_drafts)
    buffers, rows = (conv_state, conv_drafts, cursors, slots, accepted), slots.shape[0]
    return launch_rows(body, *buffers, name="conv_commit", rows=rows, channels=C, runs=runs)
