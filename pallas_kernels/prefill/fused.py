"""Prefill for many sequences. A block owns a head, or some bands of a wide one.

Its warpgroups each prepare one of the next chunks, and then each takes its band through them all.
A long sequence would leave the other SMs waiting, so its chunks come from `prepare_all` instead.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import launch, shared_bytes, unravel, warpgroup
from pallas_kernels.mosaic.tiles import await_fetches
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import Batch, Chunk, Problem, Span
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.prefill.stored import Stored, engine_copies
from pallas_kernels.spec import CHUNK, Array, InPlace

#: A sequence is long if it has more than this share of the tokens that an SM gets on average.
LONG_SHARE = 0.6
#: Up to this many tokens, one block is as quick as two kernels.
NEVER_LONG = 4 * CHUNK


class Memory(NamedTuple):
    stages: Stages
    scratch: Ref
    #: Passed by the copies of a stored chunk.
    loaded: Ref


def _plan(problem: Problem) -> tuple[Pipeline, copies.Barriers, Memory]:
    for workers in (1,) if problem.bands % 2 else (2, 1):
        pipeline, (chunks, scratch) = Pipeline(problem, workers, workers), memory(problem, workers)
        loaded = copies.Barriers(workers, copies=engine_copies(problem))
        smem = Memory(pipeline.scratch(chunks), scratch, loaded.scratch())
        if shared_bytes(smem) <= target.current().device.smem_bytes:
            break
    return pipeline, loaded, smem


def shortest_long(problem: Problem) -> int:
    """The length from which a sequence's chunks are better prepared beforehand."""
    if _plan(problem)[0].workers < problem.bands:  # Each block of a head would prepare them again.
        return CHUNK
    tokens_per_sm = problem.tokens * problem.heads.HV / target.current().device.sms
    return 1 + min(max(int(LONG_SHARE * tokens_per_sm), NEVER_LONG), problem.tokens)


def fused(
    problem: Problem, batch: Batch, stored: Stored | None, pool: InPlace, results: Results
) -> tuple[Array, ...]:
    pipeline, loaded, smem = _plan(problem)
    workers = pipeline.workers
    grid = problem.sequences, problem.heads.HV, problem.bands // workers

    def body(
        block: jax.Array, batch: Batch, stored: Stored | None, smem: Memory, *refs: Any
    ) -> None:
        (pool, results), stages = refs, smem.stages
        (index, head, part), worker = unravel(block, grid), warpgroup(workers)
        loaded.initialize(smem.loaded)
        pipeline.start(stages)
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

        def fetch(stored: Stored, i: jax.Array, chunk: Chunk) -> None:
            barrier = smem.loaded.at[worker]
            stored.fetch(span(i), stored.first_number(batch, index) + i, chunk, barrier)
            await_fetches()
            copies.wait(barrier, lax.div(i, workers))

        def fill(first: jax.Array) -> None:
            i = first + worker

            @pl.when((lax.rem(first, workers) == 0) & (i < sequence.chunks))
            def _own_chunk() -> None:
                pipeline.claim(stages, i)
                # Asked for anew, or the address of every tile would stay in a register.
                own = warpgroup(workers)
                chunk, scratch = stages.chunks.at(own), smem.scratch.at[own]
                for w, band in enumerate(bands):
                    span(i).v(band).fetch(stages.v.at[own, w])
                here = functools.partial(prepare, span(i), chunk, scratch)
                if stored is None:
                    here()
                else:
                    lax.cond(stored.has(sequence), lambda: fetch(stored, i, chunk), here)
                copies.arrive(stages.filled.at[own])
                prefetch(i + workers)

            pl.when(first == sequence.chunks - 1)(prefetch_successor)

        @pl.when(sequence.live)
        def _live() -> None:
            prefetch(worker)
            windows = problem.band(pool.at[sequence.slot, head], writer.band)
            band = Band.of(problem, batch.initial(sequence, windows))
            writer.finish(pipeline.walk(stages, worker, sequence.chunks, band, writer, fill))

        writer.zero_unused(batch.packing)

    buffers = batch, stored, smem, pool, results
    return launch(body, *buffers, name="prefill_fused", blocks=math.prod(grid), warpgroups=workers)
