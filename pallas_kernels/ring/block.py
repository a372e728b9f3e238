"""What the ring kernels share: their launch, and what a block knows of its row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.fusion import prefetch_conv_state, prefetch_weights
from pallas_kernels.common.head_blocks import Block, launch_heads, resident_blocks
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import peek, prefetch
from pallas_kernels.mosaic.launch import Count, ceil_div
from pallas_kernels.mosaic.target import Live, current, has, is_live
from pallas_kernels.mosaic.warps import on_warps
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.compressed import CompressedCheckpoint
from pallas_kernels.ring.records import ARRIVED, SCOUT, Memory, Records
from pallas_kernels.spec import Array, ConvAndNorm, Heads, InPlace, Ring, is_compressed


def checkpoint_of(
    pool: Ref, smem: Memory, slot: Any, head: Any
) -> Checkpoint | CompressedCheckpoint:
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

    def conv_slot(self, block: Block, read: Callable[..., Any] = _read) -> Any:
        return block.slot if self.conv_slots is None else read(self.conv_slots.at[block.row])

    def which(self, block: Block, read: Callable[..., Any] = _read) -> jax.Array:
        """The ring of the block's row."""
        if self.requests is None:
            return block.slot
        return jnp.clip(read(self.requests.at[block.row]), 0, self.ring.deltas.shape[0] - 1)

    def records(self, block: Block, which: jax.Array) -> Records:
        return Records(self.ring, self.smem, block.heads, which, block.head)

    def head(self, block: Block) -> tuple[Checkpoint | CompressedCheckpoint, Records]:
        checkpoint = checkpoint_of(block.pool, self.smem, block.slot, block.head)
        return checkpoint, self.records(block, self.which(block))

    def scout(self, block: Block, prefetch_inputs: Callable[[jax.Array], None]) -> None:
        """A block can fetch little without its cursor, so an earlier one brings that to L2.

        In 8 bits it brings the row's inputs too. With larger checkpoints that gains nothing.
        """
        if (cursors := self.ring.cursors) is None:
            return
        small = [cursors] if block.heads.kda else [cursors, self.ring.log_decays]
        later = block.row + ceil_div(2 * resident_blocks(), block.heads.HV)

        def start() -> None:
            which = (block.slots if self.requests is None else self.requests)[later]
            if is_compressed(block.pool):
                prefetch_inputs(later)
            refs = [x.at[which, block.head] for x in small]
            pl.when(is_live(which, cursors))(lambda: prefetch(*refs, by_warp=True))

        on_warps(SCOUT)(lambda: pl.when(later < self.rows)(start))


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

    With `around`, the first of the `buffers` are the tokens.
    A small batch of a `latency_bound` kernel prefetches whole rings, dead entries included.
    """
    heads = Heads.of(ring, pool)

    def head_start(block: Block, r: RingBlock, *refs: Any) -> None:
        slot = block.slot
        if r.around:
            prefetch_weights(block, refs[0], r.around)
        if (around := r.around) and r.conv_slots is None:
            prefetch_conv_state(block, slot, around)
        elif around:
            own = r.conv_slot(block, peek)
            exists = is_live(own, around.conv_state)
            pl.when(exists)(lambda: prefetch_conv_state(block, own, around))
        which = r.which(block, peek)
        cursor = [] if r.ring.cursors is None else [r.ring.cursors.at[which, block.head]]

        def start(with_ring: bool) -> None:
            entries = r.records(block, which).entries if with_ring else ()
            prefetch(*cursor, *entries, block.pool.at[slot, block.head])

        few: Count = latency_bound and r.rows * heads.HV <= resident_blocks()
        if isinstance(few, bool):
            start(few)
        else:
            lax.cond(few, lambda: start(True), lambda: start(False))

    smem = Memory.of(pool, ring, current().device)._replace(arrived=ARRIVED.scratch())
    return launch_heads(
        body,
        pool,
        slots,
        RingBlock(ring, smem, Live(slots.shape[0]), around, requests, conv_slots),
        *buffers,
        name=name,
        heads=heads,
        head_start=head_start,
        set_up=lambda r, *_, again: ARRIVED.initialize(r.smem.arrived, again),
        meet=meet,
        few_registers=pool.dtype in ("int8", "float16") or not has("wgmma"),
    )
