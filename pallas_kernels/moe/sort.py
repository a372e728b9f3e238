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
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.compat import Ref, store
from pallas_kernels.intrinsics import await_inputs, gather, scatter, sync, tally
from pallas_kernels.launch import Buffer, Results, ceil_div, launch, round_up
from pallas_kernels.layouts import I32, THREADS, WARP, full, iota, load, per_thread
from pallas_kernels.sequences import Count, rows_in_use
from pallas_kernels.warps import sync_warp, warp_cumsum, warp_rank

MAX_EXPERTS, MAX_IDS = 1024, 2**22
WARPS = THREADS // WARP
#: Loads that a thread has in flight.
BATCH = 8
#: The most blocks for up to so many ids. Every block reads every block's counts, and a second
#: block costs a second launch.
BLOCKS = ((1024, 1), (2**19, 64), (math.inf, 128))


@dataclasses.dataclass(frozen=True)
class Sort:
    ids: int
    num_experts: int
    is_ep: bool
    #: Whether each offset is followed by a zero, which makes it a little-endian int64.
    wide: bool

    @property
    def bins(self) -> int:
        """With at least one spare, whose start is the total."""
        return round_up(self.num_experts + 2, THREADS)

    @property
    def steps(self) -> int:
        """How many times each warp takes 32 ids."""
        blocks = next(blocks for most, blocks in BLOCKS if self.ids <= most)
        steps = ceil_div(self.ids, blocks * THREADS)
        return max(steps, 4 * (blocks > 1)) if steps <= BATCH else round_up(steps, BATCH)

    @property
    def blocks(self) -> int:
        return ceil_div(self.ids, self.steps * THREADS)

    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        offsets = (self.num_experts + 1, 2) if self.wide else (self.num_experts + 1,)
        return {
            "expert_offsets": jax.ShapeDtypeStruct(offsets, I32),
            "src2dst": jax.ShapeDtypeStruct((self.ids,), I32),
        }

    def scratch(self) -> dict[str, Any]:
        return {
            "cursors_smem": plgpu.SMEM((WARPS, self.bins), I32),
            "sums_smem": plgpu.SMEM((self.bins // WARP,), I32),
            "dropped_smem": plgpu.SMEM((1,), I32),
        }

    def walk(self, ids: Ref, count: Count, block: Any, visit: Callable[..., None]) -> None:
        """Calls `visit(position, bin, present)` on each warp's run in order, an id a thread."""
        thread, batch = iota(THREADS), min(self.steps, BATCH)
        first = (block * WARPS + (thread >> 5)) * (self.steps * WARP) + (thread & 31)

        @pl.loop(0, self.steps // batch)
        def _batch(i: jax.Array) -> None:
            positions = [first + (i * batch + j) * WARP for j in range(batch)]
            values = [gather(ids, [p], p < count, per_thread()) for p in positions]
            for position, value in zip(positions, values, strict=True):
                visit(position, jnp.clip(value, -1, self.num_experts) + 1, position < count)

    def clear(self, r: SimpleNamespace) -> None:
        for warp in range(WARPS):
            store(r.cursors_smem.at[warp], full((self.bins,), 0, dtype=I32))
        sync()

    def count(self, r: SimpleNamespace, ids: Ref, count: Count, block: Any) -> list[jax.Array]:
        """Each warp's count for each bin. Follows `clear`."""
        warp = iota(THREADS) >> 5
        self.walk(
            ids, count, block, lambda _, bin, present: tally(r.cursors_smem, [warp, bin], present)
        )
        sync()
        return [load(r.cursors_smem.at[warp], dtype=I32) for warp in range(WARPS)]

    def place(self, r: SimpleNamespace, ids: Ref, count: Count, block: Any) -> None:
        """Writes this block's part of the outputs. Follows `clear`."""
        by_warp = self.count(r, ids, count, block)
        total = sum(by_warp[1:], by_warp[0])
        earlier: Count = 0
        if self.blocks > 1:
            total, earlier = self._all_blocks(r.counts, block)
        starts = self._starts(r, total)
        pl.when(block == 0)(lambda: self._write_offsets(r, starts))
        for warp, counts in enumerate(by_warp):
            store(r.cursors_smem.at[warp], starts + earlier)
            earlier += counts
        sync()

        def visit(position: jax.Array, bin: jax.Array, present: jax.Array) -> None:
            index, spare = [iota(THREADS) >> 5, bin], self.num_experts + 1
            rank, same = warp_rank(jnp.where(present, bin, spare), spare.bit_length())
            cursor = gather(r.cursors_smem, index, present, per_thread())
            sync_warp()  # Every lane has read its cursor before the first of its bin moves it.
            scatter(r.cursors_smem, index, cursor + same, present & (rank == 0), per_thread())
            sync_warp()
            place = jnp.where(bin != spare, cursor + rank, -1)
            scatter(r.src2dst, [position], place, present, per_thread())

        self.walk(ids, count, block, visit)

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

    def _starts(self, r: SimpleNamespace, total: jax.Array) -> jax.Array:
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
        before = -r.dropped_smem[0] if self.is_ep else jnp.int32(0)
        for i in range(len(parts)):
            offset = full((THREADS,), before, dtype=I32)
            for warp in range(WARPS):
                offset = jnp.where((thread >> 5) != warp, offset, before)
                before += r.sums_smem[i * WARPS + warp]
            parts[i] += offset
        return jnp.concatenate(parts)

    def _write_offsets(self, r: SimpleNamespace, starts: jax.Array) -> None:
        expert, layout = iota(self.bins) - 1, per_thread()
        exists = (expert >= 0) & (expert <= self.num_experts)
        scatter(r.expert_offsets, [expert, 0] if self.wide else [expert], starts, exists, layout)
        if self.wide:
            scatter(r.expert_offsets, [expert, 1], starts * 0, exists, layout)


def obstacle(ids: int, num_experts: int) -> str | None:
    if num_experts > MAX_EXPERTS:
        return f"the Mosaic kernels serve up to {MAX_EXPERTS} experts, not {num_experts}"
    if ids > MAX_IDS:
        return f"the Mosaic kernel sorts up to {MAX_IDS} ids, not {ids}"
    return None


def permute_prepare(
    *, topk_ids: Buffer, num_experts: int, is_ep: bool, wide: bool, **count: Buffer
) -> Results:
    per_token = math.prod(topk_ids.shape[1:])
    sort = Sort(math.prod(topk_ids.shape), num_experts, is_ep, wide)
    reads = {"ids": topk_ids.reshape(sort.ids), **count}

    def start(r: SimpleNamespace) -> Count:
        sort.clear(r)
        await_inputs()
        return rows_in_use(r, sort.ids // per_token) * per_token

    def count_block(r: SimpleNamespace, block: jax.Array) -> None:
        first, *rest = sort.count(r, r.ids, start(r), block)
        store(r.counts.at[block], sum(rest, first))

    common: dict[str, Any] = {"blocks": sort.blocks, "reads": reads, "scratch": sort.scratch()}
    if sort.blocks > 1:
        counts = jax.ShapeDtypeStruct((sort.blocks, sort.bins), I32)
        reads |= launch(count_block, name="moe_count", outputs={"counts": counts}, **common)
    return launch(
        lambda r, block: sort.place(r, r.ids, start(r), block),
        name="moe_place",
        outputs=sort.outputs(),
        **common,
    )
