"""Prefill in one kernel, with no temporaries. A block owns a head, or two bands of a wide one.

Its warpgroups each prepare one of the next chunks, and then each takes its band through them all.
"""

import math

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import ceil_div, launch, shared_bytes, unravel, warpgroup
from pallas_kernels.mosaic.layouts import MMA
from pallas_kernels.mosaic.tiles import await_fetches
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import Batch, Problem, Span
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.spec import Array, InPlace


def _plan(problem: Problem, workers: int) -> tuple[Pipeline, tuple[Stages, Ref]]:
    pipeline, (chunks, scratch) = Pipeline(problem, workers, workers), memory(problem, workers)
    return pipeline, (pipeline.scratch(chunks), scratch)


def fused(problem: Problem, batch: Batch, pool: InPlace, results: Results) -> tuple[Array, ...]:
    fits = shared_bytes(_plan(problem, 2)[1]) <= target.current().device.smem_bytes
    workers = 2 if fits and problem.bands % 2 == 0 else 1
    pipeline, smem = _plan(problem, workers)
    grid = problem.sequences, problem.heads.HV, ceil_div(problem.bands, workers)

    def body(
        block: jax.Array, batch: Batch, pool: Ref, results: Results, smem: Stages, scratch: Ref
    ) -> None:
        (index, head, part), worker = unravel(block, grid), warpgroup(workers)
        pipeline.start(smem)
        sequence, bands = batch.sequence(index, pool), [part * workers + w for w in range(workers)]
        writer = Writer(problem, results, pool, sequence, head, part * workers + worker)

        def span(i: jax.Array) -> Span:
            return Span(problem, batch.tokens, head, *sequence.chunk(i))

        def prefetch(i: jax.Array) -> None:
            @pl.when(i < sequence.chunks)
            def _exists() -> None:
                s = span(i)
                for window in s.q + s.k + [*map(s.v, bands)] + s.decays * problem.heads.kda:
                    window.prefetch()

        def fill(first: jax.Array) -> None:
            i = first + worker

            @pl.when((lax.rem(first, workers) == 0) & (i < sequence.chunks))
            def _own_chunk() -> None:
                pipeline.claim(smem, i)
                worker = warpgroup(workers)
                for w, band in enumerate(bands):
                    span(i).v(band).fetch(smem.v.at[worker, w])
                prepare(span(i), smem.chunks.at(worker), scratch.at[worker])
                await_fetches()
                copies.arrive(smem.filled.at[worker])
                prefetch(i + workers)

        @pl.when(sequence.live)
        def _live() -> None:
            prefetch(worker)
            windows = problem.band(pool.at[sequence.slot, head], writer.band)
            band = Band.of(batch.initial(sequence, windows, MMA))
            writer.finish(pipeline.walk(smem, worker, sequence.chunks, band, writer, fill))

        writer.zero_unused(batch.packing)

    buffers = batch, pool, results, *smem
    return launch(body, *buffers, name="prefill_fused", blocks=math.prod(grid), warpgroups=workers)
