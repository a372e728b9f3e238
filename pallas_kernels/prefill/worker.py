"""A warpgroup that takes a band of each job through the stages that the preparers fill."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.strips import band_place
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.warps import own_of_four
from pallas_kernels.prefill import exact
from pallas_kernels.prefill.advance import Band, Outlook, Size, advance
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.retreat import retreat
from pallas_kernels.prefill.ring import Ring
from pallas_kernels.prefill.stage import Stage

#: Gets a step of the sequence and the band before it. Returns the next step that it needs.
Before = Callable[[jax.Array, Band], jax.Array]
#: The same within the steps' own loop, for every step but the first. Also gets whether the band's
#: `size` is known. It must take next to no time where it has nothing to do.
Between = Callable[[jax.Array, Band, bool], None]
#: Gets a job's steps, which it must take if there are any, and a tile for chunk states.
Serve = Callable[["Steps", Ref], None]


class Worker(NamedTuple):
    """It begins each step with that step's stage already filled."""

    ring: Ring
    number: jax.Array

    def run(self, serve: Serve) -> None:
        memory, start = self.ring.memory, jnp.int32(0)
        self.ring.wait(memory.filled, start)
        ring = self.ring.after(job := self.ring.plan(start))
        tile = None if memory.tiles is None else memory.tiles.at[self.number]

        def do_job(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            job = ring.plan(first := carry[0])
            steps, is_own = job.steps, self.number < job.bands
            pl.when(is_own)(lambda: serve(Steps(ring, self.number, job, first), tile))
            end = first + jnp.maximum(steps, 1)  # A job without steps takes a stage too.

            @pl.loop(jnp.where(is_own, first + steps, first), end)
            def _stand_by(n: jax.Array) -> None:
                ring.arrive(memory.drained, n)
                ring.wait(memory.filled, n + 1)

            return end, ring.plan(end).is_over

        def rest() -> jax.Array:
            ring.arrive(memory.drained, start)
            copies.wait(memory.received.at[0], 0)
            ring.wait(memory.filled, job.stop)
            return job.stop

        if not interpreting():
            start = lax.cond(ring.rests(job) & (self.number > 0), rest, lambda: start)
        lax.while_loop(lambda carry: ~carry[1], do_job, (start, ring.plan(start).is_over))


class Steps(NamedTuple):
    """One worker's share of a job, whose steps are those of the ring from `first` on."""

    ring: Ring
    worker: jax.Array
    job: Job
    first: jax.Array

    @property
    def band(self) -> jax.Array:
        return self.job.band + self.worker

    def walk(self, band: Band, before: Before, between: Between | None = None) -> Band:
        ring, job, first = self.ring, self.job, self.first
        offset = first - job.step

        def after(n: jax.Array, band: Band, is_sized: bool) -> None:
            if between:
                between(n + 1 - offset, band, is_sized)

        def some_steps(carry: tuple[jax.Array, Band]) -> tuple[jax.Array, Band]:
            n, band = carry
            stop = jnp.minimum(before(n - offset, band), job.stop)
            n, band = self._advance(n, stop + offset, band, after)
            ring.wait(ring.memory.filled, n)
            return n, band

        return lax.while_loop(lambda x: x[0] < job.stop + offset, some_steps, (first, band))[1]

    def _advance(
        self, n: jax.Array, end: jax.Array, band: Band, after: Between
    ) -> tuple[jax.Array, Band]:
        """Takes step n, and as many of those before `end` as are filled and are nothing special.

        A lone warp pays for every instruction and branch, so that loop has as few as can be.
        """
        ring, problem, memory = self.ring, self.ring.problem, self.ring.memory
        place, warp = band_place(self.worker), own_of_four()
        fast, slow = (retreat, exact.retreat) if problem.retreats else (advance, exact.advance)

        def own_stage(n: jax.Array) -> Stage:
            return ring.stage(n).of_warp(self.worker, warp)

        def look_at(n: jax.Array, band: Band) -> Outlook:
            if interpreting():  # It cannot look at a barrier without waiting.
                return lambda: (jnp.bool_(False), band.size)
            usable, stage = ring.is_passed(memory.filled, n), ring.stage(n)
            outlook = band.outlook(problem, stage, self.worker)
            usable = usable & ~exact.is_strained(stage) if problem.may_reflect else usable

            def conclude() -> tuple[jax.Array, Size]:
                suits, size = outlook()
                return suits & usable & (n < end), size

            return conclude

        def usual_step(carry: tuple[jax.Array, jax.Array, Band]) -> tuple[Any, ...]:
            _, n, band = carry
            look = functools.partial(look_at, n + 1, band)
            goes_on, band = fast(problem, band, own_stage(n), place, look)
            ring.arrive(memory.drained, n)
            after(n, band, True)
            return goes_on, n + 1, band

        def usually() -> tuple[jax.Array, Band]:
            first = jnp.bool_(True), n, band.ready_for(problem, ring.stage(n), self.worker)
            return lax.while_loop(lambda carry: carry[0], usual_step, first)[1:]

        def exactly() -> tuple[jax.Array, Band]:
            advanced = slow(ring.span(ring.plan(n)), band, own_stage(n), place)
            ring.arrive(memory.drained, n)
            after(n, advanced, False)
            return n + 1, advanced

        if not problem.may_reflect:
            return usually()
        return lax.cond(exact.is_strained(ring.stage(n)), exactly, usually)
