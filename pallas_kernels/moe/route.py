"""Gating and sorting, in one launch for a few tokens.

Each warpgroup gates four tokens, and sends their experts' ids to the shared memory of the first
block. There the first warpgroup sorts them. Gating is bound by an SM's integer arithmetic, so it is
spread over a cluster where the GPU has those.

A token takes an expert at most once, so a bit for each expert and token says all about the routes:

    expert_offsets[e] = the bits of the experts before e
    src2dst[route of token t to e] = expert_offsets[e] + the bits of e before t
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.moe import sort
from pallas_kernels.moe.gating import Router, gate, topk_gating
from pallas_kernels.moe.ranking import runs_shape
from pallas_kernels.moe.sort import WARPS
from pallas_kernels.mosaic import copies
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import (
    await_inputs,
    expect_from_cluster,
    pick,
    put,
    scatter,
    scatter_to_first_block,
    sync,
    tally,
)
from pallas_kernels.mosaic.launch import Count, Output, ceil_div, launch, warpgroup
from pallas_kernels.mosaic.layouts import I32, THREADS, WARP, iota, per_thread
from pallas_kernels.mosaic.target import fixed, has, interpreting
from pallas_kernels.mosaic.warps import count_bits, warp_cumsum
from pallas_kernels.spec import Array, Gating, Sorting


class Team(NamedTuple):
    """The blocks, and the warpgroups in each, that serve up to so many tokens."""

    tokens: int
    blocks: int
    warpgroups: int


#: Beyond the last of these, separate launches are faster.
WITH_CLUSTERS = Team(4, 1, 1), Team(32, 8, 1), Team(64, 8, 2)
WITHOUT_CLUSTERS = Team(4, 1, 1), Team(8, 1, 2)


class Tables(NamedTuple):
    """The sort's shared memory. A thread owns a run of experts, with a spare one after the last."""

    ids: Ref
    #: [words, experts], with a bit for each token that takes the expert.
    takers: Ref
    #: Each expert's offset among those of its warp, and each warp's number of routes.
    offsets: Ref
    totals: Ref

    @classmethod
    def of(cls, tokens: int, experts: int, top_k: int) -> "Tables":
        bins = THREADS * (ceil_div(experts + 1, THREADS) | 1)  # Odd runs start in other banks.
        routes, words = THREADS * ceil_div(tokens * top_k, THREADS), ceil_div(tokens, 32)
        shapes = (routes,), (words, bins), (bins,), (WARPS,)
        return cls._make(plgpu.SMEM(shape, I32) for shape in shapes)

    @property
    def own_experts(self) -> list[jax.Array]:
        length = self.offsets.shape[0] // THREADS
        return [iota(THREADS) * length + i for i in range(length)]


