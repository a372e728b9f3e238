"""What the roles of a block share. Its steps are numbered through all its jobs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.tiles import tiles
from pallas_kernels.mosaic.warps import warps_per_group
from pallas_kernels.prefill.jobs import JOB_WORDS, Job
from pallas_kernels.prefill.problem import Batch, Problem, Span
from pallas_kernels.prefill.stage import Stage

#: The plans that are kept, from a step whose outputs are still in a stage to the last one made.
PLANS = 32


class Memory(NamedTuple):
    stages: Stage
    #: For each step, what remains of its job.
    plans: Ref
    #: With chunk states, a tile for each worker.
    tiles: Ref
    #: Barriers, one for each stage, which every step passes in this order.
    planned: Ref = None
    filled: Ref = None
    drained: Ref = None

    @classmethod
    def of(cls, problem: Problem, stages: int, workers: int, chunk_states: bool) -> "Memory":
        staging = tiles(workers, dtype=problem.dtype) if chunk_states else None
        return cls(
            Stage.memory(problem, stages, workers), plgpu.SMEM((PLANS, JOB_WORDS), I32), staging
        )

    def with_barriers(self) -> "Memory":
        return Memory(*self[:3], *(x.scratch() for x in self._barriers))

    def initialize(self) -> None:
        for barriers, ref in zip(self._barriers, self[3:], strict=True):
            barriers.initialize(ref)

    @property
    def _barriers(self) -> list[copies.Barriers]:
        stages, workers = self.stages.peaks.shape
        return [copies.Barriers(stages, warps=x) for x in (1, 1, workers * warps_per_group())]


class Ring(NamedTuple):
    problem: Problem
    batch: Batch
    memory: Memory

    @property
    def stages(self) -> int:
        return self.memory.stages.peaks.shape[0]

    @property
    def workers(self) -> int:
        return self.memory.stages.peaks.shape[1]

    def stage(self, n: jax.Array) -> Stage:
        return self.memory.stages.at(self._turn(n)[1])

    def plan(self, n: jax.Array) -> Job:
        return Job.read(self.memory.plans.at[n & (PLANS - 1)], self.batch.saves is not None)

    def write_plan(self, n: jax.Array, job: Job) -> None:
        job.write(self.memory.plans.at[n & (PLANS - 1)])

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

    def _turn(self, n: jax.Array) -> tuple[jax.Array, jax.Array]:
        """How often the ring has gone round before a step, and that step's place."""
        rounds = lax.div(n.astype(jnp.uint32), jnp.uint32(self.stages)).astype(I32)
        return rounds, n - rounds * self.stages
