"""What the roles of a block share. Its steps are numbered through all its jobs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import pick, scatter
from pallas_kernels.mosaic.launch import Count
from pallas_kernels.mosaic.layouts import I32, WARP, WARPS, iota
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.tiles import tiles
from pallas_kernels.mosaic.warps import warps_per_group
from pallas_kernels.prefill.jobs import JOB_WORDS, Job
from pallas_kernels.prefill.problem import F16, Batch, Problem, Span
from pallas_kernels.prefill.stage import Stage

#: The plans that are kept, from a step whose outputs are still in a stage to the last one made.
PLANS = 32


class Memory(NamedTuple):
    stages: Stage
    #: For each step, what remains of its job.
    plans: Ref
    #: For each worker: a tile for chunk states, or a band of them for those that it `keeps`.
    tiles: Ref
    #: Barriers, one for each stage, which every step passes in this order.
    planned: Ref = None
    filled: Ref = None
    drained: Ref = None
    #: The preparers pass this one once, when they have received all that a crew sends them.
    received: Ref = None

    @classmethod
    def of(cls, problem: Problem, stages: int, workers: int, chunk_states: bool) -> "Memory":
        staging = tiles(workers, dtype=problem.dtype) if chunk_states else None
        staging = tiles(workers, problem.key_tiles, dtype=F16) if problem.keeps else staging
        return cls(
            Stage.memory(problem, stages, workers), plgpu.SMEM((PLANS, JOB_WORDS), I32), staging
        )

    def with_barriers(self, workers: int) -> "Memory":
        return Memory(*self[:3], *(x.scratch() for x in self._barriers(workers, 1)))

    def initialize(self, workers: Count, preparers: Count) -> None:
        for barriers, ref in zip(self._barriers(workers, preparers), self[3:], strict=True):
            barriers.initialize(ref)

    def _barriers(self, workers: Count, preparers: Count) -> list[copies.Barriers]:
        counts, stages = (1, 1, workers * warps_per_group()), self.stages.peaks.shape[0]
        ring = [copies.Barriers(stages, warps=count) for count in counts]
        return [*ring, copies.Barriers(warps=preparers)]


class Ring(NamedTuple):
    problem: Problem
    batch: Batch
    memory: Memory
    #: The steps after the block's first that share its plan, as a receiver's do.
    skipped: Any = 0

    @property
    def stages(self) -> int:
        return self.memory.stages.peaks.shape[0]

    @property
    def workers(self) -> int:
        return self.memory.stages.peaks.shape[1]

    def stage(self, n: jax.Array) -> Stage:
        return self.memory.stages.at(self._turn(n)[1])

    def after(self, first: Job) -> "Ring":
        """For a block with that `first` job."""
        return self._replace(skipped=jnp.where(first.receives, jnp.maximum(first.stop - 1, 0), 0))

    def rests(self, first: Job) -> jax.Array:
        """Whether the second worker sleeps through that job, from its second step on.

        It has no band, and to follow the steps would take time from the worker that has one. Only
        a GPU does so, because the interpreter lets nobody miss a barrier's turn.
        """
        return first.receives & (first.bands < self.workers)

    def plan(self, n: jax.Array) -> Job:
        job = Job.read(self._plan_words(n), self.batch.saves is not None)
        return job._replace(step=job.step + jnp.where(n > self.skipped, 0, n))

    def write_plan(self, n: jax.Array, job: Job) -> None:
        job.write(self._plan_words(n))
        self.arrive(self.memory.planned, n - self.skipped)

    def await_plan(self, n: jax.Array) -> None:
        self.wait(self.memory.planned, n - self.skipped)

    def await_stage(self, n: jax.Array) -> None:
        """Until the workers have left the stage of step n."""
        pl.when(n >= self.stages)(lambda: self.wait(self.memory.drained, n - self.stages))

    def send_outputs(self, n: jax.Array, old: Job, results: Any) -> None:
        """Those of the `old` step, if there was one, which had the stage of step n."""
        span, stage, bands = (
            self.span(old),
            self.stage(n),
            jnp.where(n >= self.stages, old.bands, 0),
        )
        if results.out is not None:
            Strip(stage.values).send(span.output(results.out, old.band, old.bands), bands)
        if self.problem.keeps:
            lane, kept = iota(WARP), results.kept
            worker = jnp.minimum(lane >> 2, self.workers - 1)
            scales = pick(stage.kept_scales, worker, lane & (WARPS - 1), size=WARP)
            Strip(stage.spare).send(span.output(kept.writes, old.band, old.bands), bands)
            place = [span.first, span.head, old.band * WARPS + lane]
            inside = (lane < bands * WARPS) & (span.length > 0)
            scatter(kept.write_scales, place, scales, inside, LANES)

    def fetch_values(self, n: jax.Array, job: Job) -> None:
        """They take the place of the outputs."""
        Strip(self.stage(n).values).fetch(self.span(job).v(job.band, job.bands), job.bands)

    def span(self, job: Job) -> Span:
        return job.span(self.problem, self.batch)

    def wait(self, barriers: Ref, n: jax.Array) -> None:
        passed, place = self._turn(n)
        copies.wait(barriers.at[place], passed)

    def is_passed(self, barriers: Ref, n: jax.Array) -> jax.Array:
        passed, place = self._turn(n)
        return copies.is_passed(barriers.at[place], passed)

    def arrive(self, barriers: Ref, n: jax.Array) -> None:
        copies.warp_arrives(barriers.at[self._turn(n)[1]])

    def stand_in(self, n: jax.Array) -> None:
        """For a worker that `rests`."""
        copies.stand_in(self.memory.drained.at[self._turn(n)[1]])

    def _plan_words(self, n: jax.Array) -> Ref:
        return self.memory.plans.at[jnp.maximum(n - self.skipped, 0) & (PLANS - 1)]

    def _turn(self, n: jax.Array) -> tuple[jax.Array, jax.Array]:
        """How often the ring has gone round before a step, and that step's place."""
        rounds = lax.div(n.astype(jnp.uint32), jnp.uint32(self.stages)).astype(I32)
        return rounds, n - rounds * self.stages
