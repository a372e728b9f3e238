"""Takes the states through their documents, or their gradients back, and fills a `Kept`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.images import await_sent, send_images
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import F32, WARPS
from pallas_kernels.mosaic.products.tensor_cores import fitting, narrow
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, peak
from pallas_kernels.mosaic.warps import fill, own_of_four
from pallas_kernels.prefill.advance import USUAL, Band
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.problem import F16, FRESH, STEP, Batch, Problem
from pallas_kernels.prefill.results import Results, Zeros
from pallas_kernels.prefill.whole import whole
from pallas_kernels.spec import CHUNK, Array, Kept, kept_rows, kept_types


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
    kept: Kept | None
    #: What the writer reads.
    dropped: Ref
    places: Places


def scan(problem: Problem, batch: Batch, first_states: Array, places: Places) -> tuple[Array, ...]:
    """Returns the output unless it retreats, the rows' last states, and what it `keeps`."""
    out = Output((problem.tokens, problem.heads.HV * problem.heads.V), problem.dtype)
    types = kept_types(problem.tokens, *first_states.shape)
    shapes = zip(_tiled(problem, [x for x, _ in types]), types, strict=True)
    kept = Kept(*(Output(shape, dtype) for shape, (_, dtype) in shapes)) if problem.keeps else None
    last_states = Output(first_states.shape, F32)
    results = Scanned(None if problem.retreats else out, last_states, kept, batch.dropped, places)
    return whole(problem, batch, first_states, results, writer=_Writer)


def as_scanned(problem: Problem, kept: Kept) -> Kept:
    """In the shapes that the kernels index."""
    shapes = _tiled(problem, [x.shape for x in kept])
    return Kept(*(x.reshape(*shape) for x, shape in zip(kept, shapes, strict=True)))


def _tiled(problem: Problem, shapes: Sequence[Any]) -> list[Any]:
    states, scales, (tokens, HV, V), write_scales = shapes
    tiles = problem.bands, problem.key_tiles, *SQUARE
    return [(*states[:2], *tiles), scales, (tokens, HV * V), write_scales]


@dataclasses.dataclass
class _Writer:
    """As `results.Writer`. It keeps the states `between` steps, without leaving their loop."""

    problem: Problem
    results: Scanned
    first_states: Ref
    job: Job
    band: jax.Array
    tiles: Ref

    def before(self, step: jax.Array, band: Band) -> jax.Array:
        sequence = self.job.sequence
        place = self.results.places.before(sequence.slot, sequence.start, jnp.bool_(True))
        self._keep((step == 0) & (sequence.origin != FRESH), place, band, is_sized=False)
        return self.job.stop

    def between(self, step: jax.Array, band: Band, is_sized: bool) -> None:
        sequence, each = self.job.sequence, CHUNK // STEP
        boundary = self.job.stop - step if self.problem.retreats else step
        first = self.results.places.before(sequence.slot, sequence.start, jnp.bool_(False))
        is_due = (boundary & (each - 1) == 0) & (step < self.job.stop)
        self._keep(is_due, first + (boundary >> (each.bit_length() - 1)), band, is_sized)

    def finish(self, band: Band) -> None:
        @pl.when(self.results.dropped[self.job.sequence.row] == 0)
        def _last() -> None:
            state = self.results.last_states.at[self.job.sequence.slot, self.job.head]
            self.problem.store(state, self.band, band.values)

        await_sent()

    def zero_padding(self) -> None:
        if self.results.out is not None:
            zeros = Zeros(self.problem, Results(self.results.out), self.job.head, self.band)
            zeros.outputs(self.job.sequence.start, self.job.sequence.end)

    def _keep(self, is_due: jax.Array, place: jax.Array, band: Band, is_sized: bool) -> None:
        """The numbers of a band that `is_sized` suit float16 as they are."""

        def store(kept: Kept) -> None:
            scale, inverse = (1.0, 1.0) if is_sized else fitting(peak(*band.tiles), USUAL)
            values = [narrow(x * inverse, F16) for x in band.tiles]
            send_images(values, self.tiles, kept.chunk_states.at[place, self.job.head, self.band])
            scales = kept.chunk_scales.at[place, self.job.head, pl.ds(self.band * WARPS, WARPS)]
            fill(scales.at[own_of_four()], band.scale * scale)

        if self.results.kept:
            pl.when(is_due)(functools.partial(store, self.results.kept))
