"""Loads R, D and dO, and gives each warp's rows of them one scale. They give dv and dbeta."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.memory import (
    BLOCKS,
    D_OUT_GAIN,
    KEY_LENGTH,
    QUERY_LENGTH,
    READ,
    REMOVED,
    SCANS,
    STATES,
    WRITES,
    WRITTEN,
)
from pallas_kernels.common.gates import sigmoid_slope
from pallas_kernels.mosaic.intrinsics import commit_smem, gather, pick, scatter, sync
from pallas_kernels.mosaic.layouts import F32, MMA, THREADS, WARPS, iota, per_thread
from pallas_kernels.mosaic.patterns import peak_of_halves, row_dots_of_halves
from pallas_kernels.mosaic.products.tensor_cores import fitting
from pallas_kernels.mosaic.products.tile_products import compute_here
from pallas_kernels.mosaic.squares import by_row, repeat, tokens, zero_rows
from pallas_kernels.mosaic.tiles import get, peak, put
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.prefill.problem import F16, STEP
from pallas_kernels.prefill.stage import KEPT_LEVEL


def load_writes(chunk: Chunk, decays: Any) -> list[jax.Array]:
    """It also starts on the first tiles of the states, and returns the scales of those."""
    problem, span, memory = chunk.problem, chunk.given, chunk.memory
    token = chunk.found.first + jnp.minimum(tokens(), chunk.found.length - 1)
    gate = gather(span.gates[1], [token, span.head], token >= 0, MMA.per_row)
    scales = _read_scales(chunk)
    sync()
    chunk.fetch_values()
    chunk.prefetch_states(0)
    *states, r_scale, d_scale = _set_shares(chunk, scales)
    strength = jnp.where(tokens() < span.length, gate.astype(F32), 0.0)
    beta = jnp.where(tokens() < span.length, span.beta(strength), 0.0)
    for row, scale in ((WRITTEN, r_scale), (REMOVED, d_scale)):
        memory.set_numbers(row, beta * memory.get_numbers(KEY_LENGTH) * scale)
    decays.prepare()
    await_fetches()
    chunk.fetch_states(0, 0)

    def rescale(band: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top = peak_of_halves(chunk.given_d_out(band))
        tiles = [memory.writes.at[i, band] for i in SCANS]
        r, d = (get(tiles[i], F16) * memory.shares_of(WRITES, i, band) for i in SCANS)
        put(tiles[0], r)
        put(tiles[1], d)
        dv = d.astype(F32) * by_row(beta * d_scale)
        chunk.found.v(band, 1).write_through(memory.spare, dv)
        return carry[0] + row_dots_of_halves(r, d), jnp.maximum(carry[1], top)

    d_beta, top = repeat(problem.bands, rescale, (zero_rows(), jnp.float32(0)))
    d_beta *= r_scale * d_scale
    if span.tokens.b is not None:
        d_beta *= problem.rule.beta_scale * sigmoid_slope(strength)
    chunk.write(chunk.found.gates[1], d_beta)
    _convert_d_out(chunk, top)
    commit_smem()
    return states


def _convert_d_out(chunk: Chunk, top: jax.Array) -> None:
    problem, memory, (scale, inverse) = chunk.problem, chunk.memory, fitting(top, KEPT_LEVEL)
    scale *= problem.rule.query_scale(problem.heads.K)
    memory.set_numbers(READ, memory.get_numbers(QUERY_LENGTH) * scale)
    memory.set_numbers(D_OUT_GAIN, zero_rows() + inverse)
    if memory.d_out is not None:
        pl.loop(0, problem.bands)(lambda i: put(memory.d_out.at[i], chunk.scaled_d_out(i)))


def _own_block() -> tuple[jax.Array, jax.Array]:
    """Each thread's warp, which has the rows of one step, and a block of channels."""
    thread = iota(THREADS)
    return thread >> 5, thread & (BLOCKS - 1)


def _read_scales(chunk: Chunk) -> list[list[jax.Array]]:
    """Starts the loads for `Memory.shares`. What no scan has kept may hold anything."""
    span, (warp, block) = chunk.found, _own_block()
    block = jnp.minimum(block, chunk.problem.bands * WARPS - 1)
    token = span.first + jnp.minimum(warp * STEP, span.length - 1)
    places = zip(chunk.kept, (jnp.maximum(x, 0) for x in chunk.places), strict=True)
    of_states = [pick(x.chunk_scales, place, span.head, block) for x, place in places]
    return [of_states, [pick(x.write_scales, token, span.head, block) for x in chunk.kept]]


def _set_shares(chunk: Chunk, scales: list[list[jax.Array]]) -> Iterator[jax.Array]:
    """Gives the largest of each kind, for this warp."""
    (warp, block), scales = _own_block(), compute_here(scales)
    for kind, scan in itertools.product((STATES, WRITES), SCANS):
        is_kept = chunk.places[scan] >= 0 if kind == STATES else warp * STEP < chunk.given.length
        own = jnp.where(is_kept & (block * 16 < chunk.problem.heads.V), scales[kind][scan], 0.0)
        scale, inverse = fitting(peak(own, layout=per_thread()), 1.0)
        place: list[Any] = [kind, scan, warp, block]
        scatter(chunk.memory.shares, place, own * inverse, block >= 0, per_thread())
        yield scale
