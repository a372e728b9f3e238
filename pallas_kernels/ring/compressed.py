"""`Checkpoint`, for a pool of `Compressed` heads.

A step never widens the codes. It rounds its vectors to 16-bit integers, and the tensor cores
multiply integers. A fold widens a strip, adds the records, and rounds it again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Layout, Ref, store
from pallas_kernels.mosaic.intrinsics import commit_smem, sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import EIGHTS, F32, I8, MMA, Tile, floats, load
from pallas_kernels.mosaic.products.digits import JOINED, digit_product
from pallas_kernels.mosaic.products.tensor_cores import (
    exact_terms,
    matmul,
    significant_pairs,
)
from pallas_kernels.mosaic.registers import relabel
from pallas_kernels.ring.checkpoint import Probing, Update, stage, staging
from pallas_kernels.ring.records import CHECKPOINT, LEAD, History, Memory
from pallas_kernels.ring.rounding import (
    STRIP,
    SUMS,
    Head,
    Strips,
    columns_of,
    nearest,
    reciprocal,
    unit_rows,
)
from pallas_kernels.spec import TINY, state_shape

#: A vector's largest element becomes this integer.
FULL_SCALE = 127 * 256
#: Spare bytes that spread the rows of the digits over the shared-memory banks.
SKEW = 16


class Vectors(NamedTuple):
    """Vectors times the checkpoint's `scales`, ready to be multiplied."""

    #: [vector, 2, K]: the high and the low bytes of their integers.
    digits: Ref
    #: [2, vector]: what an integer of one stands for, and the vector's product with `right`.
    factors: Ref


class Staged(NamedTuple):
    """A fold's scratch."""

    keys: list[Ref]
    deltas: list[Ref]
    #: [4, K or V]: the update's decay, key and delta, and one to spare.
    vectors: Ref
    sums: Ref


