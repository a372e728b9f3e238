"""Prefill in which a job is a head of a whole sequence. There is a block for each SM."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.pipeline import Pipeline
from pallas_kernels.prefill.problem import Batch, Problem
from pallas_kernels.prefill.queue import Queue, Sizes
from pallas_kernels.prefill.relay import Relay
from pallas_kernels.prefill.results import Results, Writer, zero_unused
from pallas_kernels.prefill.ring import Memory
from pallas_kernels.prefill.worker import Steps
from pallas_kernels.spec import Array


def whole(
    problem: Problem,
    batch: Batch,
    pool: Array,
    results: Any,
    crews: bool = True,
    writer: Callable[..., Any] = Writer,
) -> tuple[Array, ...]:
    """With `crews`, several blocks share each head of a long sequence.

    Another `writer` has `results` of its own, with an `out` that may be None, and what is `kept`.
    """
    chunk_states = isinstance(results, Results) and results.states is not None
    pipeline = Pipeline.of(problem, target.current().device, chunk_states, problem.bands)
    sizes = Sizes.of(problem, workers := pipeline.workers)
    queue, counters = Queue.of(problem, sizes, batch, pool, crews)

    def body(block: jax.Array, memory: Memory, batch: Batch, queue: Queue, *refs: Any) -> None:
        pool, results, relay = refs

        def serve(steps: Steps, tile: Ref) -> None:
            job, band = steps.job, steps.band
            sequence, own = job.sequence, writer(problem, results, pool, job, band, tile)

            def advance() -> None:
                first = sequence.initial(problem.band(pool.at[sequence.slot, job.head], band))
                own.finish(steps.walk(Band.of(first), own.before, own.between))

            lax.cond(sequence.live, advance, own.zero_padding)

        def zero(worker: jax.Array) -> None:
            own, count = block * workers + worker, queue.blocks * workers
            if batch.packing.found is None:  # Otherwise every token has a row.
                zero_unused(problem, results, batch.packing, own, count)

        claim = functools.partial(queue.claim, sizes, batch, pool)
        pipeline.run(memory, workers, batch, claim, serve, results, zero, pool, relay)

    size: dict[str, Any] = {"blocks": queue.blocks.value, "warpgroups": pipeline.warpgroups}
    relay = Relay.of(problem, counters)
    buffers = pipeline.memory(workers), batch, queue, pool, results, relay
    made = launch(body, *buffers, name="retreat" if problem.retreats else "prefill", **size)
    return made[: -len(jax.tree.leaves(relay.stages))]
