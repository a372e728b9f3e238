"""Chains the maps of a sequence's pieces. A block takes one band of a head from piece to piece.

Few blocks do this while the others wait, so each link is fetched during the one before it.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs, gather, scatter
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel
from pallas_kernels.mosaic.layouts import BF16, F32, MMA
from pallas_kernels.mosaic.products.tensor_cores import significant_pairs, split
from pallas_kernels.mosaic.products.tile_products import Product, begin, compute_here, finish
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, TILE, tiles
from pallas_kernels.mosaic.windows import Window, await_fetches
from pallas_kernels.prefill.feeder import Run
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.spec import Array

#: The bfloat16 terms of each factor in S M.
TERMS = 2
#: A float32 tile in global memory, as strips of 8 columns. A warp then moves whole cache lines.
STRIPS = 8, TILE, 8
Tiles = list[jax.Array]


def read_band(ref: Ref) -> Tiles:
    return [gather(ref.at[i], *_in_strips(), MMA.layout) for i in range(ref.shape[0])]


def _write_band(ref: Ref, values: Tiles) -> None:
    indices, everywhere = _in_strips()
    for i, value in enumerate(values):
        scatter(ref.at[i], indices, value, everywhere, MMA.layout)


def _in_strips() -> tuple[Tiles, jax.Array]:
    row, column = MMA.indices(SQUARE)
    return [column >> 3, row, column & 7], row >= 0


class Maps(NamedTuple):
    """S -> S M + B for each [link, head], where a link is any piece but a sequence's last."""

    #: B, as [band, tile].
    offsets: Ref
    #: M, as [band, tile, term].
    linear: Ref

    @classmethod
    def of(cls, problem: Problem, pieces: int) -> "Maps":
        grid, count = (problem.sequences * (pieces - 1), problem.heads.HV), problem.key_tiles
        offsets = Output((*grid, problem.bands, count, *STRIPS), F32)
        return cls(offsets, Output((*grid, count, count, TERMS, *SQUARE), BF16))

    def write(self, link: jax.Array, head: jax.Array, band: jax.Array, values: Tiles) -> None:
        """M's bands are numbered after B's."""
        bands = self.offsets.shape[2]

        def linear() -> None:
            for i, value in enumerate(values):
                for j, term in enumerate(split(value, TERMS)):
                    store(self.linear.at[link, head, band - bands, i, j], term)

        lax.cond(
            band < bands, lambda: _write_band(self.offsets.at[link, head, band], values), linear
        )


def chain(problem: Problem, batch: Batch, pool: Array, maps: Maps, pieces: int) -> Array:
    """`starts[piece, head, band]`: the state before each piece, for each sequence in turn."""
    grid, count = (problem.sequences, problem.heads.HV, problem.bands), problem.key_tiles

    def body(block: jax.Array, links: Count, batch: Batch, maps: Maps, *refs: Ref) -> None:
        pool, starts, smem = refs
        index, head, band = unravel(block, grid)
        await_inputs()
        sequence = batch.sequence(index, pool)

        def record(piece: Count, state: Tiles) -> None:
            _write_band(starts.at[index * (links + 1) + piece, head, band], state)

        def own(ref: Ref, piece: Count) -> Ref:
            return ref.at[index * links + jnp.minimum(piece, links - 1), head]

        def fetch(piece: Count) -> None:
            for place in itertools.product(range(count), range(count), range(TERMS)):
                Window(own(maps.linear, piece).at[place], 0, 0).fetch(smem.at[piece & 1, *place])

        def link(piece: jax.Array, carry: tuple[Tiles, Tiles]) -> tuple[Tiles, Tiles]:
            state, offsets = carry
            await_fetches()  # After it, every warp has also finished with the other buffer.
            fetch(piece + 1)
            record(piece, state)
            terms = compute_here([split(x, TERMS) for x in state])

            def products(j: int) -> list[Product]:
                right = [[smem.at[piece & 1, i, j, t] for t in range(TERMS)] for i in range(count)]
                pairs = map(significant_pairs, terms, right)
                return [Product(*pair) for pair in itertools.chain(*pairs)]

            mapped = [begin(products(j), x) for j, x in enumerate(offsets)]
            offsets = read_band(own(maps.offsets, piece + 1).at[band])
            compute_here(())  # Or those loads would start only after the wait.
            return finish(mapped), offsets

        @pl.when(sequence.live)
        def _live() -> None:
            fetch(0)
            offsets = read_band(own(maps.offsets, 0).at[band])
            first = batch.initial(sequence, problem.band(pool.at[sequence.slot, head], band))
            # An empty piece has the identity for its map, but a product would round the state.
            each = jnp.maximum(Run.of(sequence, head, jnp.int32(0), links + 1).length, 1)
            used = jnp.minimum(lax.div(sequence.chunks + each - 1, each), links)
            last, _ = lax.fori_loop(0, used, link, (first, offsets))
            pl.loop(used, links + 1)(lambda piece: record(piece, last))
            await_fetches()

    starts = Output((problem.sequences * pieces, *grid[1:], count, *STRIPS), F32)
    buffers = Live(pieces - 1), batch, maps, pool, starts, tiles(2, count, count, TERMS, dtype=BF16)
    return launch(body, *buffers, name="prefill_chain", blocks=math.prod(grid))[0]