def route(logits: Array, bias: Array | None, *, gating: Gating) -> tuple[Array, ...]:
    (tokens, experts), top_k = logits.shape, gating.top_k
    teams = WITH_CLUSTERS if has("clusters") else WITHOUT_CLUSTERS
    team = fixed(next((team for team in teams if tokens <= team.tokens), None))
    if team is None:
        weights, ids = topk_gating(logits, bias, gating=gating)
        return weights, ids, *sort.permute_prepare(ids, sorting=Sorting(experts))
    # In the interpreter one warpgroup does it all, because its `scatter` rewrites a whole buffer.
    blocks, warpgroups = (1, 1) if interpreting() else (team.blocks, team.warpgroups)
    gated = copies.Barriers(warpgroups=warpgroups)

    def body(
        block: jax.Array, r: Router, runs_smem: Ref, smem: Tables, barriers: Ref, *outputs: Ref
    ) -> None:
        group, barrier, routes = warpgroup(warpgroups), barriers.at[0], r.tokens * top_k
        member, members = group * blocks + block, warpgroups * blocks

        def pass_on(route: jax.Array, expert: jax.Array, exists: jax.Array) -> None:
            if blocks > 1:
                scatter_to_first_block(smem.ids, route, expert, exists, barrier)
            else:
                scatter(smem.ids, [route], expert, exists, per_thread())

        pl.when(member == 0)(lambda: _clear(smem))
        gated.initialize(barriers)
        if blocks > 1:
            expect_from_cluster(barrier, 4 * routes)
        await_inputs()

        @pl.loop(0, team.tokens // (WARPS * members))
        def _turn(turn: jax.Array) -> None:
            first = WARPS * (turn * members + member)
            pl.when(first < r.tokens)(lambda: gate(r, gating, first, runs_smem.at[group], pass_on))

        copies.arrive(barrier)

        @pl.when(member == 0)
        def _finish() -> None:
            copies.wait(barrier, 0)  # Every id has arrived, so the block may also exit.
            _sort(smem, routes, top_k, *outputs)

    runs_smem = plgpu.SMEM((warpgroups, *runs_shape(experts)), I32)
    scratch = runs_smem, Tables.of(team.tokens, experts, top_k), gated.scratch()
    outputs = Output((experts + 1,), I32), Output((tokens * top_k,), I32)
    buffers = Router.of(logits, bias, gating), *scratch, *outputs
    return launch(
        body, *buffers, name="moe_route", blocks=blocks, cluster=blocks, warpgroups=warpgroups
    )


def _clear(smem: Tables) -> None:
    for word, expert in itertools.product(range(smem.takers.shape[0]), smem.own_experts):
        put(smem.takers, word, expert, value=expert * 0)


def _sort(smem: Tables, count: Count, top_k: int, expert_offsets: Ref, src2dst: Ref) -> None:
    """Spare threads repeat the last route or offset. Masking them would cost a branch each time."""
    thread, words, own = iota(THREADS), range(smem.takers.shape[0]), smem.own_experts
    numbers = [thread + i for i in range(0, smem.ids.shape[0], THREADS)]
    routes = [jnp.minimum(number, count - 1) for number in numbers]
    tokens = [lax.div(route, top_k) for route in routes]
    experts = [pick(smem.ids, route) for route in routes]
    for number, token, expert in zip(numbers, tokens, experts, strict=True):
        exists = number < count  # A spare thread adds nothing, at an address of its own.
        index = [token >> 5, jnp.where(exists, expert, thread)]
        tally(smem.takers, index, exists.astype(I32) << (token & 31))
    sync()  # All bits are set.

    def takers(expert: jax.Array, masks: list[Count]) -> jax.Array:
        counts = [count_bits(pick(smem.takers, word, expert) & masks[word]) for word in words]
        return sum(counts[1:], counts[0])

    *offsets, total = itertools.accumulate(
        (takers(expert, [-1] * len(words)) for expert in own), initial=thread * 0
    )
    running = warp_cumsum(total)
    offsets = [offset + running - total for offset in offsets]
    for expert, offset in zip(own, offsets, strict=True):
        put(smem.offsets, expert, value=offset)
    scatter(smem.totals, [thread >> 5], running, (thread & 31) == 31, per_thread())
    ranks = [
        takers(expert, [_bits_below(token - 32 * word) for word in words])
        for token, expert in zip(tokens, experts, strict=True)
    ]
    sync()  # All offsets and totals are stored.
    totals = [smem.totals[warp] for warp in range(WARPS - 1)]

    def of_earlier_warps(expert: jax.Array) -> jax.Array:
        ends = (expert >= warp * WARP * len(own) for warp in range(1, WARPS))
        terms = [past.astype(I32) * total for past, total in zip(ends, totals, strict=True)]
        return sum(terms[1:], terms[0])

    starts = [pick(smem.offsets, expert) + of_earlier_warps(expert) for expert in experts]
    for route, start, rank in zip(routes, starts, ranks, strict=True):
        put(src2dst, route, value=start + rank)
    earlier, last = of_earlier_warps(own[0]), expert_offsets.shape[0] - 1
    for expert, offset in zip(own, offsets, strict=True):
        put(expert_offsets, jnp.minimum(expert, last), value=offset + earlier)


def _bits_below(place: jax.Array) -> jax.Array:
    """The mask of the bits under `place`, which may lie outside the word."""
    bits = ((place * 0 + 1) << jnp.clip(place, 0, 31)) - 1
    return jnp.where(place < 32, bits, -1)
