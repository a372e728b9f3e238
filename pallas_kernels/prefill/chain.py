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
from pallas_kernels.mosaic.intrinsics import await_inputs, scatter
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, SINGLES, swizzled
from pallas_kernels.mosaic.parking import PARKED, park, parked_at, unpark
from pallas_kernels.mosaic.products.tensor_cores import split
from pallas_kernels.mosaic.products.tile_products import begin_across, compute_here, finish
from pallas_kernels.mosaic.registers import relabel
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.windows import Window, await_fetches
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.summary import Summary
from pallas_kernels.spec import Array

#: The bfloat16 terms of each factor in S M.
TERMS = 2
Tiles = list[jax.Array]


def read_band(ref: Ref) -> Tiles:
    return [unpark(ref.at[i]) for i in range(ref.shape[0])]


class Maps(NamedTuple):
    """S -> S M + B for each [link, head], where a link is any piece but a sequence's last."""

    #: B, as [band, tile].
    offsets: Ref
    #: M^T, as [band, tile, term].
    linear: Ref

    @classmethod
    def of(cls, problem: Problem, pieces: int) -> "Maps":
        grid, count = (problem.sequences * (pieces - 1), problem.heads.HV), problem.key_tiles
        offsets = Output((*grid, problem.bands, count, *PARKED), F32)
        return cls(offsets, Output((*grid, count, count, TERMS, *SQUARE), BF16))

    def write(
        self, link: jax.Array, head: jax.Array, keys: jax.Array, first: jax.Array, summary: Summary
    ) -> None:
        """Of one tile of the `keys`, and of the bands from `first` on."""
        bands = self.offsets.shape[2]
        columns, rows = SINGLES.indices(SQUARE)
        for i, value in enumerate(summary.offsets):
            tile = self.offsets.at[link, head, jnp.minimum(first + i, bands - 1), keys]
            own = (rows >= 0) & (first + i < bands)
            value = relabel(value, MMA.layout, SINGLES.layout)
            scatter(tile, parked_at(rows, columns), value, own, SINGLES.layout)

        @pl.when(first == 0)
        def _linear() -> None:
            for i, value in enumerate(summary.linear):
                for j, term in enumerate(split(value, TERMS)):
                    store(self.linear.at[link, head, keys, i, j], term)


def chain(problem: Problem, batch: Batch, pool: Array, maps: Maps, pieces: int) -> Array:
    """`starts[piece, head, band]`: the state before each piece, for each sequence in turn."""
    grid, count = (problem.sequences, problem.heads.HV, problem.bands), problem.key_tiles

    def body(block: jax.Array, links: Count, batch: Batch, maps: Maps, *refs: Ref) -> None:
        pool, starts, smem = refs
        index, head, band = unravel(block, grid)
        await_inputs()
        sequence = batch.sequence(index, pool)

        def record(piece: Count, state: Tiles) -> None:
            for i, tile in enumerate(state):
                park(starts.at[index * (links + 1) + piece, head, band, i], tile)

        def own(ref: Ref, piece: Count) -> Ref:
            return ref.at[index * links + jnp.minimum(piece, links - 1), head]

        def fetch(piece: Count) -> None:
            for i, j, term in itertools.product(range(count), range(count), range(TERMS)):
                tile = smem.at[piece & 1, term, j, pl.ds(i * TILE, TILE)]
                Window(own(maps.linear, piece).at[i, j, term], 0, 0).fetch(tile)

        def link(piece: jax.Array, state: Tiles) -> Tiles:
            head, tail = zip(*compute_here([split(x, TERMS) for x in state]), strict=True)
            await_fetches()  # After it, every warp has also finished with the other buffer.
            large, small = (smem.at[piece & 1, term] for term in range(TERMS))
            # The tensor cores queue only so many instructions, so the copies go between those.
            mapped = begin_across(head, small)
            compute_here(())
            record(piece, state)
            offsets = read_band(own(maps.offsets, piece).at[band])
            compute_here(())
            mapped = begin_across(tail, large, mapped)
            compute_here(())
            fetch(piece + 1)
            compute_here(())
            mapped = begin_across(head, large, mapped)
            return [x + y for x, y in zip(finish(mapped), offsets, strict=True)]

        @pl.when(sequence.live)
        def _live() -> None:
            fetch(0)
            first = sequence.initial(problem.band(pool.at[sequence.slot, head], band))
            # An empty piece has the identity for its map, but a product would round the state.
            steps = sequence.steps
            each = jnp.maximum(lax.div(steps + links, links + 1), 1)
            used = jnp.minimum(lax.div(steps + each - 1, each), links)
            last = lax.fori_loop(0, used, link, first)
            pl.loop(used, links + 1)(lambda piece: record(piece, last))
            await_fetches()

    starts = Output((problem.sequences * pieces, *grid[1:], count, *PARKED), F32)
    smem = swizzled((2, TERMS, count, problem.key_width, TILE), BF16)
    buffers = Live(pieces - 1), batch, maps, pool, starts, smem
    return launch(body, *buffers, name="prefill_chain", blocks=math.prod(grid))[0]
