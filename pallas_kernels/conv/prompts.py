"""The conv of packed prompts. A block owns a chunk of one sequence, and a run for each thread.

Only the block with a sequence's first chunk touches its state, so none races another.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Packing, chunk_capacity
from pallas_kernels.conv.channels import Channels, Window, convolve
from pallas_kernels.conv.runs import Runs, run_length
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, sync
from pallas_kernels.mosaic.launch import Output, ceil_div, launch, round_up, unravel
from pallas_kernels.mosaic.layouts import F32, THREADS, full, per_thread
from pallas_kernels.spec import Array, InPlace, Saves, is_live

#: Tokens for each block, and how many of them are loaded at once. Short blocks end close together.
CHUNK, BATCH = 32, 16
#: The most bytes in a run, and the most weights that a thread holds.
RUN_BYTES, WEIGHTS = 8, 16


def prefill(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: InPlace,
    slots: Array,
    cu_seqlens: Array,
    fresh: Array | None,
    saves: Saves | None,
    *,
    activation: str | None,
) -> tuple[Array, ...]:
    held = conv_state.shape[2]
    room = max(WEIGHTS >> held.bit_length(), 1)
    run = run_length(x, min(RUN_BYTES // x.dtype.itemsize, room))
    chunk = max(CHUNK, round_up(held, BATCH))  # No later chunk reaches back to the state.
    grid = chunk_capacity(x.shape[0], slots.shape[0], chunk), ceil_div(x.shape[1], THREADS * run)

    def body(block: jax.Array, packing: Packing, state: Ref, *refs: Any) -> None:
        slots, fresh, saves, x, weight, bias, out = refs
        number, part = unravel(block, grid)
        runs = Runs.of(state, part, run)
        await_inputs()
        taps = [runs.collect(weight, tap=i) for i in range(held + 1)]
        offset = 0.0 if bias is None else runs.collect(bias)
        sequence, start, end, first = packing.find_chunk(number, chunk)
        slot = slots[sequence]
        live, leads = is_live(slot, state), first == start
        resumes = live & (fresh is None or fresh[sequence] == 0)
        last = jnp.where(first >= start, jnp.minimum(end, first + chunk), first)
        zeros = full(runs.whole.index.shape, 0, runs.whole.layout)

        def history() -> Window:
            return [runs.collect(state, slot, tap=i) for i in range(held)]

        def earlier() -> Window:
            return [runs.load(x, first - held + i).astype(F32) for i in range(held)]

        def batch(i: jax.Array, window: Window) -> Window:
            tokens = [first + i * BATCH + j for j in range(BATCH)]
            values = [runs.load(x, jnp.minimum(token, last - 1)) for token in tokens]
            for token, value in zip(tokens, values, strict=True):
                window = [*window, value.astype(F32)]
                runs.store(out, token, convolve(taps, offset, window, activation), token < last)
                window = window[1:]
            return window

        @pl.when(live & (first < last))
        def _convolve() -> None:
            window = lax.cond(
                leads, lambda: lax.cond(resumes, history, lambda: [zeros] * held), earlier
            )
            lax.fori_loop(0, lax.div(last - first + BATCH - 1, BATCH), batch, window)

        def zero(token: jax.Array) -> None:
            runs.store(out, token, zeros)

        pl.loop(first, jnp.where(live, first, last))(zero)

        @pl.when(leads)
        def _state() -> None:
            # Neighbouring threads take neighbouring channels here, or no write would coalesce.
            channels = Channels.of(state, part, THREADS * run, per_thread(THREADS * run))
            old = channels.history(slot, resumes)
            new = _window_before(end, start, old, channels, x)
            sync()  # Other threads have read these channels' history.
            channels.set_history(slot, new, live)
            if saves is not None:
                target = saves.save_slots[sequence]

                @pl.when(live & is_live(target, state))
                def _save() -> None:
                    cut = start + jnp.clip(saves.save_at[sequence], 0, end - start)
                    channels.set_history(target, _window_before(cut, start, old, channels, x), True)

            packing.zero_uncovered(sequence, zero)

    rows = Packing.of(cu_seqlens, x.shape[0]), conv_state, slots, fresh, saves
    buffers = *rows, x, weight, bias, Output(x.shape, x.dtype)
    return launch(body, *buffers, name="conv_prefill", blocks=math.prod(grid))


def _window_before(
    token: jax.Array, start: jax.Array, history: Window, channels: Channels, x: Ref
) -> Window:
    """The inputs before `token`, in a sequence that follows `history` from `start` on."""
    window = []
    for back in range(len(history), 0, -1):
        value = channels.get(x, token - back, where=token - back >= start)
        for i, old in enumerate(history, -len(history)):
            value = jnp.where(token - back == start + i, old, value)
        window.append(value)
    return window
