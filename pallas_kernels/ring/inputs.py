"""A row's tokens, as one value head sees them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.common.head_blocks import Block
from pallas_kernels.common.tokens import DecayGate, beta_of, load_tokens
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import pick
from pallas_kernels.mosaic.layouts import WARP, iota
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
    ) -> None:
        self.head, self.packed, self.rule, self.size = block.head, tokens, rule, size
        self.start, self.last, self.tree = start, count - 1, parents
        self.tokens = load_tokens(tokens.qkv, block.heads, block.head, start, count, size)
        self.parents = None if parents is None else [parents[t] for t in range(size)]
        if block.heads.kda:
            indices = [start, *(start + jnp.minimum(t, self.last) for t in range(1, size))]
            self.channel_gates = [DecayGate.load(tokens, i, block.head) for i in indices]

    def share_gates(self, betas_smem: Ref, logs_smem: Ref | None) -> None:
        """For one warp, with a lane for each token: its beta, and for GDN its log decay.

        A parent that is not an earlier token makes its beta NaN.
        """
        tokens, head, place = self.packed, self.head, jnp.minimum(iota(WARP), self.last)
        each = functools.partial(pick, size=WARP)
        beta = beta_of(each(tokens.b, self.start + place, head), self.rule)
        if self.tree is not None:
            beta = jnp.where((each(self.tree, place) < place) | (place == 0), beta, jnp.nan)
        if logs_smem is not None:
            a = each(tokens.a, self.start + place, head)
            gate = DecayGate(a, tokens.A_log[head], tokens.dt_bias[head])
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
