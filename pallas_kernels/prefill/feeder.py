"""Runs of the workspace's chunks, and the warpgroup that fetches them into a pipeline."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic import handover
from pallas_kernels.mosaic.launch import Count
from pallas_kernels.mosaic.windows import arrive_when_fetched, drain_fetches
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.problem import Batch, Problem, Sequence, Span
from pallas_kernels.prefill.workspace import Workspace


class Run(NamedTuple):
    """`length` chunks of one head of a sequence, from `begin` on."""

    sequence: Sequence
    head: jax.Array
    begin: jax.Array
    length: jax.Array

    @classmethod
    def of(cls, sequence: Sequence, head: jax.Array, piece: jax.Array, pieces: Count) -> "Run":
        """One of `pieces` equal runs. The last ones of a short sequence are empty."""
        each = lax.div(sequence.chunks + pieces - 1, pieces)
        begin, end = (jnp.minimum(p * each, sequence.chunks) for p in (piece, piece + 1))
        return cls(sequence, head, begin, end - begin)

    def spans(self, problem: Problem, batch: Batch) -> Callable[[jax.Array], Span]:
        """From a chunk's place in this run to its tokens."""
        return lambda i: Span(
            problem, batch.tokens, self.head, *self.sequence.chunk(self.begin + i)
        )


def feed(
    pipeline: Pipeline,
    batch: Batch,
    workspace: Workspace,
    smem: Stages,
    run: Run,
    first_band: jax.Array,
) -> None:
    first, heads = (
        workspace.first_number(batch, run.sequence.row) + run.begin,
        pipeline.problem.heads,
    )

    def look(i: jax.Array) -> jax.Array:
        flag = (first + i) * heads.H + heads.key_head(run.head)
        return i + handover.await_flags(workspace.flags, flag, heads.H, run.length - i)

    def chunk(i: jax.Array, arrived: jax.Array) -> jax.Array:
        if workspace.flags is not None:
            arrived = lax.cond(i < arrived, lambda: arrived, lambda: look(i))
        stage = pipeline.claim(smem, i)
        span = run.spans(pipeline.problem, batch)(i)
        workspace.fetch(span, first + i, smem.chunks.at(stage), smem.filled.at[stage])
        for worker in range(pipeline.workers):
            span.v(first_band + worker).fetch(smem.v.at[stage, worker])
        arrive_when_fetched(smem.filled.at[stage])
        return arrived

    lax.fori_loop(0, run.length, chunk, jnp.int32(0))
    drain_fetches()