@dataclasses.dataclass(frozen=True)
class CompressedCheckpoint:
    """`pool[slot, head]`."""

    pool: Ref
    smem: Memory
    slot: jax.Array
    head: jax.Array
    terms = 2

    @property
    def V(self) -> int:
        return state_shape(self.pool)[2]

    @property
    def held(self) -> Head:
        return self.smem.state

    @property
    def stored(self) -> Ref:
        return self.pool.at[self.slot, self.head]

    def fetch_lead(self) -> None:
        copies.copy_bytes_in(self.stored, self.held.pieces(self.V)[0], self.smem.arrived.at[LEAD])

    def fetch(self) -> None:
        _, codes = self.held.pieces(self.V)
        copies.copy_bytes_in(self.stored, codes, self.smem.arrived.at[CHECKPOINT])

    def scratch(self, probes: Probing) -> Vectors:
        digits = plgpu.SMEM((probes.rows, 2, self.pool.shape[3] + SKEW), I8)
        return Vectors(digits, floats(2, probes.rows))

    def prepare(self, probes: Probing, prepared: Vectors, vectors: jax.Array) -> None:
        copies.wait(self.smem.arrived.at[LEAD], 0)
        shape, tile = vectors.shape, Tile.spanning(vectors.shape[1])
        scales, right = (tile.load_columns(self.held.columns.at[i], shape) for i in range(2))
        vectors *= scales
        unit = jnp.max(jnp.abs(vectors), axis=1) * (1 / FULL_SCALE) + TINY
        integers = nearest(vectors * tile.rows(reciprocal(unit), shape))
        for i, digits in enumerate([(integers + 128) >> 8, integers]):
            store(prepared.digits.at[:, i, : shape[1]], digits)
        store(prepared.factors.at[0], unit)
        store(prepared.factors.at[1], jnp.sum(vectors * right, axis=1))

    def multiply(self, probes: Probing, prepared: Vectors, products_smem: Ref) -> None:
        copies.wait(self.smem.arrived.at[CHECKPOINT], 0)
        held, count = self.held, round_up(probes.vectors, 4)
        shape = held.rows.shape[0], count
        unit, along = (JOINED.load_columns(prepared.factors.at[i, :count], shape) for i in range(2))

        def share(strip: int) -> jax.Array:
            integers = digit_product(held.codes.at[strip], prepared.digits, count, strip * STRIP)
            return integers.astype(F32) * JOINED.load_rows(held.rows.at[:, strip], shape)

        first, *rest = map(share, range(held.strips))
        left = JOINED.load_rows(held.rows.at[:, held.strips], shape)
        store(products_smem.at[:, :count], sum(rest, first) * unit + left * along)

    def fold(
        self, history: History, update: Update | None = None, *, multiplied: bool = True
    ) -> None:
        """Records too small to change any code are dropped, since rounding would cost more."""

        def rewrite(state: Strips, keys: jax.Array, staged: Staged) -> None:
            left, changes = self._survey(history, update, keys, staged)
            scratch = staged.sums, staged.vectors.at[3]
            pl.when(changes)(lambda: self.held.round(state, left, scratch, self.stored, self.V))

            @pl.when(~changes)
            def _only_decay() -> None:
                copies.copy_bytes_out(self.held.pieces(self.V)[0], self.stored)
                copies.await_copies_out()

        self.advance(history, update, rewrite, multiplied)

    def advance(
        self, history: History, update: Update | None, use: Callable[..., None], multiplied: bool
    ) -> None:
        """Calls `use` with the new state's `Strips`, the decayed keys, and the scratch."""
        held, (rows, _), V, K = self.held, self.held.rows.shape, self.V, self.pool.shape[3]
        shape = rows, STRIP

        def run(staged: Staged) -> None:
            if not multiplied:
                copies.wait(self.smem.arrived.at[LEAD], 0)
                copies.wait(self.smem.arrived.at[CHECKPOINT], 0)
            scales = load(held.columns.at[0]) * history.decay
            sync()  # The scratch may reuse memory that other warps were still reading.
            store(held.columns.at[0], scales * update.decay if update else scales)
            for i, vector in enumerate([update.decay, update.key, update.delta] if update else []):
                if vector.ndim:
                    store(staged.vectors.at[i, : vector.size], vector)
            sync()
            keys, since = history.keys(), update.decay if update else jnp.float32(1)
            if since.ndim:
                since = Tile.spanning(K).load_columns(staged.vectors.at[0, :K], keys.shape)
            keys *= since
            paired = _paired(K)
            stage(relabel(keys, Tile.spanning(K).layout, paired), staged.keys, paired)
            stage(history.deltas(pl.ds(0, V)), staged.deltas)
            commit_smem()
            left = held.left()

            def state(strip: jax.Array) -> jax.Array:
                columns = columns_of(strip)
                old = relabel(held.widen(strip, left), EIGHTS.layout, MMA.layout)
                factors = [x.T for x in staged.deltas], [x.at[:, columns] for x in staged.keys]
                new = matmul(significant_pairs(*factors), old)
                values = relabel(new, MMA.layout, EIGHTS.layout)
                if update:
                    delta = EIGHTS.load_rows(staged.vectors.at[2, :rows], shape)
                    values += delta * EIGHTS.load_columns(staged.vectors.at[1, columns], shape)
                return values

            use(state, keys, staged)

        pl.run_scoped(run, self.fold_scratch())

    def fold_scratch(self) -> Staged:
        (depth, K), rows = self.smem.keys.shape, self.held.rows.shape[0]
        deltas = staging(depth, rows, min(self.terms, exact_terms(self.smem.deltas.dtype)))
        return Staged(staging(depth, K, self.terms), deltas, floats(4, max(K, rows)), SUMS)

    def _survey(
        self, history: History, update: Update | None, keys: jax.Array, staged: Staged
    ) -> tuple[jax.Array, jax.Array]:
        """The new `left`, and whether the records could move any element by half a step.

        `left` is one step of power iteration from `right`, which leaves the old codes out.
        """
        held, V, (depth, K) = self.held, self.V, keys.shape
        tile, facts_smem = Tile.spanning(K), staged.sums.at[0]
        scales, right = (load(held.columns.at[i], tile.per_column) for i in range(2))
        right, inverses = right * scales, reciprocal(scales)
        direction = (right + TINY) * reciprocal(jnp.max(jnp.abs(right)))
        alongs = jnp.sum(keys * tile.columns(direction, keys.shape), axis=1)
        reaches = jnp.max(jnp.abs(keys) * tile.columns(inverses, keys.shape), axis=1)
        store(facts_smem.at[0, :depth], alongs)
        store(facts_smem.at[1, :depth], reaches)
        sync()

        def add(totals: Any, delta: jax.Array, along: jax.Array, reach: jax.Array) -> Any:
            return totals[0] + delta * along, totals[1] + jnp.abs(delta) * reach

        def add_record(j: jax.Array, totals: Any) -> Any:
            return add(totals, load(history.smem.deltas.at[j]), facts_smem[0, j], facts_smem[1, j])

        *steps, left = (load(held.rows.at[:V, i]) for i in range(held.strips + 1))
        totals = left * jnp.sum(right * direction), -0.5 * functools.reduce(jnp.minimum, steps)
        if update:
            key = load(staged.vectors.at[1, :K], tile.per_column)
            facts = jnp.sum(key * direction), jnp.max(jnp.abs(key) * inverses)
            totals = add(totals, update.delta, *facts)
        left, excess = lax.fori_loop(0, history.count, add_record, totals)
        store(staged.vectors.at[0, :V], left)
        store(staged.vectors.at[3, :V], jnp.where(excess <= 0, 0.0, 1.0))
        sync()
        moved = jnp.sum(load(staged.vectors.at[3, :V], Tile.spanning(V).per_column))
        return unit_rows(staged.vectors.at[0, : held.rows.shape[0]], V), moved > 0


def _paired(K: int) -> Layout:
    """Relabelling `Tile.spanning` as this moves columns just as relabelling `EIGHTS` as `MMA` does.

    Of a strip's 16 pairs of columns, pair 4 i + j goes to 4 j + i.
    """
    if K % 64:
        tiling = plgpu.Tiling(((8, 32), (2, 32), (8,), (2,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-6,), lane_dims=(-4, -2, -3), vector_dim=-1)
    tiling = plgpu.Tiling(((8, 64), (2, 64), (32,), (16,), (8,), (2,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-8,), lane_dims=(-6, -5, -2, -4), vector_dim=-1)
