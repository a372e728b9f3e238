"""Speculative verify: a row's drafts become ring records past its cursor, for `commit` to keep."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.head_blocks import Block, group_obstacle
from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import full
from pallas_kernels.mosaic.rows import store_rows
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.ring.block import RingBlock, launch_ring
from pallas_kernels.ring.inputs import Inputs
from pallas_kernels.ring.limits import ring_obstacle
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
        slot, start = block.slot, packing.start(row)
        live, which = is_live(slot, pool), r.which(block)
        drafts = packing.served(row, live, max_draft)

        def fill(token: jax.Array, value: Any) -> None:
            store(out.at[token, head], full((heads.V,), value))

        packing.fill_others(row, live, drafts, fill)

        @pl.when(drafts > 0)
        def _step() -> None:
            cursor, (checkpoint, records) = cursors[which, head, LENGTH], r.head(block)
            tree = None if parents is None else parents.at[row]
            inputs = Inputs(block, tokens, rule, start, drafts, max_draft, tree, packing)
            history, solution = solve(block, r, cursor, inputs)
            branches = _branches(inputs.parents, drafts) << BRANCH_BIT if inputs.parents else 0
            folds = history.count + drafts > ring.length
            first = jnp.where(folds, 0, history.count)
            records.set_cursor({LENGTH: first, DRAFTS: drafts, DRAFT_START: first + branches})
            store_rows(out.at[:, head], start, drafts, solution.outputs)
            # After a fold the drafts overwrite keys that the group has read.
            block.await_group(folds & heads.leads(head))
            records.write(first, drafts, *solution[1:])
            pl.when(folds)(lambda: checkpoint.fold(history))

        @pl.when(live & (drafts == 0))
        def _no_drafts() -> None:
            cursors[which, head, DRAFTS] = jnp.int32(0)

    out = Output((total, heads.HV, heads.V), tokens.qkv.dtype)
    buffers = pool, ring, slots, tokens, Packing.of(cu_seqlens, total), parents, out
    return launch_ring(body, *buffers, name="verify", requests=requests, meet=True)


def _branches(parents: list[jax.Array], drafts: jax.Array) -> jax.Array:
    """How many drafts there are from the first one that does not follow its neighbour."""
    chain = drafts
    for t in reversed(range(1, len(parents))):
        chain = jnp.where((t < drafts) & (parents[t] != t - 1), t, chain)
    return drafts - chain
