"""The kernel of the chunks' gradients."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.chunk import Chunk, Memory
from pallas_kernels.backward.jobs import Job, Work, count_blocks, run_jobs
from pallas_kernels.backward.keys import write_gradients
from pallas_kernels.backward.vectors import add_head
from pallas_kernels.backward.writes import find_writes
from pallas_kernels.mosaic.intrinsics import prefetch
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import F32, THREADS
from pallas_kernels.mosaic.parking import PARKED
from pallas_kernels.prefill.problem import Problem
from pallas_kernels.spec import ReadyTokens


def find_gradients(problem: Problem, work: Work) -> ReadyTokens:
    """Of the batch's tokens. In the place of `A_log` is each token's share of its gradient."""
    tokens, memory = work.batch.tokens, Memory.for_gradients(problem)
    blocks, serve = count_blocks(problem, memory), functools.partial(_serve, problem)
    found = ReadyTokens._make([x if x is None else Output(x.shape, x.dtype) for x in tokens])
    shares = None if tokens.A_log is None else Output((problem.tokens, problem.heads.HV), F32)
    found = found._replace(A_log=shares, dt_bias=None)
    work = work._replace(found=found, sums=Output((blocks, 2, problem.key_tiles, *PARKED), F32))
    *made, _ = run_jobs(problem, work, memory, serve, blocks, name="gradients")
    return jax.tree.unflatten(jax.tree.structure(found), made)


def _serve(problem: Problem, work: Work, memory: Memory, job: Job) -> None:
    group = problem.heads.group

    @pl.loop(0, group)
    def _head(member: jax.Array) -> None:
        def prefetch_next() -> None:
            pairs = zip(job._replace(head=job.head + member + 1), Job.upcoming(memory), strict=True)
            upcoming = Job(*(jnp.where(member + 1 < group, *pair) for pair in pairs))
            pl.when(upcoming.inputs > 0)(lambda: _prefetch(work.chunk(problem, memory, upcoming)))

        chunk = work.chunk(problem, memory, job._replace(head=job.head + member))
        decays = (kda if problem.heads.kda else gdn).Decays(chunk)
        writes = find_writes(chunk, decays)
        add_head(chunk, decays, writes, work.sums, group == 1 or member == 0, prefetch_next)

    write_gradients(work.chunk(problem, memory, job), work.sums)


def _prefetch(chunk: Chunk) -> None:
    """Starts moving a value head's inputs into the L2 cache."""
    span, heads = chunk.given, chunk.problem.heads
    span.prefetch(THREADS)
    for window in (span.v(0, span.problem.bands), span.output(chunk.d_out, 0, span.problem.bands)):
        window.prefetch(heads.V, THREADS)
    for window in (chunk.pairs, *[chunk.log_decays] * heads.kda):
        window.prefetch(threads=THREADS)
    for end in chunk.ends:
        own = (x.at[end.place, span.head] for x in (end.states, end.scales))
        pl.when(end.is_kept)(functools.partial(prefetch, *own))
