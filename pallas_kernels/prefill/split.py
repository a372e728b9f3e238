"""Finds the state at the start of each piece of a sequence, so that the pieces can run at once.

A run of chunks is an affine map S -> S M + B. B is what the run makes of a zero state, and M what
it makes of the identity with all values zero, so both come from the ordinary scan, for all pieces
in parallel. Chaining the maps is then exact: nothing relies on old tokens having decayed.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.launch import Count, launch, unravel, warpgroup
from pallas_kernels.mosaic.layouts import MMA, floats
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, TILE, tiles
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.chain import Maps, read_band
from pallas_kernels.prefill.feeder import Run, feed
from pallas_kernels.prefill.jobs import slots
from pallas_kernels.prefill.pipeline import Pipeline, Stages, limit_registers
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.prefill.workspace import Workspace, engine_copies
from pallas_kernels.spec import CHUNK, Array, Device, InPlace

#: M must fit shared memory twice.
WIDEST_KEYS = 128


def useful_pieces(problem: Problem, device: Device) -> int:
    """As many as there are SMs for, up to one for each chunk of a piece: a link costs as much."""
    bands, chunks = problem.sequences * problem.heads.HV * problem.bands, problem.tokens // CHUNK
    return min(device.sms // bands, math.isqrt(chunks // problem.sequences))


def summarize(
    problem: Problem, batch: Batch, workspace: Workspace, pool: Array, pieces: int
) -> Maps:
    """M's bands follow B's. They lie past the values' last column, so their values are zero."""
    bands, HV = problem.bands + problem.key_tiles, problem.heads.HV
    workers = 1 if bands % 2 else 2
    pipeline, smem = _plan(problem, workers, outputs=False)

    def body(
        block: jax.Array,
        batch: Batch,
        workspace: Workspace,
        smem: Stages,
        maps: Maps,
        pieces: Count,
    ) -> None:
        index, piece, head, part = unravel(block, (0, pieces - 1, HV, bands // workers))
        pipeline.start(smem)
        run = Run.of(batch.sequence(index, pool), head, piece, pieces)

        def work() -> None:
            worker = warpgroup(workers + 1)
            band, (row, column) = part * workers + worker, MMA.indices(SQUARE)
            row += (band - problem.bands) * TILE
            eye = [jnp.where(row == column + i * TILE, 1.0, 0.0) for i in range(problem.key_tiles)]
            spans = run.spans(problem, batch)
            last = pipeline.walk(smem, worker, run.length, spans, band, Band.of(problem, eye))
            maps.write(index * (pieces - 1) + piece, head, band, last.values)

        _specialize(pipeline, batch, workspace, smem, run, part * workers, work)

    buffers = batch, workspace, smem, Maps.of(problem, pieces), Live(pieces)
    blocks = problem.sequences * (pieces - 1) * HV * bands // workers
    made = launch(body, *buffers, name="prefill_summarize", blocks=blocks, warpgroups=workers + 1)
    return Maps(*made)


def resume(
    problem: Problem,
    batch: Batch,
    workspace: Workspace,
    pool: InPlace,
    results: Results,
    starts: Array,
    pieces: int,
) -> tuple[Array, ...]:
    """Takes each band of each piece from its entry of `starts` through its chunks."""
    pipeline, smem = _plan(problem, workers=1, outputs=True)
    grid = problem.sequences, pieces, problem.heads.HV, problem.bands

    def body(
        block: jax.Array, batch: Batch, workspace: Workspace, smem: Stages, *refs: Any
    ) -> None:
        pool, results, starts, pieces = refs
        index, piece, head, band = unravel(block, (0, pieces, *grid[2:]))
        pipeline.start(smem)
        run = Run.of(batch.sequence(index, pool), head, piece, pieces)
        writer = Writer(problem, results, pool, run.sequence, head, band, run.begin)

        def work() -> None:
            first = Band.of(problem, read_band(starts.at[index * pieces + piece, head, band]))
            last = pipeline.walk(
                smem, 0, run.length, run.spans(problem, batch), band, first, writer
            )
            pl.when(piece == pieces - 1)(lambda: writer.finish(last))

        def zero() -> None:
            pl.when(piece == pieces - 1)(lambda: writer.zero_unused(batch.packing))

        _specialize(pipeline, batch, workspace, smem, run, band, work, zero)

    buffers = batch, workspace, smem, pool, results, starts, Live(pieces)
    return launch(body, *buffers, name="prefill_resume", blocks=math.prod(grid), warpgroups=2)


def _plan(problem: Problem, workers: int, outputs: bool) -> tuple[Pipeline, Stages]:
    """Without `outputs`, a stage has no q."""
    stages, count = slots(problem), problem.key_tiles
    keys, mixers = (
        tiles(stages, count, dtype=problem.key_dtype),
        tiles(stages, problem.mixers, dtype=F16),
    )
    chunks = Chunk(keys if outputs else None, keys, mixers, floats(stages, problem.scales, CHUNK))
    pipeline = Pipeline(problem, workers, stages, engine_copies(problem, outputs))
    return pipeline, pipeline.scratch(chunks)


def _specialize(
    pipeline: Pipeline,
    batch: Batch,
    workspace: Workspace,
    smem: Stages,
    run: Run,
    first_band: jax.Array,
    work: Callable[[], None],
    afterwards: Callable[[], None] = lambda: None,
) -> None:
    """The last warpgroup feeds a live run, and the others `work` on it."""
    warpgroups = pipeline.workers + 1

    def feeder() -> None:
        limit_registers(warpgroups, 56, "decrease")
        pl.when(run.sequence.live)(lambda: feed(pipeline, batch, workspace, smem, run, first_band))

    def worker() -> None:
        limit_registers(warpgroups, 224, "increase")
        pl.when(run.sequence.live)(work)
        afterwards()

    lax.cond(warpgroup(warpgroups) == pipeline.workers, feeder, worker)
