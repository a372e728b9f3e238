"""What the ring kernels share: their limits, their launch and their first copies."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.fusion import prefetch_conv_state
from pallas_kernels.common.head_blocks import Block, launch_heads, resident_blocks
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import agree, peek, prefetch
from pallas_kernels.mosaic.launch import Count, ceil_div, shared_bytes
from pallas_kernels.mosaic.target import Live, current, has, is_live
from pallas_kernels.ring import solve
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.compressed import CompressedCheckpoint
from pallas_kernels.ring.records import ARRIVED, History, Memory, Records
from pallas_kernels.spec import (
    Array,
    ConvAndNorm,
    Device,
    Heads,
    InPlace,
    Ring,
    head_size_obstacle,
    is_compressed,
)

MAX_RING, MAX_DRAFT = 32, 16
#: The block's own barriers, and its cluster's.
BARRIER_BYTES = 1024 + 8


def ring_obstacle(
    pool: Array, ring: Ring, device: Device, max_draft: int = 1, **_: Any
) -> str | None:
    """Why the ring kernels cannot serve this cache, or None if they can."""
    heads = Heads.of(ring, pool)
    K, V = heads.K, heads.V
    if obstacle := head_size_obstacle(K, V):
        return obstacle
    if ring.length > MAX_RING:
        return f"the Mosaic kernels serve rings of up to {MAX_RING} records, not {ring.length}"
    if max_draft > MAX_DRAFT:
        return f"the Mosaic kernel verifies up to {MAX_DRAFT} drafts, not {max_draft}"
    if shared_memory(pool, ring, device, max_draft) > device.smem_bytes:
        sizes = f"{max_draft} drafts" if max_draft > 1 else "steps"
        return f"{sizes} at K = {K}, V = {V} with this ring do not fit in shared memory"
    return None


def shared_memory(pool: Array, ring: Ring, device: Device, tokens: int) -> int:
    """The most bytes that a ring kernel's block takes."""
    smem = Memory.of(pool, ring, device)
    checkpoint = _checkpoint(pool, smem, None, None)
    throughout, *stages = map(shared_bytes, solve.scratch(checkpoint, Heads.of(ring, pool), tokens))
    scoped = max(throughout + max(stages), shared_bytes(checkpoint.fold_scratch()))
    return shared_bytes(smem) + scoped + BARRIER_BYTES


def _checkpoint(pool: Ref, smem: Memory, slot: Any, head: Any) -> Checkpoint | CompressedCheckpoint:
    return (CompressedCheckpoint if is_compressed(pool) else Checkpoint)(pool, smem, slot, head)


def _read(ref: Ref) -> jax.Array:
    return ref[...]


