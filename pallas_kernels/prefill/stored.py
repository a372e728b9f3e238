"""Chunks that some SMs prepare for others, and that wait in global memory."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.sequences import first_chunk
from pallas_kernels.mosaic import handover, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import (
    Output,
    ceil_div,
    launch,
    shared_bytes,
    unravel,
    warpgroup,
)
from pallas_kernels.mosaic.layouts import F32
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE, tiles
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem, Sequence, Span
from pallas_kernels.spec import CHUNK, Array, InPlace


class Stored(NamedTuple):
    """The chunks of every long sequence, which is one of at least `shortest` tokens."""

    #: Stacks [number, head]. GDN's q and k stay where they are.
    chunks: Chunk
    #: For each key head of a chunk, whether it has arrived. None if a later kernel reads them.
    flags: Any
    shortest: Any
    #: A long sequence has at least 2 to this power of tokens.
    shift: Any

    @classmethod
    def of(cls, problem: Problem, batch: Batch, shortest: int, flags: bool) -> "Stored":
        shift, count = shortest.bit_length() - 1, problem.key_tiles
        spare = _spare_numbers(batch) * min(problem.sequences, (problem.tokens >> shift) + 1)
        grid = problem.tokens // CHUNK + spare, problem.heads.HV
        keys = Output((*grid, count, *SQUARE), F16) if problem.heads.kda else None
        mixers = Output((*grid, problem.mixers, *SQUARE), F16)
        chunks = Chunk(keys, keys, mixers, Output((*grid, problem.scales, CHUNK), F32))
        lowered = InPlace(handover.lowered_flags(grid[0] * problem.heads.H)) if flags else None
        return cls(chunks, lowered, Live(shortest), Live(shift))

    def is_long(self, sequence: Sequence) -> jax.Array:
        return sequence.length >= self.shortest

    def first_number(self, batch: Batch, index: jax.Array) -> jax.Array:
        """Of a sequence's chunks. Only the sequences that may be long use up spare numbers."""
        start = batch.packing.start(index)
        earlier = jnp.minimum(index, start >> self.shift)
        return first_chunk(start, _spare_numbers(batch) * earlier, CHUNK)

    def send(self, number: jax.Array, head: jax.Array, chunk: Chunk) -> None:
        handover.send(self._ends(number, head, chunk))

    def fetch(self, span: Span, number: jax.Array, chunk: Chunk, barrier: Ref) -> None:
        """Starts filling `chunk`, with fetches and with `engine_copies` that pass `barrier`."""
        handover.receive(self._ends(number, span.head, chunk), barrier)
        for windows, stack in ((span.q, chunk.q), (span.k, chunk.k)):
            if self.chunks.k is None and stack is not None:
                for i, window in enumerate(windows):
                    window.fetch(stack.at[i])

    def _ends(self, number: jax.Array, head: jax.Array, chunk: Chunk) -> handover.Pairs:
        pairs = []
        for stack, smem in zip(self.chunks, chunk, strict=True):
            if stack is not None and smem is not None:
                count = min(stack.shape[2], smem.shape[0])
                pairs.append((stack.at[number, head, :count], smem.at[:count]))
        return pairs


def engine_copies(problem: Problem, outputs: bool = True) -> int:
    """Of a `fetch`. Without `outputs` there is no q."""
    return 2 + problem.heads.kda * (1 + outputs)


def _spare_numbers(batch: Batch) -> int:
    """How many more chunks a sequence can have than whole runs of 64 tokens."""
    return 1 if batch.saves is None else 2


class Jobs(NamedTuple):
    """Who prepares what. A job is one key head of a chunk, and the warpgroups take turns.

    After the first turn all but `staying` of the blocks leave, to make room for the scan.
    """

    count: Any
    blocks: Any
    staying: Any

    @classmethod
    def of(cls, problem: Problem, stored: Stored, leaving: int = 0) -> "Jobs":
        count, workers = stored.chunks.scales.shape[0] * problem.heads.H, preparers(problem)
        sms = target.current().device.sms
        blocks = min(sms, ceil_div(count, workers))
        return cls(Live(count), Live(blocks), Live(min(blocks, sms - leaving)))

    def run(
        self,
        problem: Problem,
        block: jax.Array,
        batch: Batch,
        stored: Stored,
        pool: Array,
        smem: Any,
    ) -> None:
        """`smem` is the `memory` of at least as many warpgroups as there are `preparers`."""
        heads, workers = problem.heads, preparers(problem)
        first_number = functools.partial(stored.first_number, batch)
        warpgroups = max(workers, 2)
        own = block * workers + warpgroup(warpgroups)

        def job(turn: jax.Array) -> jax.Array:
            return own + jnp.where(turn > 0, self.blocks + (turn - 1) * self.staying, 0) * workers

        def work(turn: jax.Array) -> jax.Array:
            number, key_head = unravel(job(turn), (0, heads.H))
            sequence = batch.sequence(batch.packing.find_sequence(number, first_number), pool)
            i = number - first_number(sequence.row)

            @pl.when(sequence.live & stored.is_long(sequence) & (i >= 0) & (i < sequence.chunks))
            def _chunk() -> None:
                span = Span(problem, batch.tokens, key_head * heads.group, *sequence.chunk(i))

                @pl.loop(0, heads.group)
                def _head(member: jax.Array) -> None:
                    # Asked for anew, or the address of every tile would stay in a register.
                    worker = warpgroup(warpgroups)
                    chunk, head = smem[0].at(worker), span.head + member
                    prepare(span._replace(head=head), chunk, smem[1].at[worker], member > 0)
                    stored.send(number, head, chunk)

                if stored.flags is not None:
                    handover.raise_flag(stored.flags.at[job(turn)])

            return turn + 1

        needed = (batch.packing.longest() >= stored.shortest) & (warpgroup(warpgroups) < workers)

        def remains(turn: jax.Array) -> jax.Array:
            return needed & (job(turn) < self.count) & ((turn == 0) | (block < self.staying))

        lax.while_loop(remains, work, jnp.int32(0))


def preparers(problem: Problem) -> int:
    """The warpgroups of a block that prepare. KDA needs more registers than three can have."""
    return min(slots(problem), 2 if problem.heads.kda else 3)


def slots(problem: Problem) -> int:
    """How many chunks a block's shared memory holds, with a tile of v and barriers beside each."""
    room = target.current().device.smem_bytes - 2048

    def size(count: int) -> int:
        values = () if problem.heads.kda else tiles(count, dtype=F16)
        return shared_bytes((memory(problem, count), values))

    return next((count for count in (3, 2) if size(count) <= room), 1)


def prepare_all(problem: Problem, batch: Batch, pool: Array) -> Stored:
    """A kernel that only prepares."""
    stored, workers = Stored.of(problem, batch, 1, flags=False), preparers(problem)
    jobs = Jobs.of(problem, stored)

    def body(block: jax.Array, jobs: Jobs, batch: Batch, stored: Stored, smem: Any) -> None:
        await_inputs()
        jobs.run(problem, block, batch, stored, pool, smem)

    buffers, size = (jobs, batch, stored, memory(problem, workers)), max(workers, 2)
    made = launch(body, *buffers, name="prefill_prepare", blocks=jobs.blocks.value, warpgroups=size)
    return stored._replace(chunks=Chunk(*made) if problem.heads.kda else Chunk(None, None, *made))
