"""Chunks that are all prepared at once, kept in global memory, and fetched from there."""

import functools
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
from pallas_kernels.mosaic.layouts import F32, load
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem, Sequence, Span
from pallas_kernels.spec import CHUNK, Array


class Stored(NamedTuple):
    """The chunks of every sequence that has at least `shortest` tokens."""

    #: Stacks [chunk, head]. GDN's q and k stay where they are.
    chunks: Chunk
    shortest: Any

    def has(self, sequence: Sequence) -> jax.Array:
        return sequence.length >= self.shortest

    def first_number(self, batch: Batch, index: jax.Array) -> jax.Array:
        """Of a sequence's chunks. Only the sequences that may be stored use up spare numbers."""
        start = batch.packing.start(index)
        earlier = jnp.minimum(index, lax.div(start, self.shortest))
        return first_chunk(start, _spare_numbers(batch) * earlier, CHUNK)

    def fetch(self, span: Span, number: jax.Array, chunk: Chunk, barrier: Ref) -> None:
        """Starts filling `chunk`, with fetches and with `engine_copies` that pass `barrier`."""
        for stack, corner, tile in _tiles(self.chunks, number, span.head, chunk):
            copies.copy_in(stack, corner, tile, barrier)
        corner = number, span.head, 0, 0
        copies.copy_in(self.chunks.scales, corner, chunk.scales, barrier, swizzle=False)
        for windows, stack in ((span.q, chunk.q), (span.k, chunk.k)):
            if self.chunks.k is None and stack is not None:
                for i, window in enumerate(windows):
                    window.fetch(stack.at[i])


def engine_copies(problem: Problem, outputs: bool = True) -> int:
    """Of a `fetch`. Without `outputs` there is no q, and no mixer for them."""
    return 1 + outputs + problem.key_tiles * (1 + problem.heads.kda * (1 + outputs))


def prepare_all(problem: Problem, batch: Batch, pool: Array, shortest: int = 1) -> Stored:
    """Each SM has one block, whose warpgroups each take every so many heads of chunks."""
    device, count = target.current().device, problem.key_tiles
    spare = _spare_numbers(batch) * min(problem.sequences, problem.tokens // shortest + 1)
    grid = problem.tokens // CHUNK + spare, problem.heads.HV
    counts = (2,) if problem.heads.kda else (3, 2)  # KDA needs more registers than three can have.
    workers = next((n for n in counts if shared_bytes(memory(problem, n)) <= device.smem_bytes), 1)
    step = device.sms * workers

    def body(block: jax.Array, batch: Batch, stored: Stored, smem: Any, jobs: Count) -> None:
        first_number = functools.partial(stored.first_number, batch)

        def place(job: jax.Array) -> list[jax.Array]:
            """Last chunk first, which leaves in the L2 cache what the scan starts with."""
            return unravel(jnp.maximum(jobs - 1 - job, 0), grid)

        def work(job: jax.Array) -> None:
            number, head = place(job)
            sequence = batch.sequence(batch.packing.find_sequence(number, first_number), pool)
            i = number - first_number(sequence.index)

            @pl.when(sequence.live & stored.has(sequence) & (i >= 0) & (i < sequence.chunks))
            def _chunk() -> None:
                worker = warpgroup(workers)
                chunk, scratch = smem[0].at(worker), smem[1].at[worker]
                span = Span(problem, batch.tokens, head, *sequence.chunk(i))
                # A guess at this warpgroup's next job, which is right within a long sequence.
                next_number, next_head = place(job + step)
                first = jnp.maximum(span.first - (number - next_number) * CHUNK, 0)
                copies.await_copies_out()
                prepare(span, chunk, scratch, span._replace(head=next_head, first=first).prefetch)
                for stack, corner, tile in _tiles(stored.chunks, number, head, chunk):
                    copies.copy_out(tile, stack, corner)
                for row in range(problem.scales):
                    store(stored.chunks.scales.at[number, head, row], load(chunk.scales.at[row]))

        await_inputs()
        needed = jnp.where(batch.packing.longest() >= stored.shortest, jobs, 0)
        share(0, needed, block * workers + warpgroup(workers), step, work)
        copies.await_copies_out()

    keys = Output((*grid, count, *SQUARE), F16) if problem.heads.kda else None
    mixers = Output((*grid, count + 1, *SQUARE), F16)
    out = Stored(
        Chunk(keys, keys, mixers, Output((*grid, problem.scales, CHUNK), F32)), Live(shortest)
    )
    jobs = grid[0] * grid[1]
    buffers = batch, out, memory(problem, workers), Live(jobs)
    blocks = min(device.sms, ceil_div(jobs, workers))
    made = launch(body, *buffers, name="prefill_prepare", blocks=blocks, warpgroups=workers)
    return out._replace(chunks=Chunk(*made) if problem.heads.kda else Chunk(None, None, *made))


def _spare_numbers(batch: Batch) -> int:
    """How many more chunks a sequence can have than whole runs of 64 tokens."""
    return 1 if batch.saves is None else 2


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
