"""The forms in which vLLM and SGLang convolve drafts. A block owns some channels of a row."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Packing
from pallas_kernels.conv.channels import Channels, Filter, Window, launch_rows
from pallas_kernels.conv.runs import Runs
from pallas_kernels.conv.trees import BATCH, for_each_window
from pallas_kernels.engines.spec import Links, Windows
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import scatter, sync
from pallas_kernels.mosaic.launch import Output, round_up
from pallas_kernels.mosaic.layouts import I32, THREADS, iota, per_thread
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.spec import Array, InPlace


def roll(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: InPlace,
    slots: Array,
    cu_seqlens: Array,
    accepted: Array,
    *,
    max_draft: int,
    activation: str | None,
) -> tuple[Array, ...]:
    C, W = weight.shape

    def body(row: jax.Array, channels: Channels, packing: Packing, *refs: Ref) -> None:
        x, weight, bias, state, slots, accepted, out = refs
        slot, start = slots[row], packing.start(row)
        convolve, live = Filter(channels, weight, bias, activation), is_live(slot, state)
        drafts, kept = packing.served(row, live, max_draft), accepted[row]
        sync_warp()  # Or the compiler would move these loads into the branch, behind the others.

        @pl.when(drafts > 0)
        def _convolve() -> None:
            # All is read first, because `out` may be `x`.
            inputs = _history(channels, state, slot, kept, W)
            inputs += [
                channels.get(x, start + jnp.minimum(t, drafts - 1)) for t in range(max_draft)
            ]
            for t in range(max_draft):
                channels.set(out, start + t, to=convolve(inputs[t : t + W]), where=t < drafts)
            channels.set_columns(state, slot, to=inputs[1:], where=drafts == max_draft)

            @pl.when(drafts < max_draft)
            def _fewer() -> None:
                for i, value in enumerate(inputs[1:-1]):
                    channels.set_columns(state, slot, to=[value], start=i, where=i < W - 2 + drafts)

        packing.fill_others(row, live, drafts, functools.partial(channels.fill, out))

    floats, out = (x, weight, bias, conv_state), Output(x.shape, x.dtype)
    runs, rows = Runs.of(C, x.dtype, 2 * W + max_draft, *floats), slots.shape[0]
    buffers = Packing.of(cu_seqlens, x.shape[0]), *floats, slots, accepted, out
    return launch_rows(body, *buffers, name="conv_roll", rows=rows, channels=C, runs=runs)


def speculate(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_state: InPlace,
    slots: Array,
    accepted: Array | None,
    kept: Windows | None,
    links: Links | None,
    *,
    activation: str | None,
) -> tuple[Array | None, Array]:
    (rows, C, drafts), W = x.shape, weight.shape[1]

    def body(
        row: jax.Array, channels: Channels, kept: Windows | None, tree: Any, *refs: Ref
    ) -> None:
        x, weight, bias, state, slots, accepted, out = refs
        slot, convolve = slots[row], Filter(channels, weight, bias, activation)
        live, count = is_live(slot, state), None if accepted is None else accepted[row]
        windows, trails = kept[:2] if kept else (None, None)
        scratch: Any = kept and kept.scratch_rows[row]
        values = channels.columns(x, row, count=drafts)
        history = _history(channels, state, jnp.where(live, slot, 0), count, W)
        inputs = history + values

        def read(t: jax.Array) -> jax.Array:
            return channels.columns(x, row, count=1, start=t)[0]

        def write(t: Any, window: Window, exists: Any) -> None:
            channels.set(out, row, t, to=jnp.where(live, convolve(window), 0.0), where=exists)
            if windows is not None:
                keeps = live & is_live(scratch, windows) & exists
                channels.set_columns(windows, scratch, t, to=window[1:], where=keeps)

        parents = tree and _share_parents(row, channels.part, *tree)
        new = inputs[drafts:] if accepted is None else inputs[1:]
        channels.set_columns(state, slot, to=new, where=live)
        if trails is not None:
            channels.set_columns(
                trails, scratch, to=inputs[1:], where=live & is_live(scratch, trails)
            )
        if tree:
            return for_each_window(history, drafts, parents, read, write)
        for t in range(drafts):
            write(t, inputs[t : t + W], True)

    floats, out = (x, weight, bias, conv_state), Output((rows, drafts, C), x.dtype)
    runs = Runs.of(C, x.dtype, 2 * W + drafts, *floats, *(kept or ())[:2])
    tree = links and (
        links,
        Output((rows, drafts), I32),
        plgpu.SMEM((round_up(drafts, THREADS),), I32),
    )
    buffers = kept, tree, *floats, slots, accepted, out
    made = launch_rows(body, *buffers, name="conv_speculate", rows=rows, channels=C, runs=runs)
    return made[0] if links else None, made[-1]


def _history(
    channels: Channels, state: Ref, slot: jax.Array, accepted: jax.Array | None, width: int
) -> Window:
    """The inputs up to the last accepted draft, or NaN if the state holds no such draft."""
    if accepted is None:
        return channels.columns(state, slot, count=width - 1)
    held = jnp.clip(accepted, 1, state.shape[2] - width + 2)
    history = channels.columns(state, slot, count=width - 1, start=held - 1)
    return [jnp.where(held == accepted, x, jnp.nan) for x in history]


def _share_parents(row: jax.Array, part: jax.Array, links: Links, out: Ref, smem: Ref) -> Ref:
    """Every block finds its row's parents, and the first of them writes them out."""
    size = smem.shape[0]
    draft, parents = iota(size), _find_parents(links, row, size)
    scatter(out, [row, draft], parents, (draft < out.shape[1]) & (part == 0), per_thread(size))
    store(smem, parents)
    sync()  # Every thread reads every parent.
    return smem


def _find_parents(links: Links, row: jax.Array, size: int) -> jax.Array:
    """A thread for each of `size` places. A draft that nothing links to gets the parent 0.

    Links lead to later drafts. So one pass from the end goes back through a draft's elder
    siblings, to the draft whose first child is the eldest.
    """
    drafts = links.children.shape[1]
    batch = math.gcd(drafts, 2 * BATCH)

    def step(i: jax.Array, found: tuple[jax.Array, jax.Array]) -> Any:
        eldest, parent = found
        for t in [drafts - 1 - j - i * batch for j in range(batch)]:
            child, sibling, later = links.children[row, t], links.siblings[row, t], eldest > t
            parent = jnp.where(~later | (eldest != child), parent, t)
            eldest = jnp.where(~later | (eldest != sibling), eldest, t)
        return eldest, parent

    return lax.fori_loop(0, drafts // batch, step, (iota(size), iota(size) * 0))[1]
