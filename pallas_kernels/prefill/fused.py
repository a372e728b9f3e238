"""Prefill for many sequences, with no temporaries. A block owns a head, or some bands of one.

Its warpgroups each prepare one of the next chunks, and then each takes its band through them all.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import launch, shared_bytes, unravel, warpgroup
from pallas_kernels.mosaic.target import Live
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import Batch, Problem, Span
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.spec import CHUNK, Array, InPlace

#: A sequence is long if it has more than this share of the tokens that an SM gets on average.
LONG_SHARE = 1.05
#: Up to this many tokens, one block is as quick as many.
NEVER_LONG = 4 * CHUNK


def _plan(problem: Problem) -> tuple[Pipeline, tuple[Stages, Ref]]:
    for workers in (1,) if problem.bands % 2 else (2, 1):
        pipeline = Pipeline(problem, workers, workers)
        chunks, scratch = memory(problem, workers)
        smem = pipeline.scratch(chunks), scratch
        if shared_bytes(smem) <= target.current().device.smem_bytes:
            break
    return pipeline, smem


def _owns_heads(problem: Problem) -> bool:
    """Whether a block has room for all the bands of its head."""
    pipeline, smem = _plan(problem)
    fits = shared_bytes(smem) <= target.current().device.smem_bytes
    return fits and pipeline.workers == problem.bands


def shortest_long(problem: Problem) -> int:
    """The length from which a sequence is better left to `scan`, which shares it among SMs."""
    if not _owns_heads(problem):  # Each block of a head would prepare them again.
        return CHUNK
    tokens_per_sm = problem.tokens * problem.heads.HV / target.current().device.sms
    return 1 + min(max(int(LONG_SHARE * tokens_per_sm), NEVER_LONG), problem.tokens)


def fused(
    problem: Problem, batch: Batch, pool: InPlace, results: Results, longest: int
) -> tuple[Array, ...]:
    """Serves the sequences of up to `longest` tokens, and writes all the zeros."""
    pipeline, smem = _plan(problem)
    workers = pipeline.workers
    grid = problem.sequences, problem.heads.HV, problem.bands // workers

    def body(block: jax.Array, batch: Batch, stages: Stages, scratch: Ref, *refs: Any) -> None:
        pool, results, longest = refs
        (index, head, part), worker = unravel(block, grid), warpgroup(workers)
        pipeline.start(stages)
        sequence, bands = batch.sequence(index, pool), [part * workers + w for w in range(workers)]
        writer = Writer(problem, results, pool, sequence, head, part * workers + worker)

        def span(i: jax.Array) -> Span:
            return Span(problem, batch.tokens, head, *sequence.chunk(i))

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
                pipeline.claim(stages, i)
                # Asked for anew, or the address of every tile would stay in a register.
                own = warpgroup(workers)
                for w, band in enumerate(bands):
                    span(i).v(band).fetch(stages.v.at[own, w])
                prepare(span(i), stages.chunks.at(own), scratch.at[own])
                copies.arrive(stages.filled.at[own])

        @pl.when(sequence.live & (sequence.length <= longest))
        def _live() -> None:
            windows = problem.band(pool.at[sequence.slot, head], writer.band)
            band = Band.of(problem, batch.initial(sequence, windows))
            band = pipeline.walk(
                stages, worker, sequence.chunks, span, writer.band, band, writer, fill
            )
            prefetch_successor()
            writer.finish(band)

        writer.zero_unused(batch.packing)

    buffers = batch, *smem, pool, results, Live(longest)
    return launch(body, *buffers, name="prefill_fused", blocks=math.prod(grid), warpgroups=workers)
