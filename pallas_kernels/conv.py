"""The causal depthwise conv, whose state is each slot's last W - 1 inputs.

    y_t = activation(bias + sum_j weight_j x_(t - W + 1 + j))

A thread owns a channel, and slides its window through registers.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import gates
from pallas_kernels.compat import Ref
from pallas_kernels.intrinsics import Index, await_inputs, gather, scatter
from pallas_kernels.launch import Buffer, Results, ceil_div, launch, unravel
from pallas_kernels.layouts import F32, THREADS, iota, per_thread
from pallas_kernels.model import DRAFTS, is_live
from pallas_kernels.ring.commit import accepted_count, accepted_draft
from pallas_kernels.sequences import chunk_capacity, find_chunk, rows_in_use, span, zero_uncovered

#: Tokens for each block of a prefill, and how many of them are loaded at once.
CHUNK, BATCH = 64, 16
UPDATED = ("conv_state", "conv_drafts", "cursors")
Window = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Channels:
    """A block's channels: all accesses are masked to them."""

    refs: SimpleNamespace
    index: jax.Array
    exists: jax.Array

    def get(
        self, ref: Ref, *leading: Index, tap: Sequence[Index] = (), where: Any = True
    ) -> jax.Array:
        index = [*leading, self.index, *tap]
        return gather(ref, index, self.exists & where, per_thread()).astype(F32)

    def set(
        self, ref: Ref, *leading: Index, to: jax.Array, tap: Sequence[Index] = (), where: Any = True
    ) -> None:
        scatter(ref, [*leading, self.index, *tap], to, self.exists & where, per_thread())

    def history(self, slot: jax.Array, where: Any) -> Window:
        state = self.refs.conv_state
        return [self.get(state, slot, tap=[i], where=where) for i in range(state.shape[2])]

    def set_history(self, slot: jax.Array, window: Window, where: Any) -> None:
        for i, value in enumerate(window):
            self.set(self.refs.conv_state, slot, to=value, tap=[i], where=where)

    def writer(self, activation: str | None) -> Callable[..., None]:
        """Loads the weights. Returns `write(token, window, live, where)`."""
        r = self.refs
        taps = [self.get(r.weight, tap=[i]) for i in range(r.weight.shape[1])]
        bias: Any = self.get(r.bias) if hasattr(r, "bias") else 0.0

        def write(token: jax.Array, window: Window, live: Any, where: Any = True) -> None:
            y = sum((tap * x for tap, x in zip(taps, window, strict=True)), bias)
            y = jnp.where(live, gates.activate(y, activation), 0.0)
            self.set(r.out, token, to=y, where=where)

        return write

    def zero(self, token: jax.Array) -> None:
        self.set(self.refs.out, token, to=self.index * 0)


def decode(*, activation: str | None, **x: Buffer) -> Results:
    def body(r: SimpleNamespace, row: jax.Array, channels: Channels) -> None:
        slot, write = r.slots[row], channels.writer(activation)
        live = is_live(slot, r.conv_state)
        window = [*channels.history(slot, live), channels.get(r.x, row)]
        write(row, window, live)
        channels.set_history(slot, window[1:], live)

    return _launch(body, "conv_decode", x["x"].shape[0], x)


