"""Prefill in one kernel, with no temporaries. A block owns a head, or two bands of a wide one.

Its warpgroups each prepare one of the next chunks, and then each takes its band through them all.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import ceil_div, launch, shared_bytes, unravel, warpgroup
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
            pl.when(i < sequence.chunks)(lambda: span(i).prefetch(bands))

        def prefetch_successor() -> None:
            """For the block that is likely to follow this one on its SM."""
            later, head, part = unravel(block + target.current().device.sms, grid)
            other = batch.sequence(jnp.minimum(later, batch.packing.sequences - 1), pool)

            @pl.when(other.live & (worker < other.chunks))
            def _exists() -> None:
                span = Span(problem, batch.tokens, head, *other.chunk(worker))
                span.prefetch(part * workers + w for w in range(workers))
                for window in problem.band(pool.at[other.slot, head], part * workers + worker):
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
                copies.arrive(smem.filled.at[worker])
                prefetch(i + workers)

            pl.when(first == sequence.chunks - 1)(prefetch_successor)

        @pl.when(sequence.live)
        def _live() -> None:
            prefetch(worker)
            windows = problem.band(pool.at[sequence.slot, head], writer.band)
            band = Band.of(problem, batch.initial(sequence, windows))
            writer.finish(pipeline.walk(smem, worker, sequence.chunks, band, writer, fill))

        writer.zero_unused(batch.packing)

    buffers = batch, pool, results, *smem
    return launch(body, *buffers, name="prefill_fused", blocks=math.prod(grid), warpgroups=workers)
