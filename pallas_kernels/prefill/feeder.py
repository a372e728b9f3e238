"""Runs of stored chunks, and the warpgroup that fetches them into a pipeline."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.launch import (
    Count,
)
from pallas_kernels.mosaic.tiles import arrive_when_fetched
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.problem import Batch, Sequence, Span
from pallas_kernels.prefill.stored import Stored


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


def feed(
    pipeline: Pipeline, batch: Batch, stored: Stored, smem: Stages, run: Run, first_band: jax.Array
) -> None:
    first = stored.first_number(batch, run.sequence.index) + run.begin

    @pl.loop(0, run.count)
    def _chunk(i: jax.Array) -> None:
        stage = pipeline.claim(smem, i)
        span = Span(pipeline.problem, batch.tokens, run.head, *run.sequence.chunk(run.begin + i))
        for worker in range(pipeline.workers):
            span.v(first_band + worker).fetch(smem.v.at[stage, worker])
        stored.fetch(span, first + i, smem.chunks.at(stage), smem.filled.at[stage])
        arrive_when_fetched(smem.filled.at[stage])
