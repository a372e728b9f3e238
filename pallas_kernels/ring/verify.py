"""Speculative verify: a row's drafts become ring records past its cursor, for `commit` to keep."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.head_blocks import Block, group_obstacle
from pallas_kernels.common.sequences import Packing
from pallas_kernels.common.tokens import load_token
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import prefetch
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import full
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.ring.block import RingBlock, launch_ring, ring_obstacle
from pallas_kernels.ring.solve import solve
from pallas_kernels.spec import (
    BRANCH_BIT,
    DRAFT_START,
    DRAFTS,
    LENGTH,
    Array,
    Heads,
    InPlace,
    Ring,
    Rule,
    Tokens,
)

#: A block prefetches the checkpoint of the block this much later. That gains 2% in float32, where
#: an SM holds only two blocks. Eight times as far loses at batch 256.
AHEAD = 32


def obstacle(pool: Array, ring: Ring, **more: Any) -> str | None:
    return ring_obstacle(pool, ring, **more) or group_obstacle(Heads.of(ring, pool))


def verify(
    tokens: Tokens,
    pool: InPlace,
    ring: Ring,
    slots: Array,
    cu_seqlens: Array,
    parents: Array | None,
    requests: Array | None = None,
    *,
    rule: Rule,
    max_draft: int,
) -> tuple[Array, ...]:
    """Where the drafts do not fit behind the committed records, those are folded in first."""
    heads, total = Heads.of(tokens, pool), tokens.qkv.shape[0]

    def body(
        block: Block, r: RingBlock, tokens: Tokens, packing: Packing, parents: Ref, out: Ref
    ) -> None:
        row, head, cursors = block.row, block.head, r.ring.cursors
        slot, start = block.slots[row], packing.start(row)
        live, which = is_live(slot, pool), r.which(block, slot)
        drafts = packing.served(row, live, max_draft)

        @block.when(drafts > 0)
        def _step() -> None:
            count = cursors[which, head, LENGTH]
            upcoming = r.ahead(block, AHEAD, block.slots)
            # Places past the row's end repeat its last token, and their results are dropped.
            indices = [start + lax.min(t, drafts - 1) for t in range(max_draft)]
            inputs = [load_token(tokens, index, head, heads, rule) for index in indices]
            tree = None if parents is None else [parents[row, t] for t in range(max_draft)]
            for t, parent in list(enumerate(tree or ()))[1:]:
                beta = jnp.where(parent < t, inputs[t].beta, jnp.nan)
                inputs[t] = dataclasses.replace(inputs[t], beta=beta)
            branches = _branches(tree, drafts) << BRANCH_BIT if tree else 0

            def look_ahead() -> None:
                pl.when(is_live(upcoming, pool))(lambda: prefetch(block.pool.at[upcoming, head]))

            checkpoint, records, history = r.fetch(block, slot, count, look_ahead)

            def await_history() -> None:
                records.wait()
                block.done_reading()

            solution = solve(checkpoint, history, inputs, tree, heads, rule, await_history)
            folds = history.count + drafts > ring.length
            first = jnp.where(folds, 0, history.count)
            cursors[which, head, LENGTH] = first
            cursors[which, head, DRAFTS] = drafts
            cursors[which, head, DRAFT_START] = first + branches
            block.await_group()  # After a fold the drafts overwrite keys that the group has read.

            def keep(t: int) -> None:
                store(out.at[start + t, head], solution.outputs[t])
                records.write(first + t, solution.deltas[t], solution.keys[t], inputs[t].log_decay)

            for t in range(max_draft):
                pl.when(t < drafts)(functools.partial(keep, t))
            pl.when(folds)(lambda: checkpoint.fold(history))

        @pl.when(live & (drafts == 0))
        def _no_drafts() -> None:
            cursors[which, head, DRAFTS] = jnp.int32(0)

        def fill(token: jax.Array, value: Any) -> None:
            store(out.at[token, head], full((heads.V,), value))

        packing.fill_others(row, live, drafts, fill)

    out = Output((total, heads.HV, heads.V), tokens.qkv.dtype)
    buffers = pool, ring, slots, tokens, Packing.of(cu_seqlens, total), parents, out
    return launch_ring(body, *buffers, name="verify", requests=requests, meet=True)


def _branches(parents: list[jax.Array], drafts: jax.Array) -> jax.Array:
    """How many drafts there are from the first one that does not follow its neighbour."""
    chain = drafts
    for t in reversed(range(1, len(parents))):
        chain = jnp.where((t < drafts) & (parents[t] != t - 1), t, chain)
    return drafts - chain
