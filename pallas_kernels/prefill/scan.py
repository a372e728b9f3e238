"""The sequential part of prefill, on stored chunks. A block owns one band of a head."""

import math
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.launch import launch, unravel
from pallas_kernels.mosaic.layouts import MMA
from pallas_kernels.mosaic.target import Live
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.feeder import Feeder, Run
from pallas_kernels.prefill.pipeline import Stages
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.prefill.stored import Stored
from pallas_kernels.spec import Array, InPlace


def scan(
    problem: Problem,
    batch: Batch,
    stored: Stored,
    pool: InPlace,
    results: Results,
    starts: Array | None = None,
    pieces: int = 1,
) -> tuple[Array, ...]:
    """With several `pieces`, each begins from its entry of `starts` instead of the pool."""
    feeder = Feeder(problem, workers=1, outputs=True)
    grid = problem.sequences, pieces, problem.heads.HV, problem.bands

    def body(block: jax.Array, batch: Batch, stored: Stored, smem: Stages, *refs: Any) -> None:
        pool, results, starts, pieces = refs
        pieces = 1 if starts is None else pieces
        index, piece, head, band = unravel(block, (grid[0], pieces, *grid[2:]))
        feeder.pipeline.start(smem)
        sequence = batch.sequence(index, pool)
        run = Run.of(sequence, head, piece, pieces)
        writer = Writer(problem, results, pool, sequence, head, band, run.begin)

        def work(worker: jax.Array) -> None:
            @pl.when(sequence.live)
            def _live() -> None:
                if starts is None:
                    windows = problem.band(pool.at[sequence.slot, head], band)
                    first = batch.initial(sequence, windows)
                else:
                    windows = problem.band(starts.at[index * pieces + piece, head], band)
                    first = [window.read(MMA) for window in windows]
                last = feeder.pipeline.walk(
                    smem, worker, run.count, Band.of(problem, first), writer
                )
                pl.when(piece == pieces - 1)(lambda: writer.finish(last))

            pl.when(piece == 0)(lambda: writer.zero_unused(batch.packing))

        feeder.run(batch, stored, smem, run, band, work)

    buffers = batch, stored, feeder.smem, pool, results, starts, Live(pieces)
    return launch(body, *buffers, name="prefill_scan", blocks=math.prod(grid), warpgroups=2)
