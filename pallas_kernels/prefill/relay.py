"""Prepared steps on their way from a crew's senders to its receivers, through the L2 cache.

A crew has a ring of places. Each place has a counter, to which its sender and then every receiver
add one for each step. So they wait for each other, and all of a crew's blocks must run at once.
"""

from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import handover
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.warps import sync_warp
from pallas_kernels.mosaic.windows import drain_fetches
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.problem import Problem
from pallas_kernels.prefill.stage import Stage


class Relay(NamedTuple):
    #: With an entry for each place. v stays where it is, as q and k do unless they are scaled.
    stages: Stage
    counters: Any

    @classmethod
    def of(cls, problem: Problem, counters: Any) -> "Relay":
        """The `counters` start at zero."""
        like = Stage.memory(problem, counters.shape[0], 1)._replace(
            values=None, peaks=None, spare=None, kept_scales=None
        )
        like = like if problem.scales_probes else like._replace(probes=None)
        return cls(Stage(*(x and Output(x.shape, x.dtype) for x in like)), counters)

    def await_place(self, job: Job, stage: Stage) -> None:
        counter, before, _ = self._place(job, stage)
        pl.when(before > 0)(lambda: handover.await_count(counter, before, receives=False))

    def send(self, job: Job, stage: Stage) -> None:
        """Starts the copies, after `await_place`."""
        sync_warp()
        handover.send(self._place(job, stage)[2])

    def release(self, job: Job, stage: Stage) -> None:
        """Waits for those copies, and lets the receivers have them."""
        handover.add_one(self._place(job, stage)[0], sent=True)

    def await_step(self, job: Job, stage: Stage) -> None:
        counter, before, _ = self._place(job, stage)
        handover.await_count(counter, before + 1, receives=True)

    def receive(self, job: Job, stage: Stage) -> None:
        """Starts the copies, after `await_step`."""
        handover.receive(self._place(job, stage)[2])

    def confirm(self, job: Job, stage: Stage) -> None:
        """Waits for all of this warp's fetches."""
        drain_fetches()
        handover.add_one(self._place(job, stage)[0], sent=False)

    def _place(self, job: Job, stage: Stage) -> tuple[Ref, jax.Array, handover.Pairs]:
        """Of the job's first step: its counter, what earlier steps add to that, and its memory."""
        crew = job.crew
        place = crew.first_place + (job.step & ((1 << crew.place_bits) - 1))
        before = (job.step >> crew.place_bits) * (1 + crew.receivers)
        pairs = [
            pair for pair in zip(self.stages.at(place), stage, strict=True) if pair[0] is not None
        ]
        return self.counters.at[place], before, pairs
