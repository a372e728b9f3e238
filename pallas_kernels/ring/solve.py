"""Runs a few tokens against a checkpoint and its history, without forming any state.

The k and q of token t are probes x. With P_t the decay along the token's path from the end of
the history, and s over the token's ancestors (and, for q, the token itself):

    S_t x = S0 (A * P_t * x) + sum_j d_j (keys_j . (P_t * x)) + sum_s d_s (k_s . (P_t / P_s * x))

The first term is one tensor-core product for all probes. The dot products are in `dots.py`.
Then each thread takes one row of the state through the tokens in order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common import gates
from pallas_kernels.common.tokens import Token
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import BAND, Tile, floats, full, iota, load
from pallas_kernels.mosaic.products.tensor_cores import exact_terms
from pallas_kernels.ring.checkpoint import Checkpoint
from pallas_kernels.ring.compressed import CompressedCheckpoint
from pallas_kernels.ring.dots import ChannelGates, HeadGate, Probes, dot_rows
from pallas_kernels.ring.records import History, factor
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
    checkpoint: Checkpoint | CompressedCheckpoint,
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
    shape, tile = (count, heads.K), Tile.spanning(heads.K)
    paths, ancestors = _paths(tokens, parents)
    kind = ChannelGates if heads.kda else HeadGate

    def probe(probes_smem: Ref, prepared: Any, dots_smem: Ref, *own: Ref) -> None:
        """Lays out what the checkpoint is to multiply, and takes the dots.

        It leaves the normalised keys in the probes' place, which spares registers.
        """
        gate = kind.of(*own)
        for p, x in enumerate(x for token in tokens for x in (token.k, token.q)):
            store(probes_smem.at[p], x)
        gate.share(history, [path for path in paths for _ in "kq"])
        sync()
        raw, (path, decay) = load(probes_smem, tile.layout), gate.decays(history, shape)
        scales = _scales(raw, rule)
        checkpoint.prepare(raw * (tile.rows(scales, shape) * factor(path, shape) * decay), prepared)
        terms = exact_terms(tokens[0].dtype), checkpoint.terms
        probes = Probes(probes_smem, scales, path, len(tokens), *terms)
        gate.take_dots(history, probes, await_history, dots_smem)
        own_scales = [gate.scale(history, p) for p in range(0, probe_count, 2)]
        sync()
        for t, (token, scale) in enumerate(zip(tokens, own_scales, strict=True)):
            store(probes_smem.at[t], token.k * scale)

    def advance(prepared: Any, dots_smem: Ref, products_smem: Ref) -> tuple[list[Any], list[Any]]:
        def add_record(j: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            delta = load(history.smem.deltas.at[j])
            return [total + delta * dots_smem[j, p] for p, total in enumerate(totals)]

        totals = lax.fori_loop(0, history.count, add_record, [full((heads.V,), 0)] * probe_count)
        checkpoint.multiply(prepared, products_smem)
        sync()
        outputs, deltas = [], list[jax.Array]()

        def read(p: int) -> jax.Array:
            """The state times probe p, given the deltas so far."""
            total = totals[p] + load(products_smem.at[: heads.V, p])
            for s, delta in enumerate(deltas):
                term = delta * dots_smem[depth + 2 * s, p]
                related = None if s == p // 2 else ancestors[p // 2][s]
                total += term if related is None else jnp.where(related, term, 0.0)
            return total

        for t, token in enumerate(tokens):
            deltas.append(token.beta * (token.v - read(2 * t)))
            outputs.append(read(2 * t + 1))
        return outputs, deltas

    def run(probes_smem: Ref, *both: Any) -> Solution:
        pl.run_scoped(functools.partial(probe, probes_smem, *both), *first)
        outputs, deltas = pl.run_scoped(functools.partial(advance, *both), second)
        return Solution(outputs, deltas, [load(probes_smem.at[t]) for t in range(len(tokens))])

    throughout, first, second = scratch(checkpoint, heads, len(tokens))
    return pl.run_scoped(run, *throughout)


def scratch(checkpoint: Checkpoint | CompressedCheckpoint, heads: Heads, tokens: int) -> Any:
    """What `solve` holds throughout, and then what its two stages hold in turn."""
    count, depth = round_up(2 * tokens, 8), checkpoint.smem.keys.shape[0]
    dots = floats(dot_rows(depth, count), count)
    return (
        (floats(count, heads.K), checkpoint.scratch(count), dots),
        (ChannelGates if heads.kda else HeadGate).scratch(depth, count, heads.K),
        floats(round_up(heads.V, BAND), count + SKEW),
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


def _scales(probes: jax.Array, rule: Rule) -> jax.Array:
    tile = Tile.spanning(probes.shape[1])
    is_query = (iota(probes.shape[0], tile.per_row) & 1) == 1
    scale = jnp.where(is_query, jnp.float32(rule.query_scale(probes.shape[1])), jnp.float32(1))
    return scale * gates.inverse_norm(jnp.sum(probes * probes, axis=1)) if rule.l2norm else scale
