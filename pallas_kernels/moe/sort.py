"""A stable counting sort of expert ids.

Bin 0 takes the negative ids and bin e + 1 takes expert e. Each warp owns a run of consecutive
ids. Once it knows, for each bin, how many ids of earlier bins and earlier runs there are, it walks
its run 32 ids at a time: an id's place is its bin's cursor plus its rank among the lanes with the
same bin. Atomics only count, so the result is the same on every run.

Few ids take one block. More take a first launch, in which each block counts its own ids.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, pick, scatter, sync, tally
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch, round_up
from pallas_kernels.mosaic.layouts import I32, THREADS, WARP, WARPS, full, iota, load, per_thread
from pallas_kernels.mosaic.target import Live, fixed, rounded
from pallas_kernels.mosaic.warps import sync_warp, warp_cumsum, warp_rank
from pallas_kernels.spec import Array, Sorting

MAX_EXPERTS, MAX_IDS = 1024, 2**22
#: Loads that a thread has in flight.
BATCH = 8
#: The most blocks for up to so many ids. Every block reads every block's counts, and a second
#: block costs a second launch.
BLOCKS = ((1024, 1), (2**19, 64), (math.inf, 128))
#: From torch, up to so many blocks are rounded to this multiple. Batches up to 512 of ten experts
#: then take ten compiles.
ROUNDING = ((1, 1), (12, 6), (32, 4), (math.inf, 8))


class Buffers(NamedTuple):
    """What the blocks of a sort work with, besides its ids and results."""

    cursors_smem: Ref
    sums_smem: Ref
    dropped_smem: Ref
    id_count: Any
    #: How many batches of steps there are, if there are several.
    batches: Any


@dataclasses.dataclass(frozen=True)
class Sort:
    """In a step each warp takes 32 ids. It loads those of a `batch` of steps at once."""

    sorting: Sorting
    ids: int
    blocks: int
    batch: int
    batches: int | None

    @classmethod
    def of(cls, ids: int, sorting: Sorting) -> "Sort":
        most = next(blocks for limit, blocks in BLOCKS if ids <= limit)
        steps = max(ceil_div(ids, most * THREADS), 4 * (most > 1))
        batch = rounded(min(steps, BATCH), 1 if steps <= 6 else BATCH)
        batches = ceil_div(steps, batch)
        blocks = ceil_div(ids, batches * batch * THREADS)
        blocks = rounded(blocks, next(multiple for limit, multiple in ROUNDING if blocks <= limit))
        return cls(sorting, ids, blocks, batch, batches if fixed(batches > 1) else None)

    @property
    def bins(self) -> int:
        """With at least one spare, whose start is the total."""
        return round_up(self.sorting.num_experts + 2, THREADS)

    def outputs(self) -> tuple[Output, Output]:
        """`expert_offsets` and `src2dst`."""
        return Output(self.sorting.offsets_shape, I32), Output((self.ids,), I32)

    def buffers(self) -> Buffers:
        shapes = (WARPS, self.bins), (self.bins // WARP,), (1,)
        cursors, sums, dropped = (plgpu.SMEM(shape, I32) for shape in shapes)
        return Buffers(cursors, sums, dropped, Live(self.ids), self.batches and Live(self.batches))

    def walk(self, r: Buffers, ids: Ref, block: Any, visit: Callable[..., Any]) -> None:
        """Calls `visit(position, bin)` on each warp's run in order, an id a thread.

        Positions past the last id get the spare bin. Masking them would cost a branch each time.
        """
        thread, batch, batches = iota(THREADS), self.batch, r.batches if self.batches else 1
        last, experts = r.id_count - 1, self.sorting.num_experts
        first = (block * WARPS + (thread >> 5)) * (batches * batch * WARP) + (thread & 31)

        @pl.loop(0, batches)
        def _batch(i: jax.Array) -> None:
            positions = [first + (i * batch + j) * WARP for j in range(batch)]
            values = [pick(ids, jnp.minimum(p, last)) for p in positions]
            for position, value in zip(positions, values, strict=True):
                expert = jnp.where(position <= last, jnp.clip(value, -1, experts), experts)
                visit(position, expert + 1)

    def clear(self, r: Buffers) -> None:
        for warp in range(WARPS):
            store(r.cursors_smem.at[warp], full((self.bins,), 0, dtype=I32))
        sync()

    def count(self, r: Buffers, ids: Ref, block: Any) -> list[jax.Array]:
        """Each warp's count for each bin. Follows `clear`."""
        warp = iota(THREADS) >> 5
        self.walk(r, ids, block, lambda _, bin: tally(r.cursors_smem, [warp, bin]))
        sync()
        return [load(r.cursors_smem.at[warp], dtype=I32) for warp in range(WARPS)]

    def place(self, r: Buffers, ids: Ref, block: Any, counts: Ref, *outputs: Ref) -> None:
        """Writes this block's part of the outputs. Follows `clear`."""
        (offsets, src2dst), by_warp = outputs, self.count(r, ids, block)
        total = sum(by_warp[1:], by_warp[0])
        earlier: Count = 0
        if counts is not None:
            total, earlier = self._all_blocks(counts, block)
        starts = self._starts(r, total)
        pl.when(block == 0)(lambda: self._write_offsets(offsets, starts))
        for warp, own in enumerate(by_warp):
            store(r.cursors_smem.at[warp], starts + earlier)
            earlier += own
        sync()

        def visit(position: jax.Array, bin: jax.Array) -> None:
            index, spare = [iota(THREADS) >> 5, bin], self.sorting.num_experts + 1
            rank, same = warp_rank(bin, spare.bit_length())
            cursor = pick(r.cursors_smem, *index)
            sync_warp()  # Every lane has read its cursor before the first of its bin moves it.
            scatter(r.cursors_smem, index, cursor + same, rank == 0, per_thread())
            sync_warp()
            place = jnp.where(bin != spare, cursor + rank, -1)
            scatter(src2dst, [position], place, position < r.id_count, per_thread())

        self.walk(r, ids, block, visit)

    def _all_blocks(self, counts: Ref, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each bin's count in all blocks, and in those before this one."""
        batch = min(self.blocks, 2 * BATCH)

        def add(i: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            others = [i * batch + j for j in range(batch)]
            rows = [load(counts.at[lax.min(b, self.blocks - 1)], dtype=I32) for b in others]
            for other, row in zip(others, rows, strict=True):
                weights = ((other < limit).astype(I32) for limit in (self.blocks, block))
                sums = tuple(s + row * w for s, w in zip(sums, weights, strict=True))  # type: ignore[assignment]
            return sums

        zeros = full((self.bins,), 0, dtype=I32)
        return lax.fori_loop(0, ceil_div(self.blocks, batch), add, (zeros, zeros))

    def _starts(self, r: Buffers, total: jax.Array) -> jax.Array:
        """The place of each bin's first id."""
        thread, parts = iota(THREADS), []
        for i in range(self.bins // THREADS):
            counts = total[i * THREADS : (i + 1) * THREADS]
            running = warp_cumsum(counts)
            last_lane = (thread & 31) == 31
            scatter(r.sums_smem, [i * WARPS + (thread >> 5)], running, last_lane, per_thread())
            parts.append(running - counts)
        scatter(r.dropped_smem, [0], total[:THREADS], thread == 0, per_thread())
        sync()
        before = -r.dropped_smem[0] if self.sorting.is_ep else jnp.int32(0)
        for i in range(len(parts)):
            offset = full((THREADS,), before, dtype=I32)
            for warp in range(WARPS):
                offset = jnp.where((thread >> 5) != warp, offset, before)
                before += r.sums_smem[i * WARPS + warp]
            parts[i] += offset
        return jnp.concatenate(parts)

    def _write_offsets(self, offsets: Ref, starts: jax.Array) -> None:
        expert, layout, wide = iota(self.bins) - 1, per_thread(), self.sorting.wide
        exists = (expert >= 0) & (expert <= self.sorting.num_experts)
        scatter(offsets, [expert, 0] if wide else [expert], starts, exists, layout)
        if wide:
            scatter(offsets, [expert, 1], starts * 0, exists, layout)


def obstacle(ids: int, num_experts: int) -> str | None:
    if num_experts > MAX_EXPERTS:
        return f"the Mosaic kernels serve up to {MAX_EXPERTS} experts, not {num_experts}"
    if ids > MAX_IDS:
        return f"the Mosaic kernel sorts up to {MAX_IDS} ids, not {ids}"
    return None


def permute_prepare(topk_ids: Array, *, sorting: Sorting) -> tuple[Array, ...]:
    sort = Sort.of(math.prod(topk_ids.shape), sorting)

    def count(block: jax.Array, r: Buffers, ids: Ref, counts: Ref) -> None:
        sort.clear(r)
        await_inputs()
        first, *rest = sort.count(r, ids, block)
        store(counts.at[block], sum(rest, first))

    def place(block: jax.Array, r: Buffers, ids: Ref, *refs: Ref) -> None:
        sort.clear(r)
        await_inputs()
        sort.place(r, ids, block, *refs)

    buffers, counts = (sort.buffers(), topk_ids.reshape(sort.ids)), None
    if sort.blocks > 1:
        counts = Output((sort.blocks, sort.bins), I32)
        [counts] = launch(count, *buffers, counts, name="moe_count", blocks=sort.blocks)
    return launch(place, *buffers, counts, *sort.outputs(), name="moe_place", blocks=sort.blocks)
