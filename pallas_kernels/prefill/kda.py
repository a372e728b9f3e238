"""A chunk's `Pairs` under KDA, where each channel decays at a rate of its own.

The decay between two tokens is the product of each one's decay to a boundary that lies between
them. Both factors are at most 1, however strong the gate. Halving the chunk again and again, each
pair of tokens is parted at exactly one level, and there the middle of its block is such a
boundary. So six scalings of the keys and queries, each multiplied with itself, hold all pairs.

Sums of the log decay come from the tensor cores too, as products with a matrix of zeros and ones.
No sum is subtracted from another, so a fast channel or token costs a slow one no accuracy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import gather, scatter, select_vectors, sync
from pallas_kernels.mosaic.layouts import F32, MMA, iota, load
from pallas_kernels.mosaic.tensor_cores import (
    Pair,
    matmul,
    matmuls,
    narrow,
    overlap,
    power_of_two,
    split,
)
from pallas_kernels.mosaic.tiles import LINES, SQUARE, TILE, above_diagonal, operand
from pallas_kernels.prefill.pairs import LOG2_E, Pairs, read_beta, restore_queries, unit_scale
from pallas_kernels.prefill.problem import DECAY, F16, KEY, VALUE, Chunk, Span
from pallas_kernels.spec import CHUNK, NEGLIGIBLE, Tokens

#: Log decays are kept times this, so that float16 holds the weakest and `NEGLIGIBLE` alike.
GAIN = 256.0
#: log2(1 + y) / y for y from 0 to 1, to 6e-5. The highest power comes first.
LOGARITHM = 0.059652, -0.227122, 0.441902, -0.716988, 1.442613


def pairs(span: Span, chunk: Chunk, scratch: Ref) -> Pairs:
    """`scratch` has a tile for each of the keys'. The log decays wait in the mixers' place."""
    q, k, g, scaled = (
        [ref.at[i] for i in range(span.problem.key_tiles)]
        for ref in (chunk.q, chunk.k, chunk.mixers, scratch)
    )
    _load(span, q, k, g, chunk.scales)
    token = iota(CHUNK, MMA.per_row)

    def passed(boundary: jax.Array | int) -> jax.Array:
        """Sums, for each token, the log decay between it and the gap before token `boundary`."""
        above = above_diagonal()
        between = (above <= 0) != (above < MMA.rows(boundary - token, SQUARE))
        return narrow(jnp.where(between, 1 / GAIN, 0.0), F16)

    def decays(*sums: tuple[jax.Array, Ref]) -> list[jax.Array]:
        return [jnp.exp2(x) for x in matmuls(*(([pair], None) for pair in sums))]

    def gram(left: list[Any], right: list[Ref]) -> list[Pair]:
        return [(x, y.T) for x, y in zip(left, right, strict=True)]

    def neighbours() -> tuple[jax.Array, jax.Array]:
        """The first level is exact. With beta near 2 the state's sign alternates, so a bias in
        every other token would add up."""
        ones, tails = passed((token | 1) + 1), []
        for key, tile, factor in zip(k, scaled, decays(*((ones, x) for x in g)), strict=True):
            head, tail = split(operand(key) * factor, 2, F16)
            store(tile, head)
            tails.append(tail)
        plgpu.commit_smem()
        earlier, same = matmuls((gram(q, scaled), None), (gram(q, k), None))
        above = above_diagonal()
        qk = narrow(jnp.where(above < 0, earlier, jnp.where(above == 0, same, 0.0)), F16)
        kk = matmul(gram(tails + scaled, k + k))
        return jnp.where(above_diagonal() > 0, kk, 0.0), qk

    def level(i: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Overwrites the pairs that lie in different blocks of `half` tokens."""
        half = 1 << i
        ones, behind = passed((token & (-2 * half)) + half), token & (half - 1)
        factors = [narrow(x, F16) for x in decays(*((ones, x) for x in g))]
        sync()  # Slower warps may still be multiplying by the last level's keys.
        for key, tile, factor in zip(k, scaled, factors, strict=True):
            store(tile, operand(key, F16) * factor)
        plgpu.commit_smem()
        [kk], queries = overlap(
            gram(scaled, scaled),
            work=lambda: [operand(x, F16) * y for x, y in zip(q, factors, strict=True)],
        )
        later = above_diagonal() >= MMA.rows(half - behind, SQUARE)
        [qk], kk = overlap(gram(queries, scaled), work=lambda: jnp.where(later, kk, found[0]))
        earlier = above_diagonal() < MMA.rows(-behind, SQUARE)
        return kk, select_vectors(earlier, narrow(qk, F16), found[1], MMA.layout)

    def to_state(head: jax.Array, tail: jax.Array) -> list[list[Pair]]:
        """Also leaves q and k times their decay since the chunk began."""
        tail, ones = narrow(tail, F16), [passed(0), passed(CHUNK)]
        row, column = MMA.indices(SQUARE)
        for i in range(len(k)):
            since, until = decays(*((x, g[i]) for x in ones))
            scatter(chunk.scales, [DECAY + i, column], since, row == CHUNK - 1, MMA.layout)
            key, since = operand(k[i], F16), narrow(since, F16)
            store(k[i], key * since)
            store(q[i], operand(q[i], F16) * since)
            sync()
            terms = split(key.astype(F32) * until, 2, F16)
            for tile, term in zip((scaled[i], g[i]), terms, strict=True):
                store(tile, term)
        plgpu.commit_smem()
        return [[(tail, x), (head, y), (head, x)] for x, y in zip(scaled, g, strict=True)]

    levels = sum((span.count > 1 << i).astype(jnp.int32) for i in range(6))
    kk, qk = lax.fori_loop(1, levels, level, neighbours())
    sync()
    spare = [scratch.at[0], scratch.at[1], chunk.mixers.at[len(k)]]
    return Pairs(kk * -MMA.load_columns(chunk.scales.at[KEY], SQUARE), qk, spare, to_state)


