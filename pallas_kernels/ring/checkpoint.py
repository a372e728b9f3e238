"""One head's checkpoint in shared memory: multiplying it by vectors, and folding records in.

It comes in slabs of rows, and passes through registers in panels: one band of rows by up to 64
columns. If V ends halfway through a band, the other half holds whatever was there before. Rows are
independent, so that is computed on like the rest, and never stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import commit_smem, store_swizzled, sync
from pallas_kernels.mosaic.launch import ceil_div, round_up
from pallas_kernels.mosaic.layouts import BAND, BF16, F32, MMA, Tile, floats, load, swizzled
from pallas_kernels.mosaic.products.tensor_cores import (
    Pair,
    exact_terms,
    matmul,
    matmuls,
    significant_pairs,
    split,
)
from pallas_kernels.ring.records import CHECKPOINT, History, Memory

#: The columns of a panel, unless they do not divide K.
PANEL = 64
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
        slab_smem = self.smem.state.at[: self._height(first_row)]
        copies.copy_in(self.pool, corner, slab_smem, self.smem.arrived.at[CHECKPOINT])

    def scratch(self, count: int) -> Any:
        """Room for `count` vectors as rows: all their first terms, then all their second."""
        return swizzled((self.terms * count, self.pool.shape[3]), BF16)

    def prepare(self, vectors: jax.Array, terms_smem: Ref) -> None:
        """Lays out the rows of `vectors` in `scratch`. A `commit_smem` must follow."""
        for i, part in enumerate(split(vectors, self.terms)):
            store(terms_smem.at[i * len(part) : (i + 1) * len(part)], part)

    def multiply(self, terms_smem: Ref, products_smem: Ref) -> None:
        """Sets column p of `products_smem` to the checkpoint times vector p. Follows `fetch()`."""
        state_smem, count = self.smem.state, terms_smem.shape[0] // self.terms
        for passed, first_row in enumerate(self.slabs):
            if passed:
                commit_smem()  # Every warp has finished with the slab that this one replaces.
                self.fetch(first_row)
            copies.wait(self.smem.arrived.at[CHECKPOINT], passed)

            @pl.loop(0, ceil_div(self._height(first_row), BAND))
            def _band(i: jax.Array, first_row: int = first_row) -> None:
                y = _times(state_smem.at[_nth(i, BAND)], terms_smem)
                last, *rest = (y[:, n * count : (n + 1) * count] for n in range(self.terms)[::-1])
                store(products_smem.at[_nth(i, BAND, first_row), :count], sum(rest, last))

    def fold(
        self,
        history: History,
        update: Update | None = None,
        *,
        multiplied: bool = True,
        into: Any = None,
    ) -> None:
        """Stores the state that `history` and `update` lead to, here or in the slot `into`."""
        K, slot = self.pool.shape[3], self.slot if into is None else into
        kept = history.decay * update.decay if update else history.decay

        def share(vectors_smem: Ref, keys_smem: list[Ref]) -> None:
            vectors = [kept, update.key, update.delta, update.decay] if update else [kept]
            for i, vector in enumerate(vectors):
                if vector.ndim:
                    store(vectors_smem.at[i, : vector.size], vector)
            sync()
            keys, since = history.keys(), update.decay if update else jnp.float32(1)
            if since.ndim:
                since = Tile.spanning(K).load_columns(vectors_smem.at[3, :K], keys.shape)
            stage(keys * since, keys_smem)

        def rewrite(scratch: Any, first_row: int, i: jax.Array, height: int) -> None:
            """Band i of a slab, of which `height` rows exist."""
            vectors_smem, keys_smem, deltas_smem = scratch
            shape, rows = (BAND, math.gcd(K, PANEL)), _nth(i, BAND, first_row)
            stage(history.deltas(pl.ds(rows.start, height)), deltas_smem)
            commit_smem()

            @pl.loop(0, K // shape[1])
            def _panel(j: jax.Array) -> None:
                columns = _nth(j, shape[1])
                left = [ref.T for ref in deltas_smem]
                right = [ref.at[:, columns] for ref in keys_smem]
                added = matmul(significant_pairs(left, right))
                if update:
                    delta = MMA.load_rows(vectors_smem.at[2, rows], shape)
                    added += delta * MMA.load_columns(vectors_smem.at[1, columns], shape)
                scale = MMA.load_columns(vectors_smem.at[0, columns], shape) if kept.ndim else kept
                panel = self.smem.state.at[_nth(i, BAND), columns]
                store(panel, load(panel, MMA.layout) * scale + added)

            commit_smem()  # For the copy out, and before the next deltas are staged.
            band_smem = self.smem.state.at[pl.ds(_nth(i, BAND).start, height)]
            copies.copy_out(band_smem, self.pool, (slot, self.head, rows.start, 0))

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
                _each_band(self._height(first_row), functools.partial(rewrite, scratch, first_row))
                copies.await_copies_out()

        pl.run_scoped(run, *self.fold_scratch())

    def fold_scratch(self) -> tuple[Any, ...]:
        (depth, V), K = self.smem.deltas.shape, self.pool.shape[3]
        delta_terms = min(self.terms, exact_terms(self.smem.deltas.dtype))
        keys, deltas = staging(depth, K, self.terms), staging(depth, BAND, delta_terms)
        return floats(4, max(K, round_up(V, BAND))), keys, deltas

    def _height(self, first_row: int) -> int:
        """Rows in the slab that starts here."""
        return min(self.smem.state.shape[0], self.pool.shape[2] - first_row)


def staging(depth: int, width: int, terms: int) -> list[Any]:
    return [swizzled((depth, width), BF16, RECORD_SWIZZLE)] * terms


def stage(records: jax.Array, terms_smem: list[Ref]) -> None:
    """Splits deltas or keys into the terms that a fold multiplies."""
    layout = Tile.spanning(records.shape[1]).layout
    for ref, part in zip(terms_smem, split(records, len(terms_smem)), strict=True):
        store_swizzled(ref.at[:, : records.shape[1]], part, layout, RECORD_SWIZZLE)


def _nth(index: jax.Array, size: int, start: int = 0) -> pl.Slice:
    return pl.ds(pl.multiple_of(start + index * size, size), size)


def _each_band(rows: int, visit: Callable[[jax.Array, int], None]) -> None:
    """Calls `visit(index, height)`."""
    whole, rest = divmod(rows, BAND)
    if whole:
        pl.loop(0, whole)(lambda i: visit(i, BAND))
    if rest:
        visit(jnp.int32(whole), rest)


def _times(band_smem: Ref, terms_smem: Ref) -> jax.Array:
    """`band_smem @ terms_smem.T`, exact but for the float32 sum."""
    if band_smem.dtype == BF16:
        return matmul([(band_smem, terms_smem.T)])
    K = band_smem.shape[1]
    width = math.gcd(K, PANEL)

    def panel(start: int) -> tuple[list[Pair], None]:
        columns = slice(start, start + width)
        parts = split(load(band_smem.at[:, columns], MMA.layout), exact_terms(band_smem.dtype))
        return [(part, terms_smem.at[:, columns].T) for part in reversed(parts)], None

    parts = []
    for first in range(0, K, 2 * PANEL):  # The registers hold the terms of this many columns.
        parts += matmuls(*map(panel, range(first, min(first + 2 * PANEL, K), width)))
    return sum(parts[1:], parts[0])
