"""What the preparers of a crew's receiver do instead: they fetch steps that others have prepared.

A long sequence takes as long as its workers do, and these warps share the workers' schedulers. So
their loop is as short as can be. Its job is the block's first, and has one plan for all its steps.
"""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.launch import Count
from pallas_kernels.mosaic.target import interpreting
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.prepare import complete, fetch_probes
from pallas_kernels.prefill.relay import Relay
from pallas_kernels.prefill.ring import Ring


def receive(
    ring: Ring, relay: Relay, results: Any, job: Job, first: jax.Array, stride: Count
) -> None:
    """Fills the stages of the job's steps from `first` on, `stride` apart."""

    def fill(n: jax.Array) -> jax.Array:
        step, stage = job._replace(step=n), ring.stage(n)
        relay.await_step(step, stage)
        ring.await_stage(n)
        if not ring.problem.scales_probes:
            fetch_probes(ring.span(step), stage)
        relay.receive(step, stage)
        ring.send_outputs(n, job._replace(step=n - ring.stages), results)
        ring.fetch_values(n, step)
        relay.confirm(step, stage)
        complete(ring.problem, stage, job.bands)
        if not interpreting():
            pl.when(ring.rests(job) & (n > 0))(lambda: ring.stand_in(n))
        ring.arrive(ring.memory.filled, n)
        return n + stride

    lax.while_loop(lambda n: n < job.stop, fill, first)
    copies.warp_arrives(ring.memory.received.at[0])
