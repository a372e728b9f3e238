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
from pallas_kernels.mosaic.launch import Output, ceil_div, round_up, unravel
from pallas_kernels.mosaic.layouts import F32, I32, MMA, Tile, floats, load
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import TILE

#: The layout of a block's share of the totals.
SHARE = Tile.by_rows(lanes=16, vector=4)
_OUTBOX, _INBOX = 0, 1


class Sums(NamedTuple):
    """Tiles side by side, and for some kernels one more number for each of their rows."""

    tiles: list[jax.Array]
    per_row: jax.Array | None


class Post(NamedTuple):
    """What an exchange needs besides the memory for its terms."""

    #: One for each worker.
    arrived: Ref
    #: For the interpreter.
    in_transit: Ref | None = None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Between `members` blocks, whose `workers` each have the first `rows` of their `tiles`."""

    members: int
    workers: int
    rows: int
    tiles: int
    #: The sums that a cluster makes side by side. Its blocks take turns among them.
    panels: int = 1

    @property
    def share(self) -> int:
        return round_up(ceil_div(self.rows, self.members), 8)

    @property
    def width(self) -> int:
        """The last 8 columns hold `per_row`, and also spread the rows over the banks."""
        return self.tiles * TILE + 8

    def terms(self) -> Any:
        """A worker's outbox has its terms for each share, and its inbox all those for its own."""
        return floats(self.workers, 2, self.members * self.share, self.width)

    def over(self, scratch: Any) -> Any:
        """`scratch`, and `terms` that take its place once all the workers have called `add_up`.

        The interpreter's `scatter` also reads, which it would count as a fault in shared space.
        """
        if self.members == 1:
            return scratch, None
        return (scratch, self.terms()) if interpreting() else plgpu.RefUnion(scratch, self.terms())

    def post(self, blocks: int) -> Post | None:
        if self.members == 1:
            return None
        if not interpreting():
            return Post(copies.Barriers(self.workers, copies=1).scratch())
        return Post(
            plgpu.ClusterBarrier(collective_axes=("cluster",), num_barriers=self.workers),
            Output((blocks, self.workers, *self.terms().shape[2:]), F32),
        )

    def open(self, post: Post) -> None:
        """Every thread calls this first."""
        copies.Barriers(self.workers, copies=1).initialize(post.arrived)

    def stand_by(self) -> None:
        """A warpgroup that is no worker calls this in place of `add_up`."""
        sync_cluster()

    def close(self) -> None:
        """Every thread calls this last, so that no block exits while its outbox is being read."""
        sync_cluster()

    def own_rows(self) -> tuple[jax.Array, jax.Array]:
        """The first row of this block's share, and how many it has."""
        first = self._place()[0] * self.share
        return first, jnp.clip(self.rows - first, 0, self.share)

    def add_up(self, sums: Sums, worker: jax.Array, memory: Ref, post: Post) -> Sums:
        """This block's share of the totals, from terms in the tensor cores' layout."""
        sync_cluster()
        boxes, barrier = memory.at[worker], post.arrived.at[worker]
        extra = [] if sums.per_row is None else [MMA.rows(sums.per_row, (TILE, 8))]
        first, _ = self.own_rows()
        for i, terms in enumerate([*sums.tiles, *extra]):
            row, column = MMA.indices(terms.shape)
            # The copy engine does not take a block's own share, so that goes straight to its inbox.
            box = ((row >= first) & (row < first + self.share)).astype(I32)
            scatter(boxes, [box, row, column + i * TILE], terms, row < self.rows, MMA.layout)
        commit_smem()
        if post.in_transit is None:
            self._swap(boxes, barrier)
        else:
            self._swap_in_the_interpreter(boxes, barrier, post.in_transit, worker)

        def total(columns: Any, layout: Any) -> jax.Array:
            terms = (boxes.at[_INBOX, self._nth(i), columns] for i in range(self.members))
            return functools.reduce(operator.add, (load(x, layout) for x in terms))

        tiles = [total(pl.ds(i * TILE, TILE), SHARE.layout) for i in range(self.tiles)]
        return Sums(tiles, total(self.tiles * TILE, SHARE.per_row) if extra else None)

    def _place(self) -> list[jax.Array]:
        """Which member this block is, and of which panel."""
        return unravel(lax.axis_index("cluster"), (self.members, self.panels))

    def _nth(self, member: Index) -> pl.Slice:
        return pl.Slice(member * self.share, self.share)

    def _swap(self, boxes: Ref, barrier: Ref) -> None:
        """Sends the other blocks' shares, and waits until the inbox is full."""
        stride = 4 * self.width
        ptx = f""".reg .b32 place, block, to, barrier; .reg .pred other;
            mbarrier.arrive.expect_tx.shared::cta.b64 _, [$2], $4;
            mad.lo.s32 place, $3, {stride}, $1;"""
        for owner, first in enumerate(range(0, self.rows, self.share)):
            size = min(self.share, self.rows - first) * stride
            ptx += f"""setp.ne.s32 other, $3, {first}; add.s32 block, $5, {owner * self.panels};
                mapa.shared::cluster.u32 to, place, block;
                mapa.shared::cluster.u32 barrier, $2, block;
                @other cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
                    [to], [$0 + {first * stride}], {size}, [barrier];"""
        types, among = [*[ref_type(writes=True)] * 3, *[SCALAR] * 3], mgpu.ThreadSubset.WARPGROUP
        send = ptx_function(f"{{ {ptx} }}", "r,r,r,r,r,r,~{memory}", *types, among=among)
        (own, count), (outbox, inbox) = self.own_rows(), (boxes.at[i] for i in range(2))
        send(outbox, inbox, barrier, own, count * ((self.members - 1) * stride), self._place()[1])
        copies.wait(barrier, 0)

    def _swap_in_the_interpreter(
        self, boxes: Ref, barrier: Ref, in_transit: Ref, worker: jax.Array
    ) -> None:
        member, panel = self._place()
        first = lax.axis_index("block") * (self.members * self.panels) + panel
        in_transit[first + member * self.panels, worker] = boxes[_OUTBOX]
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        for other in (lax.rem(member + i, self.members) for i in range(1, self.members)):
            boxes[_INBOX, self._nth(other)] = in_transit[
                first + other * self.panels, worker, self._nth(member)
            ]
