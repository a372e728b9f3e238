"""A ring of prepared chunks in shared memory, which the warpgroups of a block all walk through."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.target import has
from pallas_kernels.mosaic.tiles import tiles
from pallas_kernels.mosaic.windows import publish
from pallas_kernels.prefill import exact
from pallas_kernels.prefill.advance import Band, advance
from pallas_kernels.prefill.problem import Chunk, Problem, Span
from pallas_kernels.prefill.results import Writer


class Stages(NamedTuple):
    """A pipeline's shared memory, with an entry for each stage."""

    chunks: Chunk
    #: A tile for each worker. Once that has read it, its results leave through it.
    v: Ref
    filled: Ref
    drained: Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    problem: Problem
    #: Warpgroups that each hold a band.
    workers: int
    stages: int
    #: One warpgroup fills a stage, with the help of this many copies by the copy engine.
    engine_copies: int = 0

    @property
    def _barriers(self) -> tuple[copies.Barriers, copies.Barriers]:
        filled = copies.Barriers(self.stages, copies=self.engine_copies, warpgroups=1)
        return filled, copies.Barriers(self.stages, warpgroups=self.workers)

    def scratch(self, chunks: Chunk) -> Stages:
        v = tiles(self.stages, self.workers, dtype=self.problem.dtype)
        return Stages(chunks, v, *(barriers.scratch() for barriers in self._barriers))

    def start(self, smem: Stages) -> None:
        for barriers, ref in zip(self._barriers, (smem.filled, smem.drained), strict=True):
            barriers.initialize(ref)
        await_inputs()

    def claim(self, smem: Stages, i: jax.Array) -> jax.Array:
        """Waits until the stage of chunk `i` is free, and returns it."""
        stage, passed = lax.rem(i, self.stages), lax.div(i, self.stages)
        pl.when(passed > 0)(lambda: copies.wait(smem.drained.at[stage], passed - 1))
        return stage

    def walk(
        self,
        smem: Stages,
        worker: jax.Array | int,
        count: jax.Array,
        spans: Callable[[jax.Array], Span],
        number: jax.Array,
        band: Band,
        writer: Writer | None = None,
        fill: Callable[[jax.Array], None] | None = None,
    ) -> Band:
        """Takes band `number` through `count` chunks. Workers that fill stages do so in `fill`."""

        def chunk(i: jax.Array, band: Band) -> Band:
            stage = lax.rem(i, self.stages)
            v = smem.v.at[stage, worker]
            if fill:
                fill(i)
            copies.wait(smem.filled.at[stage], lax.div(i, self.stages))
            if not fill and not self.problem.heads.kda:
                publish()  # GDN's q and k were fetched.
            own, problem = smem.chunks.at(stage), self.problem
            marked = exact.is_marked(problem, own.scales) if problem.may_reflect else None

            def on_free() -> None:
                if writer:
                    writer.before(i, band, v)

            def on_output(output: jax.Array) -> None:
                if writer:
                    writer.after(i, output, v)

            def exactly(band: Band) -> Band:
                band, output = exact.advance(spans(i), number, band, v)
                on_output(output)
                return band

            after = advance(problem, band, own, v, on_free, on_output)
            after = after if marked is None else lax.cond(marked, exactly, lambda x: x, after)
            pl.when(i + self.stages < count)(lambda: copies.arrive(smem.drained.at[stage]))
            return after

        return lax.fori_loop(0, count, chunk, band)


def limit_registers(warpgroups: int, registers: int, action: Any) -> None:
    """Three warpgroups start with 168 each, which is too few for one that holds a band."""
    if warpgroups > 2 and has("wgmma"):
        plgpu.set_max_registers(registers, action=action)
