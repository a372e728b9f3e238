"""Replay decode: one token for each row, appended to the ring or folded in with it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.fusion import Fusion
from pallas_kernels.common.head_blocks import Block
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import agree, sync
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import I32, floats, full
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.ring.block import RingBlock, launch_ring
from pallas_kernels.ring.checkpoint import Update
from pallas_kernels.ring.inputs import Inputs
from pallas_kernels.ring.solve import solve
from pallas_kernels.spec import (
    DRAFTS,
    LENGTH,
    Array,
    ConvAndNorm,
    GatedNorm,
    Heads,
    InPlace,
    Ring,
    Rule,
    Tokens,
)


def replay_decode(
    tokens: Tokens,
    pool: InPlace,
    ring: Ring,
    slots: Array,
    force_flush: Array | None,
    write_pos: Array | None = None,
    *,
    rule: Rule,
    out_dtype: str | None = None,
    around: ConvAndNorm | None = None,
    norm: GatedNorm | None = None,
    requests: Array | None = None,
    conv_slots: Array | None = None,
) -> tuple[Array, ...]:
    """One step on a ring whose cursors are its own (advanced here) or `write_pos` (left alone).

    With `around` the step has the conv before it, and with `norm` the gated norm after it.
    `RingBlock` explains the last two.
    """
    heads = Heads.of(tokens, pool)

    def body(
        block: Block, r: RingBlock, tokens: Tokens, force_flush: Ref, write_pos: Ref, out: Ref
    ) -> None:
        row, head, cursors = block.row, block.head, r.ring.cursors
        slot, out = block.slot, out.at[row, 0, head]
        which, conv_slot = r.which(block), r.conv_slot(block)
        given = write_pos[row] if cursors is None else None
        inputs = Inputs(block, tokens, rule, row)
        fusion = r.around and Fusion(block, r.around, inputs.tokens[0], norm)
        sync_warp()  # Or the compiler would start those loads only once the slot has arrived.
        live = steps = is_live(slot, pool)
        if r.around and r.conv_slots is not None:
            live = steps = live & is_live(conv_slot, r.around.conv_state)
        if given is not None:
            steps &= (given >= 0) & (given < ring.length)

        @pl.when(steps)
        def _step() -> None:
            cursor = cursors[which, head, LENGTH] if given is None else given
            forced = force_flush is not None and force_flush[row] != 0
            checkpoint, records = r.head(block)
            if fusion:
                fusion.load_state(conv_slot)
            history, solution = solve(block, r, cursor, inputs, fusion)
            [output], [delta], [key], [log_decay] = solution
            flushes = (history.count >= ring.length - 1) | forced
            if fusion:
                fusion.advance_conv()
            if fusion and norm:
                normalize = functools.partial(_normalize, fusion, output)
                output = pl.run_scoped(normalize, floats(heads.V))
            store(out, output)
            if cursors is not None:
                records.set_cursor({LENGTH: jnp.where(flushes, 0, history.count + 1), DRAFTS: 0})
            # A key is appended past the entries that the group's other blocks read.
            pl.when(~flushes)(lambda: records.write(history.count, 1, *solution[1:]))

            @pl.when(flushes)
            def _flush() -> None:
                checkpoint.fold(history, Update(gates.decay(log_decay), delta, key))

        pl.when(~steps)(lambda: store(out, full(out.shape, jnp.where(live, jnp.nan, 0.0))))

    out = Output((slots.shape[0], 1, heads.HV, heads.V), out_dtype or tokens.qkv.dtype)
    buffers = pool, ring, slots, tokens, force_flush, write_pos, out
    name = "fused_replay_decode" if around else "replay_decode"
    rows: dict[str, Any] = {"around": around, "requests": requests, "conv_slots": conv_slots}
    return launch_ring(body, *buffers, name=name, **rows, meet=bool(around), latency_bound=True)


def _normalize(fusion: Fusion, output: jax.Array, outputs_smem: Ref) -> jax.Array:
    sync()  # The scratch reuses memory that other warps may still be reading.
    store(outputs_smem, output)
    sync()
    return fusion.normalize(outputs_smem)


def flush(pool: InPlace, ring: Ring, slots: Array, *, drop_drafts: bool) -> tuple[Array, ...]:
    """Folds each slot's committed records into its checkpoint. No draft moves."""

    def body(block: Block, r: RingBlock) -> None:
        slot, cursors = block.slot, r.ring.cursors

        @pl.when(is_live(slot, pool))
        def _live() -> None:
            count = cursors[slot, block.head, LENGTH]
            pending = agree((count != 0).astype(I32))
            if drop_drafts:
                cursors[slot, block.head, DRAFTS] = jnp.int32(0)

            @pl.when(pending > 0)
            def _fold() -> None:
                checkpoint, records = r.head(block)
                records.fetch(count, checkpoint)
                history = records.history(count)
                records.wait()
                checkpoint.fold(history, multiplied=False)
                cursors[slot, block.head, LENGTH] = jnp.int32(0)

    return launch_ring(body, pool, ring, slots, name="flush")
