"""The sequential part of prefill: outputs and final states. A block owns a head, or half of one."""

import functools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import copies
from pallas_kernels.compat import store
from pallas_kernels.intrinsics import store_rows
from pallas_kernels.launch import SM_COUNT, Buffer, Results, launch, unravel
from pallas_kernels.layouts import MMA, Tile, full, load, swizzled
from pallas_kernels.model import is_live
from pallas_kernels.prefill.pipeline import ROWS, Pipeline, Run, initial_state
from pallas_kernels.prefill.problem import CHUNK, SIZE, Problem, state_rows
from pallas_kernels.sequences import rows_in_use, share, span, zero_uncovered

OUTPUT = Tile.by_rows(lanes=8, vector=8)


def scan(problem: Problem, x: Mapping[str, Buffer], pieces: int, chunk_states: bool) -> Results:
    """With several `pieces`, each starts from its entry of `x["starts"]` instead of the pool."""
    HV = problem.heads.HV
    # Half heads fill more SMs, and whole ones share their loads. The bits are the same.
    workers = 1 if 2 * problem.sequences * pieces * HV <= SM_COUNT else 2
    stages = 2 if chunk_states and workers == 2 else 3
    pipeline = Pipeline(problem, workers, stages, reads=True)
    grid = problem.sequences, pieces, HV, 2 // workers

    def body(r: SimpleNamespace, block: jax.Array) -> None:
        sequence, piece, head, half = unravel(block, grid)
        pipeline.start(r)
        run, slot = Run.of(problem, r, sequence, piece, pieces), r.slots[sequence]
        live = is_live(slot, r.pool)

        def work(worker: jax.Array) -> None:
            rows = pl.ds((half + worker) * ROWS, ROWS)
            first_state = _chunks_before(problem, r, sequence) if chunk_states else 0
            pl.when(piece == 0)(
                lambda: _zero_unused(problem, r, run, live, first_state, head, rows)
            )

            @pl.when(live)
            def _live() -> None:
                on_output = functools.partial(_write_output, r, run, worker, head, rows)
                callbacks: dict[str, Any] = {"on_output": on_output}
                if chunk_states:
                    write = functools.partial(_write_state, r, worker, head, rows)
                    callbacks["on_state"] = lambda chunk, state: write(first_state + chunk, state)
                if pieces == 1:
                    state = initial_state(r, sequence, head, rows)
                else:
                    state = load(r.starts.at[sequence, piece, head, rows], MMA.layout)
                state = pipeline.advance(r, run, worker, state, **callbacks)
                pl.when(piece == pieces - 1)(lambda: store(r.pool.at[slot, head, rows], state))
                copies.await_copies_out()

        pipeline.specialize(
            lambda: pl.when(live)(lambda: pipeline.feed(r, run, head, half * ROWS)), work
        )

    outputs = {"out": jax.ShapeDtypeStruct((problem.tokens, HV * SIZE), problem.dtype)}
    scratch = pipeline.scratch() | {"out_smem": swizzled((workers, CHUNK, ROWS), problem.dtype)}
    if chunk_states:
        shape = state_rows(problem.tokens, problem.sequences), HV, SIZE, SIZE
        outputs["states"] = jax.ShapeDtypeStruct(shape, problem.dtype)
        scratch["state_smem"] = swizzled((workers, ROWS, SIZE), problem.dtype)
    return launch(
        body,
        name="prefill_scan",
        blocks=math.prod(grid),
        reads={k: v for k, v in x.items() if k != "pool"},
        updates={"pool": x["pool"]},
        outputs=outputs,
        scratch=scratch,
        warpgroups=workers + 1,
    )


def _write_output(
    r: SimpleNamespace,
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
    copies.await_copies_out(pending=int(hasattr(r, "states")))
    store(smem.T, output)
    plgpu.commit_smem()
    pl.when(count == CHUNK)(lambda: copies.copy_out(smem, r.out, (first, column)))

    @pl.when(count < CHUNK)
    def _partial() -> None:
        store_rows(r.out, (first, column), load(smem, OUTPUT.layout, smem.dtype), count, OUTPUT)


def _write_state(
    r: SimpleNamespace,
    worker: jax.Array,
    head: jax.Array,
    rows: pl.Slice,
    index: jax.Array,
    state: jax.Array,
) -> None:
    copies.await_copies_out(pending=1)  # The last chunk's output may still be on its way.
    store(r.state_smem.at[worker], state)
    plgpu.commit_smem()
    corner = jnp.minimum(index, r.states.shape[0] - 1), head, rows.start, 0
    copies.copy_out(r.state_smem.at[worker], r.states, corner)


def _chunks_before(problem: Problem, r: SimpleNamespace, sequence: Any) -> jax.Array:
    def add(i: jax.Array, total: jax.Array) -> jax.Array:
        start, end = span(r.cu_seqlens, i, rows_in_use(r, problem.tokens))
        return jnp.minimum(total + lax.div(end - start + CHUNK - 1, CHUNK), r.states.shape[0])

    return lax.fori_loop(jnp.int32(0), jnp.asarray(sequence, jnp.int32), add, jnp.int32(0))


def _zero_unused(
    problem: Problem,
    r: SimpleNamespace,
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

    tokens, sequences = rows_in_use(r, problem.tokens), problem.sequences
    pl.loop(run.start, jnp.where(live, run.start, run.end))(zero_output)
    zero_uncovered(r.cu_seqlens, run.sequence, tokens, zero_output)
    if hasattr(r, "states"):
        own = jnp.where(live, first_state, _chunks_before(problem, r, run.sequence + 1))
        pl.loop(first_state, own)(zero_state)
        spare = _chunks_before(problem, r, sequences), state_rows(tokens, sequences)
        share(*spare, run.sequence, sequences, zero_state)
