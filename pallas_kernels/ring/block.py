"""What the ring kernels share: their limits, their launch and their first copies."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.fusion import prefetch_conv_state
from pallas_kernels.head_blocks import RESIDENT_BLOCKS, Body, launch_heads
from pallas_kernels.intrinsics import prefetch, sync
from pallas_kernels.launch import SMEM_BYTES, Results, ceil_div, round_up
from pallas_kernels.model import Heads, head_size_obstacle, is_live
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.records import ARRIVED, Ring

MAX_RING, MAX_DRAFT = 32, 16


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


def launch_ring(
    body: Body, x: Mapping[str, Any], *, heads: Heads, latency_bound: bool = False, **options: Any
) -> Results:
    """`launch_heads`, with what a `Checkpoint` and a `Ring` need among the refs.

    A small batch of a `latency_bound` kernel prefetches whole rings, dead entries included.
    """
    rows, owns_cursors = x["slots"].shape[0], "cursors" in x

    def head_start(r: SimpleNamespace, slot: jax.Array, head: jax.Array) -> None:
        if "conv_state" in x:
            prefetch_conv_state(r, heads, slot, head)
        wanted = [r.cursors.at[slot, head]] if owns_cursors else []
        if latency_bound and rows * heads.HV <= RESIDENT_BLOCKS:
            wanted += Ring(r, heads, slot, head).entries
        prefetch(*wanted, r.pool.at[slot, head])

    def with_lookahead(r: SimpleNamespace, row: jax.Array, head: jax.Array) -> None:
        # A block can fetch nothing until it has its cursor, so an earlier one brings that to L2.
        later = slot_ahead(r, row, 2 * RESIDENT_BLOCKS)
        body(r, row, head)
        small = [ref.at[later, head] for ref in (r.cursors, r.log_decays) if len(ref.shape) == 3]
        pl.when(is_live(later, r.pool))(lambda: prefetch(*small))

    return launch_heads(
        with_lookahead if owns_cursors else body,
        x,
        heads=heads,
        head_start=head_start,
        set_up=lambda r: ARRIVED.initialize(r.arrived),
        scratch=Checkpoint.scratch(x["pool"]) | Ring.scratch(x) | {"arrived": ARRIVED.scratch()},
        **options,
    )


def slot_ahead(r: SimpleNamespace, row: jax.Array, blocks: int) -> jax.Array:
    """The slot of the row that starts at least `blocks` blocks later, or -1 if there is none."""
    later, rows = row + ceil_div(blocks, r.pool.shape[1]), r.slots.shape[0]
    return jnp.where(later < rows, r.slots[jnp.minimum(later, rows - 1)], -1)


def fetch(checkpoint: Checkpoint, ring: Ring, count: jax.Array) -> None:
    """Starts the copies. The ring goes first: work on it overlaps the checkpoint's transfer.

    A kernel loads its tokens before this, or those loads wait behind the whole checkpoint.
    """
    ring.fetch(count)
    checkpoint.fetch()
    sync()  # Or the assembler moves the copies behind the loads that follow, and their latency.
