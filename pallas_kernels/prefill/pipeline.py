"""A block's roles. Preparers fill a ring of stages, and workers take their bands through them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import Count, shared_bytes, warpgroup
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.mosaic.warps import own_warp, warps_per_group
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.preparer import Preparer
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.relay import Relay
from pallas_kernels.prefill.ring import Memory, Ring
from pallas_kernels.prefill.worker import Serve, Worker
from pallas_kernels.spec import Device

#: The registers of an SM for each thread of a warpgroup, and those that a preparer needs.
REGISTERS, PREPARER_REGISTERS = 512, 104
#: The numbers of stages, and of the warpgroups that fill them. With those of workers, best first.
RINGS = [*((n, 2) for n in range(8, 4, -1)), (8, 1), (4, 1), (3, 1)]
SIZES = [*((2, *x) for x in RINGS), *((1, *x) for x in (*RINGS, (2, 1)))]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    problem: Problem
    #: Warpgroups, of which a launch may use fewer. The others then prepare too.
    workers: int
    stages: int
    #: Warpgroups.
    preparers: int
    chunk_states: bool

    @classmethod
    def of(cls, problem: Problem, device: Device, chunk_states: bool, most_workers: int = 2) -> Any:
        """The largest that fits an SM, or None."""
        pipelines = (cls(problem, *x, chunk_states) for x in SIZES if x[0] <= most_workers)
        return next((x for x in pipelines if x._fits(device)), None)

    @property
    def warpgroups(self) -> int:
        """In the interpreter one takes all the preparers' turns."""
        return self.workers + (1 if interpreting() else self.preparers)

    def memory(self, workers: int) -> Memory:
        memory = Memory.of(self.problem, self.stages, self.workers, self.chunk_states)
        return memory.with_barriers(workers)

    def run(
        self,
        memory: Memory,
        workers: Count,
        batch: Batch,
        claim: Callable[[bool], Job],
        serve: Serve,
        results: Any = None,
        at_first: Callable[[jax.Array], None] = lambda worker: None,
        pool: Ref = None,
        relay: Relay | None = None,
    ) -> None:
        """`claim(is_first)` gives the block's next job, and each of its bands is `serve`d.

        While the first step is being prepared, the workers call `at_first`. States are prefetched
        from the `pool`, if it is given.
        """
        others = (self.warpgroups - workers) * warps_per_group()
        warps: Count = 1 if interpreting() else jnp.minimum(others, self.stages)
        memory.initialize(workers, warps)
        await_inputs()
        ring, group = Ring(self.problem, batch, memory), warpgroup(self.warpgroups)
        worker = self.warpgroups - 1 - group  # A scheduler prefers the last of its warps.
        each, own = REGISTERS // self.warpgroups // 8 * 8, self._worker_registers(has("wgmma"))
        spare = (each * self.warpgroups - self.workers * own) // self.preparers // 8 * 8
        uneven = own > each and has("wgmma") and not interpreting()

        def work() -> None:
            if uneven:
                plgpu.set_max_registers(own, action="increase")
            at_first(worker)
            Worker(ring, worker).run(serve)

        def prepare() -> None:
            if uneven:
                plgpu.set_max_registers(spare, action="decrease")
            warp = group if interpreting() else own_warp()
            pl.when(warp < warps)(
                lambda: Preparer(ring, warps, claim, results, pool, relay).run(warp)
            )

        lax.cond(worker < workers, work, prepare)

    def _worker_registers(self, wgmma: bool) -> int:
        """For a band and a step's tokens. wgmma needs the band's rounded copy all at once."""
        offsets = 48 * self.problem.summarizes
        return (48 if wgmma else 36) * self.problem.key_tiles + 56 + offsets

    def _fits(self, device: Device) -> bool:
        """Only Hopper can give its roles different numbers of registers."""
        own = self._worker_registers(wgmma := device.has("wgmma"))
        registers = self.workers * own + self.preparers * (PREPARER_REGISTERS if wgmma else own)
        memory = Memory.of(self.problem, self.stages, self.workers, self.chunk_states)
        barriers = 4 * 1024  # Each kind is padded, as any buffer is.
        return registers <= REGISTERS and shared_bytes(memory) + barriers < device.smem_bytes
