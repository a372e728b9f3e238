"""The sequential part of prefill: outputs and final states. A block owns a head, or half of one."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Packing, share
from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import store_rows
from pallas_kernels.mosaic.launch import Count, Output, launch, unravel
from pallas_kernels.mosaic.layouts import MMA, Tile, full, load, swizzled
from pallas_kernels.mosaic.target import Live, fixed
from pallas_kernels.prefill.pipeline import ROWS, Pipeline, Run, Stages, initial_state
from pallas_kernels.prefill.problem import SIZE, Batch, Prepared, Problem
from pallas_kernels.spec import CHUNK, Array, InPlace, is_live, state_rows

OUTPUT = Tile.by_rows(lanes=8, vector=8)


class Results(NamedTuple):
    """The outputs, and the shared memory that they leave through. Chunk states are optional."""

    out: Ref
    out_smem: Ref
    states: Ref = None
    state_smem: Ref = None
    state_count: Any = None


def scan(
    problem: Problem,
    batch: Batch,
    ready: Prepared,
    pool: InPlace,
    fresh: Array | None,
    starts: Array | None,
    pieces: int,
    chunk_states: bool,
) -> tuple[Array, ...]:
    """With several `pieces`, each begins from its entry of `starts` instead of the pool."""
    HV, sms = problem.heads.HV, target.current().device.sms
    # Half heads fill more SMs, and whole ones share their loads. The bits are the same.
    workers = fixed(1 if 2 * problem.sequences * pieces * HV <= sms else 2)
    stages = 2 if chunk_states and workers == 2 else 3
    pipeline = Pipeline(problem, workers, stages, reads=True)
    grid = problem.sequences, pieces, HV, 2 // workers

    def body(
        block: jax.Array, batch: Batch, ready: Prepared, smem: Stages, r: Results, *refs: Any
    ) -> None:
        pool, fresh, starts, pieces = refs
        pieces = 1 if starts is None else pieces
        sequence, piece, head, half = unravel(block, (grid[0], pieces, *grid[2:]))
        pipeline.start(smem)
        run, slot = Run.of(batch.packing, sequence, piece, pieces), batch.slots[sequence]
        live = is_live(slot, pool)

        def work(worker: jax.Array) -> None:
            rows = pl.ds((half + worker) * ROWS, ROWS)
            first_state = _chunks_before(batch.packing, r, sequence) if chunk_states else 0
            pl.when(piece == 0)(
                lambda: _zero_unused(batch.packing, r, run, live, first_state, head, rows)
            )

            @pl.when(live)
            def _live() -> None:
                on_output = functools.partial(_write_output, r, run, worker, head, rows)
                callbacks: dict[str, Any] = {"on_output": on_output}
                if chunk_states:
                    write = functools.partial(_write_state, r, worker, head, rows)
                    callbacks["on_state"] = lambda chunk, state: write(first_state + chunk, state)
                if starts is None:
                    state = initial_state(pool.at[slot, head, rows], fresh, sequence)
                else:
                    state = load(starts.at[sequence * pieces + piece, head, rows], MMA.layout)
                state = pipeline.advance(smem, run, worker, state, **callbacks)
                pl.when(piece == pieces - 1)(lambda: store(pool.at[slot, head, rows], state))
                copies.await_copies_out()

        feed = functools.partial(pipeline.feed, batch, ready, smem, run, head)
        pipeline.specialize(lambda: pl.when(live)(lambda: feed(half * ROWS)), work)

    dtype, count = problem.dtype, state_rows(problem.tokens, problem.sequences)
    r = Results(Output((problem.tokens, HV * SIZE), dtype), swizzled((workers, CHUNK, ROWS), dtype))
    if chunk_states:
        states = Output((count, HV, SIZE, SIZE), dtype), swizzled((workers, ROWS, SIZE), dtype)
        r = Results(r.out, r.out_smem, *states, Live(count))
    buffers = batch, ready, pipeline.scratch(), r, pool, fresh, starts, Live(pieces)
    blocks = math.prod(grid)
    return launch(body, *buffers, name="prefill_scan", blocks=blocks, warpgroups=workers + 1)


def _write_output(
    r: Results,
    run: Run,
    worker: jax.Array,
    head: jax.Array,
    rows: pl.Slice,
    chunk: jax.Array,
    output: jax.Array,
) -> None:
    smem, (first, count) = r.out_smem.at[worker], run.tokens(chunk)
    column = head * SIZE + rows.start
    # The copy before this one in the queue is a chunk state, if there are any.
    copies.await_copies_out(pending=int(r.states is not None))
    store(smem.T, output)
    plgpu.commit_smem()
    pl.when(count == CHUNK)(lambda: copies.copy_out(smem, r.out, (first, column)))

    @pl.when(count < CHUNK)
    def _partial() -> None:
        store_rows(r.out, (first, column), load(smem, OUTPUT.layout, smem.dtype), count, OUTPUT)


def _write_state(
    r: Results, worker: jax.Array, head: jax.Array, rows: pl.Slice, index: Count, state: jax.Array
) -> None:
    copies.await_copies_out(pending=1)  # The last chunk's output may still be on its way.
    store(r.state_smem.at[worker], state)
    plgpu.commit_smem()
    corner = jnp.minimum(index, r.state_count - 1), head, rows.start, 0
    copies.copy_out(r.state_smem.at[worker], r.states, corner)


def _chunks_before(packing: Packing, r: Results, sequence: Count) -> jax.Array:
    def add(i: jax.Array, total: jax.Array) -> jax.Array:
        start, end = packing.span(i)
        return jnp.minimum(total + lax.div(end - start + CHUNK - 1, CHUNK), r.state_count)

    return lax.fori_loop(jnp.int32(0), jnp.asarray(sequence, jnp.int32), add, jnp.int32(0))


def _zero_unused(
    packing: Packing,
    r: Results,
    run: Run,
    live: jax.Array,
    first_state: Any,
    head: jax.Array,
    rows: pl.Slice,
) -> None:
    """Zeros for a padding sequence, and this sequence's share of those past the last one."""

    def zero_output(token: jax.Array) -> None:
        store(r.out.at[token, pl.ds(head * SIZE + rows.start, ROWS)], full((ROWS,), 0))

    def zero_state(index: jax.Array) -> None:
        store(r.states.at[index, head, rows], full((ROWS, SIZE), 0, OUTPUT.layout))

    pl.loop(run.start, jnp.where(live, run.start, run.end))(zero_output)
    packing.zero_uncovered(run.sequence, zero_output)
    if r.states is not None:
        own = jnp.where(live, first_state, _chunks_before(packing, r, run.sequence + 1))
        pl.loop(first_state, own)(zero_state)
        spare = _chunks_before(packing, r, packing.sequences), r.state_count
        share(*spare, run.sequence, packing.sequences, zero_state)
