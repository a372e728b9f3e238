"""Finds the state at the start of each piece of a sequence, so that the pieces can run at once.

A run of steps is an affine map, and its `Summary` comes from the ordinary pipeline, for all pieces
in parallel. Chaining the maps is then exact: nothing relies on old tokens having decayed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.launch import Count, ceil_div, launch, unravel
from pallas_kernels.mosaic.target import Live
from pallas_kernels.prefill.advance import Band
from pallas_kernels.prefill.chain import Maps, read_band
from pallas_kernels.prefill.jobs import Crew, Job
from pallas_kernels.prefill.pipeline import Pipeline
from pallas_kernels.prefill.problem import STEP, Batch, Problem, Sequence
from pallas_kernels.prefill.results import Results, Writer, zero_unused
from pallas_kernels.prefill.ring import Memory
from pallas_kernels.prefill.stage import SUMMARIZED_BANDS
from pallas_kernels.prefill.summary import Summary
from pallas_kernels.prefill.worker import Steps
from pallas_kernels.spec import Array, Device, InPlace

#: M must fit shared memory twice.
WIDEST_KEYS = 128


def useful_pieces(problem: Problem, device: Device) -> int:
    """As many as give each band an SM, or else each pair, but no more than a piece has steps.

    A link of the chain takes as long as a step does in both passes, or a little longer.
    """
    fitting = device.sms // (problem.sequences * problem.heads.HV * problem.bands)
    most = math.isqrt(problem.tokens // STEP // problem.sequences)
    return 2 * fitting if most >= 2 * fitting and problem.bands % 2 == 0 else min(most, fitting)


def summarize(problem: Problem, batch: Batch, pool: Array, pieces: int) -> Maps:
    """A block has some bands of the values, and each of its workers a band of the keys."""
    problem, bands = dataclasses.replace(problem, summarizes=True), SUMMARIZED_BANDS
    pipeline = Pipeline.of(problem, target.current().device, False, problem.key_tiles)
    grid = problem.heads.HV, ceil_div(problem.bands, bands)
    jobs = problem.sequences * (pieces - 1) * math.prod(grid)
    each = _workers(pipeline, jobs * problem.key_tiles)

    def body(block: jax.Array, memory: Memory, batch: Batch, maps: Maps, *sizes: Count) -> None:
        pieces, each = sizes
        parts = lax.div(problem.key_tiles, each)
        row, piece, head, values, keys = unravel(block, (0, pieces - 1, *grid, parts))

        def job() -> Job:
            sequence = batch.sequence(row, pool)
            job = _piece(sequence, head, values * bands, jnp.int32(bands), piece, pieces)
            return job._replace(step=sequence.steps - job.stop, stop=sequence.steps - job.step)

        def serve(steps: Steps, _: None) -> None:
            band, link = keys * each + steps.worker, row * (pieces - 1) + piece
            maps.write(link, head, band, steps.job.band, Summary.of(steps, band))

        pipeline.run(memory, each, batch, _only(job), serve)

    buffers = pipeline.memory(each), batch, Maps.of(problem, pieces), Live(pieces), Live(each)
    blocks = jobs * problem.key_tiles // each
    size: dict[str, Any] = {"blocks": blocks, "warpgroups": pipeline.warpgroups}
    return Maps(*launch(body, *buffers, name="prefill_summarize", **size))


def resume(
    problem: Problem, batch: Batch, pool: InPlace, results: Results, starts: Array, pieces: int
) -> tuple[Array, ...]:
    """Takes each band of each piece from its entry of `starts` through its steps."""
    device, heads = target.current().device, problem.sequences * pieces * problem.heads.HV
    pipeline = Pipeline.of(problem, device, results.states is not None, problem.bands)
    each = _workers(pipeline, heads * problem.bands)
    blocks = heads * ceil_div(problem.bands, each)

    def body(block: jax.Array, memory: Memory, batch: Batch, *refs: Any) -> None:
        pool, results, starts, pieces, each, blocks = refs
        parts = lax.div(problem.bands + each - 1, each)
        row, piece, head, part = unravel(block, (0, pieces, problem.heads.HV, parts))

        def job() -> Job:
            own = part * each, jnp.minimum(problem.bands - part * each, each)
            return _piece(batch.sequence(row, pool), head, *own, piece, pieces)

        def serve(steps: Steps, tile: Ref) -> None:
            job, band = steps.job, steps.band
            writer, is_last = Writer(problem, results, pool, job, band, tile), piece == pieces - 1

            def advance() -> None:
                first = read_band(starts.at[row * pieces + piece, head, band])
                last = steps.walk(Band.of(first), writer.before)
                pl.when(is_last)(lambda: writer.finish(last))

            lax.cond(job.sequence.live, advance, lambda: pl.when(is_last)(writer.zero_padding))

        def zero(worker: jax.Array) -> None:
            own, count = block * each + worker, blocks * each
            zero_unused(problem, results, batch.packing, own, count)

        pipeline.run(memory, each, batch, _only(job), serve, results, zero)

    sizes = map(Live, (pieces, each, blocks))
    buffers = pipeline.memory(each), batch, pool, results, starts, *sizes
    size: dict[str, Any] = {"blocks": blocks, "warpgroups": pipeline.warpgroups}
    return launch(body, *buffers, name="prefill_resume", **size)


def _workers(pipeline: Pipeline, bands: int) -> int:
    """For each block. So many `bands` may have an SM each."""
    return 1 if bands <= target.current().device.sms else pipeline.workers


def _piece(sequence: Sequence, head: Any, band: Any, bands: Any, piece: Any, pieces: Any) -> Job:
    """One of `pieces` equal runs of steps. The last ones of a short sequence are empty."""
    each = lax.div(sequence.steps + pieces - 1, pieces)
    step, stop = (jnp.minimum(p * each, sequence.steps) for p in (piece, piece + 1))
    return Job(head, band, bands, step, stop, Crew(*[jnp.int32(0)] * 4), sequence)


def _only(find: Callable[[], Job]) -> Callable[[bool], Job]:
    """A block of a piece has one job."""
    return lambda is_first: find() if is_first else jax.tree.map(jnp.zeros_like, find())
