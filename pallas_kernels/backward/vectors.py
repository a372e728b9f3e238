"""The gradients of q, k and the gate, from a value head's `Writes`."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.backward.chunk import (
    BETA,
    GRADIENT,
    STATE,
    Chunk,
    Writes,
    by_row,
    halves_by_row,
    repeat,
    zeros,
)
from pallas_kernels.backward.keys import add_gradients
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import F32, MMA, full
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.tiles import SQUARE, get
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.problem import F16


def add_head(chunk: Chunk, decays: Any, writes: Writes, sums: Ref, is_first: Any) -> None:
    """Tiles have the scale of the pairs' gradients, so that products with those can add to them.

    It takes the states' tiles last first, as they are likeliest to be in the caches.
    """
    (scale, inverse), of_gate = decays.find_pairs(writes)
    scale, tiles = scale * writes.r[0], chunk.problem.key_tiles

    def add(i: jax.Array, of_gate: Any) -> Any:
        tile = tiles - 1 - i
        parts = _through_states(chunk, decays, writes, tile, inverse)
        *begun, of_gate = decays.add_pairs(tile, scale, of_gate, *parts)
        add_gradients(sums, tile, begun, scale, is_first)
        return of_gate

    decays.write(repeat(tiles, add, of_gate), scale)


def _through_states(
    chunk: Chunk, decays: Any, writes: Writes, tile: jax.Array, inverse: jax.Array
) -> list[jax.Array]:
    """What S gives to dq and to dk, what P gives to dk, and S * P, but for decays by channel."""
    memory, states = chunk.memory, chunk.memory.work
    sources = (memory.d_out, STATE), (memory.d, STATE), (memory.r, GRADIENT)

    def shares(band: jax.Array, layout: Any) -> list[jax.Array]:
        return [memory.band_scales(i, band, layout) * x for i, (_, x) in enumerate(writes.states)]

    def add(i: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        (*sums, held), band = carry, chunk.problem.bands - 1 - i
        factors = [MMA.columns(narrow(x, F16), SQUARE) for x in shares(band, MMA.per_column)]
        lefts = compute_here([get(x.at[band], F16) * factors[i] for x, i in sources])
        pairs = zip(lefts, (states[i] for _, i in sources), strict=True)
        await_fetches()
        sums = finish([begin(pair, start=x) for pair, x in zip(pairs, sums, strict=True)])
        both = halves_by_row(jnp.multiply(*shares(band, MMA.per_row)))
        held += get(states[0], F16) * get(states[1], F16) * both
        chunk.fetch_states(band - 1, tile, last_use=True)
        return [*sums, held]

    start = [*(zeros() for _ in sources), full(SQUARE, 0, MMA.layout, F16)]
    dq, later, earlier, held = repeat(chunk.problem.bands, add, start)
    (since, to_end), (state, _), (gradient, _) = decays.by_token(), *writes.states
    state, gradient, beta = state * writes.r[1], gradient * inverse, memory.get_numbers(BETA)
    factors = (
        since * (writes.d_out[0] * inverse * state),
        since * beta * (-writes.d[0] * inverse * state),
        to_end * beta * gradient,
        since * to_end * (state * gradient),
    )
    parts = dq, later, earlier, held.astype(F32)
    return [x * by_row(y) for x, y in zip(parts, factors, strict=True)]
