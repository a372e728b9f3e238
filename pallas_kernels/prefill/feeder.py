"""A pipeline of stored chunks, with a warpgroup of its own to fetch them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.launch import (
    Count,
    shared_bytes,
    warpgroup,
)
from pallas_kernels.mosaic.layouts import floats
from pallas_kernels.mosaic.tiles import arrive_when_fetched, tiles
from pallas_kernels.prefill.pipeline import Pipeline, Stages
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem, Sequence, Span
from pallas_kernels.prefill.stored import Stored, engine_copies
from pallas_kernels.spec import CHUNK

MOST_STAGES = 3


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
    """Without `outputs`, it leaves out what only they need."""

    def __init__(self, problem: Problem, workers: int, outputs: bool) -> None:
        count, engine = problem.key_tiles, engine_copies(problem, outputs)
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
        stored: Stored,
        smem: Stages,
        run: Run,
        first_band: jax.Array,
        work: Callable[[jax.Array], None],
    ) -> None:
        """Calls `work(worker)`, while the last warpgroup feeds the chunks of a live `run`."""
        problem, workers = self.pipeline.problem, self.pipeline.workers
        first = stored.first_number(batch, run.sequence.index) + run.begin

        def feed(i: jax.Array) -> None:
            stage = self.pipeline.claim(smem, i)
            span = Span(problem, batch.tokens, run.head, *run.sequence.chunk(run.begin + i))
            stored.fetch(span, first + i, smem.chunks.at(stage), smem.filled.at[stage])
            for w in range(workers):
                span.v(first_band + w).fetch(smem.v.at[stage, w])
            arrive_when_fetched(smem.filled.at[stage])

        worker = warpgroup(workers + 1)
        lax.cond(
            worker == workers,
            lambda: pl.loop(0, jnp.where(run.sequence.live, run.count, 0))(feed),
            lambda: work(worker),
        )
