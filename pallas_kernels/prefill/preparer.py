"""A warp that owns a stage of the ring, or two.

When the workers have drained one, it sends their outputs off, fetches its next step and prepares
it. The preparers also plan the steps, in turn and a little further ahead, so the tokens and states
of the next job are on their way while this one is being worked on.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import prefetch
from pallas_kernels.mosaic.strips import Strip
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.mosaic.tiles import TILE
from pallas_kernels.mosaic.warps import own_warp, sync_warp, warps_per_group
from pallas_kernels.mosaic.windows import publish
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.prepare import begin_preparing, fetch_probes, find_peaks, split_values
from pallas_kernels.prefill.problem import RESUMED
from pallas_kernels.prefill.relay import Relay
from pallas_kernels.prefill.ring import Ring

#: The steps that are planned beyond the stages, and that a state is prefetched ahead of its job.
#: More would crowd the L2 cache.
LEAD, STATE_LEAD = 1, 4


class Preparer(NamedTuple):
    ring: Ring
    #: How many there are. That divides the number of stages.
    count: int
    claim: Callable[[jax.Array], Job]
    out: Ref
    pool: Ref
    relay: Relay | None

    def run(self) -> None:
        """In turn t it fills the stage of an earlier step, and plans step t.

        It carries nothing from turn to turn, so the interpreter's one warp can take them all.
        """
        ring, stages = self.ring, self.ring.stages
        stride = 1 if interpreting() else self.count

        def turn(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            t, n = carry[0], carry[0] - stages - LEAD
            more = lax.cond(n >= 0, lambda: self._fill(n), lambda: jnp.int32(1))
            pl.when((more >= 0) & (t > 0))(lambda: ring.wait(ring.memory.planned, t - 1))
            pl.when(more > 0)(lambda: self._plan(t))
            return t + stride, more

        first = jnp.int32(0) if interpreting() else own_warp() - ring.workers * warps_per_group()
        more = jnp.where(first < self.count, 1, -stages)
        lax.while_loop(lambda carry: carry[1] > stride - stages, turn, (first, more))

    def _plan(self, n: jax.Array) -> None:
        ring, last = self.ring, self.ring.plan(n - 1)
        step = last.step + last.stride
        goes_on = (n > 0) & (last.is_over | (step < last.stop))
        job = lax.cond(goes_on, lambda: last._replace(step=step), lambda: self.claim(n == 0))
        ring.write_plan(n, job)
        ring.arrive(ring.memory.planned, n)
        span = ring.span(job)
        v = span.v(job.band, job.bands)
        pl.when((span.length > 0) & ~job.receives)(span.prefetch)
        pl.when((span.length > 0) & (v.columns > 0))(v.prefetch)

    def _fill(self, n: jax.Array) -> jax.Array:
        """Returns 1 while the jobs last, 0 at the step that says they are over, and then less."""
        ring, problem, relay = self.ring, self.ring.problem, self.relay
        job, stage = ring.plan(n), ring.stage(n)
        span = ring.span(job)

        def prepare() -> None:
            self._await_stage(n)
            finish = begin_preparing(span, stage)
            self._swap_values(n, job)
            finish()
            if relay:
                again = ring.plan(n)  # Or it would stay in registers.
                pl.when(again.sends)(lambda: relay.send(again, stage))

        def receive() -> None:
            assert relay
            relay.await_step(job, stage)
            self._await_stage(n)
            if not problem.heads.kda:
                fetch_probes(span, stage)
            relay.receive(job, stage)
            self._swap_values(n, job)
            relay.confirm(job, stage)

        def fill() -> jax.Array:
            lax.cond(job.receives, receive, prepare) if relay else prepare()
            sync_warp()
            if problem.outputs:
                bands = ring.plan(n).bands
                for count in range(1, ring.workers + 1):
                    pl.when(bands == count)(functools.partial(find_peaks, problem, stage, count))
            elif stage.remainders is not None:
                split_values(stage)
            publish()
            return jnp.int32(1)

        def skip() -> jax.Array:
            self._await_stage(n)
            self._send_outputs(n)
            return jnp.where(job.is_over, -job.step, 1)

        more = lax.cond(span.length > 0, fill, skip)
        pl.when(more >= 0)(lambda: ring.arrive(ring.memory.filled, n))
        return more

    def _await_stage(self, n: jax.Array) -> None:
        ring = self.ring
        pl.when(n >= ring.stages)(lambda: ring.wait(ring.memory.drained, n - ring.stages))

    def _send_outputs(self, n: jax.Array) -> None:
        ring = self.ring
        if ring.problem.outputs:
            old = ring.plan(n - ring.stages)
            window = ring.span(old).output(self.out, old.band, old.bands)
            Strip(ring.stage(n).values).send(window, jnp.where(n >= ring.stages, old.bands, 0))

    def _swap_values(self, n: jax.Array, job: Job) -> None:
        """Step n's values take the place of the outputs in its stage."""
        ring, soon = self.ring, n - max(self.ring.stages - STATE_LEAD, 0)
        self._send_outputs(n)
        Strip(ring.stage(n).values).fetch(ring.span(job).v(job.band, job.bands), job.bands)
        if self.pool is not None:
            pl.when(soon >= 0)(lambda: self._prefetch_state(ring.plan(soon)))

    def _prefetch_state(self, job: Job) -> None:
        sequence, V = job.sequence, self.ring.problem.heads.V
        reads = (job.step == 0) & sequence.live & (sequence.origin == RESUMED)

        @pl.loop(0, jnp.where(reads, job.bands, 0))
        def _band(i: jax.Array) -> None:
            rows = pl.ds(jnp.minimum((job.band + i) * TILE, V - TILE), TILE)
            prefetch(self.pool.at[sequence.slot, job.head, rows], by_warp=True)
