"""The kernel of the chunks' gradients.

It reads each state twice, and prefetches nothing: that would push the states out of the L2 cache.
"""

import functools

import jax
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.chunk import Memory
from pallas_kernels.backward.jobs import Job, Work, count_blocks, count_per_sm, run_jobs
from pallas_kernels.backward.keys import write_gradients
from pallas_kernels.backward.vectors import add_head
from pallas_kernels.backward.writes import find_writes
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.launch import Output
from pallas_kernels.mosaic.layouts import F32
from pallas_kernels.mosaic.parking import PARKED
from pallas_kernels.prefill.problem import Problem
from pallas_kernels.spec import ReadyTokens

#: An SM has the registers for so many.
MOST_BLOCKS = 2


def find_gradients(problem: Problem, work: Work) -> ReadyTokens:
    """Of the batch's tokens. In the place of `A_log` is each token's share of its gradient."""
    tokens, memory = work.batch.tokens, Memory.for_gradients(problem)
    per_sm = min(count_per_sm(memory, target.current().device), MOST_BLOCKS)
    blocks, serve = count_blocks(problem, per_sm), functools.partial(_serve, problem)
    found = ReadyTokens._make([x if x is None else Output(x.shape, x.dtype) for x in tokens])
    by_head = Output((problem.tokens, problem.heads.HV), F32)
    found = found._replace(A_log=None if tokens.A_log is None else by_head, dt_bias=None)
    found = found if problem.heads.kda else found._replace(g=by_head)
    work = work._replace(found=found, sums=Output((blocks, 2, problem.key_tiles, *PARKED), F32))
    *made, _ = run_jobs(problem, work, memory, serve, blocks, name="gradients")
    return jax.tree.unflatten(jax.tree.structure(found), made)


def _serve(problem: Problem, work: Work, memory: Memory, job: Job) -> None:
    group = problem.heads.group

    @pl.loop(0, group)
    def _head(member: jax.Array) -> None:
        chunk = work.chunk(problem, memory, job._replace(head=job.head + member))
        decays = (kda if problem.heads.kda else gdn).Decays(chunk)
        writes = find_writes(chunk, decays)
        add_head(chunk, decays, writes, work.sums, group == 1 or member == 0)

    write_gradients(work.chunk(problem, memory, job), work.sums)
