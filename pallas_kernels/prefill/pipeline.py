"""A block's roles. Preparers fill a ring of stages, and workers take their bands through them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import ceil_div, shared_bytes, warpgroup
from pallas_kernels.mosaic.layouts import THREADS, WARP
from pallas_kernels.mosaic.target import has, interpreting
from pallas_kernels.prefill.jobs import Job
from pallas_kernels.prefill.preparer import Preparer
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.relay import Relay
from pallas_kernels.prefill.ring import Memory, Ring
from pallas_kernels.prefill.worker import Serve, Worker
from pallas_kernels.spec import Device

#: The registers of an SM for each thread of a warpgroup, and those that a preparer needs.
REGISTERS, PREPARER_REGISTERS = 512, 104
#: The numbers of stages and of preparers, and with those of workers, best first.
RINGS = [*((n, n) for n in range(8, 4, -1)), (8, 4), (4, 4), (3, 3)]
SIZES = [*((2, *x) for x in RINGS), *((1, *x) for x in (*RINGS, (2, 2)))]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    problem: Problem
    #: Warpgroups.
    workers: int
    stages: int
    #: Warps.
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
        return self.workers + (1 if interpreting() else self._preparers)

    def memory(self) -> Memory:
        return Memory.of(self.problem, self.stages, self.workers, self.chunk_states).with_barriers()

    def run(
        self,
        memory: Memory,
        batch: Batch,
        claim: Callable[[jax.Array], Job],
        serve: Serve,
        out: Ref = None,
        at_first: Callable[[jax.Array], None] = lambda worker: None,
        pool: Ref = None,
        relay: Relay | None = None,
    ) -> None:
        """`claim(is_first)` gives the block's next job, and each of its bands is `serve`d.

        While the first step is being prepared, the workers call `at_first`. States are prefetched
        from the `pool`, if it is given.
        """
        memory.initialize()
        await_inputs()
        ring, role = Ring(self.problem, batch, memory), warpgroup(self.warpgroups)
        each, own = REGISTERS // self.warpgroups // 8 * 8, self._worker_registers(has("wgmma"))
        spare = (each * self.warpgroups - self.workers * own) // self._preparers // 8 * 8
        uneven = own > each and has("wgmma") and not interpreting()

        def work() -> None:
            if uneven:
                plgpu.set_max_registers(own, action="increase")
            at_first(role)
            Worker(ring, role).run(serve)

        def prepare() -> None:
            if uneven:
                plgpu.set_max_registers(spare, action="decrease")
            Preparer(ring, self.preparers, claim, out, pool, relay).run()

        lax.cond(role < self.workers, work, prepare)

    @property
    def _preparers(self) -> int:
        """Their warpgroups."""
        return ceil_div(self.preparers, THREADS // WARP)

    def _worker_registers(self, wgmma: bool) -> int:
        """For a band and a step's tokens. wgmma needs the band's rounded copy all at once."""
        offsets = 48 * self.problem.summarizes
        return (48 if wgmma else 36) * self.problem.key_tiles + 56 + offsets

    def _fits(self, device: Device) -> bool:
        """Only Hopper can give its roles different numbers of registers."""
        own = self._worker_registers(wgmma := device.has("wgmma"))
        registers = self.workers * own + self._preparers * (PREPARER_REGISTERS if wgmma else own)
        memory = Memory.of(self.problem, self.stages, self.workers, self.chunk_states)
        return registers <= REGISTERS and shared_bytes(memory) + 3 * 1024 < device.smem_bytes
