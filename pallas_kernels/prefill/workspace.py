"""Chunks that some SMs prepare for others, and that wait in global memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common.sequences import first_chunk
from pallas_kernels.mosaic import handover
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import F32
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import SQUARE
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem, Sequence, Span
from pallas_kernels.spec import CHUNK, InPlace


class Workspace(NamedTuple):
    """The chunks of every long sequence, which is one of at least `shortest` tokens."""

    #: Stacks [number, head]. GDN's q and k stay where they are.
    chunks: Chunk
    #: For each key head of a chunk, whether it has arrived. None if a later kernel reads them.
    flags: Any
    shortest: Any
    #: A long sequence has at least 2 to this power of tokens.
    shift: Any

    @classmethod
    def of(cls, problem: Problem, batch: Batch, shortest: int, flags: bool) -> "Workspace":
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
