"""Adds up the float32 sums of a cluster's blocks, in a fixed order and in shared memory.

Each block owns a share of the rows. The copy engine takes every block's terms for those rows to its
inbox, and the bytes themselves pass its barrier, so no block waits for a fence. The interpreter has
no way into another block's shared memory, so there the terms pass through global memory.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import (
    SCALAR,
    Index,
    commit_smem,
    ptx_function,
    scatter,
    sync_cluster,
)
from pallas_kernels.mosaic.launch import Output, ceil_div, round_up
from pallas_kernels.mosaic.layouts import F32, I32, MMA, Tile, floats, load
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import TILE

#: The layout of a block's share of the totals.
SHARE = Tile.by_rows(lanes=16, vector=4)
_OUTBOX, _INBOX = 0, 1
_ARRIVED = copies.Barriers(copies=1)


class Sums(NamedTuple):
    """Tiles side by side, and for some kernels one more number for each of their rows."""

    tiles: list[jax.Array]
    per_row: jax.Array | None


class Boxes(NamedTuple):
    #: The outbox has this block's terms for each share, and the inbox each block's for this one's.
    terms: Ref
    barrier: Ref
    #: For the interpreter.
    in_transit: Ref | None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Between `members` blocks, whose one worker each has the first `rows` of its `tiles`."""

    members: int
    rows: int
    tiles: int

    @property
    def share(self) -> int:
        return round_up(ceil_div(self.rows, self.members), 8)

    @property
    def width(self) -> int:
        """The last 8 columns hold `per_row`, and also spread the rows over the banks."""
        return self.tiles * TILE + 8

    @property
    def size(self) -> int:
        """Of both boxes, in bytes."""
        return 2 * 4 * self.members * self.share * self.width

    def scratch(self, blocks: int) -> Boxes:
        shape = self.members * self.share, self.width
        if interpreting():
            barrier = plgpu.ClusterBarrier(collective_axes=("cluster",))
            return Boxes(floats(2, *shape), barrier, Output((blocks, *shape), F32))
        return Boxes(floats(2, *shape), _ARRIVED.scratch(), None)

    def open(self, boxes: Boxes) -> None:
        """Every thread of the cluster calls this before `add_up`."""
        _ARRIVED.initialize(boxes.barrier)
        sync_cluster()

    def close(self) -> None:
        """Every thread calls this last, so that no block exits while its outbox is being read."""
        sync_cluster()

    def own_rows(self) -> tuple[jax.Array, jax.Array]:
        """The first row of this block's share, and how many it has."""
        first = lax.axis_index("cluster") * self.share
        return first, jnp.clip(self.rows - first, 0, self.share)

    def add_up(self, sums: Sums, boxes: Boxes) -> Sums:
        """This block's share of the totals, from terms in the tensor cores' layout."""
        extra = [] if sums.per_row is None else [MMA.rows(sums.per_row, (TILE, 8))]
        first, _ = self.own_rows()
        for i, terms in enumerate([*sums.tiles, *extra]):
            row, column = MMA.indices(terms.shape)
            # The copy engine does not take a block's own share, so that goes straight to its inbox.
            box = ((row >= first) & (row < first + self.share)).astype(I32)
            scatter(boxes.terms, [box, row, column + i * TILE], terms, row < self.rows, MMA.layout)
        commit_smem()
        (self._swap_in_the_interpreter if interpreting() else self._swap)(boxes)

        def total(columns: Any, layout: Any) -> jax.Array:
            terms = (boxes.terms.at[_INBOX, self._nth(i), columns] for i in range(self.members))
            return functools.reduce(operator.add, (load(x, layout) for x in terms))

        tiles = [total(pl.ds(i * TILE, TILE), SHARE.layout) for i in range(self.tiles)]
        return Sums(tiles, total(self.tiles * TILE, SHARE.per_row) if extra else None)

    def _nth(self, member: Index) -> pl.Slice:
        return pl.Slice(member * self.share, self.share)

    def _swap(self, boxes: Boxes) -> None:
        """Sends the other blocks' shares, and waits until the inbox is full."""
        stride = 4 * self.width
        ptx = f""".reg .b32 place, to, barrier; .reg .pred other;
            mbarrier.arrive.expect_tx.shared::cta.b64 _, [$2], $4;
            mad.lo.s32 place, $3, {stride}, $1;"""
        for owner, first in enumerate(range(0, self.rows, self.share)):
            size = min(self.share, self.rows - first) * stride
            ptx += f"""setp.ne.s32 other, $3, {first}; mapa.shared::cluster.u32 to, place, {owner};
                mapa.shared::cluster.u32 barrier, $2, {owner};
                @other cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
                    [to], [$0 + {first * stride}], {size}, [barrier];"""
        types, among = [*[ref_type(writes=True)] * 3, SCALAR, SCALAR], mgpu.ThreadSubset.WARPGROUP
        send = ptx_function(f"{{ {ptx} }}", "r,r,r,r,r,~{memory}", *types, among=among)
        (own, count), (outbox, inbox) = self.own_rows(), (boxes.terms.at[i] for i in range(2))
        send(outbox, inbox, boxes.barrier, own, count * ((self.members - 1) * stride))
        copies.wait(boxes.barrier, 0)

    def _swap_in_the_interpreter(self, boxes: Boxes) -> None:
        first, member = lax.axis_index("block") * self.members, lax.axis_index("cluster")
        in_transit: Ref = boxes.in_transit
        in_transit[first + member] = boxes.terms[_OUTBOX]
        plgpu.barrier_arrive(boxes.barrier)
        plgpu.barrier_wait(boxes.barrier)
        for other in (lax.rem(member + i, self.members) for i in range(1, self.members)):
            boxes.terms[_INBOX, self._nth(other)] = in_transit[first + other, self._nth(member)]
