"""Takes 64 rows of a state through a run of chunks, with one warpgroup feeding the others."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Packing, first_chunk
from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import Count
from pallas_kernels.mosaic.layouts import BF16, F32, MMA, floats, load, swizzled
from pallas_kernels.mosaic.tensor_cores import matmuls
from pallas_kernels.prefill.problem import (
    KEY_SCALE,
    QUERY_SCALE,
    SIZE,
    STATE_SCALE,
    Batch,
    Prepared,
    Problem,
)
from pallas_kernels.spec import CHUNK

#: Rows of state that one warpgroup holds.
ROWS = 64


@dataclasses.dataclass(frozen=True)
class Run:
    """Chunks `begin` to `stop` of one sequence, which has the tokens from `start` to `end`."""

    sequence: jax.Array
    start: jax.Array
    end: jax.Array
    begin: jax.Array
    stop: jax.Array

    @classmethod
    def of(cls, packing: Packing, sequence: jax.Array, piece: jax.Array, pieces: Count) -> "Run":
        """One of `pieces` equal runs. The last ones of a short sequence are empty."""
        start, end = packing.span(sequence)
        chunks = lax.div(end - start + CHUNK - 1, CHUNK)
        each = lax.div(chunks + pieces - 1, pieces)
        begin, stop = (jnp.minimum(p * each, chunks) for p in (piece, piece + 1))
        return cls(sequence, start, end, begin, stop)

    def tokens(self, chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A chunk's first token, and how many it has."""
        first = self.start + chunk * CHUNK
        return first, jnp.minimum(self.end - first, CHUNK)


class Stages(NamedTuple):
    """A pipeline's shared memory, with an entry for each stage."""

    q: Ref
    k: Ref
    v: Ref
    mixers: Ref
    scales: Ref
    filled: Ref
    drained: Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    problem: Problem
    #: Warpgroups that compute: 2 for a whole head, 1 for half of one.
    workers: int
    stages: int
    #: Whether outputs are wanted, which is what q is for.
    reads: bool

    @property
    def filled(self) -> copies.Barriers:
        return copies.Barriers(self.stages, copies=3 + self.reads + self.workers)

    @property
    def drained(self) -> copies.Barriers:
        return copies.Barriers(self.stages, warpgroups=self.workers)

    def scratch(self) -> Stages:
        matrix = swizzled((self.stages, CHUNK, SIZE), BF16)
        return Stages(
            q=matrix if self.reads else None,
            k=matrix,
            v=swizzled((self.stages, self.workers, CHUNK, ROWS), BF16),
            mixers=matrix,
            scales=floats(self.stages, 4, CHUNK),
            filled=self.filled.scratch(),
            drained=self.drained.scratch(),
        )

    def start(self, smem: Stages) -> None:
        self.filled.initialize(smem.filled)
        self.drained.initialize(smem.drained)
        await_inputs()

    def specialize(self, feed: Callable[[], None], work: Callable[[jax.Array], None]) -> None:
        """The last warpgroup runs `feed`, and gives most of its registers to those that `work`."""
        worker = lax.axis_index("warpgroup")

        def role(registers: int, action: str, run: Callable[[], None]) -> None:
            if self.workers > 1:
                plgpu.set_max_registers(registers, action=action)  # type: ignore[arg-type]
            run()

        lax.cond(
            worker == self.workers,
            lambda: role(40, "decrease", feed),
            lambda: role(232, "increase", lambda: work(worker)),
        )

    def feed(
        self, batch: Batch, ready: Prepared, smem: Stages, run: Run, head: jax.Array, first_row: Any
    ) -> None:
        problem = self.problem

        @pl.loop(0, run.stop - run.begin)
        def _chunk(i: jax.Array) -> None:
            stage, passed = lax.rem(i, self.stages), lax.div(i, self.stages)
            pl.when(passed > 0)(lambda: copies.wait(smem.drained.at[stage], passed - 1))
            number = first_chunk(run.start, run.sequence, CHUNK) + run.begin + i
            first, count = run.tokens(run.begin + i)
            direct, staged, copy = problem.staging(count, run.sequence, number)
            filled = smem.filled.at[stage]

            def fetch(sources: list[Any], *leading: Any) -> None:
                (q, q_column), (k, k_column), (v, v_column) = sources
                copies.copy_in(k, (*leading, k_column), smem.k.at[stage], filled)
                if self.reads:
                    copies.copy_in(q, (*leading, q_column), smem.q.at[stage], filled)
                for w in range(self.workers):
                    corner = *leading, v_column + first_row + w * ROWS
                    copies.copy_in(v, corner, smem.v.at[stage, w], filled)

            copied = [(ready.staged, column) for column in problem.heads.starts(head)]
            pl.when(staged)(lambda: fetch(copied, copy, 0))
            pl.when(direct)(lambda: fetch(problem.sources(batch.tokens, head), first))
            copies.copy_in(ready.mixers, (number, head, 0, 0), smem.mixers.at[stage], filled)
            copies.copy_in(
                ready.scales, (number, head, 0, 0), smem.scales.at[stage], filled, swizzle=False
            )

    def advance(
        self,
        smem: Stages,
        run: Run,
        worker: jax.Array,
        state: jax.Array,
        *,
        with_values: Any = True,
        on_state: Callable[[jax.Array, jax.Array], None] = lambda chunk, state: None,
        on_output: Callable[[jax.Array, jax.Array], None] = lambda chunk, output: None,
    ) -> jax.Array:
        """Returns the state after the run.

        Everything is transposed, with a column for each token, so that the state and what comes
        from it are the operands that the tensor cores can take from registers. The callbacks get
        the state before each chunk and its output [rows, tokens], while those cores are busy.
        """
        shape, count = (ROWS, CHUNK), run.stop - run.begin

        def chunk(i: jax.Array, state: jax.Array) -> jax.Array:
            stage = lax.rem(i, self.stages)
            k, scales = smem.k.at[stage], smem.scales.at[stage]
            mixers = smem.mixers.at[stage, :, :CHUNK], smem.mixers.at[stage, :, CHUNK:]
            rounded = state.astype(BF16)
            copies.wait(smem.filled.at[stage], lax.div(i, self.stages))
            values = plgpu.load(smem.v.at[stage, worker].T, layout=MMA.layout)
            probes = [k, smem.q.at[stage]] if self.reads else [k]
            predicted, *old = matmuls(
                *(([(rounded, x.T)], None) for x in probes),
                meanwhile=lambda: on_state(run.begin + i, state),
            )
            values = values.astype(F32)
            values = values if with_values is True else jnp.where(with_values, values, 0.0)
            rest = (values - predicted * MMA.load_columns(scales.at[KEY_SCALE], shape)).astype(BF16)
            starts = [None, *(x * MMA.load_columns(scales.at[QUERY_SCALE], shape) for x in old)]
            update, *output = matmuls(
                *(([(rest, m.T)], s) for m, s in zip(mixers, starts, strict=False))
            )
            [state] = matmuls(
                ([(update.astype(BF16), k)], state * scales[STATE_SCALE, 0]),
                meanwhile=lambda: on_output(run.begin + i, *output) if output else None,
            )

            @pl.when(i + self.stages < count)
            def _release() -> None:
                copies.arrive(smem.drained.at[stage])

            return state

        return lax.fori_loop(0, count, chunk, state)


def initial_state(state: Ref, fresh: Ref, sequence: jax.Array) -> jax.Array:
    """Rows of a live sequence's state in the pool, or zeros if it is fresh."""
    rows = load(state, MMA.layout)
    return rows if fresh is None else jnp.where(fresh[sequence] != 0, 0.0, rows)
