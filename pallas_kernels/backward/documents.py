"""Finds the runs of tokens that a scan takes as its sequences. Every token is in one of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Packing
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, pick, scatter, sync
from pallas_kernels.mosaic.launch import Count, Output, launch
from pallas_kernels.mosaic.layouts import I32, THREADS, WARP, WARPS, iota, per_thread
from pallas_kernels.mosaic.target import Live, interpreting
from pallas_kernels.mosaic.warps import uniform, warp_cumsum, warp_sum
from pallas_kernels.prefill.problem import Batch
from pallas_kernels.spec import Array, ReadyTokens

#: The loads of ids that a warp has in flight.
LOADS = 8


class Documents(NamedTuple):
    offsets: Array
    #: The row of the batch that each is in, or -1 for padding.
    rows: Array
    #: Whether another of that row comes before it, and whether one comes after it.
    follows: Array
    is_followed: Array
    #: [1]. There is room for a document of each token, and the rest is not written.
    count: Array

    @classmethod
    def of(cls, tokens: int, rows: int, cu_seqlens: Array, segment_ids: Array) -> "Documents":
        def body(_: jax.Array, own: Documents, tokens: Count, rows: Count, *refs: Any) -> None:
            packing, ids, smem = refs
            await_inputs()
            if ids is None:
                own._set_rows(tokens, rows, packing)
            else:
                own._set_runs(tokens, rows, ids, smem)

        most = rows + (2 if segment_ids is None else tokens)
        made = cls(*(Output((size,), I32) for size in (most + 1, most, most, most, 1)))
        packing = None if cu_seqlens is None else Packing.of(cu_seqlens, tokens)
        buffers = Live(tokens), Live(rows), packing, segment_ids, plgpu.SMEM((THREADS,), I32)
        return cls(*launch(body, made, *buffers, name="documents", blocks=1))

    def batch(self, tokens: ReadyTokens) -> Batch:
        packing = Packing.of(self.offsets, tokens.q.shape[0])._replace(found=self.count)
        return Batch(tokens, self.rows, packing, self.follows, None, self.is_followed)

    def _set_rows(self, tokens: Count, rows: Count, packing: Packing | None) -> None:
        """Each row is a document, and there is padding before and after them all."""
        last = None if packing is None else packing.in_order().last

        def visit(i: jax.Array, inside: jax.Array) -> None:
            if packing and last:
                start = pick(packing.cu_seqlens, jnp.clip(i - 1, 0, last[0]))
            else:
                start = (i - 1) * lax.div(tokens, rows)
            _set(self.offsets, i, jnp.where(i == 0, 0, start), inside)
            self._set_flags(i, jnp.where(i <= rows, i - 1, -1), 0 * i, 0 * i, inside)

        _for_each(rows + 2, visit)
        self.offsets[rows + 2] = jnp.asarray(tokens, I32)
        self.count[0] = jnp.asarray(rows + 2, I32)

    def _set_runs(self, tokens: Count, rows: Count, ids: Ref, smem: Ref) -> None:
        """After them comes an empty document for each row. It is live if the row has no other."""
        length = jnp.asarray(lax.div(tokens, rows), I32)
        runs = self._find_runs(tokens, length, ids, smem)
        _for_each(rows + 1, lambda i, inside: _set(self.offsets, runs + i, 0 * i + tokens, inside))
        self.count[0] = runs + rows
        sync()

        def visit(i: jax.Array, inside: jax.Array) -> None:
            before, start, end, after = (
                pick(self.offsets, jnp.clip(i + n, 0, runs)) for n in range(-1, 3)
            )
            row = start // length
            first, last = row * length, (row + 1) * length

            def is_padding(token: jax.Array) -> jax.Array:
                return pick(ids, jnp.minimum(token, tokens - 1)) == 0

            follows = (start > first) & ((before > first) | ~is_padding(before))
            is_followed = (end < last) & ((after < last) | ~is_padding(end))
            self._set_flags(i, jnp.where(is_padding(start), -1, row), follows, is_followed, inside)
            own = jnp.where(is_padding(start) & (end == last), row, -1)
            self._set_flags(runs + row, own, 0 * i, 0 * i, inside & (start == first))

        _for_each(runs, visit)

    def _find_runs(self, tokens: Count, length: jax.Array, ids: Ref, smem: Ref) -> jax.Array:
        """Sets their offsets, and returns how many there are. A warp has a quarter of the ids."""
        thread, loads = iota(THREADS), 1 if interpreting() else LOADS
        rounds = lax.div(tokens + THREADS * loads - 1, THREADS * loads)
        first = (thread >> 5) * rounds * loads * WARP + (thread & (WARP - 1))

        def starts(i: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            places = [first + (i * loads + n) * WARP for n in range(loads)]
            pairs = [[pick(ids, jnp.clip(x - n, 0, tokens - 1)) for n in range(2)] for x in places]
            return [
                (x, ((x < tokens) & ((own != before) | (x % length == 0))).astype(I32))
                for x, (own, before) in zip(places, pairs, strict=True)
            ]

        def place(i: jax.Array, count: jax.Array) -> jax.Array:
            for token, flag in starts(i):
                _set(self.offsets, count + warp_cumsum(flag) - 1, token, flag > 0)
                count += warp_sum(flag)
            return count

        own = lax.fori_loop(0, rounds, lambda i, n: sum((x for _, x in starts(i)), n), 0 * thread)
        store(smem, warp_sum(own))
        sync()
        lane = thread & (WARP - 1)
        counts = gather(smem, [lane * WARP], lane < WARPS, per_thread())
        lax.fori_loop(0, rounds, place, warp_sum(jnp.where(lane < thread >> 5, counts, 0)))
        return uniform(warp_sum(counts))

    def _set_flags(self, i: jax.Array, *values: jax.Array) -> None:
        for ref, value in zip(self[1:4], values[:3], strict=True):
            _set(ref, i, value, values[3])


def backwards(batch: Batch) -> Batch:
    """The same documents, for a pass that starts from each one's last token."""
    return batch._replace(fresh=batch.dropped, dropped=batch.fresh)


def _for_each(count: Count, visit: Callable[[jax.Array, jax.Array], None]) -> None:
    """Calls `visit(indices, which of them are below the count)`."""

    @pl.loop(0, lax.div(count + THREADS - 1, THREADS))
    def _group(i: jax.Array) -> None:
        index = i * THREADS + iota(THREADS)
        visit(index, index < count)


def _set(ref: Ref, index: jax.Array, value: jax.Array, mask: jax.Array) -> None:
    scatter(ref, [index], value, mask, per_thread())
