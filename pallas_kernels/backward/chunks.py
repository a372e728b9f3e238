"""The kernel of the chunks' gradients."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.jobs import Job, Work, count_blocks, count_per_sm, run_jobs
from pallas_kernels.backward.keys import write_gradients
from pallas_kernels.backward.memory import Memory
from pallas_kernels.backward.vectors import add_head
from pallas_kernels.backward.writes import load_writes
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
    tokens, memory = work.batch.tokens, Memory.of(problem, device := target.current().device)
    per_sm = min(count_per_sm(memory, device), MOST_BLOCKS)
    blocks, serve = count_blocks(problem, per_sm), functools.partial(_serve, problem)
    found = ReadyTokens._make([x if x is None else Output(x.shape, x.dtype) for x in tokens])
    by_head = Output((problem.tokens, problem.heads.HV), F32)
    found = found._replace(A_log=None if tokens.A_log is None else by_head, dt_bias=None)
    found = found if problem.heads.kda else found._replace(g=by_head)
    work = work._replace(found=found, sums=Output((blocks, 2, problem.key_tiles, *PARKED), F32))
    *made, _ = run_jobs(problem, work, memory, serve, blocks)
    return jax.tree.unflatten(jax.tree.structure(found), made)


def _serve(problem: Problem, work: Work, memory: Memory, job: Job) -> None:
    group = problem.heads.group

    @pl.loop(0, group)
    def _head(member: jax.Array) -> None:
        chunk = work.chunk(problem, memory, job._replace(head=job.head + member))
        decays = (kda if problem.heads.kda else gdn).Decays(chunk)
        states = load_writes(chunk, decays)

        def look_ahead() -> None:
            own, is_last = job._replace(head=job.head + member + 1), member + 1 == group
            after = jax.tree.map(functools.partial(jnp.where, is_last), Job.upcoming(memory), own)
            upcoming = work.chunk(problem, memory, after)
            pl.when(after.inputs > 0)(lambda: upcoming.prefetch(is_last))

        add_head(chunk, decays, states, work.sums, group == 1 or member == 0, look_ahead)

    write_gradients(work.chunk(problem, memory, job), work.sums)
