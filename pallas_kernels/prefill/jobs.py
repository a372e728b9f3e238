"""Blocks that do nothing but prepare chunks and store them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import handover, target
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import ceil_div, launch, shared_bytes, unravel, warpgroup
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.tiles import tiles
from pallas_kernels.prefill.prepare import memory, prepare
from pallas_kernels.prefill.problem import F16, Batch, Chunk, Problem, Span
from pallas_kernels.prefill.workspace import Workspace
from pallas_kernels.spec import Array


class Jobs(NamedTuple):
    """Who prepares what. A job is one key head of a chunk, and the warpgroups take turns.

    After the first turn all but `staying` of the blocks leave, to make room for the scan.
    """

    count: Any
    blocks: Any
    staying: Any

    @classmethod
    def of(cls, problem: Problem, workspace: Workspace, leaving: int = 0) -> "Jobs":
        count, workers = workspace.chunks.scales.shape[0] * problem.heads.H, preparers(problem)
        sms = target.current().device.sms
        blocks = min(sms, count if workspace.flags is None else ceil_div(count, workers))
        return cls(Live(count), Live(blocks), Live(min(blocks, sms - leaving)))

    def run(
        self,
        problem: Problem,
        block: jax.Array,
        batch: Batch,
        workspace: Workspace,
        pool: Array,
        smem: Any,
    ) -> None:
        """`smem` is the `memory` of at least as many warpgroups as there are `preparers`."""
        heads, workers = problem.heads, preparers(problem)
        batch = batch._replace(packing=batch.packing.in_order())
        first_number = functools.partial(workspace.first_number, batch)
        warpgroups = max(workers, 2)
        own = block * workers + warpgroup(warpgroups)
        if (
            workspace.flags is None
        ):  # Nothing follows behind, so a last, partial turn is spread out.
            own = warpgroup(warpgroups) * self.blocks + block

        def job(turn: jax.Array) -> jax.Array:
            return own + jnp.where(turn > 0, self.blocks + (turn - 1) * self.staying, 0) * workers

        def work(turn: jax.Array) -> jax.Array:
            number, key_head = unravel(job(turn), (0, heads.H))
            sequence = batch.sequence(batch.packing.find_sequence(number, first_number), pool)
            i = number - first_number(sequence.row)

            @pl.when(sequence.live & workspace.is_long(sequence) & (i >= 0) & (i < sequence.chunks))
            def _chunk() -> None:
                span = Span(problem, batch.tokens, key_head * heads.group, *sequence.chunk(i))

                @pl.loop(0, heads.group)
                def _head(member: jax.Array) -> None:
                    # Asked for anew, or the address of every tile would stay in a register.
                    worker = warpgroup(warpgroups)
                    chunk, head = smem[0].at(worker), span.head + member
                    prepare(span._replace(head=head), chunk, smem[1].at[worker], member > 0)
                    workspace.send(number, head, chunk)

            # Also for a spare number: under offsets that are out of order, a scan may wait for it.
            if workspace.flags is not None:
                handover.raise_flag(workspace.flags.at[job(turn)])
            return turn + 1

        needed = (batch.packing.longest() >= workspace.shortest) & (warpgroup(warpgroups) < workers)

        def remains(turn: jax.Array) -> jax.Array:
            return needed & (job(turn) < self.count) & ((turn == 0) | (block < self.staying))

        lax.while_loop(remains, work, jnp.int32(0))


def preparers(problem: Problem) -> int:
    """The warpgroups of a block that prepare. KDA and `mma` need more registers than three get."""
    return min(slots(problem), 2 if problem.heads.kda or not target.has("wgmma") else 3)


def slots(problem: Problem) -> int:
    """How many chunks a block's shared memory holds."""
    room = target.current().device.smem_bytes
    return next((count for count in (3, 2) if shared_memory(problem, count) <= room), 1)


def shared_memory(problem: Problem, chunks: int) -> int:
    """The bytes of some chunks, with barriers. In a scan, KDA's v takes its scratch's place."""
    values = () if problem.heads.kda and chunks > 1 else tiles(chunks, dtype=F16)
    return shared_bytes((memory(problem, chunks), values)) + 2048


def prepare_all(problem: Problem, batch: Batch, pool: Array) -> Workspace:
    """A kernel that only prepares."""
    workspace, workers = Workspace.of(problem, batch, 1, flags=False), preparers(problem)
    jobs = Jobs.of(problem, workspace)

    def body(block: jax.Array, jobs: Jobs, batch: Batch, workspace: Workspace, smem: Any) -> None:
        await_inputs()
        jobs.run(problem, block, batch, workspace, pool, smem)

    buffers, size = (jobs, batch, workspace, memory(problem, workers)), max(workers, 2)
    made = launch(body, *buffers, name="prefill_prepare", blocks=jobs.blocks.value, warpgroups=size)
    return workspace._replace(
        chunks=Chunk(*made) if problem.heads.kda else Chunk(None, None, *made)
    )