def prefill(*, activation: str | None, **x: Buffer) -> Results:
    """Only the block with a sequence's first chunk touches its state, so none races another."""
    capacity, sequences = x["x"].shape[0], x["slots"].shape[0]

    def body(r: SimpleNamespace, number: jax.Array, channels: Channels) -> None:
        tokens, write = rows_in_use(r, capacity), channels.writer(activation)
        sequence, start, end, first = find_chunk(r.cu_seqlens, number, tokens, CHUNK)
        slot = r.slots[sequence]
        live, leads = is_live(slot, r.conv_state), first == start
        continues = live & leads & (r.fresh[sequence] == 0 if hasattr(r, "fresh") else True)
        history = channels.history(slot, continues)

        def window_before(token: jax.Array) -> Window:
            window = []
            for back in range(len(history), 0, -1):
                inside = (token - back >= start) & (token <= end)
                value = channels.get(r.x, token - back, where=inside)
                for i, old in enumerate(history):
                    value = jnp.where(token - back == start - len(history) + i, old, value)
                window.append(value)
            return window

        def batch(i: jax.Array, window: Window) -> Window:
            places = [first + i * BATCH + j for j in range(BATCH)]
            values = [channels.get(r.x, t, where=t < end) for t in places]
            for token, value in zip(places, values, strict=True):
                write(token, [*window, value], live, token < end)
                window = [*window[1:], value]
            return window

        count = jnp.where(first >= start, jnp.clip(end - first, 0, CHUNK), 0)
        lax.fori_loop(0, lax.div(count + BATCH - 1, BATCH), batch, window_before(first))

        @pl.when(leads)
        def _state() -> None:
            channels.set_history(slot, window_before(end), live)
            zero_uncovered(r.cu_seqlens, sequence, tokens, channels.zero)

    return _launch(body, "conv_prefill", chunk_capacity(capacity, sequences, CHUNK), x)


def verify(*, activation: str | None, **x: Buffer) -> Results:
    """Convolves each draft along its ancestors, and keeps its input for `commit`."""
    tokens, max_draft = x["x"].shape[0], x["conv_drafts"].shape[1]

    def body(r: SimpleNamespace, row: jax.Array, channels: Channels) -> None:
        slot, (start, end) = r.slots[row], span(r.cu_seqlens, row, tokens)
        live, write = is_live(slot, r.conv_state), channels.writer(activation)
        drafts = jnp.where(live, jnp.minimum(end - start, max_draft), 0)
        history = channels.history(slot, live)
        values = [channels.get(r.x, start + t, where=t < drafts) for t in range(max_draft)]
        windows: list[Window] = []
        for t, value in enumerate(values):
            before = windows[-1][1:] if t and not hasattr(r, "parents") else history
            for s in range(t if hasattr(r, "parents") else 0):
                pairs = zip(windows[s][1:], before, strict=True)
                before = [jnp.where(r.parents[row, t] == s, new, old) for new, old in pairs]
            windows.append([*before, value])
            write(start + t, windows[t], True, t < drafts)
            channels.set(r.conv_drafts, slot, t, to=value, where=t < drafts)
        pl.loop(start + drafts, end)(channels.zero)
        zero_uncovered(r.cu_seqlens, row, tokens, channels.zero)

    return _launch(body, "conv_verify", x["slots"].shape[0], x)


def commit(**x: Buffer) -> Results:
    """Shifts the accepted drafts' inputs into the state. The cache's `cursors` count them."""

    def body(r: SimpleNamespace, row: jax.Array, channels: Channels) -> None:
        slot = r.slots[row]

        def shift(i: jax.Array, window: Window) -> Window:
            draft = accepted_draft(r.accepted, row, i)
            return [*window[1:], channels.get(r.conv_drafts, slot, draft)]

        @pl.when(is_live(slot, r.conv_state))
        def _live() -> None:
            drafts = jnp.clip(r.cursors[slot, 0, DRAFTS], 0, r.conv_drafts.shape[1])
            count = accepted_count(r.accepted, row, drafts)
            window = lax.fori_loop(0, count, shift, channels.history(slot, True))
            channels.set_history(slot, window, True)

    return _launch(body, "conv_commit", x["slots"].shape[0], x)


def _launch(work: Callable[..., None], name: str, rows: int, x: Mapping[str, Any]) -> Results:
    size = x["conv_state"].shape[1]
    grid = rows, ceil_div(size, THREADS)

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        row, part = unravel(block, grid)
        index = part * THREADS + iota(THREADS)
        await_inputs()
        work(r, row, Channels(r, index, index < size))

    return launch(
        body,
        name=name,
        blocks=math.prod(grid),
        reads={k: v for k, v in x.items() if k not in UPDATED},
        updates={k: v for k, v in x.items() if k in UPDATED},
        outputs={"out": jax.ShapeDtypeStruct(x["x"].shape, x["x"].dtype)} if "x" in x else {},
    )
