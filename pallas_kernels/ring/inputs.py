"""A row's tokens, as one value head sees them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.head_blocks import Block
from pallas_kernels.common.sequences import Packing
from pallas_kernels.common.tokens import DecayGate, beta_of, load_tokens, prefetch_tokens
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import pick
from pallas_kernels.mosaic.layouts import WARP, iota
from pallas_kernels.mosaic.warps import for_warp
from pallas_kernels.ring.records import GATEKEEPER
from pallas_kernels.spec import NEGLIGIBLE, Rule, Tokens


class Inputs:
    """Constructing it starts the loads. The row has `count` tokens from `start` on.

    They form a chain, or a tree by `parents`, in which a negative parent makes a root. There are
    `size` places for them, and those past the row's end repeat its last token.
    """

    def __init__(
        self,
        block: Block,
        tokens: Tokens,
        rule: Rule,
        start: jax.Array,
        count: jax.Array | int = 1,
        size: int = 1,
        parents: Ref | None = None,
        packing: Packing | None = None,
    ) -> None:
        self.block, self.packed, self.packing = block, tokens, packing
        self.rule, self.size, head, last = rule, size, block.head, count - 1
        self.place = jnp.minimum(iota(WARP), last)

        def load_gates() -> tuple[jax.Array, DecayGate | None, jax.Array | None]:
            each, token = functools.partial(pick, size=WARP), start + self.place
            parent = None if parents is None else each(parents, self.place)
            if block.heads.kda:
                return each(tokens.b, token, head), None, parent
            gate = DecayGate(each(tokens.a, token, head), tokens.A_log[head], tokens.dt_bias[head])
            return each(tokens.b, token, head), gate, parent

        self.head_gates = for_warp(GATEKEEPER, load_gates)
        self.tokens = load_tokens(tokens.qkv, block.heads, head, start, count, size)
        self.parents = None if parents is None else [parents[t] for t in range(size)]
        if block.heads.kda:
            indices = [start, *(start + jnp.minimum(t, last) for t in range(1, size))]
            self.channel_gates = [DecayGate.load(tokens, i, head) for i in indices]

    def prefetch(self, row: jax.Array) -> None:
        """For one warp: this head's tokens in another row. Without a `packing` a row has one."""
        start, end = self.packing.span(row) if self.packing else (row, row + 1)
        tokens = self.packed, self.block.heads, self.block.head, start, end
        pl.when(start < end)(lambda: prefetch_tokens(*tokens))

    def share_gates(self, betas_smem: Ref, logs_smem: Ref | None) -> None:
        """For the `GATEKEEPER`, with a lane for each token: its beta, and for GDN its log decay.

        A parent that is not an earlier token makes its beta NaN.
        """
        b, gate, parent = self.head_gates
        beta = beta_of(b, self.rule)
        if parent is not None:
            beta = jnp.where((parent < self.place) | (self.place == 0), beta, jnp.nan)
        if gate:
            store(logs_smem, gate.log_decay(self.rule))
        store(betas_smem, beta)

    def paths(self, logs: Sequence[jax.Array]) -> list[jax.Array]:
        """Each token's log decay since the history."""
        paths: list[jax.Array] = []
        for t, log in enumerate(logs):
            path = step = jnp.maximum(log, NEGLIGIBLE)
            if self.parents is None:
                path = paths[-1] + step if t else step
            else:
                for s in range(t):
                    path = jnp.where(self.parents[t] == s, paths[s] + step, path)
            paths.append(path)
        return paths

    def ancestors(self) -> list[list[jax.Array | None]]:
        """Whether each earlier token is one of a token's. None stands for a chain's certain yes."""
        if self.parents is None:
            return [[None] * t for t in range(self.size)]
        lines: list[jax.Array] = []  # Bit s is set for the token itself and its ancestors.
        for t, parent in enumerate(self.parents):
            line = jnp.int32(0)
            for s in range(t):
                line = jnp.where(parent == s, lines[s], line)
            lines.append(line | (1 << t))
        return [[(line & (1 << s)) != 0 for s in range(t)] for t, line in enumerate(lines)]
