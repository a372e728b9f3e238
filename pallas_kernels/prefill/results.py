"""All that prefill writes: outputs, final states, saved states and the states between chunks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import Packing, share
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, scatter, sync
from pallas_kernels.mosaic.launch import Count, Output, launch
from pallas_kernels.mosaic.layouts import I32, MMA, THREADS, WARP, full, iota, load, per_thread
from pallas_kernels.mosaic.products.tensor_cores import narrow
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, TILE, put
from pallas_kernels.mosaic.warps import warp_cumsum, warp_max
from pallas_kernels.mosaic.windows import LINES, Window
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.problem import Problem, Sequence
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
    """Writes one band's results, for a run of a sequence's chunks from `begin` on.

    `before` and `after` get each chunk's place in the run, and a `tile` that they may use.
    """

    problem: Problem
    results: Results
    pool: Ref
    sequence: Sequence
    head: jax.Array
    band: jax.Array
    begin: jax.Array | int = 0

    def __post_init__(self) -> None:
        tracks = self.results.tracks  # Loaded once, or every chunk would wait for it.
        self._tracked_chunk = tracks.track_chunk_idx[self.sequence.row] if tracks else None

    def before(self, i: jax.Array, band: Band, tile: Ref) -> None:
        r, position = self.results, self.sequence.chunk(self.begin + i)[0] - self.sequence.start
        if self.sequence.cut is not None:
            pl.when(position == self.sequence.cut)(lambda: self._save(band))
        # The second part of a chunk that was cut is no chunk to the caller.
        chunk, whole = lax.div(position, CHUNK), position & (CHUNK - 1) == 0
        if tracks := r.tracks:
            pl.when(whole & (chunk == self._tracked_chunk))(
                lambda: self._store(band, tracks.track_state, self.sequence.row)
            )
        if r.states is None:
            return
        number = r.first_states[self.sequence.row] + chunk
        windows = self._state(r.states, jnp.minimum(number, r.state_count - 1))
        for window, value in zip(windows, band.values, strict=True):
            if self.sequence.cut is not None:
                window = window._replace(rows=whole * window.rows)
            sync()
            put(tile, narrow(value, self.problem.dtype))
            self._write_tile(window, tile)
        sync()

    def after(self, i: jax.Array, output: jax.Array, tile: Ref) -> None:
        put(tile, narrow(output, self.problem.dtype), transposed=True)
        self._write_tile(self._output(*self.sequence.chunk(self.begin + i)), tile)

    def finish(self, band: Band) -> None:
        cut, length = self.sequence.cut, self.sequence.length
        if self.problem.updates:
            self._store(band, self.pool, self.sequence.slot)
        if cut is not None:
            scale = jnp.where(cut == length, band.scale, jnp.nan)
            pl.when(cut >= length)(lambda: self._save(band._replace(scale=scale)))

    def zero_unused(self, packing: Packing) -> None:
        """Zeros for a padding sequence, and this sequence's share of those past the last one."""
        r, sequence = self.results, self.sequence

        def zero_outputs(start: Count, end: Count, part: Count = 0, parts: Count = 1) -> None:
            def zero(i: jax.Array) -> None:
                first = start + i * TILE
                window = self._output(first, jnp.minimum(end - first, TILE))
                window.write(full(SQUARE, 0, LINES.layout))

            share(0, lax.div(end - start + TILE - 1, TILE), jnp.asarray(part), parts, zero)

        def zero_state(number: jax.Array) -> None:
            for window in self._state(r.states, number):
                window.write(full(SQUARE, 0, LINES.layout))

        zero_outputs(sequence.start, jnp.where(sequence.live, sequence.start, sequence.end))
        for start, end in packing.uncovered():
            zero_outputs(start, end, sequence.row, packing.sequences)
        if r.states is not None:
            first, end = (r.first_states[sequence.row + i] for i in range(2))
            pl.loop(first, jnp.where(sequence.live, first, end))(zero_state)
            spare = r.first_states[packing.sequences], r.state_count
            share(*spare, sequence.row, packing.sequences, zero_state)

    def _save(self, band: Band) -> None:
        self._store(band, self.pool, self.sequence.save_slot)

    def _store(self, band: Band, states: Ref, index: jax.Array) -> None:
        for window, value in zip(self._state(states, index), band.values, strict=True):
            window.write(value, MMA)

    def _state(self, states: Ref, index: jax.Array) -> list[Window]:
        return self.problem.band(states.at[index, self.head], self.band)

    def _output(self, first: jax.Array, count: Count) -> Window:
        column = self.head * self.problem.heads.V + self.band * TILE
        return Window(self.results.out, first, column, count, self.problem.band_rows(self.band))

    @staticmethod
    def _write_tile(window: Window, tile: Ref) -> None:
        sync()
        bits = load(tile, LINES.layout, tile.dtype)
        window.write(lax.bitcast_convert_type(bits, window.matrix.dtype))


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
