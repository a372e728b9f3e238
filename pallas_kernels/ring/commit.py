"""Keeps the accepted drafts. In a chain that only moves the cursor; a tree's path moves down."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, scatter, sync
from pallas_kernels.mosaic.launch import launch, round_up, unravel
from pallas_kernels.mosaic.layouts import I32, THREADS, full, iota, load, per_thread
from pallas_kernels.mosaic.target import is_live
from pallas_kernels.spec import (
    BRANCH_BIT,
    DRAFT_START,
    DRAFTS,
    LENGTH,
    Array,
    Ring,
    head_size_obstacle,
)

#: The scratch of `keep_drafts`.
CURSOR = plgpu.SMEM((4,), I32)


def obstacle(ring: Ring, **_: object) -> str | None:
    return head_size_obstacle(K=ring.keys.shape[3], V=ring.deltas.shape[3])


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


def is_sound_commit(
    accepted: Ref, row: jax.Array, count: jax.Array, drafts: jax.Array, start: jax.Array
) -> jax.Array:
    """Whether `count` is all that was accepted, and that skips no link in the drafts' first chain.

    `drafts` and `start` are the cursor's fields.
    """
    chain = jnp.maximum(drafts - (start >> BRANCH_BIT), 0)
    if len(accepted.shape) == 1:
        return (accepted[row] == count) & (count <= chain)
    sound = jnp.bool_(True)
    for i in range(accepted.shape[1]):
        node = accepted[row, i]
        sound &= (node < 0) | ((i < count) & ((node == i) | (node >= chain)))
    return sound


def commit(ring: Ring, slots: Array, accepted: Array) -> tuple[Array, ...]:
    """A block owns a row of chains. Paths have records to move, so there it owns one key head."""
    H = ring.keys.shape[1]
    grid = slots.shape[0], 1 if accepted.ndim == 1 else H
    key_heads, heads = H // grid[1], ring.deltas.shape[1] // grid[1]

    def body(block: jax.Array, ring: Ring, slots: Ref, accepted: Ref, cursor: Ref) -> None:
        row, part = unravel(block, grid)
        await_inputs()
        slot = slots[row]

        @pl.when(is_live(slot, ring.cursors))
        def _live() -> None:
            old, new = keep_drafts(ring, slot, part * key_heads, key_heads, accepted, row, cursor)
            sound = is_sound_commit(accepted, row, new - old, cursor[DRAFTS], cursor[DRAFT_START])
            pl.when(~sound)(lambda: spoil(ring, slot, part * heads, heads))

    return launch(body, ring, slots, accepted, CURSOR, name="commit", blocks=grid[0] * grid[1])


def spoil(ring: Ring, slot: jax.Array, first_head: jax.Array, heads: int) -> None:
    """Makes some heads' states NaN, through their first record."""
    sync()  # Other threads may have just moved that record.

    @pl.loop(first_head, first_head + heads)
    def _head(head: jax.Array) -> None:
        store(ring.deltas.at[slot, head, 0], full(ring.deltas.shape[3:], jnp.nan))

    set_cursors(ring, slot, first_head, heads, {LENGTH: 1})


def keep_drafts(
    ring: Ring,
    which: jax.Array,
    first_key_head: jax.Array,
    key_heads: int,
    accepted: Ref,
    row: Any,
    cursor: Ref,
) -> tuple[jax.Array, jax.Array]:
    """Commits `accepted[row]` in some key heads of a ring. Returns its old and its new length."""
    _, HV, ring_length, _ = ring.deltas.shape
    group = HV // ring.keys.shape[1]
    first_head = first_key_head * group
    # A row with the same slot may change the cursor between two warps' loads. They must pass the
    # same barriers below, so all use the one copy that shared memory ends up with.
    for field, value in enumerate([ring.cursors[which, first_head, i] for i in range(3)]):
        cursor[field] = value
    sync()
    start = jnp.minimum(cursor[DRAFT_START] & ((1 << BRANCH_BIT) - 1), ring_length)
    length = jnp.clip(cursor[LENGTH], 0, ring_length)
    drafts = jnp.clip(cursor[DRAFTS], 0, ring_length - lax.max(start, length))
    count = accepted_count(accepted, row, drafts)
    in_place = (start == length) & (len(accepted.shape) == 1)

    @pl.loop(0, jnp.where(in_place, 0, count * key_heads))
    def _move(index: jax.Array) -> None:
        i, offset = unravel(index, (ring_length, key_heads))
        key_head = first_key_head + offset
        heads = [key_head * group + j for j in range(group)]
        source = start + accepted_draft(accepted, row, i)
        rings = [ring.keys.at[which, key_head]]
        rings += [x.at[which, j] for x in (ring.deltas, ring.log_decays) for j in heads]
        records = [load(ref.at[source]) for ref in rings]
        for ref, record in zip(rings, records, strict=True):
            store(ref.at[length + i], record)
        sync()  # Threads that hold copies of an element must move it in step.

    fields = {LENGTH: length + count, DRAFTS: 0}
    set_cursors(ring, which, first_head, key_heads * group, fields)
    return length, length + count


def set_cursors(
    ring: Ring, which: jax.Array, first_head: jax.Array, heads: int, fields: dict[int, Any]
) -> None:
    head = iota(round_up(heads, THREADS))
    for field, value in fields.items():
        values = full(head.shape, value, dtype=I32)
        scatter(ring.cursors, [which, first_head + head, field], values, head < heads, per_thread())
