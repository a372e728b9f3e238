"""Runs a few tokens against a checkpoint and its history, without forming any state.

The k and q of token t are probes x. With P_t the decay along the token's path from the end of
the history, and s over the token's ancestors (and, for q, the token itself):

    S_t x = S0 (A * P_t * x) + sum_j d_j (keys_j . (P_t * x)) + sum_s d_s (k_s . (P_t / P_s * x))

The first term is one tensor-core product for all probes. The dot products are spread over the
block. Then each thread takes one row of the state through the tokens in order.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import gates
from pallas_kernels.common.tokens import Token
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import BF16, Tile, floats, full, iota, load, swizzled
from pallas_kernels.mosaic.tensor_cores import split
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.records import BAND, History, factor
from pallas_kernels.spec import NEGLIGIBLE, Heads, Rule

#: Spare columns that spread a column of the products over the shared-memory banks.
SKEW = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """For each token its output and its record."""

    outputs: list[jax.Array]
    deltas: list[jax.Array]
    keys: list[jax.Array]


def solve(
    checkpoint: Checkpoint,
    history: History,
    tokens: Sequence[Token],
    parents: Sequence[jax.Array] | None,
    heads: Heads,
    rule: Rule,
    await_history: Callable[[], None],
) -> Solution:
    """Tokens form a chain, or a tree by `parents`. No token's result depends on a later one.

    `await_history` is called after a `sync`, and before the records are first used.
    """
    # Probe 2 t is the k of token t, and probe 2 t + 1 its q.
    probe_count = 2 * len(tokens)
    count, depth = round_up(probe_count, 8), history.depth
    shape, tile, kda = (count, heads.K), Tile.spanning(heads.K), heads.kda
    paths, ancestors = _paths(tokens, parents)

    def share_probes(probes_smem: Ref, paths_smem: Ref, terms_smem: Ref) -> tuple[jax.Array, ...]:
        """Normalises the probes, and lays out what the checkpoint is to multiply."""
        for t, token in enumerate(tokens):
            for p, x in ((2 * t, token.k), (2 * t + 1, token.q)):
                store(probes_smem.at[p], x)
                store(paths_smem.at[p], paths[t])
        decay = history.decay
        if kda:
            store(paths_smem.at[count], decay)
        sync()
        probes = _normalized(load(probes_smem, tile.layout), rule)
        store(probes_smem, probes)
        path = load(paths_smem.at[:count], tile.layout if kda else tile.per_row)
        decay = tile.load_columns(paths_smem.at[count], shape) if kda else decay
        for i, part in enumerate(split(probes * factor(path, shape) * decay, checkpoint.terms)):
            store(terms_smem.at[i * count : (i + 1) * count], part)
        plgpu.commit_smem()
        return probes, path

    def take_dots(
        probes: Any, path: Any, probes_smem: Ref, paths_smem: Ref, dots_smem: Ref
    ) -> None:
        """Column p of `dots_smem` gets probe p's dots with the history's keys, then the probes."""
        keys = history.keys()

        @pl.loop(0, len(tokens), unroll=math.gcd(len(tokens), 2))
        def _token(t: jax.Array) -> None:
            here = load(paths_smem.at[2 * t], tile.per_column)
            since = (tile.columns(here, shape) if kda else here) - path
            # Rows of later tokens would grow; the minimum keeps those unused sums finite.
            earlier = probes * factor(jnp.minimum(since, 0.0), shape)
            for p in (2 * t, 2 * t + 1):
                x = load(probes_smem.at[p], tile.per_column)
                store(dots_smem.at[depth : depth + count, p], _dots(earlier, x))
                store(dots_smem.at[:depth, p], _dots(keys, x * jnp.exp(here)))

        sync()

    def add_record(j: jax.Array, totals: list[jax.Array], dots_smem: Ref) -> list[jax.Array]:
        delta = load(history.smem.deltas.at[j])
        return [total + delta * dots_smem[j, p] for p, total in enumerate(totals)]

    def run(
        probes_smem: Ref, terms_smem: Ref, dots_smem: Ref, products_smem: Ref, paths_smem: Ref
    ) -> Solution:
        # GDN's few paths borrow a row: the KiB they would take is a fourth block on each SM.
        paths_smem = paths_smem if kda else dots_smem.at[depth + count]
        probes, path = share_probes(probes_smem, paths_smem, terms_smem)
        await_history()
        take_dots(probes, path, probes_smem, paths_smem, dots_smem)
        totals = [full((heads.V,), 0)] * probe_count
        add = functools.partial(add_record, dots_smem=dots_smem)
        totals = lax.fori_loop(0, history.count, add, totals)
        checkpoint.multiply(terms_smem, products_smem)
        sync()

        deltas: list[jax.Array] = []

        def read(p: int) -> jax.Array:
            """The state times probe p, given the deltas so far."""
            total = totals[p] + load(products_smem.at[: heads.V, p])
            for s, delta in enumerate(deltas):
                term = delta * dots_smem[depth + 2 * s, p]
                related = None if s == p // 2 else ancestors[p // 2][s]
                total += term if related is None else jnp.where(related, term, 0.0)
            return total

        outputs = []
        for t, token in enumerate(tokens):
            deltas.append(token.beta * (token.v - read(2 * t)))
            outputs.append(read(2 * t + 1))
        return Solution(outputs, deltas, [load(probes_smem.at[2 * t]) for t in range(len(tokens))])

    return pl.run_scoped(
        run,
        floats(*shape),
        swizzled((checkpoint.terms * count, heads.K), BF16),
        floats(depth + count + 1, count),
        floats(round_up(heads.V, BAND), count + SKEW),
        floats(count + 1, heads.K) if kda else None,
    )


def _paths(
    tokens: Sequence[Token], parents: Sequence[jax.Array] | None
) -> tuple[list[jax.Array], list[list[jax.Array | None]]]:
    """Each token's log decay since the history, and whether each earlier token is its ancestor.

    In a chain they all are, which None stands for. A parent that is not an earlier token makes
    a root.
    """
    paths: list[jax.Array] = []
    lines: list[jax.Array] = []  # Bit s is set for the token itself and its ancestors.
    ancestors: list[list[jax.Array | None]] = []
    for t, token in enumerate(tokens):
        step = jnp.maximum(token.log_decay, NEGLIGIBLE)
        if parents is None:
            paths.append(paths[-1] + step if t else step)
            ancestors.append([None] * t)
            continue
        path, line = step, jnp.int32(0)
        for s in range(t):
            path = jnp.where(parents[t] == s, paths[s] + step, path)
            line = jnp.where(parents[t] == s, lines[s], line)
        paths.append(path)
        lines.append(line | (1 << t))
        ancestors.append([(line & (1 << s)) != 0 for s in range(t)])
    return paths, ancestors


def _normalized(probes: jax.Array, rule: Rule) -> jax.Array:
    tile = Tile.spanning(probes.shape[1])
    is_query = (iota(probes.shape[0], tile.per_row) & 1) == 1
    scale = jnp.where(is_query, jnp.float32(rule.query_scale(probes.shape[1])), jnp.float32(1))
    if rule.l2norm:
        scale *= gates.inverse_norm(jnp.sum(probes * probes, axis=1))
    return probes * tile.rows(scale, probes.shape)


def _dots(matrix: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sum(matrix * Tile.spanning(x.size).columns(x, matrix.shape), axis=1)
