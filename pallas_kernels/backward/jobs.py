"""Deals the chunks out to blocks that stay. A job is a key head's chunk, with its value heads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.keys import scale_vectors
from pallas_kernels.backward.memory import Memory
from pallas_kernels.backward.scans import Places
from pallas_kernels.common.sequences import chunk_capacity
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs, sync
from pallas_kernels.mosaic.launch import Count, launch, shared_bytes, unravel
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.windows import await_fetches
from pallas_kernels.mosaic.words import read_words, write_words
from pallas_kernels.prefill.problem import Batch, Problem, Span
from pallas_kernels.prefill.queue import INTERPRETED_SMS
from pallas_kernels.spec import CHUNK, Array, Device, Kept, ReadyTokens


class Job(NamedTuple):
    """A spare number's has no tokens, and padding has no `inputs`."""

    head: Any
    first: Any
    tokens: Any
    inputs: Any
    #: The places of S and P, or -1 where those are zero.
    before: Any
    after: Any

    @classmethod
    def upcoming(cls, memory: Memory) -> "Job":
        return cls(*read_words(memory.upcoming)[: len(cls._fields)])


class Work(NamedTuple):
    """The kernel's arrays."""

    batch: Batch
    places: Places
    d_out: Ref
    #: By the forward scan, and by the backward one.
    kept: tuple[Kept, Kept]
    found: ReadyTokens | None = None
    #: For each block, the gradients of q and k so far.
    sums: Ref = None

    def locate(self, problem: Problem, index: jax.Array) -> Job:
        batch, (number, key_head) = self.batch, unravel(index, (0, problem.heads.H))
        packing = batch.packing._replace(sequences=batch.packing.used)
        document, start, end, first = packing.find_chunk(number, CHUNK)
        count = jnp.where(first >= start, jnp.clip(end - first, 0, CHUNK), 0)
        row, first = jnp.where(count > 0, batch.slots[document], -1), jnp.where(count > 0, first, 0)

        def place(token: jax.Array, is_end: jax.Array, is_zero: Ref) -> jax.Array:
            is_kept = (row >= 0) & (~is_end | (is_zero[document] == 0))
            return jnp.where(is_kept, self.places.before(row, token, is_end), -1)

        before = place(first, first == start, batch.fresh)
        after = place(first + count, first + count == end, batch.dropped)
        head, inputs = key_head * problem.heads.group, jnp.where(row >= 0, count, 0)
        return Job(head, first, count, inputs, before, after)

    def chunk(self, problem: Problem, memory: Memory, job: Job) -> Chunk:
        given = Span(problem, self.batch.tokens, job.head, job.first, job.inputs)
        found = given._replace(tokens=self.found, length=job.tokens)  # type: ignore[arg-type]
        return Chunk(given, self.d_out, found, self.kept, (job.before, job.after), memory)


def count_per_sm(memory: Memory, device: Device) -> int:
    """How often it fits. The driver takes 1 KiB for each block, and Mosaic another."""
    return (device.smem_bytes + 1024) // (shared_bytes(memory) + 2048)


def count_blocks(problem: Problem, per_sm: int) -> int:
    sms = INTERPRETED_SMS if target.interpreting() else target.current().device.sms
    jobs = chunk_capacity(problem.tokens, problem.sequences, CHUNK) * problem.heads.H
    return min(jobs, sms * per_sm)


def run_jobs(
    problem: Problem,
    work: Work,
    memory: Memory,
    serve: Callable[[Work, Memory, Job], None],
    blocks: int,
) -> tuple[Array, ...]:
    """A job is `serve`d with its q and k scaled, and with the `upcoming` one known."""

    def body(block: jax.Array, work: Work, memory: Memory, blocks: Count) -> None:
        await_inputs()
        work = work._replace(sums=work.sums.at[block])
        packing = work.batch.packing
        count = chunk_capacity(packing.tokens, packing.used, CHUNK) * problem.heads.H
        write_words(memory.upcoming, [])

        def turn(index: jax.Array) -> jax.Array:
            sync()
            job = Job.upcoming(memory)
            span = work.chunk(problem, memory, job).given

            @pl.loop(0, problem.key_tiles)
            def _fetch(tile: jax.Array) -> None:
                span.q.tile(tile).fetch(memory.q.at[tile], last_use=True)
                span.k.tile(tile).fetch(memory.k.at[tile], last_use=True)

            upcoming = work.locate(problem, index)
            await_fetches()
            write_words(memory.upcoming, upcoming)

            @pl.when(job.tokens > 0)
            def _serve() -> None:
                scale_vectors(problem, memory)
                serve(work, memory, job)

            return index + blocks

        lax.while_loop(lambda index: index < count + blocks, turn, block.astype(I32))

    return launch(body, work, memory, Live(blocks), name="gradients", blocks=blocks)
