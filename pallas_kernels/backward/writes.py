"""What each token writes, R, and the gradient of that, D. They give dv and dbeta."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backward.chunk import (
    BETA,
    GRADIENT,
    KEY_LENGTH,
    LENGTH,
    QUERY_LENGTH,
    STATE,
    Chunk,
    Memory,
    Writes,
    by_row,
    floats_of,
    repeat,
    tokens,
    zero_rows,
    zeros,
)
from pallas_kernels.backward.scans import LEVEL
from pallas_kernels.common.gates import sigmoid_slope
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import commit_smem, pick, scatter, sync
from pallas_kernels.mosaic.layouts import MMA, THREADS, iota, per_thread
from pallas_kernels.mosaic.patterns import columns_between, peak_of_halves, row_dots
from pallas_kernels.mosaic.products.square_products import begin, multiply
from pallas_kernels.mosaic.products.tensor_cores import fitting
from pallas_kernels.mosaic.products.tile_products import compute_here, finish
from pallas_kernels.mosaic.tiles import SQUARE, TILE, get, get_transposed, peak, put
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.problem import F16

#: Of v, and of dO. A chunk's writes add up to 128 times as much at most.
USUAL = 128.0


def find_writes(chunk: Chunk, decays: Any) -> Writes:
    problem, span, memory = chunk.problem, chunk.given, chunk.memory
    conclude, scales = chunk.begin_beta(), _read_scales(chunk)
    sync()
    for i, tile in enumerate(memory.work):
        chunk.pairs.tile(i).fetch(tile, last_use=True)

    @pl.loop(0, problem.bands)
    def _fetch(band: jax.Array) -> None:
        span.v(band, 1).fetch(memory.r.at[band], last_use=True)
        span.output(chunk.d_out, band, 1).fetch(memory.d_out.at[band], last_use=True)

    (strength, _), state_peaks = conclude(), [*_share_scales(chunk, scales)]
    decays.prepare()
    await_fetches()
    queries, solution = _unpack(*memory.work)
    chunk.fetch_states(0, 0)
    decays.fetch(0)
    writes = _scale(chunk, state_peaks)

    def find(band: jax.Array, total: jax.Array) -> jax.Array:
        def add(tile: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            await_fetches()
            (early, late), (state, gradient) = decays.probes(tile), memory.work
            first = begin((early, state), start=sums[0], transposed=True)
            second = begin(*((x, gradient) for x in late), start=sums[1], transposed=True)
            sums, wraps = finish([first, second]), tile + 1 == problem.key_tiles
            upcoming = jnp.where(wraps, 0, tile + 1)

            @pl.when(band + wraps < problem.bands)
            def _fetch_next() -> None:
                chunk.fetch_states(band + wraps, upcoming)
                decays.fetch(upcoming)

            return sums

        def unscaled(x: jax.Array, which: int, factors: jax.Array) -> jax.Array:
            return x * MMA.columns(memory.band_scales(which, band), SQUARE) * by_row(factors)

        predicted, probed = repeat(problem.key_tiles, add, [zeros(), zeros()])
        tiles, (since, to_end) = (memory.r.at[band], memory.d.at[band]), decays.by_token()
        beta, reciprocal = memory.get_numbers(BETA), _reciprocal(memory)
        r = floats_of(tiles[0], problem.dtype) * by_row(reciprocal * writes.r[1])
        r -= unscaled(predicted, STATE, since * writes.r[1])
        put(tiles[0], r * by_row(beta))
        d = multiply((queries, memory.d_out.at[band])) * (writes.d_out[0] * writes.d[1])
        d += unscaled(probed, GRADIENT, to_end * writes.d[1])
        put(tiles[1], d * by_row(beta))
        commit_smem()
        mask = columns_between(0, tokens())
        lower = [(x * mask, tiles[0]) for x in solution]
        upper = [(x - y, tiles[1]) for x, (y, _) in zip(solution, lower, strict=True)]
        r, d = finish([begin(*lower, start=r), begin(*upper, start=d)])
        sync()
        dv = d * by_row(beta * reciprocal * writes.d[0])
        chunk.found.v(band, 1).write_through(tiles[0], dv)
        sync_warp()
        put(tiles[0], r)
        put(tiles[1], d)
        return total + row_dots((r, d))

    d_beta, length = repeat(problem.bands, find, zero_rows()), memory.get_numbers(KEY_LENGTH)
    d_beta *= (length * writes.r[0]) * (length * writes.d[0])
    if span.tokens.b is not None:
        d_beta *= problem.rule.beta_scale * sigmoid_slope(strength)
    chunk.write(chunk.found.gates[1], d_beta)
    commit_smem()
    return writes


def _unpack(first: Ref, second: Ref) -> tuple[jax.Array, list[jax.Array]]:
    """From `Mixers.pairs`: the transpose of <Q, K>, and terms of -N - N^T, the smaller first."""
    both, token = get(first, F16), tokens()
    queries = both * columns_between(token, TILE)
    head = (both - queries) + get_transposed(first, F16) * columns_between(token + 1, TILE)
    return queries, [get(second, F16) + get_transposed(second, F16), head]


def _reciprocal(memory: Memory) -> jax.Array:
    return lax.square(lax.rsqrt(memory.get_numbers(KEY_LENGTH)))


def _scale(chunk: Chunk, state_peaks: list[jax.Array]) -> Writes:
    """Chooses the scales, and brings dO to its own."""
    problem, memory, reciprocal = chunk.problem, chunk.memory, _reciprocal(chunk.memory)
    factors = memory.get_numbers(QUERY_LENGTH) * problem.rule.query_scale(problem.heads.K)

    def measure(band: jax.Array, peaks: list[jax.Array]) -> list[jax.Array]:
        tiles = (get(x.at[band], problem.dtype) for x in (memory.r, memory.d_out))
        return [jnp.maximum(x, peak_of_halves(y)) for x, y in zip(peaks, tiles, strict=True)]

    v, d_out = repeat(problem.bands, measure, [jnp.float32(0)] * 2)
    peaks = v * peak(reciprocal, layout=MMA.per_row), d_out * peak(factors, layout=MMA.per_row)
    v, d_out, *states = memory.largest(*peaks, *state_peaks)
    # A product with a state may be 16 times its peak, and the share of dO 64 times.
    state, gradient = (x * (2 * LEVEL * LENGTH * 8) for x in states)
    tops = jnp.maximum(v, state), jnp.maximum(d_out * (LENGTH * LENGTH * 8), gradient), d_out
    r, d, d_out_scale = (fitting(x, USUAL) for x in tops)

    @pl.loop(0, problem.bands)
    def _band(band: jax.Array) -> None:
        tile = memory.d_out.at[band]
        put(tile, floats_of(tile, problem.dtype) * by_row(factors * d_out_scale[1]))

    return Writes(r, d, d_out_scale, [fitting(x, 1.0) for x in states])


def _state_rows(chunk: Chunk) -> list[jax.Array]:
    return [first + iota(THREADS) for first in range(0, chunk.problem.heads.V, THREADS)]


def _read_scales(chunk: Chunk) -> list[list[jax.Array]]:
    """Starts the loads. What no scan has kept may hold anything."""
    rows = [jnp.minimum(x, chunk.problem.heads.V - 1) for x in _state_rows(chunk)]
    return [[pick(end.scales, end.place, chunk.given.head, x) for x in rows] for end in chunk.ends]


def _share_scales(chunk: Chunk, scales: list[list[jax.Array]]) -> Iterator[jax.Array]:
    """Gives each warp's peaks."""
    smem, rows = chunk.memory.scales, _state_rows(chunk)
    for i, (end, parts) in enumerate(zip(chunk.ends, compute_here(scales), strict=True)):
        count = jnp.where(end.is_kept, chunk.problem.heads.V, 0)
        parts = [jnp.where(row < count, x, 0.0) for row, x in zip(rows, parts, strict=True)]
        for row, part in zip(rows, parts, strict=True):
            scatter(smem, [i, row], part, row < smem.shape[1], per_thread())
        yield peak(*parts, layout=per_thread())
