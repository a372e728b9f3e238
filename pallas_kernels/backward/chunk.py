"""A value head's chunk of tokens, as a block has it in shared memory.

Its matrices have a row for each token, and are float16 times a power of two. q and k are scaled to
a length of about `LENGTH`, which rounds nothing. What that lacks of their true length goes to
beta, v and dO, so that the equations hold for the scaled vectors as they stand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, fresh_zero, gather, scatter, sync
from pallas_kernels.mosaic.layouts import MMA, THREADS, WARP, floats, full, iota, load
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, tiles
from pallas_kernels.mosaic.warps import own_warp
from pallas_kernels.mosaic.windows import Window, part
from pallas_kernels.prefill.problem import F16, Problem, Span

#: It leaves float16 room below for a key times its decay, and above for the product of two.
LENGTH = 16.0
#: A stronger log decay counts as this. What it leaves of the state is far below float32's rounding.
STRONGEST = -30.0
#: The rows of `Memory.numbers`: the scaled beta, and for GDN its G and two sums for its gradient.
NUMBERS = BETA, SUMS, NET, PASSING = range(4)
#: Of `Memory.states` and `Memory.scales`.
STATE, GRADIENT = range(2)


class Memory(NamedTuple):
    q: Ref
    k: Ref
    #: KDA's log decays.
    g: Ref
    d_out: Ref
    #: It holds v until R is found.
    r: Ref
    d: Ref
    #: One tile of S and the same one of P, and the scales of all their rows.
    states: Ref
    scales: Ref
    spare: Ref
    numbers: Ref
    peaks: Ref

    @classmethod
    def of(cls, problem: Problem) -> "Memory":
        keys, values = (tiles(count, dtype=F16) for count in (problem.key_tiles, problem.bands))
        return cls(
            *(keys, keys, keys if problem.heads.kda else None, values, values, values),
            states=tiles(2, dtype=F16),
            scales=floats(2, problem.bands * TILE),
            spare=tiles(dtype=F16),
            numbers=floats(len(NUMBERS), TILE),
            peaks=floats(4, THREADS // WARP),
        )

    def largest(self, *peaks: jax.Array) -> list[jax.Array]:
        """From each warp's `peak`s, those of the block. It includes a `sync`."""
        if interpreting():
            return list(peaks)
        sync()
        for i, x in enumerate(peaks):
            self.peaks[i, own_warp()] = x
        sync()
        fours = ([self.peaks[i, warp] for warp in range(4)] for i in range(len(peaks)))
        return [jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d)) for a, b, c, d in fours]

    def set_numbers(self, row: int, values: jax.Array) -> None:
        token = iota(TILE, MMA.per_row)
        scatter(self.numbers, [row, token], values, token >= 0, MMA.per_row)

    def by_column(self, row: int) -> jax.Array:
        return MMA.load_columns(self.numbers.at[row], SQUARE)

    def band_scales(self, which: int, band: Index, layout: Any = MMA.per_column) -> jax.Array:
        return load(self.scales.at[which, pl.ds(band * TILE, TILE)], layout)


class End(NamedTuple):
    """The state before a chunk, or the gradient of the one after it, as a scan has kept them."""

    states: Ref
    scales: Ref
    place: jax.Array
    #: Otherwise it is zero.
    is_kept: jax.Array


class Chunk(NamedTuple):
    #: The inputs, of which padding has none, the output's gradient, and the inputs' gradients.
    given: Span
    d_out: Ref
    found: Span
    ends: tuple[End, End]
    memory: Memory

    @property
    def problem(self) -> Problem:
        return self.given.problem

    def of_head(self, head: jax.Array) -> "Chunk":
        spans = (x._replace(head=head) for x in (self.given, self.found))
        return self._replace(given=next(spans), found=next(spans))

    def fetch_states(self, band: Index, tile: Index) -> None:
        """Once every warp is done with the last ones. There is nothing to fetch past the ends."""
        problem = self.problem
        sync()

        @pl.when(jnp.asarray(band < problem.bands) & (tile < problem.key_tiles))
        def _inside() -> None:
            for i, end in enumerate(self.ends):
                rows = jnp.where(end.is_kept, part(problem.heads.V, band * TILE), 0)
                state = end.states.at[end.place, self.given.head]
                window = Window(state, band * TILE, 0, rows, problem.heads.K).tile(tile)
                window.fetch(self.memory.states.at[i])

    def read(self, matrix: Ref) -> jax.Array:
        """A number for each token, from a matrix with a column for each head."""
        span, token = self.given, iota(TILE, MMA.per_row)
        return gather(matrix, [span.first + token, span.head], token < span.length, MMA.per_row)

    def write(self, matrix: Ref, values: jax.Array) -> None:
        span, token = self.found, iota(TILE, MMA.per_row)
        scatter(matrix, [span.first + token, span.head], values, token < span.length, MMA.per_row)


def floats_of(tile: Ref, dtype: Any = F16) -> jax.Array:
    return widen(get(tile, dtype), MMA.layout)


def by_row(x: jax.Array) -> jax.Array:
    return MMA.rows(x, SQUARE)


def row_sums(x: jax.Array) -> jax.Array:
    return jnp.sum(x, axis=1)


def zeros() -> jax.Array:
    return full(SQUARE, 0, MMA.layout)


def zero_rows() -> jax.Array:
    return full((TILE,), 0, MMA.per_row)


def indicator(mask: jax.Array, value: float = 1.0, dtype: Any = F16) -> jax.Array:
    return narrow(jnp.where(mask, value, 0.0), dtype)


def indices() -> tuple[jax.Array, jax.Array]:
    """Of a tile's elements. The compiler would keep every mask made from them in registers."""
    row, column = iota(TILE, MMA.per_row), iota(TILE, MMA.per_column)
    zero = fresh_zero()
    return by_row(row + zero), MMA.columns(column, SQUARE)


def at_level(half: Index) -> jax.Array:
    """The pairs of tokens that lie in the two halves of one block of `2 * half`."""
    row, column = indices()
    return (row ^ column) & -half == half


def repeat(count: int, visit: Callable[..., Any], carry: Any = None) -> Any:
    """It is a real loop, which spares registers and the instruction cache."""
    return lax.fori_loop(0, count, visit, carry)
