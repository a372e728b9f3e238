"""Where a value head's chunk of tokens lies in global memory, and how it is fetched."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backward.memory import D_OUT_GAIN, SCANS, Memory
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.images import fetch_image
from pallas_kernels.mosaic.intrinsics import Index, prefetch, prefetch_at, scatter, sync
from pallas_kernels.mosaic.layouts import MMA, THREADS, WARP, WARPS, iota
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.registers import widen
from pallas_kernels.mosaic.squares import by_row, tokens
from pallas_kernels.mosaic.tiles import get
from pallas_kernels.prefill.problem import F16, STEP, Problem, Span
from pallas_kernels.spec import Kept


class Chunk(NamedTuple):
    #: The inputs, of which padding has none, the output's gradient, and the inputs' gradients.
    given: Span
    d_out: Ref
    found: Span
    audits: Ref
    #: Of each scan: what it kept, and the place of this chunk's state, or -1 if that is zero.
    kept: Sequence[Kept]
    places: Sequence[jax.Array]
    memory: Memory

    @property
    def problem(self) -> Problem:
        return self.given.problem

    @property
    def values(self) -> list[Ref]:
        """The matrices of R, D and dO."""
        return [*(x.writes for x in self.kept), self.d_out]

    def fetch_values(self) -> None:
        memory, span = self.memory, self.given

        @pl.loop(0, self.problem.bands)
        def _band(band: jax.Array) -> None:
            for matrix, smem in zip(self.values, (memory.r, memory.d, memory.d_out), strict=True):
                if smem is not None:
                    span.output(matrix, band, 1).fetch(smem.at[band], last_use=True)

    def given_d_out(self, band: Index) -> jax.Array:
        """Only until the `scaled_d_out` takes its place."""
        if self.memory.d_out is None:
            return self.given.output(self.d_out, band, 1).read(MMA)
        return get(self.memory.d_out.at[band], self.problem.dtype)

    def scaled_d_out(self, band: Index) -> jax.Array:
        gain = by_row(self.memory.get_numbers(D_OUT_GAIN))
        return narrow(widen(self.given_d_out(band), MMA.layout) * gain, F16)

    def get_d_out(self, band: Index) -> jax.Array:
        smem = self.memory.d_out
        return self.scaled_d_out(band) if smem is None else get(smem.at[band], F16)

    def state(self, scan: int) -> Ref:
        """Its tiles, by band and by key. Any state will do for one that is zero."""
        return self.kept[scan].chunk_states.at[jnp.maximum(self.places[scan], 0), self.given.head]

    def fetch_states(self, tile: Index, band: Index) -> None:
        """Once every warp is done with the last ones. Past the last tile or band, that is all."""
        sync()

        @pl.when(jnp.asarray(tile < self.problem.key_tiles) & (band < self.problem.bands))
        def _inside() -> None:
            for i, smem in enumerate(self.memory.work):
                fetch_image(self.state(i).at[band, tile], smem, self.places[i] >= 0)

    def prefetch_states(self, tile: Index) -> None:
        @pl.when(jnp.asarray(tile < self.problem.key_tiles))
        def _inside() -> None:
            bands = range(self.problem.bands)
            prefetch(*(self.state(i).at[band, tile] for band in bands for i in SCANS))

    def prefetch(self, vectors: jax.Array | bool) -> None:
        """What its first steps read. Of q and k only if the `vectors` are wanted."""
        span, V = self.given, self.problem.heads.V
        for x in self.values:
            span.output(x, 0, self.problem.bands).prefetch(V, THREADS)
        token = span.first + jnp.minimum((iota(WARP) & (WARPS - 1)) * STEP, span.length - 1)
        for x, place in zip(self.kept, self.places, strict=True):
            prefetch_at(x.write_scales, [token, span.head, 0], LANES)
            prefetch_at(x.chunk_scales, [jnp.maximum(place, 0), span.head, 0 * token], LANES)
        pl.when(vectors)(lambda: span.prefetch(THREADS))

    def write(self, matrix: Ref, values: jax.Array) -> None:
        span, token = self.found, tokens()
        scatter(matrix, [span.first + token, span.head], values, token < span.length, MMA.per_row)