def _load(span: Span, q: list[Ref], k: list[Ref], g: list[Ref], scales: Ref) -> None:
    """Keys are scaled by a power of two, which rounds nothing. The rest goes to `scales`."""
    problem, token = span.problem, iota(CHUNK, LINES.per_row)
    gates, keys, queries = ([x.read() for x in xs] for xs in (span.decays, span.k, span.q))
    beta = read_beta(span, token, LINES.per_row)
    for i, (tile, gate) in enumerate(zip(g, gates, strict=True)):
        store(tile, narrow(_log_decays(span, gate.astype(F32), i * TILE), F16))

    def share(values: list[jax.Array], tiles: list[Ref], exactly: bool) -> list[jax.Array]:
        values = [x.astype(F32) for x in values]
        unit = unit_scale(problem, sum(jnp.sum(x * x, axis=1) for x in values))
        scale, inverse = power_of_two(unit) if exactly else (unit, unit)
        for tile, x in zip(tiles, values, strict=True):
            store(tile, narrow(x * LINES.rows(scale, SQUARE), F16))
        return [unit, inverse]

    unit, length = share(keys, k, exactly=True)
    length = length * unit if problem.rule.l2norm else length
    store(scales.at[VALUE], beta() * length)
    store(scales.at[KEY], beta() * length * length)
    restore_queries(problem, scales, share(queries, q, exactly=False)[0])
    plgpu.commit_smem()


def _log_decays(span: Span, gate: jax.Array, first: int) -> jax.Array:
    """Of the channels from `first` on, in base 2 and times GAIN. Padding does not decay.

    There is one for every element of k, so this does only the work that float16 can show.
    """
    tokens, bound, lowest = span.tokens, span.problem.rule.lower_bound, NEGLIGIBLE * LOG2_E * GAIN
    if not isinstance(tokens, Tokens):
        return jnp.maximum(gate * (LOG2_E * GAIN), lowest)
    channel = first + iota(TILE, LINES.per_column)
    exists = channel < span.problem.heads.K
    bias = gather(tokens.dt_bias, [span.head, channel], exists, LINES.per_column)
    x, rate = (
        gate + LINES.columns(bias.astype(F32), SQUARE),
        jnp.exp(load(tokens.A_log.at[span.head])),
    )
    gain = jnp.where(iota(CHUNK, LINES.per_row) < span.count, GAIN, 0.0)
    if bound is not None:
        sigmoid = lax.square(lax.rsqrt(1.0 + jnp.exp2(x * (-LOG2_E * rate))))
        return jnp.maximum(sigmoid * LINES.rows(gain * (bound * LOG2_E), SQUARE), lowest)
    x *= LOG2_E
    y = jnp.exp2(-jnp.abs(x))
    softplus = jnp.maximum(x, 0.0) + y * functools.reduce(lambda p, c: p * y + c, LOGARITHM)
    return jnp.maximum(softplus * LINES.rows(gain * -rate, SQUARE), lowest)
