"""Speculative verify: a row's drafts become ring records past its cursor, for `commit` to keep."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.compat import store
from pallas_kernels.head_blocks import await_group, done_reading
from pallas_kernels.intrinsics import prefetch
from pallas_kernels.launch import Buffer, Results
from pallas_kernels.layouts import full
from pallas_kernels.model import DRAFT_START, DRAFTS, LENGTH, Heads, Rule, is_live
from pallas_kernels.ring.block import fetch, launch_ring, slot_ahead
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.records import Ring
from pallas_kernels.ring.solve import solve
from pallas_kernels.sequences import span, zero_uncovered
from pallas_kernels.tokens import load_token

#: A block prefetches the checkpoint of the block this much later. That gains 2% in float32, where
#: an SM holds only two blocks. Eight times as far loses at batch 256.
AHEAD = 32


def verify(*, rule: Rule, max_draft: int, **x: Buffer) -> Results:
    """Where the drafts do not fit behind the committed records, those are folded in first."""
    heads, tokens = Heads.of(x["qkv"], x["pool"]), x["qkv"].shape[0]
    ring_length = x["deltas"].shape[2]

    def body(r: SimpleNamespace, row: jax.Array, head: jax.Array) -> None:
        slot = r.slots[row]
        start, end = span(r.cu_seqlens, row, tokens)
        live = is_live(slot, r.pool)
        drafts = jnp.where(live, jnp.minimum(end - start, max_draft), 0)
        pl.when(drafts > 0)(lambda: step(r, row, head, slot, start, drafts))

        @pl.when(live & (drafts == 0))
        def _no_drafts() -> None:
            r.cursors[slot, head, DRAFTS] = jnp.int32(0)

        def zero(token: jax.Array) -> None:
            store(r.out.at[token, head], full((heads.V,), 0))

        pl.loop(start + drafts, end)(zero)
        zero_uncovered(r.cu_seqlens, row, tokens, zero)

    def step(
        r: SimpleNamespace,
        row: jax.Array,
        head: jax.Array,
        slot: jax.Array,
        start: jax.Array,
        drafts: jax.Array,
    ) -> None:
        checkpoint, ring = Checkpoint(r, slot, head), Ring(r, heads, slot, head)
        count = jnp.clip(r.cursors[slot, head, LENGTH], 0, ring_length)
        upcoming = slot_ahead(r, row, AHEAD)
        # Places past the row's end repeat its last token, and their results are dropped.
        indices = [start + lax.min(t, drafts - 1) for t in range(max_draft)]
        inputs = [load_token(r, index, head, heads, rule) for index in indices]
        parents = [r.parents[row, t] for t in range(max_draft)] if "parents" in x else None
        fetch(checkpoint, ring, count)
        pl.when(is_live(upcoming, r.pool))(lambda: prefetch(r.pool.at[upcoming, head]))
        history = ring.history(count)

        def await_history() -> None:
            ring.await_records()
            done_reading(r)

        solution = solve(checkpoint, history, inputs, parents, heads, rule, await_history)
        folds = count + drafts > ring_length
        first = jnp.where(folds, 0, count)
        r.cursors[slot, head, LENGTH] = first
        r.cursors[slot, head, DRAFTS] = drafts
        r.cursors[slot, head, DRAFT_START] = first
        await_group(r)  # After a fold the drafts overwrite keys that the whole group has read.

        def keep(t: int) -> None:
            store(r.out.at[start + t, head], solution.outputs[t])
            ring.write(first + t, solution.deltas[t], solution.keys[t], inputs[t].log_decay)

        for t in range(max_draft):
            pl.when(t < drafts)(functools.partial(keep, t))
        pl.when(folds)(lambda: checkpoint.fold(history))

    out = jax.ShapeDtypeStruct((tokens, heads.HV, heads.V), x["qkv"].dtype)
    return launch_ring(body, x, name="verify", heads=heads, outputs={"out": out}, meet=True)
