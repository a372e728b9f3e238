"""Deals the chunks out to blocks that stay. A job is a key head's chunk, with its value heads."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backward.chunk import Chunk
from pallas_kernels.backward.memory import Memory
from pallas_kernels.backward.scans import Places
from pallas_kernels.common.sequences import chunk_capacity
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import pick, scatter, sync
from pallas_kernels.mosaic.launch import Count, shared_bytes
from pallas_kernels.mosaic.layouts import WARP, iota
from pallas_kernels.mosaic.words import read_words
from pallas_kernels.prefill.problem import Batch, Problem, Span
from pallas_kernels.prefill.queue import INTERPRETED_SMS
from pallas_kernels.spec import CHUNK, Device, Kept

#: An SM has the registers for so many.
MOST_BLOCKS = 2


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
    def listed(cls, memory: Memory, number: jax.Array) -> "Job":
        return cls(*read_words(memory.jobs.at[number])[: len(cls._fields)])


@dataclasses.dataclass
class _ByLane:
    """A vector, which each lane of a warp indexes for itself."""

    ref: Ref

    def __getitem__(self, index: Any) -> jax.Array:
        return pick(self.ref, index, size=WARP)


class Work(NamedTuple):
    """The kernel's arrays."""

    batch: Batch
    places: Places
    d_out: Ref
    #: By the forward scan, and by the backward one.
    kept: tuple[Kept, ...]
    found: Any = None
    #: Under GDN, [tokens, HV, `gdn.REPORTS`]. A chunk has the row of its first token.
    audits: Ref = None
    #: For each block, the gradients of q and k so far.
    sums: Ref = None

    def locate(self, problem: Problem, index: jax.Array) -> Job:
        """Each lane of a warp has an `index` of its own."""
        batch, number = self.batch, index // problem.heads.H
        offsets: Any = _ByLane(batch.packing.cu_seqlens)
        packing = batch.packing._replace(cu_seqlens=offsets, sequences=batch.packing.used)
        document, start, end, first = packing.find_chunk(number, CHUNK)
        count = jnp.where(first >= start, jnp.clip(end - first, 0, CHUNK), 0)
        row = jnp.where(count > 0, _ByLane(batch.slots)[document], -1)
        first = jnp.where(count > 0, first, 0)

        def place(token: jax.Array, is_end: jax.Array, is_zero: Ref) -> jax.Array:
            is_kept = (row >= 0) & (~is_end | (_ByLane(is_zero)[document] == 0))
            return jnp.where(is_kept, self.places.before(row, token, is_end), -1)

        before = place(first, first == start, batch.fresh)
        after = place(first + count, first + count == end, batch.dropped)
        head = index % problem.heads.H * problem.heads.group
        return Job(head, first, count, jnp.where(row >= 0, count, 0), before, after)

    def chunk(self, problem: Problem, memory: Memory, job: Job) -> Chunk:
        given = Span(problem, self.batch.tokens, job.head, job.first, job.inputs)
        found = given._replace(tokens=self.found, length=job.tokens)
        places = job.before, job.after
        return Chunk(given, self.d_out, found, self.audits, self.kept, places, memory)


def count_per_sm(memory: Memory, device: Device) -> int:
    """How often it fits. The driver takes 1 KiB for each block, and Mosaic another."""
    return (device.smem_bytes + 1024) // (shared_bytes(memory) + 2048)


def count_blocks(jobs: int, per_sm: int = MOST_BLOCKS) -> int:
    sms = INTERPRETED_SMS if target.interpreting() else target.current().device.sms
    return min(jobs, sms * min(per_sm, MOST_BLOCKS))


def for_each_job(
    problem: Problem,
    work: Work,
    memory: Memory,
    block: jax.Array,
    blocks: Count,
    serve: Callable[[Job, Callable[[], Job]], None],
) -> None:
    """Calls `serve(job, what gives the next)`, unless a job has no tokens.

    To find one takes a chain of loads, so a block lists many at once.
    """
    packing, lane, each = work.batch.packing, iota(WARP), WARP - 1
    total = chunk_capacity(packing.tokens, packing.used, CHUNK) * problem.heads.H

    @pl.loop(0, lax.div(total - block + blocks - 1, blocks))
    def _job(i: jax.Array) -> None:
        number = lax.rem(i, each)
        sync()

        @pl.when(number == 0)
        def _list() -> None:
            for word, x in enumerate(work.locate(problem, block + (i + lane) * blocks)):
                scatter(memory.jobs, [lane, word], x, lane >= 0, LANES)
            sync()

        job = Job.listed(memory, number)
        pl.when(job.tokens > 0)(lambda: serve(job, lambda: Job.listed(memory, number + 1)))
