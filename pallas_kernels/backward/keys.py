"""Scales a chunk's q and k, and takes their gradients back through that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.memory import LENGTH, QUERY_GAIN, QUERY_LENGTH
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.layouts import MMA, full
from pallas_kernels.mosaic.parking import park, unpark
from pallas_kernels.mosaic.patterns import row_dots, row_dots_of_halves
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.squares import by_row, floats_of, repeat, zero_rows
from pallas_kernels.mosaic.tiles import TILE, get, peak, put
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.spec import L2_EPSILON


def load_vectors(chunk: Chunk) -> None:
    """Fetches and scales them. Without `l2norm`, all of a kind by the same factor."""
    problem, memory = chunk.problem, chunk.memory

    @pl.loop(0, problem.key_tiles)
    def _fetch(tile: jax.Array) -> None:
        chunk.given.q.tile(tile).fetch(memory.q.at[tile], last_use=True)
        chunk.given.k.tile(tile).fetch(memory.k.at[tile], last_use=True)

    await_fetches()

    @pl.loop(0, 2)
    def _kind(kind: jax.Array) -> None:
        tiles = memory.vectors.at[kind]

        def add(tile: jax.Array, total: jax.Array) -> jax.Array:
            return total + row_dots_of_halves(x := get(tiles.at[tile], problem.dtype), x)

        squares = repeat(problem.key_tiles, add, zero_rows())
        if not problem.rule.l2norm:
            largest = memory.largest(peak(squares, layout=MMA.per_row))
            squares = full((TILE,), largest, MMA.per_row)
        unit = lax.rsqrt(squares + (L2_EPSILON if problem.rule.l2norm else 2.0**-60))
        gain, length = power_of_two(unit * LENGTH)
        memory.set_numbers(QUERY_GAIN + kind, gain)
        memory.set_numbers(QUERY_LENGTH + kind, length * unit if problem.rule.l2norm else length)

        @pl.loop(0, problem.key_tiles)
        def _scale(tile: jax.Array) -> None:
            put(tiles.at[tile], floats_of(tiles.at[tile], problem.dtype) * by_row(gain))


class Sums(NamedTuple):
    """dq and dk of the value heads so far, and whether one more head is the first and the last."""

    parked: Ref
    is_first: Any
    is_last: Any

    def add(self, tile: jax.Array, begun: Sequence[jax.Array], scale: jax.Array) -> list[jax.Array]:
        """The last tiles of the last head are only returned."""
        places = [self.parked.at[kind, tile] for kind in range(2)]
        if self.is_first is True:
            gradients = [x * scale for x in finish(begun)]
        else:
            earlier = [unpark(x, jnp.where(self.is_first, 0, TILE)) for x in places]
            compute_here(())
            gradients = [x * scale + y for x, y in zip(finish(begun), earlier, strict=True)]

        @pl.when(~((tile + 1 == self.parked.shape[1]) & self.is_last))
        def _park() -> None:
            for place, x in zip(places, gradients, strict=True):
                park(place, x)

        return gradients


def write_gradients(chunk: Chunk, parked: Ref, last_tiles: Sequence[jax.Array]) -> None:
    """The l2norm takes out what lies along a vector."""
    problem, memory, numbers = chunk.problem, chunk.memory, range(chunk.problem.key_tiles)
    sync()
    for kind, last in enumerate(last_tiles):
        tiles = [memory.vectors.at[kind, i] for i in numbers]
        gradients = [*(unpark(parked.at[kind, i]) for i in numbers[:-1]), last]
        length, gain = (memory.get_numbers(x + kind) for x in (QUERY_LENGTH, QUERY_GAIN))
        if problem.rule.l2norm:
            pairs = [*zip(gradients, map(floats_of, tiles), strict=True)]
            along = by_row(row_dots(*pairs[::-1]) * length * length)
            gradients = [x - y * along for x, y in pairs]
        for tile, x in zip(tiles, gradients, strict=True):
            put(tile, narrow(x * by_row(gain), problem.dtype))

    @pl.loop(0, problem.key_tiles)
    def _send(tile: jax.Array) -> None:
        chunk.found.q.tile(tile).send(memory.q.at[tile])
        chunk.found.k.tile(tile).send(memory.k.at[tile])
