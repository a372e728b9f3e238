"""The kernel of the chunks' gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.backward import gdn, kda
from pallas_kernels.backward.jobs import Job, Work, count_blocks, count_per_sm, for_each_job
from pallas_kernels.backward.keys import Sums, load_vectors, write_gradients
from pallas_kernels.backward.memory import Memory
from pallas_kernels.backward.vectors import add_head
from pallas_kernels.backward.writes import load_writes
from pallas_kernels.common.sequences import chunk_capacity
from pallas_kernels.mosaic import target
from pallas_kernels.mosaic.intrinsics import await_inputs
from pallas_kernels.mosaic.launch import Count, Output, launch
from pallas_kernels.mosaic.layouts import F32, I32
from pallas_kernels.mosaic.parking import PARKED
from pallas_kernels.mosaic.squares import repeat, zeros
from pallas_kernels.mosaic.target import Live
from pallas_kernels.prefill.problem import Problem
from pallas_kernels.spec import CHUNK, ReadyTokens


def find_gradients(problem: Problem, work: Work) -> Work:
    """Fills what is `found`. In the place of `A_log` is each token's share of its gradient."""
    tokens, memory = work.batch.tokens, Memory.of(problem, device := target.current().device)
    jobs = chunk_capacity(problem.tokens, problem.sequences, CHUNK) * problem.heads.H
    blocks = count_blocks(jobs, count_per_sm(memory, device))
    found = ReadyTokens._make([x if x is None else Output(x.shape, x.dtype) for x in tokens])
    by_head = Output((problem.tokens, problem.heads.HV), F32)
    found = found._replace(A_log=None if tokens.A_log is None else by_head, dt_bias=None)
    found = found if problem.heads.kda else found._replace(g=by_head)
    audits = None if problem.heads.kda else Output((*by_head.shape, len(gdn.REPORTS)), F32)
    sums = Output((blocks, 2, problem.key_tiles, *PARKED), F32)
    work = work._replace(found=found, audits=audits, sums=sums)

    def body(block: jax.Array, work: Work, memory: Memory, blocks: Count) -> None:
        await_inputs()
        work = work._replace(sums=work.sums.at[block])
        serve = functools.partial(_serve, problem, work, memory)
        for_each_job(problem, work, memory, block.astype(I32), blocks, serve)

    *made, _ = launch(body, work, memory, Live(blocks), name="gradients", blocks=blocks)
    found, audits = jax.tree.unflatten(jax.tree.structure((found, audits)), made)
    return work._replace(found=found, audits=audits, sums=None)


def _serve(
    problem: Problem, work: Work, memory: Memory, job: Job, upcoming: Callable[[], Job]
) -> None:
    group = problem.heads.group
    load_vectors(work.chunk(problem, memory, job))

    def add(member: jax.Array, _: Any) -> list[jax.Array]:
        own, is_last = job._replace(head=job.head + member), group == 1 or member + 1 == group
        chunk = work.chunk(problem, memory, own)
        decays = (kda if problem.heads.kda else gdn).Decays(chunk)
        states = load_writes(chunk, decays)

        def look_ahead() -> None:
            choose = functools.partial(jnp.where, is_last)
            after = jax.tree.map(choose, upcoming(), own._replace(head=own.head + 1))
            pl.when(after.inputs > 0)(lambda: work.chunk(problem, memory, after).prefetch(is_last))

        sums = Sums(work.sums, group == 1 or member == 0, is_last)
        return add_head(chunk, decays, states, sums, look_ahead)

    last_tiles = repeat(group, add, [zeros(), zeros()])
    write_gradients(work.chunk(problem, memory, job), work.sums, last_tiles)
