"""What prefill writes beside its outputs: states of every kind, and zeros for what is unused."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Packing, share
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, scatter
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel
from pallas_kernels.mosaic.layouts import (
    I32,
    THREADS,
    WARP,
    full,
    iota,
    per_thread,
)
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.warps import warp_cumsum, warp_max
from pallas_kernels.mosaic.windows import LINES, Window, part
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.problem import STEP, Problem
from pallas_kernels.spec import CHUNK, Array, Tracks, state_rows


class Results(NamedTuple):
    out: Ref
    #: With `chunk_states`: those, how many there are, and each sequence's first.
    states: Ref = None
    state_count: Any = None
    first_states: Ref = None
    tracks: Tracks | None = None

    @classmethod
    def of(
        cls, problem: Problem, packing: Packing, chunk_states: bool, tracks: Tracks | None
    ) -> "Results":
        heads, count = problem.heads, state_rows(problem.tokens, problem.sequences)
        out = Output((problem.tokens, heads.HV * heads.V), problem.dtype)
        if not chunk_states:
            return cls(out, tracks=tracks)
        states = Output((count, heads.HV, heads.V, heads.K), problem.dtype)
        return cls(
            out, states, Live(count), _count_states(packing, problem.sequences, count), tracks
        )


@dataclasses.dataclass
class Writer:
    """Writes the states of one band of a job. Chunk states leave through the `tile`."""

    problem: Problem
    results: Results
    pool: Ref
    job: Job
    band: jax.Array
    tile: Ref

    def __post_init__(self) -> None:
        r, row = self.results, self.job.sequence.row  # Loaded once, or every step would wait.
        self._tracked_chunk = r.tracks.track_chunk_idx[row] if r.tracks else None
        self._first_state: Any = None if r.states is None else r.first_states[row]

    def before(self, step: jax.Array, band: Band) -> jax.Array:
        """Writes what is due before a `step`. Returns the next at which something may be."""
        sequence, upcoming = self.job.sequence, self.job.stop
        position, cut = sequence.position(step), sequence.cut
        if cut is not None:
            pl.when(position == cut)(lambda: self._save(band))
            upcoming = jnp.where(position < cut, lax.div(cut + STEP - 1, STEP), upcoming)
        if self.results.tracks or self.results.states is not None:
            into_chunk = position & (CHUNK - 1)
            pl.when(into_chunk == 0)(lambda: self._before_chunk(lax.div(position, CHUNK), band))
            upcoming = jnp.minimum(upcoming, step + lax.div(CHUNK - into_chunk + STEP - 1, STEP))
        return upcoming

    #: It has nothing to do within the steps' own loop.
    between = None

    def finish(self, band: Band) -> None:
        cut, length = self.job.sequence.cut, self.job.sequence.length
        if self.problem.updates:
            self._store(band, self.pool, self.job.sequence.slot)
        if cut is not None:
            scale = jnp.where(cut == length, band.scale, jnp.nan)
            pl.when(cut >= length)(lambda: self._save(band._replace(scale=scale)))

    def zero_padding(self) -> None:
        """For a sequence that is not live."""
        r, sequence = self.results, self.job.sequence
        zeros = Zeros(self.problem, r, self.job.head, self.band)
        zeros.outputs(sequence.start, sequence.end)
        if r.states is not None:
            zeros.states(self._first_state, r.first_states[sequence.row + 1])

    def _before_chunk(self, chunk: jax.Array, band: Band) -> None:
        r, row = self.results, self.job.sequence.row
        if tracks := r.tracks:
            is_tracked = chunk == self._tracked_chunk
            pl.when(is_tracked)(lambda: self._store(band, tracks.track_state, row))
        if r.states is not None:
            number = jnp.minimum(self._first_state + chunk, r.state_count - 1)
            for window, value in zip(self._state(r.states, number), band.values, strict=True):
                window.write_through(self.tile, value)

    def _save(self, band: Band) -> None:
        self._store(band, self.pool, self.job.sequence.save_slot)

    def _store(self, band: Band, states: Ref, index: jax.Array) -> None:
        self.problem.store(states.at[index, self.job.head], self.band, band.values)

    def _state(self, states: Ref, index: jax.Array) -> list[Window]:
        return self.problem.band(states.at[index, self.job.head], self.band)


class Zeros(NamedTuple):
    """Fills one band of one head with zeros: of some tokens or states, one part in `parts`."""

    problem: Problem
    results: Results
    head: jax.Array
    band: jax.Array
    part: Any = 0
    parts: Any = 1

    def outputs(self, start: Count, end: Count) -> None:
        V, row = self.problem.heads.V, self.band * TILE

        def zero(i: jax.Array) -> None:
            first = start + i * TILE
            sizes = part(end, first), part(V, row)
            window = Window(self.results.out, first, self.head * V + row, *sizes)
            window.write(full(SQUARE, 0, LINES.layout))

        share(0, lax.div(end - start + TILE - 1, TILE), jnp.asarray(self.part), self.parts, zero)

    def states(self, start: Count, end: Count) -> None:
        def zero(number: jax.Array) -> None:
            for window in self.problem.band(self.results.states.at[number, self.head], self.band):
                window.write(full(SQUARE, 0, LINES.layout))

        share(start, end, jnp.asarray(self.part), self.parts, zero)


def zero_unused(problem: Problem, results: Results, packing: Packing, own: Any, count: Any) -> None:
    """Zeros for the tokens and chunk states of no sequence. This is one of `count` warpgroups."""
    bands, ranges = problem.heads.HV * problem.bands, packing.uncovered()
    parts = lax.div(count + bands - 1, bands)

    def visit(i: jax.Array) -> None:
        part, head, band = unravel(i, (0, problem.heads.HV, problem.bands))
        zeros = Zeros(problem, results, head, band, part, parts)
        for start, end in ranges:
            zeros.outputs(start, end)
        if results.states is not None:
            zeros.states(results.first_states[packing.sequences], results.state_count)

    share(0, parts * bands, own, count, visit)


def _count_states(packing: Packing, sequences: int, most: int) -> Array:
    """How many chunk states come before each sequence, and how many there are in all."""

    def body(_: jax.Array, packing: Packing, most: Count, firsts: Ref) -> None:
        thread, layout = iota(THREADS), per_thread()
        await_inputs()

        def add(i: jax.Array, before: jax.Array) -> jax.Array:
            index, lengths = packing.lengths(i)
            chunks = (lengths + CHUNK - 1) >> 6
            after = before + warp_cumsum(chunks)
            mine = (thread < WARP) & (index <= packing.sequences)
            scatter(firsts, [index], jnp.minimum(after - chunks, most), mine, layout)
            return jnp.minimum(warp_max(after), most)

        lax.fori_loop(0, packing.sequences // WARP + 1, add, thread * 0)

    firsts = Output((sequences + 1,), I32)
    return launch(body, packing, Live(most), firsts, name="prefill_count", blocks=1)[0]
