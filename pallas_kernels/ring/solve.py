"""Runs a few tokens against a checkpoint and its history, without forming any state.

The k and q of token t are probes x. With P_t the decay along the token's path from the end of
the history, and s over the token's ancestors (and, for q, the token itself):

    S_t x = S0 (A * P_t * x) + sum_j d_j (keys_j . (P_t * x)) + sum_s d_s (k_s . (P_t / P_s * x))

The first term is one product for all probes. The dot products are in `dots.py`.
Then each thread takes one row of the state through the tokens in order.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.fusion import Fusion
from pallas_kernels.common.head_blocks import Block
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import BAND, F32, floats, full, load
from pallas_kernels.ring.block import RingBlock
from pallas_kernels.ring.checkpoint import Checkpoint, Probing
from pallas_kernels.ring.compressed import CompressedCheckpoint
from pallas_kernels.ring.dots import (
    BETAS,
    FACTS,
    LOG_DECAYS,
    REACHES,
    SCALES,
    Probes,
    dots_shape,
    kind_of_gate,
)
from pallas_kernels.ring.inputs import Inputs
from pallas_kernels.ring.records import DELTAS, KEYS, History
from pallas_kernels.spec import Heads

#: Spare columns that spread the products over the shared-memory banks. Mosaic may store a row with
#: an instruction that needs 16 aligned bytes, and does not check.
SKEW = 4


class Solution(NamedTuple):
    """For each token its output and its record."""

    outputs: list[jax.Array]
    deltas: list[jax.Array]
    keys: list[jax.Array]
    log_decays: list[jax.Array]


def solve(
    block: Block, r: RingBlock, cursor: jax.Array, inputs: Inputs, fusion: Fusion | None = None
) -> tuple[History, Solution]:
    """Fetches the checkpoint and the records. No token's result depends on a later one."""
    checkpoint, records = r.head(block)
    heads, smem, probe_count = records.heads, records.smem, 2 * inputs.size
    exact = F32 if fusion else inputs.packed.qkv.dtype
    probing = Probing(probe_count, F32 if heads.kda else exact)

    def await_keys() -> None:
        records.wait([KEYS])
        block.done_reading()

    def probe(facts: Ref, prepared: Any, dots_smem: Ref, raw_smem: Ref, own: Ref) -> Any:
        """Lays out what the checkpoint is to multiply, and takes the dots."""
        gate = kind_of_gate(heads)(Probes(inputs, raw_smem, exact, facts), own)
        records.fetch(cursor, checkpoint)
        r.scout(block, inputs.prefetch)
        logs, tokens = gate.share(), [fusion.convolve()] if fusion else inputs.tokens
        for p, x in enumerate(x for token in tokens for x in (token.k, token.q)):
            store(raw_smem.at[p], x)
        history = records.history(cursor)
        prepare = functools.partial(checkpoint.prepare, probing, prepared)
        gate.take_dots(history, prepare, await_keys, dots_smem)
        sync()
        return history.count, history.decay, tokens, logs

    def read_history(history: History, prepared: Any, dots_smem: Ref, products_smem: Ref) -> Any:
        """For each probe, what the checkpoint and the records give it."""

        def add_record(j: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            delta = load(smem.deltas.at[j])
            return [total + delta * dots_smem[j, p] for p, total in enumerate(totals)]

        records.wait([DELTAS])
        totals = lax.fori_loop(0, history.count, add_record, [full((heads.V,), 0)] * probe_count)
        checkpoint.multiply(probing, prepared, products_smem)
        sync()
        products = [load(products_smem.at[: heads.V, p]) for p in range(probe_count)]
        decay = 1.0 if heads.kda else history.decay
        return [total + decay * product for total, product in zip(totals, products, strict=True)]

    def run(facts: Ref, prepared: Any, dots_smem: Ref) -> Any:
        stage = functools.partial(probe, facts, prepared, dots_smem)
        count, decay, tokens, logs = pl.run_scoped(stage, *first)
        history = History(smem, count, decay)
        known = pl.run_scoped(functools.partial(read_history, history, prepared, dots_smem), second)
        logs = logs or [facts[LOG_DECAYS, t] for t in range(inputs.size)]
        solution, ancestors = Solution([], [], [], logs), inputs.ancestors()

        def read(p: int) -> jax.Array:
            """The state times probe p, given the deltas so far."""
            total = known[p] * facts[REACHES, p]
            for s, delta in enumerate(solution.deltas):
                term = delta * dots_smem[history.depth + 2 * s, p]
                related = None if s == p // 2 else ancestors[p // 2][s]
                total += term if related is None else jnp.where(related, term, 0.0)
            return total

        for t, token in enumerate(tokens):
            solution.deltas.append(facts[BETAS, t] * (token.v.astype(F32) - read(2 * t)))
            solution.outputs.append(read(2 * t + 1))
            solution.keys.append(token.k.astype(F32) * facts[SCALES, 2 * t])
        return count, decay, solution

    throughout, first, second = scratch(checkpoint, heads, probing)
    count, decay, solution = pl.run_scoped(run, *throughout)
    return History(smem, count, decay), solution


def scratch(checkpoint: Checkpoint | CompressedCheckpoint, heads: Heads, probing: Probing) -> Any:
    """What `solve` holds throughout, and then what its two stages hold in turn."""
    count, depth = probing.rows, checkpoint.smem.keys.shape[0]
    own = kind_of_gate(heads).scratch(depth, count, heads.K)
    return (
        (FACTS, checkpoint.scratch(probing), floats(*dots_shape(depth, count))),
        (floats(count, heads.K), own),
        floats(round_up(heads.V, BAND), count + SKEW),
    )
