"""Prefill for long sequences. A block takes one band of a head through chunks that others prepare.

Few sequences leave most SMs idle. So the blocks that start first prepare, and some of them
soon make room for the blocks that scan, which follow close behind the others.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import handover, target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Count, launch, unravel, warpgroup
from pallas_kernels.mosaic.target import Live
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.feeder import Run, feed
from pallas_kernels.prefill.jobs import Jobs, preparers, slots
from pallas_kernels.prefill.pipeline import Pipeline, Stages, limit_registers
from pallas_kernels.prefill.prepare import memory
from pallas_kernels.prefill.problem import Batch, Problem, Sequence
from pallas_kernels.prefill.results import Results, Writer
from pallas_kernels.prefill.workspace import Workspace, engine_copies
from pallas_kernels.spec import Array, InPlace

#: On an H100, an SM's time to prepare one head of a chunk, over that to take a band through it.
PREPARING = {"gdn": 3.1, "kda": 8.6}


def scan(
    problem: Problem, batch: Batch, pool: InPlace, results: Results, shortest: int | None = None
) -> tuple[Array, ...]:
    """Does all there is to do, or else serves only the sequences of at least `shortest` tokens."""
    heads, (pipeline, smem) = problem.heads, _plan(problem)
    alone, shortest = shortest is None, shortest or 1
    workspace = Workspace.of(problem, batch, shortest, flags=True)
    probes = problem.sequences if alone else probe_count(problem, shortest)
    scanning = heads.HV * problem.bands
    jobs = Jobs.of(problem, workspace, _leaving(problem, scanning * (probes if alone else 1)))
    warpgroups = max(preparers(problem), 2)

    def body(block: jax.Array, jobs: Jobs, batch: Batch, workspace: Workspace, *refs: Any) -> None:
        pool, results, probes, stages, scratch = refs
        stages = stages._replace(v=scratch) if heads.kda else stages
        pipeline.start(stages)
        ticket = handover.take_ticket(block, workspace.flags.at[jobs.count], stages.chunks.scales)

        def band_of_a_sequence() -> None:
            index, head, band = unravel(ticket - jobs.blocks, (0, heads.HV, problem.bands))
            if alone:
                sequence, served = batch.sequence(index, pool), jnp.bool_(True)
            else:
                sequence, served = long_sequence(batch, workspace.shortest, pool, index, probes)
            run = Run(sequence, head, jnp.int32(0), sequence.chunks)
            writer = Writer(problem, results, pool, sequence, head, band)

            def work() -> None:
                windows = problem.band(pool.at[sequence.slot, head], band)
                first = Band.of(problem, batch.initial(sequence, windows))
                spans = run.spans(problem, batch)
                writer.finish(pipeline.walk(stages, 0, run.length, spans, band, first, writer))

            def others() -> None:
                limit_registers(warpgroups, 120, "decrease")
                fetches = sequence.live & served & (warpgroup(warpgroups) == 1)
                pl.when(fetches)(lambda: feed(pipeline, batch, workspace, stages, run, band))

            def worker() -> None:
                limit_registers(warpgroups, 256, "increase")
                pl.when(sequence.live & served)(work)
                if alone:
                    writer.zero_unused(batch.packing)

            lax.cond(warpgroup(warpgroups) == 0, worker, others)

        lax.cond(
            ticket < jobs.blocks,
            lambda: jobs.run(problem, ticket, batch, workspace, pool, (stages.chunks, scratch)),
            band_of_a_sequence,
        )

    buffers = jobs, batch, workspace, pool, results, Live(probes), *smem
    blocks = jobs.blocks.value + probes * scanning
    made = launch(body, *buffers, name="prefill_scan", blocks=blocks, warpgroups=warpgroups)
    return made[-1 if results.states is None else -2 :]


def _leaving(problem: Problem, scanning: int) -> int:
    """How many SMs start to scan at once. With none, all the preparing comes first.

    Nothing in between pays: chunks that wait for long drop out of the L2 cache.
    """
    sms = target.current().device.sms
    work = scanning / problem.bands * PREPARING["kda" if problem.heads.kda else "gdn"]
    return scanning if scanning < sms and work / (sms - scanning) < work / sms + 1 else 0


def _plan(problem: Problem) -> tuple[Pipeline, tuple[Stages, Ref]]:
    """Both kinds of block use the same shared memory. KDA's v takes the place of its scratch."""
    count = slots(problem)
    pipeline = Pipeline(problem, 1, count, engine_copies(problem))
    chunks, scratch = memory(problem, count)
    stages = pipeline.scratch(chunks)
    return pipeline, (stages._replace(v=None) if problem.heads.kda else stages, scratch)


def probe_count(problem: Problem, shortest: int) -> int:
    """A long sequence is known by its number or, if those are more, by a token that it holds."""
    return min(problem.sequences, problem.tokens // shortest)


def long_sequence(
    batch: Batch, shortest: Count, pool: Ref, probe: jax.Array, probes: Count
) -> tuple[Sequence, jax.Array]:
    """The sequence of a probe, and whether it is long and no other probe's."""
    packing, last = batch.packing.in_order(), (probe + 1) * shortest - 1
    by_number = probes == packing.sequences
    sequence = batch.sequence(
        jnp.where(by_number, probe, packing.find_sequence(last, packing.start)), pool
    )
    first_probe = (sequence.start > last - shortest) & (sequence.start <= last)
    return sequence, (sequence.length >= shortest) & (by_number | first_probe)
