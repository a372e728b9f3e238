"""A `Compressed` head in shared memory: widening it, and rounding a state into it.

Both go a strip at a time, with all of its rows in registers. If V ends halfway through a band, the
rows past it count as zeros.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import commit_smem, sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import BAND, BF16, EIGHTS, F32, I8, I32, Tile, floats, iota, load
from pallas_kernels.mosaic.products.digits import MAGIC, scaled_codes
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.warps import store_column_sums
from pallas_kernels.spec import LEAST_ENERGY, TINY, Array, Compressed, state_shape

STRIP = 32
#: Each warp's share of two sums for each column.
SUMS = floats(2, 4, STRIP)
#: From a strip's number to its part of a state, in `EIGHTS`.
Strips = Callable[[jax.Array], jax.Array]


def reciprocal(x: jax.Array) -> jax.Array:
    return lax.square(lax.rsqrt(jnp.abs(x) + TINY))


def nearest(x: jax.Array) -> jax.Array:
    """An int32 whose low 22 bits are those of the nearest integer. A conversion would be slower."""
    return lax.bitcast_convert_type(x + MAGIC, I32)


def columns_of(strip: Any) -> pl.Slice:
    return pl.ds(pl.multiple_of(jnp.int32(strip) * STRIP, STRIP), STRIP)


def existing(x: jax.Array, V: int) -> jax.Array:
    """A strip, or a value for each of its rows, with zeros from row V on."""
    if len(x) == V:
        return x
    row = iota(len(x), EIGHTS.per_row)
    return jnp.where((row if x.ndim == 1 else EIGHTS.rows(row, x.shape)) < V, x, 0.0)


def unit_rows(vector_smem: Ref, V: int) -> jax.Array:
    """A value for each row of a strip, scaled to a length of one. Each warp sums all squares."""
    whole = load(vector_smem.at[:V], Tile.spanning(V).per_column)
    inverse = reciprocal(jnp.max(jnp.abs(whole)))  # Or the squares could overflow.
    inverse *= lax.rsqrt(jnp.sum(lax.square(whole * inverse)) + TINY)
    return existing(load(vector_smem, EIGHTS.per_row), V) * jnp.minimum(inverse, 1 / TINY)


def column_totals(shares_smem: Ref) -> jax.Array:
    """Follows `store_column_sums` and a `sync`."""
    first, *rest = (load(shares_smem.at[warp]) for warp in range(4))
    return sum(rest, first)


class Head(NamedTuple):
    """The parts of `Compressed`, in whole bands."""

    codes: Ref
    columns: Ref
    rows: Ref

    @classmethod
    def scratch(cls, pool: Array) -> "Head":
        *_, V, K = state_shape(pool)
        rows, strips = round_up(V, BAND), K // STRIP
        codes = plgpu.SMEM((strips, rows, STRIP), I8)
        return cls(codes, floats(2, K), plgpu.SMEM((rows, strips + 1), BF16))

    @property
    def strips(self) -> int:
        return self.codes.shape[0]

    def pieces(self, V: int) -> tuple[copies.Pieces, copies.Pieces]:
        """Where the columns and the rows lie among a head's bytes, and where the codes do."""
        columns, rows, _ = Compressed(V, self.columns.shape[1]).ends
        strips = [(i * V * STRIP, self.codes.at[i, :V]) for i in range(self.strips)]
        codes = strips if V % BAND else [(0, self.codes)]
        return [(columns, self.columns), (rows, self.rows.at[:V])], codes

    def steps(self, strip: Any) -> jax.Array:
        return load(self.rows.at[:, strip], EIGHTS.per_row)

    def left(self) -> jax.Array:
        return self.steps(self.strips)

    def widen(self, strip: jax.Array, left: jax.Array) -> jax.Array:
        codes = scaled_codes(self.codes.at[strip], self.steps(strip))
        shape, columns = codes.shape, columns_of(strip)
        scales, right = (EIGHTS.load_columns(self.columns.at[i, columns], shape) for i in range(2))
        return (codes + EIGHTS.rows(left, shape) * right) * scales

    def round(
        self, state: Strips, left: jax.Array, scratch: tuple[Ref, Ref], target: Ref, V: int
    ) -> None:
        """Makes `state` this head, and stores it. `left` has a length of one or zero.

        `state` may read the strip that it is asked for from this head, but not its `left`. The
        scratch is `SUMS` and a vector.
        """
        sums_smem, inverse_smem = scratch[0], scratch[1].at[:STRIP]
        left, shape = existing(left.astype(BF16).astype(F32), V), self.codes.shape[1:]
        store(self.rows.at[:, self.strips], left)

        # As a loop it takes 20 more registers, which cost the SM its fifth block.
        @pl.loop(0, self.strips, unroll=not interpreting())
        def _strip(number: jax.Array) -> None:
            strip = jnp.int32(number)
            values, columns = existing(state(strip), V), columns_of(strip)
            store_column_sums(sums_smem.at[0], values * values)
            store_column_sums(sums_smem.at[1], values * EIGHTS.rows(left, shape))
            sync()
            energy, along = (column_totals(sums_smem.at[i]) for i in range(2))
            mean = (jnp.maximum(energy - along * along, 0.0) + LEAST_ENERGY * energy) * (1 / V)
            inverse = lax.rsqrt(mean + TINY)
            store(self.columns.at[0, columns], (mean + TINY) * inverse)
            store(self.columns.at[1, columns], along * inverse + _dither(along))
            store(inverse_smem, inverse)
            sync()
            right = EIGHTS.load_columns(self.columns.at[1, columns], shape)
            values *= EIGHTS.load_columns(inverse_smem, shape)
            values -= EIGHTS.rows(left, shape) * right
            # A step that is rounded down by bfloat16's most still leaves the codes under 127.5.
            steps = (jnp.max(jnp.abs(values), axis=1) * (1 / 127)).astype(BF16)
            store(self.rows.at[:, strip], steps)
            inverses = EIGHTS.rows(reciprocal(steps.astype(F32)), shape)
            store(self.codes.at[strip], nearest(values * inverses))

        commit_smem()
        scales, codes = self.pieces(V)
        copies.copy_bytes_out([*codes, *scales], target)
        copies.await_copies_out()


def _dither(x: jax.Array) -> jax.Array:
    """Noise for `right`, which the codes make up for. Without it their errors would repeat."""
    return ((lax.bitcast_convert_type(x, I32) & 255).astype(F32) - 127.5) * 2.0**-9
