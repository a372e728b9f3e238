"""Takes the states through their documents, or their gradients back, and keeps one for a chunk."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import scatter
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import F32, FOURS, MMA, full, iota
from pallas_kernels.mosaic.products.tensor_cores import fitting
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import TILE, peak, trade_pairs
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.problem import F16, FRESH, STEP, Batch, Problem
from pallas_kernels.prefill.results import Results, Zeros
from pallas_kernels.prefill.whole import whole
from pallas_kernels.spec import CHUNK, Array, kept_rows

#: The peak of a kept state's numbers is below twice this. Float16 holds the products of two.
LEVEL = 16.0


class Places(NamedTuple):
    """Where a state lies in `Kept`.

    Rows of one length each have a stretch of their own, because `vmap` or a mesh may divide them
    differently in the two passes. Others share one, and both strides are then zero.
    """

    row_tokens: Any
    row_states: Any
    #: The place of the first row's end.
    end: Any

    @classmethod
    def of(cls, tokens: int, rows: int, cu_seqlens: Array | None) -> "Places":
        if cu_seqlens is not None:
            return cls(Live(0), Live(0), Live(-(-tokens // CHUNK)))
        each = kept_rows(tokens, rows) // rows
        return cls(Live(tokens // rows), Live(each), Live(each - 1))

    def before(self, row: jax.Array, token: jax.Array, is_end: jax.Array) -> jax.Array:
        """Of the state before a `token`, which may be where the scan of a `row` begins.

        A document's other chunks start at least 64 tokens from any others, so they share no place.
        """
        inner = row * self.row_states + lax.div(token - row * self.row_tokens, CHUNK)
        return jnp.where(is_end, self.end + row * jnp.maximum(self.row_states, 1), inner)


class Scanned(NamedTuple):
    out: Ref
    last_states: Ref
    #: As in `Kept`.
    states: Ref
    scales: Ref
    #: What the writer reads.
    dropped: Ref
    places: Places


def scan(
    problem: Problem, batch: Batch, first_states: Array, places: Places, keeps: bool
) -> tuple[Array, ...]:
    """Returns the output unless it retreats, the rows' last states, and what it `keeps`."""
    rows, HV, V, K = first_states.shape
    out = None if problem.retreats else Output((problem.tokens, HV * V), problem.dtype)
    shape = kept_rows(problem.tokens, rows), HV, V, K
    kept = (Output(shape, F16), Output(shape[:3], F32)) if keeps else (None, None)
    last_states = Output(first_states.shape, F32)
    results = Scanned(out, last_states, kept[0], kept[1], batch.dropped, places)
    return whole(problem, batch, first_states, results, writer=_Writer)


@dataclasses.dataclass
class _Writer:
    """As `results.Writer`."""

    problem: Problem
    results: Scanned
    first_states: Ref
    job: Job
    band: jax.Array
    tile: Ref

    def before(self, step: jax.Array, band: Band) -> jax.Array:
        if self.results.states is None:
            return self.job.stop
        sequence, each = self.job.sequence, CHUNK // STEP
        boundary = sequence.steps - step if self.problem.retreats else step
        token = sequence.start + boundary * STEP
        place = self.results.places.before(sequence.slot, token, step == 0)
        is_due = jnp.where(step == 0, sequence.origin != FRESH, boundary & (each - 1) == 0)
        pl.when(is_due)(lambda: self._keep(place, band))
        return step + 1 + ((boundary - 1 if self.problem.retreats else ~boundary) & (each - 1))

    def finish(self, band: Band) -> None:
        @pl.when(self.results.dropped[self.job.sequence.row] == 0)
        def _last() -> None:
            state = self.results.last_states.at[self.job.sequence.slot, self.job.head]
            for window, x in zip(self.problem.band(state, self.band), band.values, strict=True):
                window.write(trade_pairs(x, MMA, FOURS), FOURS)

    def zero_padding(self) -> None:
        if self.results.out is not None:
            zeros = Zeros(self.problem, Results(self.results.out), self.job.head, self.band)
            zeros.outputs(self.job.sequence.start, self.job.sequence.end)

    def _keep(self, place: jax.Array, band: Band) -> None:
        scale, inverse = fitting(peak(*band.tiles), LEVEL)
        windows = self.problem.band(self.results.states.at[place, self.job.head], self.band)
        for window, x in zip(windows, band.tiles, strict=True):
            window.write_through(self.tile, x * inverse)
        scales = self.results.scales.at[place, self.job.head]
        row, values = iota(TILE, MMA.per_row), full((TILE,), scale * band.scale, MMA.per_row)
        for half in (0, TILE // 2):  # The interpreter's `scatter` rewrites all that it is given.
            own = scales.at[pl.ds(first := self.band * TILE + half, TILE // 2)]
            write = functools.partial(
                scatter, own, [row - half], values, row & 32 == half, MMA.per_row
            )
            pl.when(first < self.problem.heads.V)(write)
