"""The gradients of q, k and the gate, from a value head's `Writes`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backward.chunk import (
    BETA,
    GRADIENT,
    LENGTH,
    STATE,
    Chunk,
    by_row,
    floats_of,
    indices,
    repeat,
    row_sums,
    zero_rows,
    zeros,
)
from pallas_kernels.backward.writes import Writes
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.layouts import MMA, full
from pallas_kernels.mosaic.parking import park, unpark
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tensor_cores import fitting, narrow, power_of_two
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, peak, put
from pallas_kernels.mosaic.windows import Window, await_fetches
from pallas_kernels.prefill.problem import F16
from pallas_kernels.spec import L2_EPSILON

#: Of the pairs' gradients.
PAIRS_LEVEL = 1024.0


class Vectors(NamedTuple):
    """A chunk's scaled q or k, whose gradient is summed over the value heads that share it."""

    tiles: Ref
    #: Tiles in global memory, which belong to this block.
    sums: Ref
    #: For each token, the power of two that scaled it, and the factor that it still lacks.
    gain: jax.Array
    length: jax.Array

    @classmethod
    def of(cls, chunk: Chunk, tiles: Ref, sums: Ref) -> "Vectors":
        """Scales what was fetched. Without `l2norm`, all by the same factor."""
        problem = chunk.problem

        def add(tile: jax.Array, total: jax.Array) -> jax.Array:
            return total + row_sums(lax.square(floats_of(tiles.at[tile], problem.dtype)))

        def scale(tile: jax.Array, _: None) -> None:
            put(tiles.at[tile], floats_of(tiles.at[tile], problem.dtype) * by_row(gain))

        squares = repeat(problem.key_tiles, add, zero_rows())
        if not problem.rule.l2norm:
            [largest] = chunk.memory.largest(peak(squares, layout=MMA.per_row))
            squares = full((TILE,), largest, MMA.per_row)
        unit = lax.rsqrt(squares + (L2_EPSILON if problem.rule.l2norm else 2.0**-60))
        gain, length = power_of_two(unit * LENGTH)
        repeat(problem.key_tiles, scale)
        return cls(tiles, sums, gain, length * unit if problem.rule.l2norm else length)

    def add(self, tile: jax.Array, gradient: jax.Array, is_first: Any) -> jax.Array:
        """Returns this tile's share of the gradient's product with the vector."""
        sums = self.sums.at[tile]
        if is_first is not True:
            gradient = lax.cond(is_first, lambda: gradient, lambda: gradient + unpark(sums))
        park(sums, gradient)
        return row_sums(gradient * floats_of(self.tiles.at[tile]))

    def write(self, chunk: Chunk, window: Window, along: jax.Array) -> None:
        """The l2norm takes out what lies `along` the vector."""

        def write(tile: jax.Array, _: None) -> None:
            own, gradient = self.tiles.at[tile], unpark(self.sums.at[tile])
            if chunk.problem.rule.l2norm:
                gradient -= floats_of(own) * by_row(along * self.length * self.length)
            window.tile(tile).write_through(own, gradient * by_row(self.gain))

        repeat(chunk.problem.key_tiles, write)


def add_head(
    chunk: Chunk, decays: Any, writes: Writes, q: Vectors, k: Vectors, is_first: Any
) -> list[jax.Array]:
    """Returns what lies along q and along k in their gradients so far."""
    kda = chunk.problem.heads.kda
    scale, own = _find_pairs(chunk, decays, writes)

    def add(tile: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        *sums, passing = _through_states(chunk, decays, writes, tile)
        dq, dk, net = decays.add_pairs(tile, scale, *sums)
        along_q = q.add(tile, dq + floats_of(k.tiles.at[tile]) * by_row(own), is_first)
        along_k = k.add(tile, dk + floats_of(q.tiles.at[tile]) * by_row(own), is_first)
        of_gate = decays.take(tile, carry[2], net, passing)
        if kda:  # It has worked in the states' tiles.
            chunk.fetch_states(0, tile + 1)
        return carry[0] + along_q, carry[1] + along_k, of_gate

    start = zero_rows(), zero_rows(), decays.no_sums()
    *along, of_gate = repeat(chunk.problem.key_tiles, add, start)
    decays.write(of_gate)
    return along


def _find_pairs(chunk: Chunk, decays: Any, writes: Writes) -> tuple[jax.Array, jax.Array]:
    """Leaves d<Q, K> below the spare tile's diagonal, and the transpose of d<K, K> above it.

    Returns their scale, and the diagonal of the first.
    """
    memory = chunk.memory

    def add(band: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        d_out, r, d = (x.at[band] for x in (memory.d_out, memory.r, memory.d))
        pairs = zip([(get(d_out, F16), r), (get(r, F16), d)], sums, strict=True)
        return finish([begin(pair, start=x, transposed=True) for pair, x in pairs])

    queries, keys = repeat(chunk.problem.bands, add, [zeros(), zeros()])
    row, column = indices()
    both = jnp.where(
        column <= row, queries * writes.d_out[0], keys * by_row(writes.beta * -writes.d[0])
    )
    both *= memory.by_column(BETA)
    own = row_sums(jnp.where(column == row, both, 0.0)) * writes.r[0]
    both = jnp.where(column == row, 0.0, both * decays.between())
    scale, inverse = fitting(memory.largest(peak(both))[0], PAIRS_LEVEL)
    put(memory.spare, both * inverse)
    sync()
    return scale * writes.r[0], own


def _through_states(
    chunk: Chunk, decays: Any, writes: Writes, tile: jax.Array
) -> tuple[jax.Array, ...]:
    """What S and P give to dq, dk and the net change of dg, and all that reaches P."""
    problem, memory = chunk.problem, chunk.memory
    states = [memory.states.at[i] for i in (STATE, GRADIENT)]
    sources = (memory.d_out, STATE), (memory.d, STATE), (memory.r, GRADIENT)

    def add(band: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        *sums, held = carry
        shares = [memory.band_scales(i, band) * x for i, (_, x) in enumerate(writes.states)]
        shares = [MMA.columns(narrow(x, F16), SQUARE) for x in shares]
        lefts = [(get(x.at[band], F16) * shares[i], states[i]) for x, i in sources]
        await_fetches()
        sums = [begin(pair, start=x) for pair, x in zip(lefts, sums, strict=True)]
        first, second = (memory.band_scales(i, band, MMA.per_row) for i in (STATE, GRADIENT))
        held += decays.reduce(floats_of(states[0]) * floats_of(states[1]) * by_row(first * second))
        sums, wraps = finish(sums), (band + 1 == problem.bands) & (not problem.heads.kda)
        chunk.fetch_states(jnp.where(wraps, 0, band + 1), tile + wraps)
        return [*sums, held]

    start = [*(zeros() for _ in sources), decays.reduce(zeros())]
    dq, later, earlier, held = repeat(problem.bands, add, start)
    (since, to_end), (state, _), (gradient, _) = decays.by_token(), *writes.states
    by_channel = decays.by_channel(tile)
    dq *= by_channel[0] * by_row(since * (writes.d_out[0] * state))
    later *= by_channel[0] * by_row(since * writes.beta * (-writes.d[0] * state))
    earlier *= by_channel[1] * by_row(to_end * writes.beta * (writes.r[0] * gradient))
    held *= by_channel[0] * by_channel[1] if problem.heads.kda else since * to_end
    q, k = (floats_of(x.at[tile]) for x in (memory.q, memory.k))
    net, passing = decays.reduce(q * dq + k * (later - earlier)), decays.reduce(k * earlier)
    return dq, later + earlier, net, passing + held
