"""The conv of a few tokens a row: decode, verify and commit. A thread owns one channel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Packing
from pallas_kernels.conv.channels import Channels, Window, convolve
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, unravel
from pallas_kernels.mosaic.layouts import THREADS, per_thread
from pallas_kernels.ring.commit import accepted_count, accepted_draft
from pallas_kernels.spec import DRAFTS, Array, InPlace, is_live


class Filter:
    """Constructing it loads the weights of a block's channels."""

    def __init__(self, channels: Channels, *refs: Ref, activation: str | None) -> None:
        x, weight, bias, out = refs
        self.channels, self.x, self.out, self.activation = channels, x, out, activation
        self.taps = [channels.get(weight, tap=[i]) for i in range(weight.shape[1])]
        self.bias: Any = 0.0 if bias is None else channels.get(bias)

    def read(self, token: jax.Array, where: Any = True) -> jax.Array:
        return self.channels.get(self.x, token, where=where)

    def write(self, token: jax.Array, window: Window, live: Any, where: Any = True) -> None:
        y = jnp.where(live, convolve(self.taps, self.bias, window, self.activation), 0.0)
        self.channels.set(self.out, token, to=y, where=where)

    def zero(self, token: jax.Array) -> None:
        self.channels.set(self.out, token, to=self.channels.index * 0)


def decode(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: InPlace,
    slots: Array,
    *,
    activation: str | None,
) -> tuple[Array, ...]:
    def body(row: jax.Array, channels: Channels, slots: Ref, *filtered: Ref) -> None:
        slot, conv = slots[row], Filter(channels, *filtered, activation=activation)
        live = is_live(slot, conv_state)
        window = [*channels.history(slot, live), conv.read(row)]
        conv.write(row, window, live)
        channels.set_history(slot, window[1:], live)

    buffers = slots, x, weight, bias, Output(x.shape, x.dtype)
    return _launch(body, conv_state, *buffers, name="conv_decode", rows=x.shape[0])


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
    max_draft = conv_drafts.shape[1]

    def body(row: jax.Array, channels: Channels, packing: Packing, *refs: Ref) -> None:
        conv_drafts, slots, parents, *filtered = refs
        slot, (start, end) = slots[row], packing.span(row)
        live, conv = is_live(slot, conv_state), Filter(channels, *filtered, activation=activation)
        drafts = jnp.where(live, jnp.minimum(end - start, max_draft), 0)
        history = channels.history(slot, live)
        values = [conv.read(start + t, t < drafts) for t in range(max_draft)]

        def window(t: int) -> Window:
            """A draft's inputs. Places below 0 count back through the history."""
            if parents is None:
                return [*history, *values][t : t + len(history) + 1]
            inputs, place = [values[t]], jnp.int32(t)
            for _ in history:
                parent = parents[row, jnp.maximum(place, 0)]
                known = (parent >= 0) & (parent < place)
                place = jnp.where(known, parent, jnp.minimum(place, 0) - 1)
                value = conv.read(start + place, (place >= 0) & (t < drafts))
                for i, old in enumerate(history, -len(history)):
                    value = jnp.where(place == i, old, value)
                inputs.append(value)
            return inputs[::-1]

        for t, inputs in enumerate([window(t) for t in range(max_draft)]):
            conv.write(start + t, inputs, True, t < drafts)
            channels.set(conv_drafts, slot, t, to=values[t], where=t < drafts)
        pl.loop(start + drafts, end)(conv.zero)
        packing.zero_uncovered(row, conv.zero)

    rows = Packing.of(cu_seqlens, x.shape[0]), conv_drafts, slots, parents
    buffers = *rows, x, weight, bias, Output(x.shape, x.dtype)
    return _launch(body, conv_state, *buffers, name="conv_verify", rows=slots.shape[0])


def commit(
    conv_state: InPlace, conv_drafts: Array, cursors: Array, slots: Array, accepted: Array
) -> tuple[Array, ...]:
    """Shifts the accepted drafts' inputs into the state. The cache's `cursors` count them."""

    def body(row: jax.Array, channels: Channels, *refs: Ref) -> None:
        conv_drafts, cursors, slots, accepted = refs
        slot = slots[row]

        def shift(i: jax.Array, window: Window) -> Window:
            return [*window[1:], channels.get(conv_drafts, slot, accepted_draft(accepted, row, i))]

        @pl.when(is_live(slot, conv_state))
        def _live() -> None:
            drafts = jnp.clip(cursors[slot, 0, DRAFTS], 0, conv_drafts.shape[1])
            count = accepted_count(accepted, row, drafts)
            window = lax.fori_loop(0, count, shift, channels.history(slot, True))
            channels.set_history(slot, window, True)

    buffers = conv_drafts, cursors, slots, accepted
    return _launch(body, conv_state, *buffers, name="conv_commit", rows=slots.shape[0])


def _launch(
    work: Callable[..., None], conv_state: Any, *buffers: Any, name: str, rows: int
) -> tuple[Array, ...]:
    """Runs `work(row, channels, *refs)`."""
    grid = rows, ceil_div(conv_state.shape[1], THREADS)

    def body(block: jax.Array, conv_state: Ref, *refs: Any) -> None:
        row, part = unravel(block, grid)
        channels = Channels.of(conv_state, part, THREADS, per_thread())
        await_inputs()
        work(row, channels, *refs)

    return launch(body, conv_state, *buffers, name=name, blocks=math.prod(grid))