class RingBlock(NamedTuple):
    """What a block of a ring kernel has besides its `Block`."""

    ring: Ring
    smem: Memory
    rows: Any
    #: Only a step that is fused with the conv and the norm has these.
    around: ConvAndNorm | None
    #: Which ring each row has, where rings go with requests. Otherwise each slot has its own.
    requests: Ref | None
    #: Each row's slot in the conv's state, where that may differ from its slot in the pool.
    conv_slots: Ref | None

    def conv_slot(self, block: Block, slot: jax.Array, read: Callable[..., Any] = _read) -> Any:
        return slot if self.conv_slots is None else read(self.conv_slots.at[block.row])

    def which(self, block: Block, slot: jax.Array, read: Callable[..., Any] = _read) -> jax.Array:
        """The ring of the block's row."""
        if self.requests is None:
            return slot
        return jnp.clip(read(self.requests.at[block.row]), 0, self.ring.deltas.shape[0] - 1)

    def records(self, block: Block, which: jax.Array) -> Records:
        return Records(self.ring, self.smem, block.heads, which, block.head)

    def ahead(self, block: Block, blocks: int, rows: Ref) -> jax.Array:
        """The entry of `rows` for the row that starts at least `blocks` blocks later, or -1."""
        later = block.row + ceil_div(blocks, block.heads.HV)
        return lax.cond(later < self.rows, lambda: rows[later], lambda: jnp.int32(-1))

    def fetch(
        self,
        block: Block,
        slot: jax.Array,
        count: jax.Array,
        meanwhile: Callable[[], Any] = lambda: None,
    ) -> tuple[Checkpoint | CompressedCheckpoint, Records, History]:
        """Starts the copies. The ring goes first: work on it overlaps the checkpoint's transfer.

        A kernel loads its tokens before this, or those loads wait behind the whole checkpoint.
        From here on it uses the history's `count`, on which all its warps agree. A `count`
        that does not fit the ring gives a history of NaN.
        """
        checkpoint = _checkpoint(block.pool, self.smem, slot, block.head)
        records = self.records(block, self.which(block, slot))
        given, count = count, jnp.clip(count, 0, self.ring.length)
        sound = given == count
        records.fetch(count)
        logs = records.load_logs()
        checkpoint.fetch()
        # Without a barrier the assembler would also move the copies behind the loads that follow.
        count = agree(count)
        meanwhile()
        history = records.history(count, logs)
        decay = jnp.where(sound, history.decay, jnp.nan)
        return checkpoint, records, dataclasses.replace(history, decay=decay)


def launch_ring(
    body: Callable[..., None],
    pool: InPlace,
    ring: Ring,
    slots: Array,
    *buffers: Any,
    name: str,
    around: ConvAndNorm | None = None,
    requests: Array | None = None,
    conv_slots: Array | None = None,
    meet: bool = False,
    latency_bound: bool = False,
) -> tuple[Array, ...]:
    """`launch_heads` for `body(block, ring_block, *refs)`.

    A small batch of a `latency_bound` kernel prefetches whole rings, dead entries included.
    """
    heads = Heads.of(ring, pool)

    def head_start(block: Block, slot: jax.Array, r: RingBlock, *_: Any) -> None:
        if (around := r.around) and r.conv_slots is None:
            prefetch_conv_state(block, slot, around)
        elif around:
            own = r.conv_slot(block, slot, peek)
            exists = is_live(own, around.conv_state)
            pl.when(exists)(lambda: prefetch_conv_state(block, own, around))
        which = r.which(block, slot, peek)
        cursor = [] if r.ring.cursors is None else [r.ring.cursors.at[which, block.head]]

        def start(with_ring: bool) -> None:
            entries = r.records(block, which).entries if with_ring else ()
            prefetch(*cursor, *entries, block.pool.at[slot, block.head])

        few: Count = latency_bound and r.rows * heads.HV <= resident_blocks()
        if isinstance(few, bool):
            start(few)
        else:
            lax.cond(few, lambda: start(True), lambda: start(False))

    def with_lookahead(block: Block, r: RingBlock, *refs: Any) -> None:
        # A block can fetch nothing until it has its cursor, so an earlier one brings that to L2.
        body(block, r, *refs)
        small: list[Any] = [r.ring.cursors] if heads.kda else [r.ring.cursors, r.ring.log_decays]
        rows = block.slots if r.requests is None else r.requests
        which = r.ahead(block, 2 * resident_blocks(), rows)
        exists = is_live(which, r.ring.cursors)
        pl.when(exists)(lambda: prefetch(*(x.at[which, block.head] for x in small)))

    smem = Memory.of(pool, ring, current().device)._replace(arrived=ARRIVED.scratch())
    return launch_heads(
        body if ring.cursors is None else with_lookahead,
        pool,
        slots,
        RingBlock(ring, smem, Live(slots.shape[0]), around, requests, conv_slots),
        *buffers,
        name=name,
        heads=heads,
        head_start=head_start,
        set_up=lambda r, *_, again: ARRIVED.initialize(r.smem.arrived, again),
        meet=meet,
        few_registers=is_compressed(pool) or not has("wgmma"),
    )
