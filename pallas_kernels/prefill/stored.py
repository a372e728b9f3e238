"""Chunks that are all prepared at once, kept in global memory, and fed back into a pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import first_chunk, share
from pallas_kernels.mosaic import copies, target
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import (
    Count,
    Output,
    ceil_div,
    launch,
    shared_bytes,
    unravel,
    warpgroup,
)
from pallas_kernels.mosaic.layouts import F32, floats, load
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, arrive_when_fetched, tiles
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem, Sequence, Span
from pallas_kernels.spec import CHUNK, Array

MOST_STAGES = 3


def prepare_all(problem: Problem, batch: Batch, pool: Array) -> Chunk:
    """Stacks [chunk, head]. GDN's q and k stay where they are.

    Each SM has one block, whose warpgroups each take every so many heads of chunks.
    """
    device, spare, count = target.current().device, batch.spare_chunks, problem.key_tiles
    grid = problem.tokens // CHUNK + spare * problem.sequences, problem.heads.HV
    counts = (2,) if problem.heads.kda else (3, 2)  # KDA needs more registers than three can have.
    fitting = (n for n in counts if shared_bytes(memory(problem, n)) <= device.smem_bytes)
    workers = next(fitting, 1)
    step = device.sms * workers

    def body(block: jax.Array, batch: Batch, out: Chunk, smem: Any, jobs: Count) -> None:
        def job(index: jax.Array) -> None:
            # Last chunk first, which leaves in the L2 cache what the scan starts with.
            number, head = unravel(jobs - 1 - index, grid)
            sequence = batch.sequence(batch.packing.find_sequence(number, CHUNK, spare), pool)
            i = number - _first_number(batch, sequence)

            @pl.when(sequence.live & (i >= 0) & (i < sequence.chunks))
            def _chunk() -> None:
                worker = warpgroup(workers)
                chunk, scratch = smem[0].at(worker), smem[1].at[worker]
                span = Span(problem, batch.tokens, head, *sequence.chunk(i))
                copies.await_copies_out()
                # A guess at this warpgroup's next job, which is right within a long sequence.
                next_number, next_head = unravel(jnp.maximum(jobs - 1 - index - step, 0), grid)
                first = jnp.maximum(span.first - (number - next_number) * CHUNK, 0)
                prepare(span, chunk, scratch, span._replace(head=next_head, first=first).prefetch)
                for stack, corner, tile in _tiles(out, number, head, chunk):
                    copies.copy_out(tile, stack, corner)
                for row in range(problem.scales):
                    store(out.scales.at[number, head, row], load(chunk.scales.at[row]))

        await_inputs()
        share(0, jobs, block * workers + warpgroup(workers), step, job)
        copies.await_copies_out()

    keys = Output((*grid, count, *SQUARE), F16) if problem.heads.kda else None
    mixers = Output((*grid, count + 1, *SQUARE), F16)
    out = Chunk(keys, keys, mixers, Output((*grid, problem.scales, CHUNK), F32))
    jobs = grid[0] * grid[1]
    buffers = batch, out, memory(problem, workers), Live(jobs)
    blocks = min(device.sms, ceil_div(jobs, workers))
    made = launch(body, *buffers, name="prefill_prepare", blocks=blocks, warpgroups=workers)
    return Chunk(*made) if problem.heads.kda else Chunk(None, None, *made)


class Run(NamedTuple):
    """`count` chunks of one head of a sequence, from `begin` on."""

    sequence: Sequence
    head: jax.Array
    begin: jax.Array
    count: jax.Array

    @classmethod
    def of(cls, sequence: Sequence, head: jax.Array, piece: jax.Array, pieces: Count) -> "Run":
        """One of `pieces` equal runs. The last ones of a short sequence are empty."""
        each = lax.div(sequence.chunks + pieces - 1, pieces)
        begin, end = (jnp.minimum(p * each, sequence.chunks) for p in (piece, piece + 1))
        return cls(sequence, head, begin, end - begin)


class Feeder:
    """A pipeline that one more warpgroup fills. Without `outputs`, it leaves out what they need."""

    def __init__(self, problem: Problem, workers: int, outputs: bool) -> None:
        count = problem.key_tiles
        engine = count + outputs + 1 + (1 + outputs) * count * problem.heads.kda
        for stages in range(MOST_STAGES, 0, -1):
            keys = tiles(stages, count, dtype=problem.key_dtype)
            mixers = tiles(stages, count + outputs, dtype=F16)
            scales = floats(stages, problem.scales, CHUNK)
            self.pipeline = Pipeline(problem, workers, stages, engine)
            self.smem = self.pipeline.scratch(
                Chunk(keys if outputs else None, keys, mixers, scales)
            )
            if shared_bytes(self.smem) <= target.current().device.smem_bytes:
                break

    def run(
        self,
        batch: Batch,
        stored: Chunk,
        smem: Stages,
        run: Run,
        first_band: jax.Array,
        work: Callable[[jax.Array], None],
    ) -> None:
        """Calls `work(worker)`, while the last warpgroup feeds the chunks of a live `run`."""
        problem, workers = self.pipeline.problem, self.pipeline.workers

        def feed(i: jax.Array) -> None:
            stage = self.pipeline.claim(smem, i)
            chunk, filled = smem.chunks.at(stage), smem.filled.at[stage]
            number = _first_number(batch, run.sequence) + run.begin + i
            for stack, corner, tile in _tiles(stored, number, run.head, chunk):
                copies.copy_in(stack, corner, tile, filled)
            corner = number, run.head, 0, 0
            copies.copy_in(stored.scales, corner, chunk.scales, filled, swizzle=False)
            span = Span(problem, batch.tokens, run.head, *run.sequence.chunk(run.begin + i))
            for windows, stack in ((span.q, chunk.q), (span.k, chunk.k)):
                for j, window in enumerate(
                    windows if stored.k is None and stack is not None else []
                ):
                    window.fetch(stack.at[j])
            for w in range(workers):
                span.v(first_band + w).fetch(smem.v.at[stage, w])
            arrive_when_fetched(filled)

        worker = warpgroup(workers + 1)
        lax.cond(
            worker == workers,
            lambda: pl.loop(0, jnp.where(run.sequence.live, run.count, 0))(feed),
            lambda: work(worker),
        )


def _first_number(batch: Batch, sequence: Sequence) -> jax.Array:
    return first_chunk(sequence.start, batch.spare_chunks * sequence.index, CHUNK)


def _tiles(
    stored: Chunk, number: jax.Array, head: jax.Array, shared: Chunk
) -> list[tuple[Ref, tuple[Any, ...], Ref]]:
    """For each tile that both have: its stack and corner in global memory, and its own memory."""
    return [
        (stack, (number, head, i, 0, 0), own.at[i])
        for stack, own in zip(stored[:3], shared[:3], strict=True)
        if stack is not None and own is not None
        for i in range(min(stack.shape[2], own.shape[0]))
    ]
