"""What one token does to a band of a state, in float32."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.layouts import F32, MMA, iota, load
from pallas_kernels.mosaic.tiles import SQUARE, TILE
from pallas_kernels.mosaic.windows import Window
from pallas_kernels.prefill.problem import Problem, Span

Tiles = list[jax.Array]


class Token(NamedTuple):
    """In the dtypes that it is stored in, because a cast would wait for the load."""

    q: Tiles
    k: Tiles
    #: A scalar for GDN, and tiles for KDA.
    gate: Any
    strength: jax.Array

    @classmethod
    def load(cls, span: Span, t: jax.Array) -> "Token":
        def scalar(ref: Ref) -> jax.Array:
            return ref[span.first + t, span.head]

        def row(window: Window) -> Tiles:
            return [x.read_row(t) for x in span.problem.along_keys(*window[:4])]

        gate = row(span.decays) if span.problem.heads.kda else scalar(span.gates[0])
        q = row(span.q) if span.problem.outputs else []
        return cls(q, row(span.k), gate, scalar(span.gates[1]))


def before(span: Span, token: Token, rows: Tiles) -> tuple[Tiles, jax.Array, jax.Array]:
    """The transpose of a token's decay and write. Also gives rows times k, and beta times it."""
    k, k_scale = widened(span.problem, token.k)
    own = (along := times(rows, k)) * (span.beta(token.strength) * k_scale)
    return decayed(span, token, written(rows, -k_scale * own, k)), along * k_scale, own


def decayed(span: Span, token: Token, state: Tiles) -> Tiles:
    return [x * decay for x, decay in zip(state, _decays(span, token.gate), strict=True)]


def written(state: Tiles, change: jax.Array, k: Tiles) -> Tiles:
    change = MMA.rows(change, SQUARE)
    return [x + change * MMA.columns(y, SQUARE) for x, y in zip(state, k, strict=True)]


def times(state: Tiles, vector: Tiles) -> jax.Array:
    first, *rest = (x * MMA.columns(y, SQUARE) for x, y in zip(state, vector, strict=True))
    return jnp.sum(sum(rest, first), axis=1)


def widened(problem: Problem, stored: Tiles) -> tuple[Tiles, Any]:
    """A token's q or k in float32, and what normalises it."""
    first, *rest = vector = [
        jnp.where(iota(TILE, MMA.per_column) < problem.heads.K - i * TILE, x.astype(F32), 0.0)
        for i, x in enumerate(stored)
    ]
    squares = jnp.sum(sum((x * x for x in rest), first * first))
    return vector, gates.inverse_norm(squares) if problem.rule.l2norm else 1.0


def _decays(span: Span, gate: Any) -> Tiles:
    """A token's decay, for each tile of the state."""
    problem, tokens = span.problem, span.tokens

    def decay(g: jax.Array, bias: Window | None = None) -> jax.Array:
        if tokens.A_log is None:
            return gates.decay(g.astype(F32))
        dt_bias = bias.read_row() if bias else tokens.dt_bias[span.head]
        A_log = load(tokens.A_log.at[span.head])
        return gates.decay(
            gates.log_decay(g.astype(F32), A_log, dt_bias.astype(F32), problem.rule.lower_bound)
        )

    if not problem.heads.kda:
        return [decay(gate)] * problem.key_tiles
    biases = problem.along_keys(tokens.dt_bias, span.head, 0, 1)
    return [MMA.columns(decay(*pair), SQUARE) for pair in zip(gate, biases, strict=True)]
