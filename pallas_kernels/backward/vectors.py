"""The gradients of q, k and the gate, from a value head's `Writes`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backward.chunk import (
    GRADIENT,
    LENGTH,
    STATE,
    Chunk,
    Writes,
    by_row,
    floats_of,
    halves_by_row,
    repeat,
    zero_rows,
    zeros,
)
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import F32, MMA, full
from pallas_kernels.mosaic.parking import park, unpark
from pallas_kernels.mosaic.patterns import row_dots
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tensor_cores import narrow, power_of_two
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, peak, put
from pallas_kernels.mosaic.windows import Window, await_fetches
from pallas_kernels.prefill.problem import F16
from pallas_kernels.spec import L2_EPSILON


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
            return total + row_dots((x := floats_of(tiles.at[tile], problem.dtype), x))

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

    def add(self, tile: jax.Array, gradient: jax.Array, is_first: Any) -> None:
        sums = self.sums.at[tile]
        if is_first is not True:
            gradient = lax.cond(is_first, lambda: gradient, lambda: gradient + unpark(sums))
        park(sums, gradient)

    def write(self, chunk: Chunk, window: Window) -> None:
        """The l2norm takes out what lies along the vector."""
        numbers = range(chunk.problem.key_tiles)
        gradients = [unpark(self.sums.at[i]) for i in numbers]
        if chunk.problem.rule.l2norm:
            own = [floats_of(self.tiles.at[i]) for i in numbers]
            along = by_row(row_dots(*zip(gradients, own, strict=True)) * self.length * self.length)
            gradients = [x - y * along for x, y in zip(gradients, own, strict=True)]
        for i, x in enumerate(gradients):
            window.tile(i).write_through(self.tiles.at[i], x * by_row(self.gain))


def add_head(
    chunk: Chunk, decays: Any, writes: Writes, q: Vectors, k: Vectors, is_first: Any
) -> None:
    """Sums have the scale of the pairs' gradients, so that products with those can add to them."""
    (scale, inverse), of_gate = decays.find_pairs(writes)
    scale *= writes.r[0]

    def add(tile: jax.Array, of_gate: Any) -> Any:
        parts = _through_states(chunk, decays, writes, tile, inverse)
        dq, dk, of_gate = decays.add_pairs(tile, scale, of_gate, *parts)
        q.add(tile, dq * scale, is_first)
        k.add(tile, dk * scale, is_first)
        return of_gate

    decays.write(repeat(chunk.problem.key_tiles, add, of_gate), scale)


def _through_states(
    chunk: Chunk, decays: Any, writes: Writes, tile: jax.Array, inverse: jax.Array
) -> list[jax.Array]:
    """What S gives to dq and to dk, what P gives to dk, and S * P, but for decays by channel."""
    memory, states = chunk.memory, chunk.memory.work
    sources = (memory.d_out, STATE), (memory.d, STATE), (memory.r, GRADIENT)

    def shares(band: jax.Array, layout: Any) -> list[jax.Array]:
        return [memory.band_scales(i, band, layout) * x for i, (_, x) in enumerate(writes.states)]

    def add(band: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        *sums, held = carry
        factors = [MMA.columns(narrow(x, F16), SQUARE) for x in shares(band, MMA.per_column)]
        lefts = compute_here([get(x.at[band], F16) * factors[i] for x, i in sources])
        pairs = zip(lefts, (states[i] for _, i in sources), strict=True)
        await_fetches()
        sums = finish([begin(pair, start=x) for pair, x in zip(pairs, sums, strict=True)])
        both = halves_by_row(jnp.multiply(*shares(band, MMA.per_row)))
        held += get(states[0], F16) * get(states[1], F16) * both
        chunk.fetch_states(band + 1, tile, last_use=True)
        return [*sums, held]

    start = [*(zeros() for _ in sources), full(SQUARE, 0, MMA.layout, F16)]
    dq, later, earlier, held = repeat(chunk.problem.bands, add, start)
    (since, to_end), (state, _), (gradient, _) = decays.by_token(), *writes.states
    state, gradient = state * writes.r[1], gradient * inverse
    factors = (
        since * (writes.d_out[0] * inverse * state),
        since * writes.beta * (-writes.d[0] * inverse * state),
        to_end * writes.beta * gradient,
        since * to_end * (state * gradient),
    )
    parts = dq, later, earlier, held.astype(F32)
    return [x * by_row(y) for x, y in zip(parts, factors, strict=True)]
