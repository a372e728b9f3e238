"""One head's checkpoint in shared memory: multiplying it by vectors, and folding records in.

It comes in slabs of rows, and passes through registers in panels: one band of rows by up to 64
columns. If V ends halfway through a band, the other half holds whatever was there before. Rows are
independent, so that is computed on like the rest, and never stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Layout, Ref, store
from pallas_kernels.mosaic.intrinsics import commit_smem, store_swizzled, sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import (
    BAND,
    BF16,
    EIGHTS,
    F32,
    MMA,
    RIGHT_EIGHTS,
    Tile,
    floats,
    load,
    swizzled,
    widest_swizzle,
)
from pallas_kernels.mosaic.products import tf32
from pallas_kernels.mosaic.products.tensor_cores import (
    exact_terms,
    matmul,
    significant_pairs,
    split,
)
from pallas_kernels.mosaic.windows import publish
from pallas_kernels.ring.records import CHECKPOINT, LEAD, History, Memory

#: The columns of a panel, unless they do not divide K.
PANEL = 64
#: The rows that are fetched before the cursor is known. More would delay the records.
LEAD_ROWS = 16
#: Bytes of the 16 records that one tensor-core instruction folds.
RECORD_SWIZZLE = 32
#: Spare columns that spread the rows of float32 vectors over the shared-memory banks.
SKEW = 4
#: Two lanes to a row, 16 lanes apart, so that neighbours load from different banks of a swizzle.
HALF_ROWS = Tile(
    plgpu.Layout.TILED(
        plgpu.Tiling(((BAND, 8), (16, 8), (4,))), warp_dims=(-5,), lane_dims=(-2, -3), vector_dim=-1
    )
)


class Probing(NamedTuple):
    """How many vectors a checkpoint is multiplied by, and a dtype that holds them."""

    vectors: int
    exact: DTypeLike = F32

    @property
    def rows(self) -> int:
        """The tensor cores take eight at once."""
        return round_up(self.vectors, 8)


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

    def fetch_lead(self) -> None:
        self._fetch(0, slice(LEAD_ROWS), LEAD)

    def fetch(self) -> None:
        self._fetch(LEAD_ROWS, slice(LEAD_ROWS, self._height(0)), CHECKPOINT)

    def scratch(self, probes: Probing) -> Any:
        """Room for the probes as rows. For a bfloat16 checkpoint, term after term."""
        K = self.pool.shape[3]
        if self.pool.dtype != BF16:
            return floats(probes.rows, K + SKEW)
        return swizzled((min(self.terms, exact_terms(probes.exact)) * probes.rows, K), BF16)

    def prepare(self, probes: Probing, prepared: Ref, vectors: jax.Array) -> None:
        """Lays out the rows of `vectors` in `scratch`. A `sync` must follow."""
        if self.pool.dtype != BF16:
            store(prepared.at[:, : vectors.shape[1]], vectors)
            return
        for i, part in enumerate(split(vectors, prepared.shape[0] // probes.rows)):
            store(prepared.at[pl.ds(i * probes.rows, probes.rows)], part)
        publish()

    def multiply(self, probes: Probing, prepared: Ref, products_smem: Ref) -> None:
        """Sets column p of `products_smem` to the checkpoint times vector p. Follows `fetch()`."""
        times = _times_in_bfloat16 if self.pool.dtype == BF16 else _times_in_tf32
        if self.pool.dtype == F32 and probes.vectors == 2:
            times = _times_by_threads
        for passed, first_row in enumerate(self.slabs):
            if passed:
                commit_smem()  # Every warp has finished with the slab that this one replaces.
                self._fetch_slab(first_row)
            self._await_slab(passed)
            height = round_up(self._height(first_row), BAND)
            for row in range(0, height, 2 * BAND):
                rows = min(2 * BAND, height - row)
                ends = (
                    self.smem.state.at[pl.ds(row, rows)],
                    products_smem.at[pl.ds(first_row + row, rows)],
                )
                times(probes, prepared, *ends)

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
                    self._fetch_slab(first_row)
                if i or not multiplied:
                    self._await_slab(i + len(order) - 1 if multiplied else i)
                _each_band(self._height(first_row), functools.partial(rewrite, scratch, first_row))
                copies.await_copies_out()

        pl.run_scoped(run, *self.fold_scratch())

    def fold_scratch(self) -> tuple[Any, ...]:
        (depth, V), K = self.smem.deltas.shape, self.pool.shape[3]
        delta_terms = min(self.terms, exact_terms(self.smem.deltas.dtype))
        keys, deltas = staging(depth, K, self.terms), staging(depth, BAND, delta_terms)
        return floats(4, max(K, round_up(V, BAND))), keys, deltas

    def _fetch(self, first_row: int, rows: slice, barrier: int) -> None:
        corner = self.slot, self.head, first_row, 0
        copies.copy_in(self.pool, corner, self.smem.state.at[rows], self.smem.arrived.at[barrier])

    def _fetch_slab(self, first_row: int) -> None:
        copies.start_in(lambda: self._fetch(first_row, slice(self._height(first_row)), CHECKPOINT))

    def _await_slab(self, passed: int) -> None:
        if not passed:
            copies.wait(self.smem.arrived.at[LEAD], 0)
        copies.wait(self.smem.arrived.at[CHECKPOINT], passed)

    def _height(self, first_row: int) -> int:
        """Rows in the slab that starts here."""
        return min(self.smem.state.shape[0], self.pool.shape[2] - first_row)


def staging(depth: int, width: int, terms: int) -> list[Any]:
    return [swizzled((depth, width), BF16, RECORD_SWIZZLE)] * terms


def stage(records: jax.Array, terms_smem: list[Ref], layout: Layout = None) -> None:
    """Splits deltas or keys into the terms that a fold multiplies."""
    layout = layout or Tile.spanning(records.shape[1]).layout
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


def _times_in_bfloat16(probes: Probing, terms_smem: Ref, rows_smem: Ref, products: Ref) -> None:
    y = matmul([(rows_smem, terms_smem.T)])
    first, *rest = (y[:, i : i + probes.rows] for i in range(0, y.shape[1], probes.rows))
    store(products.at[:, : probes.rows], sum(rest, first))


def _times_in_tf32(probes: Probing, vectors_smem: Ref, rows_smem: Ref, products: Ref) -> None:
    """Each panel has a sum of its own, because the tensor cores truncate theirs."""
    # A load takes whole tiles of the swizzle.
    whole = widest_swizzle(rows_smem.shape[1], rows_smem.dtype) // rows_smem.dtype.itemsize

    def panel(start: int) -> jax.Array:
        offset = start % whole
        tile = load(rows_smem.at[:, pl.ds(start - offset, whole)], EIGHTS.layout)
        left = tf32.terms(tile[:, offset : offset + tf32.PANEL], rows_smem.dtype)
        right = load(vectors_smem.at[:, pl.ds(start, tf32.PANEL)], RIGHT_EIGHTS)
        return tf32.panel_product(left, tf32.terms(right, probes.exact))

    first, *rest = map(panel, range(0, rows_smem.shape[1], tf32.PANEL))
    store(products.at[:, : probes.rows], sum(rest, first))


def _times_by_threads(probes: Probing, vectors_smem: Ref, rows_smem: Ref, products: Ref) -> None:
    """For one token, multiplying takes fewer instructions than splitting for the tensor cores."""
    rows = load(rows_smem, HALF_ROWS.layout)
    vectors = (vectors_smem.at[p, : rows.shape[1]] for p in range(probes.vectors))
    sums = [jnp.sum(rows * HALF_ROWS.load_columns(x, rows.shape), axis=1) for x in vectors]
    for p, total in enumerate(sums):
        store(products.at[:, p], total)
