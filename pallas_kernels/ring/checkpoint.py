"""One head's checkpoint in shared memory: multiplying it by vectors, and folding records in."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import store_swizzled, sync
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, floats, load, swizzled
from pallas_kernels.mosaic.tensor_cores import (
    Pair,
    exact_terms,
    matmul,
    matmuls,
    significant_pairs,
    split,
)
from pallas_kernels.ring.records import CHECKPOINT, ROWS, History, Memory

#: The side of the squares in which the checkpoint passes through registers.
SQUARE = 64
#: Bytes of the 16 records that one tensor-core instruction folds.
RECORD_SWIZZLE = 32


@dataclasses.dataclass(frozen=True)
class Update:
    """One more token for a fold to apply: S <- S diag(decay) + delta key^T."""

    decay: jax.Array
    delta: jax.Array
    key: jax.Array


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`pool[slot, head]`."""

    pool: Ref
    smem: Memory
    slot: jax.Array
    head: jax.Array

    @property
    def terms(self) -> int:
        """bfloat16 terms for what meets the checkpoint: all of float32, or well past the pool."""
        return 3 if self.pool.dtype == F32 else 2

    @property
    def slabs(self) -> range:
        """The first row of each slab."""
        return range(0, self.pool.shape[2], self.smem.state.shape[0])

    def fetch(self, first_row: int = 0) -> None:
        corner = self.slot, self.head, first_row, 0
        copies.copy_in(self.pool, corner, self.smem.state, self.smem.arrived.at[CHECKPOINT])

    def multiply(self, terms_smem: Ref, products_smem: Ref) -> None:
        """Sets column p of `products_smem` to the checkpoint times vector p. Follows `fetch()`.

        `terms_smem` holds the vectors as rows: all their first terms, then all their second.
        """
        state_smem, count = self.smem.state, terms_smem.shape[0] // self.terms
        for passed, first_row in enumerate(self.slabs):
            if passed:
                plgpu.commit_smem()  # Every warp has finished with the slab that this one replaces.
                self.fetch(first_row)
            copies.wait(self.smem.arrived.at[CHECKPOINT], passed)

            @pl.loop(0, state_smem.shape[0] // SQUARE)
            def _rows(i: jax.Array, first_row: int = first_row) -> None:
                y = _times(state_smem.at[_side(i)], terms_smem)
                last, *rest = (y[:, n * count : (n + 1) * count] for n in range(self.terms)[::-1])
                store(products_smem.at[_side(i, first_row), :count], sum(rest, last))

    def fold(
        self, history: History, update: Update | None = None, *, multiplied: bool = True
    ) -> None:
        """Stores the state that `history` and then `update` lead to as the new checkpoint."""
        _, _, V, K = self.pool.shape
        kept = history.decay * update.decay if update else history.decay

        def stage(x: jax.Array, terms_smem: list[Ref]) -> None:
            for ref, part in zip(terms_smem, split(x, len(terms_smem)), strict=True):
                store_swizzled(ref, part, ROWS.layout, RECORD_SWIZZLE)

        def share(vectors_smem: Ref, keys_smem: list[Ref]) -> None:
            vectors = [kept, update.key, update.delta, update.decay] if update else [kept]
            for i, vector in enumerate(vectors):
                if vector.ndim:
                    store(vectors_smem.at[i, : vector.size], vector)
            sync()
            keys, since = history.keys(), update.decay if update else jnp.float32(1)
            if since.ndim:
                since = ROWS.load_columns(vectors_smem.at[3, :K], keys.shape)
            stage(keys * since, keys_smem)

        def rewrite(first_row: int, vectors_smem: Ref, keys_smem: Any, deltas_smem: Any) -> None:
            shape = SQUARE, SQUARE

            @pl.loop(0, self.smem.state.shape[0] // SQUARE)
            def _rows(i: jax.Array) -> None:
                rows = _side(i, first_row)
                stage(history.deltas(rows), deltas_smem)
                plgpu.commit_smem()

                @pl.loop(0, K // SQUARE)
                def _square(j: jax.Array) -> None:
                    columns = _side(j)
                    left = [ref.T for ref in deltas_smem]
                    right = [ref.at[:, columns] for ref in keys_smem]
                    added = matmul(significant_pairs(left, right))
                    if update:
                        delta = MMA.load_rows(vectors_smem.at[2, rows], shape)
                        added += delta * MMA.load_columns(vectors_smem.at[1, columns], shape)
                    scale = kept
                    if kept.ndim:
                        scale = MMA.load_columns(vectors_smem.at[0, columns], shape)
                    square = self.smem.state.at[_side(i), columns]
                    store(square, load(square, MMA.layout) * scale + added)

                plgpu.commit_smem()  # For the copy out, and before the next deltas are staged.
                corner = self.slot, self.head, rows.start, 0
                copies.copy_out(self.smem.state.at[_side(i)], self.pool, corner)

        def run(*scratch: Any) -> None:
            sync()  # The scratch may reuse memory that other warps were still reading.
            share(*scratch[:2])
            # After `multiply` the last slab is still here; after `fetch` the first is on its way.
            order = self.slabs[::-1] if multiplied else self.slabs
            for i, first_row in enumerate(order):
                if i:
                    self.fetch(first_row)
                if i or not multiplied:
                    passed = i + len(order) - 1 if multiplied else i
                    copies.wait(self.smem.arrived.at[CHECKPOINT], passed)
                rewrite(first_row, *scratch)
                copies.await_copies_out()

        delta_terms = min(self.terms, exact_terms(self.smem.deltas.dtype))
        deltas = [swizzled((history.depth, SQUARE), BF16, RECORD_SWIZZLE)] * delta_terms
        keys = [swizzled((history.depth, K), BF16, RECORD_SWIZZLE)] * self.terms
        pl.run_scoped(run, floats(4, max(K, V)), keys, deltas)


def _side(index: jax.Array, start: int = 0) -> pl.Slice:
    return pl.ds(pl.multiple_of(start + index * SQUARE, SQUARE), SQUARE)


def _times(rows_smem: Ref, terms_smem: Ref) -> jax.Array:
    """`rows_smem @ terms_smem.T`, exact but for the float32 sum."""
    if rows_smem.dtype == BF16:
        return matmul([(rows_smem, terms_smem.T)])

    def square(start: int) -> tuple[list[Pair], None]:
        columns = slice(start, start + SQUARE)
        parts = split(load(rows_smem.at[:, columns], MMA.layout), exact_terms(rows_smem.dtype))
        return [(part, terms_smem.at[:, columns].T) for part in reversed(parts)], None

    starts, parts = range(0, rows_smem.shape[1], SQUARE), []
    for i in range(0, len(starts), 2):  # The registers hold the terms of two squares.
        parts += matmuls(*map(square, starts[i : i + 2]))
    return sum(parts[1:], parts[0])
