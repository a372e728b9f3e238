"""Keeps the accepted drafts. In a chain that only moves the cursor; a tree's path moves down."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.compat import Ref, store
from pallas_kernels.intrinsics import await_inputs, sync
from pallas_kernels.launch import Buffer, Results, launch, unravel
from pallas_kernels.layouts import load
from pallas_kernels.model import DRAFT_START, DRAFTS, LENGTH, is_live


def accepted_count(accepted: Ref, row: jax.Array, drafts: jax.Array) -> jax.Array:
    """How many drafts a row keeps: its count, or the length of its path's valid prefix."""
    if len(accepted.shape) == 1:
        return jnp.clip(accepted[row], 0, drafts)
    count, previous = jnp.int32(0), jnp.int32(-1)
    for i in range(accepted.shape[1]):
        node = accepted[row, i]
        count = jnp.where((count == i) & (node > previous) & (node < drafts), i + 1, count)
        previous = node
    return count


def accepted_draft(accepted: Ref, row: jax.Array, i: jax.Array) -> jax.Array:
    """The place in its row of the i-th accepted draft."""
    return i if len(accepted.shape) == 1 else accepted[row, i]


def commit(*, slots: Buffer, accepted: Buffer, **ring: Buffer) -> Results:
    """A block owns the records of one key head, and so of all the value heads that share it."""
    (_, HV, ring_length, _), H = ring["deltas"].shape, ring["keys"].shape[1]
    grid, group = (slots.shape[0], H), HV // H

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        row, key_head = unravel(block, grid)
        await_inputs()
        slot = r.slots[row]

        @pl.when(is_live(slot, r.cursors))
        def _live() -> None:
            cursor = r.cursors.at[slot, key_head * group]
            start = jnp.clip(cursor[DRAFT_START], 0, ring_length)
            length = jnp.clip(cursor[LENGTH], 0, ring_length)
            drafts = jnp.clip(cursor[DRAFTS], 0, ring_length - lax.max(start, length))
            count = accepted_count(r.accepted, row, drafts)
            in_place = (start == length) & (len(accepted.shape) == 1)
            heads = [key_head * group + i for i in range(group)]

            @pl.loop(0, jnp.where(in_place, 0, count))
            def _move(i: jax.Array) -> None:
                source = start + accepted_draft(r.accepted, row, i)
                rings = [r.keys.at[slot, key_head]]
                rings += [ref.at[slot, head] for ref in (r.deltas, r.log_decays) for head in heads]
                records = [load(ref.at[source]) for ref in rings]
                for ref, record in zip(rings, records, strict=True):
                    store(ref.at[length + i], record)
                sync()  # Threads that hold copies of an element must move it in step.

            sync()  # Every thread has read the cursor.
            for head in heads:
                r.cursors[slot, head, LENGTH] = length + count
                r.cursors[slot, head, DRAFTS] = jnp.int32(0)

    reads = {"slots": slots, "accepted": accepted}
    return launch(body, name="commit", blocks=grid[0] * H, reads=reads, updates=ring)
