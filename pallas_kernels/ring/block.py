"""The frame of every ring kernel: one block for each value head of each row."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.intrinsics import await_inputs, peek, prefetch, sync
from pallas_kernels.launch import (
    SM_COUNT,
    SMEM_BYTES,
    Buffer,
    Results,
    ceil_div,
    launch,
    round_up,
    unravel,
)
from pallas_kernels.model import Heads, head_size_obstacle, is_live
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.records import ARRIVED, Ring

#: Blocks that can start while the kernel before is still running.
RESIDENT_BLOCKS = 4 * SM_COUNT
#: The largest cluster that every Hopper GPU can schedule.
MAX_GROUP = 8
AHEAD = RING_FIRST = 1
RING_BLOCKS = 4 * SM_COUNT
MAX_RING, MAX_DRAFT = 32, 16


def group_obstacle(heads: Heads) -> str | None:
    if heads.group <= MAX_GROUP:
        return None
    return f"this kernel serves up to {MAX_GROUP} value heads for each key head, not {heads.group}"


def ring_obstacle(x: Mapping[str, Any], max_draft: int = 1) -> str | None:
    """Why the ring kernels cannot serve this cache, or None if they can."""
    if obstacle := head_size_obstacle(x["pool"]):
        return obstacle
    if (length := x["deltas"].shape[2]) > MAX_RING:
        return f"the Mosaic kernels serve rings of up to {MAX_RING} records, not {length}"
    if max_draft > MAX_DRAFT:
        return f"the Mosaic kernel verifies up to {MAX_DRAFT} drafts, not {max_draft}"
    # An upper bound on the scratch of `solve`; that of a fold always fits.
    (_, _, V, K), probes = x["pool"].shape, round_up(2 * max_draft, 8)
    held = sum(
        math.prod(ref.shape) * jnp.dtype(ref.dtype).itemsize
        for ref in (Checkpoint.scratch(x["pool"]) | Ring.scratch(x)).values()
    )
    per_probe = (10 + 4 * (x["log_decays"].ndim == 4)) * K + 4 * (V + MAX_RING + probes)
    if held + probes * per_probe + 8192 > SMEM_BYTES:
        return f"{max_draft} drafts at K = {K}, V = {V} with this ring do not fit in shared memory"
    return None


def launch_heads(
    body: Callable[[SimpleNamespace, jax.Array, jax.Array], None],
    *,
    name: str,
    heads: Heads,
    reads: Mapping[str, Buffer | None],
    updates: Mapping[str, Buffer | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    meet: bool = False,
) -> Results:
    """Runs `body(refs, row, head)`, with what a `Checkpoint` and a `Ring` need among the refs.

    With `meet`, the blocks of a key head form a cluster, so that one of them can overwrite what
    all of them read: see `done_reading` and `await_group`.
    """
    slots, pool = reads["slots"], updates["pool"]
    assert slots is not None and pool is not None
    grid = slots.shape[0], heads.HV
    cluster = heads.group if meet else 1
    scratch = Checkpoint.scratch(pool) | {"arrived": ARRIVED.scratch()}
    if updates["deltas"] is not None:
        scratch |= Ring.scratch(updates)
    if cluster > 1:
        scratch["group"] = plgpu.ClusterBarrier(collective_axes=("cluster",))

    def frame(r: SimpleNamespace, block: jax.Array) -> None:
        row, head = unravel(block, grid)

        @pl.when(block < RESIDENT_BLOCKS)
        def _head_start() -> None:
            slot = peek(r.slots.at[row])

            @pl.when(is_live(slot, pool))
            def _live() -> None:
                wanted = [] if r.cursors is None else [r.cursors.at[slot, head]]
                if r.deltas is not None and grid[0] * grid[1] <= RING_BLOCKS:
                    wanted += Ring(r, heads, slot, head).entries
                prefetch(*wanted, r.pool.at[slot, head])

        ARRIVED.initialize(r.arrived)
        await_inputs()
        later = r.slots[jnp.minimum(row + ceil_div(2 * RESIDENT_BLOCKS, heads.HV), grid[0] - 1)]
        body(r, row, head)
        if r.cursors is not None and AHEAD:
            # A block can fetch nothing of its ring until it has its cursor.
            small = [
                ref.at[later, head] for ref in (r.cursors, r.log_decays) if len(ref.shape) == 3
            ]
            pl.when(is_live(later, pool))(lambda: prefetch(*small))

    return launch(
        frame,
        name=name,
        blocks=grid[0] * grid[1],
        reads=reads,
        updates=updates,
        outputs=outputs,
        scratch=scratch,
        cluster=cluster,
        sums_across_warps=reads.get("norm_weight") is not None,
    )


def fetch(checkpoint: Checkpoint, ring: Ring | None, count: jax.Array) -> None:
    """Starts the copies. The ring goes first: work on it overlaps the checkpoint's transfer."""
    if not RING_FIRST:
        checkpoint.fetch()
        sync()
    if ring:
        ring.fetch(count)
    if RING_FIRST:
        checkpoint.fetch()
        sync()  # Or the assembler moves the copies behind the loads that follow, and their latency.


def done_reading(r: SimpleNamespace) -> None:
    """Says that this block has read all that it shares with its group."""
    if hasattr(r, "group"):
        plgpu.barrier_arrive(r.group)


def await_group(r: SimpleNamespace) -> None:
    """Waits for `done_reading` from the whole group. A block that calls one must call both."""
    if hasattr(r, "group"):
        plgpu.barrier_wait(r.group)
