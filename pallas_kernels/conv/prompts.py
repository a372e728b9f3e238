"""The conv of packed prompts. A block owns some channels in a chunk of one sequence.

Only the block with a sequence's first chunk touches its state, so none races another.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Packing, chunk_capacity
from pallas_kernels.conv.channels import Channels, Filter, Window, launch_rows
from pallas_kernels.conv.runs import Runs
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Output, round_up
from pallas_kernels.mosaic.layouts import F32, I32
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.spec import Array, InPlace, Saves

#: Tokens for each block, and how many of them are loaded at once. Short blocks end close together.
CHUNK, BATCH = 32, 16


def prefill(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: InPlace,
    slots: Array,
    cu_seqlens: Array,
    flags: Array | None,
    saves: Saves | None,
    *,
    activation: str | None,
    inverted: bool,
    split: int | None,
) -> tuple[Array, ...]:
    (tokens, C), held = x.shape, weight.shape[1] - 1
    chunk = max(CHUNK, round_up(held, BATCH))  # No later chunk reaches back to the state.

    def resumes(flags: Ref | None, sequence: jax.Array) -> Any:
        if flags is None:
            return not inverted
        flag = flags[sequence].astype(I32)
        return flag != 0 if inverted else flag == 0

    def body(number: jax.Array, channels: Channels, packing: Packing, *refs: Any) -> None:
        x, weight, bias, state, slots, flags, saves, out = refs
        convolve = Filter(channels, weight, bias, activation)
        sync_warp()  # Or the compiler would put off the weights' loads until they are needed.
        packing = packing.in_order()
        sequence, start, end, first = packing.find_chunk(number, chunk)
        slot, continues = slots[sequence], resumes(flags, sequence)
        live, leads = is_live(slot, state), first == start
        sound = packing.is_sound(sequence)
        last = jnp.where(first >= start, jnp.minimum(end, first + chunk), first)
        # Each `split` channels of the output are a matrix of their own.
        top = lax.div(channels.first, split) * packing.tokens if split else 0
        outputs = channels
        if split:
            outputs = dataclasses.replace(channels, first=lax.rem(channels.first, split))

        def history() -> Window:
            def stored() -> Window:
                return channels.columns(state, slot, count=held)

            return lax.cond(live & continues, stored, lambda: [channels.zeros] * held)

        def earlier() -> Window:
            return [channels.get(x, first - held + i) for i in range(held)]

        def batch(i: jax.Array, window: Window) -> Window:
            tokens = [first + i * BATCH + j for j in range(BATCH)]
            values = [channels.packed(x, jnp.minimum(token, last - 1)) for token in tokens]
            for token, value in zip(tokens, values, strict=True):
                window = [*window, value.astype(F32)]
                outputs.set(out, top + token, to=convolve(window), where=token < last)
                window = window[1:]
            return window

        @pl.when(live & sound & (first < last))
        def _convolve() -> None:
            window = lax.cond(leads, history, earlier)
            lax.fori_loop(0, lax.div(last - first + BATCH - 1, BATCH), batch, window)

        def fill(token: jax.Array, value: Any) -> None:
            outputs.fill(out, top + token, value)

        filler = jnp.where(live, jnp.float32(jnp.nan), jnp.float32(0))
        pl.loop(first, jnp.where(live & sound, first, last))(lambda token: fill(token, filler))

        @pl.when(leads)
        def _state() -> None:
            old = history()

            def keep(target: jax.Array, token: jax.Array, sound: jax.Array) -> None:
                window = _before(token, start, old, channels, x)
                window = [jnp.where(sound, y, jnp.nan) for y in window]
                channels.set_columns(state, target, to=window, where=live)

            keep(slot, end, sound)
            if saves is not None:
                target = saves.save_slots[sequence]

                @pl.when(live & is_live(target, state))
                def _save() -> None:
                    cut = jnp.clip(at := saves.save_at[sequence], 0, end - start)
                    keep(target, start + cut, sound & (cut == at) & (target != slot))

            packing.zero(packing.uncovered(), sequence, fill)

    floats, width = (x, weight, bias, conv_state), split or C
    runs = Runs.of(width, x.dtype, 2 * held + BATCH // 2, *floats)
    out = Output((C // width * tokens, width), x.dtype)
    buffers = Packing.of(cu_seqlens, tokens), *floats, slots, flags, saves, out
    chunks = chunk_capacity(tokens, slots.shape[0], chunk)
    [made] = launch_rows(body, *buffers, name="conv_prefill", rows=chunks, channels=C, runs=runs)
    return (made.reshape(C // split, tokens, split) if split else made,)


def _before(
    token: jax.Array, start: jax.Array, history: Window, channels: Channels, x: Ref
) -> Window:
    """The inputs before `token`, in a sequence that follows `history` from `start` on."""

    def shifted() -> Window:
        window = []
        for back in range(len(history), 0, -1):
            value = channels.get(x, jnp.maximum(token - back, start))
            for i in range(1 - back, 0):
                value = jnp.where(token - back == start + i, history[i], value)
            window.append(value)
        return window

    return lax.cond(token > start, shifted, lambda: history)
