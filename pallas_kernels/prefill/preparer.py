"""A warp that owns a stage of the ring, or two.

When the workers have drained one, it sends their outputs off, fetches its next step and prepares
it. The preparers also plan the steps, in turn and a little further ahead, so the tokens and states
of the next job are on their way while this one is being worked on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import Index, prefetch
from pallas_kernels.mosaic.launch import Count
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.prepare import begin_preparing, complete
from pallas_kernels.prefill.problem import RESUMED
from pallas_kernels.prefill.receiver import receive
from pallas_kernels.prefill.relay import Relay
from pallas_kernels.prefill.ring import Ring

#: The steps that are planned beyond the stages, and that a state is prefetched ahead of its job.
#: More would crowd the L2 cache.
LEAD, STATE_LEAD = 1, 4


class Preparer(NamedTuple):
    ring: Ring
    #: How many there are. That divides the number of stages.
    warps: Count
    claim: Callable[[bool], Job]
    results: Any
    pool: Ref
    relay: Relay | None

    def run(self, own: jax.Array) -> None:
        """`own` is this warp's number."""
        ring, start = self.ring, jnp.int32(0)

        def next_turn(t: Index) -> jax.Array:
            """This warp's first from t on."""
            return t + (own - t) % self.warps

        pl.when(own == 0)(lambda: self._announce(start, self.claim(True)))
        ring.await_plan(start)
        if not self.relay:
            return self._take_turns(next_turn(1), 0, 0)
        ring = ring.after(job := ring.plan(start))
        received, sent = (jnp.where(x, job.steps, 0) for x in (job.receives, job.sends))
        first = next_turn(LEAD) - LEAD
        receive(ring, self.relay, self.results, job._replace(stop=received), first, self.warps)
        self._replace(ring=ring)._take_turns(next_turn(ring.skipped + 1), received, sent)

    def _take_turns(self, first: jax.Array, received: Index, sent: Index) -> None:
        """In turn t it fills the stage of an earlier step, and plans step t.

        A block in a crew has already `received` its first steps, or they are to be `sent`.
        """
        ring, stages = self.ring, self.ring.stages

        def turn(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            t, n = carry[0], carry[0] - stages - LEAD
            more = lax.cond(n >= received, lambda: self._fill(n, sent), lambda: jnp.int32(1))
            pl.when((more >= 0) & (t - 1 > ring.skipped))(lambda: ring.await_plan(t - 1))
            pl.when(more > 0)(lambda: self._plan(t))
            return t + self.warps, more

        lax.while_loop(lambda carry: carry[1] > self.warps - stages, turn, (first, jnp.int32(1)))

    def _plan(self, n: jax.Array) -> None:
        last = self.ring.plan(n - 1)
        step = last.step + last.stride
        goes_on = last.is_over | (step < last.stop)
        job = lax.cond(goes_on, lambda: last._replace(step=step), lambda: self.claim(False))
        self._announce(n, job)

    def _announce(self, n: jax.Array, job: Job) -> None:
        """A sender prefetches the values for its receivers."""
        problem, span = self.ring.problem, self.ring.span(job)
        self.ring.write_plan(n, job)
        v = span.v(job.band, jnp.where(job.sends, problem.bands, job.bands))
        pl.when(span.length > 0)(span.prefetch)
        pl.when((span.length > 0) & (v.columns > 0))(lambda: v.prefetch(problem.heads.V))

    def _fill(self, n: jax.Array, sent: Index) -> jax.Array:
        """Returns 1 while the jobs last, 0 at the step that says they are over, and then less."""
        ring, relay = self.ring, self.relay
        job, stage = ring.plan(n), ring.stage(n)
        span = ring.span(job)

        def send_outputs() -> None:
            if self.results is not None:
                ring.send_outputs(n, ring.plan(n - ring.stages), self.results)

        def release() -> None:
            """What this warp sent in its last turn. It can wait for that beside its fetches."""
            if relay:
                last = n - self.warps
                pl.when((last >= 0) & (last < sent))(lambda: relay.release(ring.plan(last), stage))

        def fill() -> jax.Array:
            ring.await_stage(n)
            finish = begin_preparing(span, stage)
            send_outputs()
            ring.fetch_values(n, job)
            if self.pool is not None:
                soon = n - max(ring.stages - STATE_LEAD, 0)
                pl.when(soon >= 0)(lambda: self._prefetch_state(ring.plan(soon)))
            release()
            if relay:
                pl.when(n < sent)(lambda: relay.await_place(job, stage))
            finish()
            again = ring.plan(n)  # Or it would stay in registers.
            if relay:
                pl.when(n < sent)(lambda: relay.send(again, stage))
            complete(ring.problem, stage, again.bands)
            return jnp.int32(1)

        def skip() -> jax.Array:
            ring.await_stage(n)
            send_outputs()
            release()
            return jnp.where(job.is_over, -job.step, 1)

        more = lax.cond(span.length > 0, fill, skip)
        pl.when(more >= 0)(lambda: ring.arrive(ring.memory.filled, n))
        return more

    def _prefetch_state(self, job: Job) -> None:
        sequence, V = job.sequence, self.ring.problem.heads.V
        reads = (job.step == 0) & sequence.live & (sequence.origin == RESUMED)

        @pl.loop(0, jnp.where(reads, job.bands, 0))
        def _band(i: jax.Array) -> None:
            rows = pl.ds(jnp.minimum((job.band + i) * TILE, V - TILE), TILE)
            prefetch(self.pool.at[sequence.slot, job.head, rows], by_warp=True)
