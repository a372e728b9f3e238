"""The gradients of q, k and the gate, from a value head's R, D and dO, and its two states."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.keys import Sums
from pallas_kernels.backward.memory import BACKWARD, FORWARD, READ, REMOVED, SCANS, STATES, WRITTEN
from pallas_kernels.mosaic.patterns import row_dots_of_halves
from pallas_kernels.mosaic.products.square_products import begin
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.squares import by_row, getter, repeat, zero_rows, zeros
from pallas_kernels.mosaic.tiles import get_transposed
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.problem import F16


def add_head(
    chunk: Chunk,
    decays: Any,
    states: Sequence[jax.Array],
    sums: Sums,
    look_ahead: Callable[[], None],
) -> list[jax.Array]:
    """Tiles have the scale of the pairs' gradients, so that products with those can add to them.

    It calls `look_ahead` once it has read the `states` for the last time. It returns the last
    tiles of the `sums`.
    """
    (scale, inverse), of_gate = decays.find_pairs(states)
    tiles = chunk.problem.key_tiles

    def add(tile: jax.Array, carry: Any) -> Any:
        chunk.prefetch_states(tile + 1)
        decays.look_at(tile)
        parts = _through_states(chunk, decays, states, tile, inverse)
        pl.when(tile + 1 == tiles)(look_ahead)
        *begun, of_gate = decays.add_pairs(tile, scale, carry[0], *parts)
        return of_gate, sums.add(tile, begun, scale)

    of_gate, last_tiles = repeat(tiles, add, (of_gate, [zeros(), zeros()]))
    decays.write(of_gate, scale)
    return last_tiles


def _through_states(
    chunk: Chunk, decays: Any, scales: Sequence[jax.Array], tile: jax.Array, inverse: jax.Array
) -> list[jax.Array]:
    """What S gives to dq and to dk, and what P gives to dk, but for decays by channel.

    Then the sums of S * P, with a row for each channel.
    """
    memory, states = chunk.memory, chunk.memory.work
    sources = (chunk.get_d_out, FORWARD), (getter(memory.d), FORWARD), (getter(memory.r), BACKWARD)

    def add(band: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        (*sums, held), shares = carry, [memory.shares_of(STATES, i, band) for i in SCANS]
        lefts = compute_here([x(band) * shares[i] for x, i in sources])
        pairs = zip(lefts, (states[i] for _, i in sources), strict=True)
        await_fetches()
        sums = [begin(pair, start=x) for pair, x in zip(pairs, sums, strict=True)]
        state, gradient = (get_transposed(x, F16) for x in states)
        sums = finish(sums)
        chunk.fetch_states(tile, band + 1)
        return [*sums, held + row_dots_of_halves(state * (shares[0] * shares[1]), gradient)]

    *parts, held = repeat(chunk.problem.bands, add, [*(zeros() for _ in sources), zero_rows()])
    (since, to_end), (state, gradient) = decays.by_token(), scales
    factors = (
        since * (memory.get_numbers(READ) * state),
        since * (memory.get_numbers(REMOVED) * -state),
        to_end * (memory.get_numbers(WRITTEN) * gradient),
    )
    parts = [x * by_row(y * inverse) for x, y in zip(parts, factors, strict=True)]
    return [*parts, held * (since * to_end * (state * gradient * inverse))]
