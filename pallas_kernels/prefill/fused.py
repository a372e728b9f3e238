"""Prefill for many sequences, with no temporaries. A block owns a head, or some bands of one.

Its warpgroups each prepare one of the next chunks, and then each takes its band through them all.
With a norm, each finishes the output of the chunk that it last prepared while it awaits the next.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.launch import launch, shared_bytes, unravel, warpgroup
from pallas_kernels.mosaic.layouts import load
from pallas_kernels.mosaic.products.tile_products import compute_here, pinned
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import tiles
from pallas_kernels.mosaic.windows import LINES, await_fetches
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.epilogue import Epilogue, Tiles
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import Batch, Problem, Span
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.spec import CHUNK, Array, InPlace

#: A sequence is long if it has more than this share of the tokens that an SM gets on average.
LONG_SHARE = 1.05
#: Up to this many tokens, one block is as quick as many.
NEVER_LONG = 4 * CHUNK


def _plan(problem: Problem) -> tuple[Pipeline, tuple[Stages, Ref, Ref]]:
    for workers in (1,) if problem.bands % 2 else (2, 1):
        pipeline = Pipeline(problem, workers, workers, keeps_output=problem.norm is not None)
        chunks, scratch = memory(problem, workers)
        gates = tiles(workers, workers, dtype=problem.dtype) if problem.norm else None
        smem = pipeline.scratch(chunks), scratch, gates
        if shared_bytes(smem) <= target.current().device.smem_bytes:
            break
    return pipeline, smem


def owns_heads(problem: Problem) -> bool:
    """Whether a block has room for all the bands of its head."""
    pipeline, smem = _plan(problem)
    fits = shared_bytes(smem) <= target.current().device.smem_bytes
    return fits and pipeline.workers == problem.bands


def shortest_long(problem: Problem) -> int:
    """The length from which a sequence is better left to `scan`, which shares it among SMs."""
    if not owns_heads(problem):  # Each block of a head would prepare them again.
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
        gates, pool, results, longest = refs
        (index, head, part), worker = unravel(block, grid), warpgroup(workers)
        pipeline.start(stages)
        sequence, bands = batch.sequence(index, pool), [part * workers + w for w in range(workers)]
        writer = Writer(
            problem,
            results,
            pool,
            sequence,
            head,
            part * workers + worker,
            keeps_output=pipeline.keeps_output,
        )
        epilogue = batch.gate and Epilogue(problem, batch.gate, results.out, sequence, head)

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

        def claim(i: jax.Array) -> Callable[[], Tiles]:
            """Frees the stage of chunk `i`. Returns what norms the output that it held, if any."""
            weights = epilogue.weights() if epilogue else []
            pipeline.claim(stages, i)
            if not epilogue:
                return list
            own = warpgroup(workers)
            held = [
                [load(ref.at[own, w], LINES.layout, problem.dtype) for w in range(workers)]
                for ref in (stages.v, gates)
            ]
            weights = compute_here(weights)  # Or the wait for these would take in all later loads.
            sync()
            return lambda: epilogue.apply(held[0], held[1], weights)

        def fill(first: jax.Array) -> None:
            i = first + worker

            @pl.when((lax.rem(first, workers) == 0) & (i < sequence.chunks))
            def _own_chunk() -> None:
                normed = claim(i)
                # Asked for anew, or the address of every tile would stay in a register.
                own = warpgroup(workers)
                for w, band in enumerate(bands):
                    span(i).v(band).fetch(stages.v.at[own, w])
                if epilogue:
                    for w, window in enumerate(epilogue.windows(epilogue.gate.z, i)):
                        window.fetch(gates.at[own, w])

                def finish_last() -> None:
                    """The stores come after the wait, which would otherwise be for them too."""
                    assert epilogue
                    values = [pinned(x, LINES.layout) for x in normed()]
                    compute_here(())
                    await_fetches()
                    epilogue.write(i - workers, values)

                def wait() -> None:
                    if epilogue:
                        lax.cond(i >= workers, finish_last, await_fetches)
                    else:
                        await_fetches()

                prepare(span(i), stages.chunks.at(own), scratch.at[own], wait=wait)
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
            if epilogue:
                last = sequence.chunks - 1 - lax.rem(sequence.chunks - 1 - worker, workers)
                pl.when(worker < sequence.chunks)(
                    lambda: epilogue.write(last, claim(last + workers)())
                )

        writer.zero_unused(batch.packing)

    buffers = batch, *smem, pool, results, Live(longest)
    return launch(body, *buffers, name="prefill_fused", blocks=math.prod(grid), warpgroups=workers)
