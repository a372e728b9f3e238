"""What each token writes, R, and the gradient of that, D. They give dv and dbeta."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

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
from pallas_kernels.backward.scans import LEVEL
from pallas_kernels.backward.solve import solve
from pallas_kernels.common.gates import sigmoid_slope
from pallas_kernels.mosaic.intrinsics import commit_smem, gather, scatter, sync
from pallas_kernels.mosaic.layouts import F32, MMA, THREADS, iota, per_thread
from pallas_kernels.mosaic.products.square_products import begin, multiply
from pallas_kernels.mosaic.products.tensor_cores import fitting, narrow
from pallas_kernels.mosaic.products.tile_products import finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, peak, put
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.problem import F16

#: Of v, and of dO. A chunk's writes add up to 128 times as much at most.
USUAL = 128.0
#: A scale, and its inverse.
Scale = tuple[jax.Array, jax.Array]


class Writes(NamedTuple):
    """What goes with the tiles of R, D and dO."""

    beta: jax.Array
    r: Scale
    d: Scale
    d_out: Scale
    #: The largest of the scales of S, and of those of P.
    states: list[Scale]


def find_writes(chunk: Chunk, decays: Any, query_length: jax.Array, length: jax.Array) -> Writes:
    """The lengths are what the scaled q and k lack. It leaves the first states being fetched."""
    problem, memory = chunk.problem, chunk.memory
    strength = chunk.read(chunk.given.gates[1]).astype(F32)
    writes, reciprocal = _load(chunk, decays, strength, query_length, length)
    (keys, queries), (row, column) = decays.pairs(), indices()
    queries = narrow(jnp.where(column >= row, queries, 0.0), F16)
    solution = solve(memory, jnp.where(column < row, keys, 0.0), writes.beta)

    def find(band: jax.Array, total: jax.Array) -> jax.Array:
        def add(tile: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            early, late = decays.probes(tile)
            state, gradient = (memory.states.at[i] for i in (STATE, GRADIENT))
            await_fetches()
            first = begin((early, state), start=sums[0], transposed=True)
            second = begin(*((x, gradient) for x in late), start=sums[1], transposed=True)
            sums, wraps = finish([first, second]), tile + 1 == problem.key_tiles
            chunk.fetch_states((band + wraps) % problem.bands, jnp.where(wraps, 0, tile + 1))
            return sums

        def unscaled(x: jax.Array, which: int, factors: jax.Array) -> jax.Array:
            return x * MMA.columns(memory.band_scales(which, band), SQUARE) * by_row(factors)

        predicted, probed = repeat(problem.key_tiles, add, [zeros(), zeros()])
        tiles, (since, to_end) = (memory.r.at[band], memory.d.at[band]), decays.by_token()
        r = floats_of(tiles[0], problem.dtype) * by_row(reciprocal * writes.r[1])
        r -= unscaled(predicted, STATE, since * writes.r[1])
        put(tiles[0], r * by_row(writes.beta))
        d = multiply((queries, memory.d_out.at[band])) * (writes.d_out[0] * writes.d[1])
        d += unscaled(probed, GRADIENT, to_end * writes.d[1])
        put(tiles[1], d * by_row(writes.beta))
        commit_smem()
        parts = zip(solution, tiles, (r, d), strict=True)
        r, d = finish([begin(*((x, tile) for x in terms), start=y) for terms, tile, y in parts])
        sync()
        put(tiles[0], r)
        put(tiles[1], d)
        dv = d * by_row(writes.beta * reciprocal * writes.d[0])
        chunk.found.v(band, 1).write_through(memory.spare, dv)
        return total + row_sums(r * d)

    d_beta = repeat(problem.bands, find, zero_rows())
    d_beta *= (length * writes.r[0]) * (length * writes.d[0])
    if chunk.given.tokens.b is not None:
        d_beta *= problem.rule.beta_scale * sigmoid_slope(strength)
    chunk.write(chunk.found.gates[1], d_beta)
    commit_smem()
    return writes


def _load(
    chunk: Chunk, decays: Any, strength: jax.Array, query_length: jax.Array, length: jax.Array
) -> tuple[Writes, jax.Array]:
    """Brings v, dO and the gates into shared memory. Also returns the factors of v."""
    problem, span, memory = chunk.problem, chunk.given, chunk.memory
    chunk.fetch_states(0, 0)

    @pl.loop(0, problem.bands)
    def _fetch(band: jax.Array) -> None:
        span.v(band, 1).fetch(memory.r.at[band])
        span.output(chunk.d_out, band, 1).fetch(memory.d_out.at[band])

    state_peaks = _load_scales(chunk)
    decays.prepare()
    beta = jnp.where(iota(TILE, MMA.per_row) < span.length, span.beta(strength), 0.0)
    memory.set_numbers(BETA, beta := beta * length * length)
    reciprocal, factors = 1.0 / length, query_length * problem.rule.query_scale(problem.heads.K)

    def measure(band: jax.Array, peaks: list[jax.Array]) -> list[jax.Array]:
        rows = (jnp.abs(floats_of(x.at[band], problem.dtype)) for x in (memory.r, memory.d_out))
        return [jnp.maximum(x, jnp.max(y, axis=1)) for x, y in zip(peaks, rows, strict=True)]

    await_fetches()
    rows = zip(
        repeat(problem.bands, measure, [zero_rows()] * 2), (reciprocal, factors), strict=True
    )
    peaks = [peak(x * y, layout=MMA.per_row) for x, y in rows]
    v, d_out, *states = memory.largest(*peaks, *state_peaks)
    # A product with a state may be 16 times its peak, and the share of dO 64 times.
    state, gradient = (x * (2 * LEVEL * LENGTH * 8) for x in states)
    tops = jnp.maximum(v, state), jnp.maximum(d_out * (LENGTH * LENGTH * 8), gradient), d_out
    r, d, d_out_scale = (fitting(x, USUAL) for x in tops)

    @pl.loop(0, problem.bands)
    def _scale(band: jax.Array) -> None:
        tile = memory.d_out.at[band]
        put(tile, floats_of(tile, problem.dtype) * by_row(factors * d_out_scale[1]))

    commit_smem()
    return Writes(beta, r, d, d_out_scale, [fitting(x, 1.0) for x in states]), reciprocal


def _load_scales(chunk: Chunk) -> list[jax.Array]:
    """Returns each warp's peaks."""
    peaks, scales, layout = [], chunk.memory.scales, per_thread()
    rows = [first + iota(THREADS) for first in range(0, scales.shape[1], THREADS)]
    for i, end in enumerate(chunk.ends):
        own, count = end.scales.at[end.place, chunk.given.head], chunk.problem.heads.V
        parts = [gather(own, [x], x < jnp.where(end.is_kept, count, 0), layout) for x in rows]
        for row, part in zip(rows, parts, strict=True):
            scatter(scales, [i, row], part, row < scales.shape[1], layout)
        peaks.append(peak(*parts, layout=layout))
    return peaks
