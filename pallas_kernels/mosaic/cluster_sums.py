"""Adds up the float32 sums of a cluster's blocks, in a fixed order and in shared memory.

Each block owns a share of the rows. All send their terms for those rows to its inbox, and the
bytes themselves pass its barrier, so there is no fence to wait for. The interpreter has no way into
another block's shared memory, so there the inboxes are global.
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
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, first_element, ptx_function, run_ptx
from pallas_kernels.mosaic.launch import Output, ceil_div, round_up
from pallas_kernels.mosaic.layouts import F32, MMA, Tile, floats, load
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import TILE

#: The layout of a block's share of the totals.
SHARE = Tile.by_rows(lanes=16, vector=4)
_SMEM = ref_type(writes=True)


class Sums(NamedTuple):
    """Tiles side by side, and for some kernels one more number for each of their rows."""

    tiles: list[jax.Array]
    per_row: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Between the `workers` of `members` blocks, each with the first `rows` of its own `tiles`."""

    members: int
    workers: int
    rows: int
    tiles: int

    @property
    def share(self) -> int:
        return round_up(ceil_div(self.rows, self.members), 8)

    def scratch(self, blocks: int) -> tuple[Any, Any]:
        # The last 8 columns hold `per_row`, and also spread the rows over the banks.
        shape = self.workers, self.members, self.share, self.tiles * TILE + 8
        if interpreting():
            barrier = plgpu.ClusterBarrier(collective_axes=("cluster",), num_arrivals=self.workers)
            return Output((blocks, *shape), F32), barrier
        return floats(*shape), self._barriers.scratch()

    def open(self, scratch: tuple[Ref, Ref]) -> None:
        """Every thread of the cluster calls this before `add_up`, and `close` before it exits."""
        self._barriers.initialize(scratch[1])
        _meet()

    def close(self) -> None:
        _meet()

    def own_rows(self) -> tuple[jax.Array, jax.Array]:
        """The first row of this block's share, and how many it has."""
        first = lax.axis_index("cluster") * self.share
        return first, jnp.clip(self.rows - first, 0, self.share)

    def add_up(self, sums: Sums, worker: jax.Array, scratch: tuple[Ref, Ref]) -> Sums:
        """This block's share of the totals, from terms in the tensor cores' layout."""
        inbox = (self._through_global_memory if interpreting() else self._send)(
            sums, worker, *scratch
        )

        def total(columns: Any, layout: Any) -> jax.Array:
            terms = (load(inbox.at[i, :, columns], layout) for i in range(self.members))
            return functools.reduce(operator.add, terms)

        tiles = [total(pl.ds(i * TILE, TILE), SHARE.layout) for i in range(self.tiles)]
        per_row = None if sums.per_row is None else total(self.tiles * TILE, SHARE.per_row)
        return Sums(tiles, per_row)

    @property
    def _barriers(self) -> copies.Barriers:
        return copies.Barriers(self.workers, copies=1)

    def _send(self, sums: Sums, worker: jax.Array, inboxes: Ref, barriers: Ref) -> Ref:
        """Returns this worker's inbox, once it is full."""
        inbox, barrier = inboxes.at[worker], barriers.at[worker]
        extra = [] if sums.per_row is None else [sums.per_row]
        # A thread has two neighbours of every 8 columns.
        pairs, stride = 8 * self.tiles + len(extra), 4 * inbox.shape[-1]

        @plgpu.inline_mgpu(
            arg_types=([MMA.layout] * self.tiles, [MMA.per_row] * len(extra), _SMEM, _SMEM)
        )
        def send(_: Any, tiles: list[Any], extra: list[Any], *memrefs: ir.Value) -> None:
            for half in range(2 if self.rows > 8 else 1):
                registers = [pair for x in tiles for pair in x.registers.flat[half::2]]
                values = [vector.extract(pair, [], [i]) for pair in registers for i in (0, 1)]
                values += [first_element(x.registers.flat[half]) for x in extra] * 2
                operands = [*map(mgpu.utils.memref_ptr, memrefs), *values]
                constraints = "r,r," + "f," * len(values) + "~{memory}"
                run_ptx(self._send_ptx(half, pairs, stride), operands, constraints)

        expect = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
        among, size = mgpu.ThreadSubset.WARPGROUP, self.own_rows()[1] * (self.members * pairs * 32)
        send(sums.tiles, extra, inbox.at[lax.axis_index("cluster")], barrier)
        ptx_function(expect, "r,r,~{memory}", _SMEM, SCALAR, among=among)(barrier, size)
        copies.wait(barrier, 0)
        return inbox

    def _send_ptx(self, half: int, pairs: int, stride: int) -> str:
        """One of a thread's two rows, from $2 on, to its owner's inbox $0 and barrier $1."""
        ptx = f""".reg .b32 t, row, warp, owner, at, barrier; .reg .pred unused;
            mov.b32 t, %tid.x; bfe.u32 row, t, 2, 3; bfe.u32 warp, t, 5, 2; and.b32 t, t, 3;
            mad.lo.s32 row, warp, 16, row; add.s32 row, row, {8 * half};
            setp.ge.u32 unused, row, {self.rows}; @unused bra done;
            div.u32 owner, row, {self.share}; rem.u32 row, row, {self.share};
            mad.lo.s32 at, row, {stride}, $0; mad.lo.s32 at, t, 8, at;
            mapa.shared::cluster.u32 at, at, owner; mapa.shared::cluster.u32 barrier, $1, owner;"""
        for i in range(pairs):
            ptx += f"""st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32
                [at + {32 * i}], {{${2 + 2 * i}, ${3 + 2 * i}}}, [barrier];"""
        return f"{{ {ptx} done: }}"

    def _through_global_memory(
        self, sums: Sums, worker: jax.Array, inboxes: Ref, barrier: Ref
    ) -> Ref:
        first, member = lax.axis_index("block") * self.members, lax.axis_index("cluster")
        last = jnp.zeros(TILE) if sums.per_row is None else sums.per_row
        whole = jnp.concatenate([*sums.tiles, jnp.tile(last[:, None], 8)], axis=1)[: self.rows]
        whole = jnp.pad(whole, [(0, self.members * self.share - self.rows), (0, 0)])
        for owner, rows in enumerate(jnp.split(whole, self.members)):
            inboxes[first + owner, worker, member] = rows
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        return inboxes.at[first + member, worker]


def _meet() -> None:
    """A barrier for all the threads of a cluster, which orders no memory."""
    if not interpreting():
        ptx_function("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "~{memory}")()
