"""A chunk's `Pairs` under KDA, where each channel decays at a rate of its own.

The decay between two tokens is the product of each one's decay to a boundary that lies between
them. Both factors are at most 1, however strong the gate. Halving the chunk again and again, each
pair of tokens is parted at exactly one level, and there the middle of its block is such a
boundary. So six scalings of the keys and queries, each multiplied with itself, hold all pairs.

Sums of the log decay come from the tensor cores too, as products with a matrix of zeros and ones.
No sum is subtracted from another, so a fast channel or token costs a slow one no accuracy.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import gather, scatter, select_vectors, sync
from pallas_kernels.mosaic.layouts import F32, MMA, iota, load
from pallas_kernels.mosaic.tensor_cores import (
    narrow,
    power_of_two,
    split,
)
from pallas_kernels.mosaic.tile_products import Product, begin, finish, gram, multiply
from pallas_kernels.mosaic.tiles import SQUARE, TILE, above_diagonal, await_fetches, get, put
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
        return [jnp.exp2(x) for x in multiply(*([Product(*pair)] for pair in sums))]

    def neighbours() -> tuple[jax.Array, jax.Array]:
        """The first level is exact. With beta near 2 the state's sign alternates, so a bias in
        every other token would add up."""
        ones, tails = passed((token | 1) + 1), []
        for key, tile, factor in zip(k, scaled, decays(*((ones, x) for x in g)), strict=True):
            head, tail = split(get(key) * factor, 2, F16)
            put(tile, head)
            tails.append(tail)
        plgpu.commit_smem()
        kk, earlier = multiply(gram(tails + scaled, k + k), gram(q, scaled))
        above = above_diagonal()
        both = jnp.where(above > 0, kk, earlier)
        [same] = multiply(gram(q, k))
        qk = narrow(jnp.where(above < 0, both, jnp.where(above == 0, same, 0.0)), F16)
        return jnp.where(above > 0, both, 0.0), qk

    def level(i: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Overwrites the pairs that lie in different blocks of `half` tokens."""
        half = 1 << i
        ones, behind = passed((token & (-2 * half)) + half), token & (half - 1)
        factors = [narrow(x, F16) for x in decays(*((ones, x) for x in g))]
        sync()  # Slower warps may still be multiplying by the last level's keys.
        for key, tile, factor in zip(k, scaled, factors, strict=True):
            put(tile, get(key, F16) * factor)
        plgpu.commit_smem()
        kk = begin(gram(scaled, scaled))
        queries = [get(x, F16) * y for x, y in zip(q, factors, strict=True)]
        [kk] = finish([kk])
        qk = begin(gram(queries, scaled))
        kk = jnp.where(above_diagonal() >= MMA.rows(half - behind, SQUARE), kk, found[0])
        [qk] = finish([qk])
        earlier = above_diagonal() < MMA.rows(-behind, SQUARE)
        return kk, select_vectors(earlier, narrow(qk, F16), found[1], MMA.layout)

    def to_state(head: jax.Array, tail: jax.Array) -> list[list[Product]]:
        """Also leaves q and k times their decay since the chunk began."""
        sync()
        put(chunk.mixers.at[len(k)], qk)
        ones, (row, column) = [passed(0), passed(CHUNK)], MMA.indices(SQUARE)
        for i in range(len(k)):
            since, until = decays(*((x, g[i]) for x in ones))
            sync()
            scatter(chunk.scales, [DECAY + i, column], since, row == CHUNK - 1, MMA.layout)
            key, since = get(k[i], F16), narrow(since, F16)
            put(k[i], key * since)
            put(q[i], get(q[i], F16) * since)
            terms = split(key.astype(F32) * until, 2, F16)
            for tile, term in zip((scaled[i], g[i]), terms, strict=True):
                put(tile, term)
        plgpu.commit_smem()
        return [
            [Product(tail, x), Product(head, y), Product(head, x)]
            for x, y in zip(scaled, g, strict=True)
        ]

    levels = sum((span.count > 1 << i).astype(jnp.int32) for i in range(6))
    kk, qk = lax.fori_loop(1, levels, level, neighbours())
    sync()
    spare = [scratch.at[0], scratch.at[1], chunk.mixers.at[len(k)]]
    return Pairs(kk * -MMA.load_columns(chunk.scales.at[KEY], SQUARE), spare, to_state)


def _load(span: Span, q: list[Ref], k: list[Ref], g: list[Ref], scales: Ref) -> None:
    """Keys are scaled by a power of two, which rounds nothing. The rest goes to `scales`."""
    problem, gate_dtype = span.problem, span.gates[0].dtype
    wide = gate_dtype == F32
    for window, tile in zip(span.k + span.q + span.decays * (not wide), k + q + g, strict=False):
        window.fetch(tile)
    beta = read_beta(span, iota(CHUNK, MMA.per_row), MMA.per_row)
    rules = [_gate_rule(span, i * TILE) for i in range(len(g))]
    await_fetches()

    def fetched(tile: Ref, dtype: DTypeLike) -> jax.Array:
        return lax.bitcast_convert_type(get(tile, F16), dtype).astype(F32)

    def normalize(tiles: list[Ref], exactly: bool) -> tuple[jax.Array, jax.Array]:
        """Returns what would bring them to unit length, and what undoes their scaling."""
        values = [fetched(tile, problem.dtype) for tile in tiles]
        unit = unit_scale(problem, sum(jnp.sum(x * x, axis=1) for x in values))
        scale, inverse = power_of_two(unit) if exactly else (unit, 1.0 / unit)
        for tile, x in zip(tiles, values, strict=True):
            put(tile, x * MMA.rows(scale, SQUARE))
        return unit, inverse

    unit, length = normalize(k, exactly=True)
    length = length * unit if problem.rule.l2norm else length
    store(scales.at[VALUE], beta() * length)
    store(scales.at[KEY], beta() * length * length)
    restore_queries(problem, scales, normalize(q, exactly=False)[0])
    for window, tile, rule in zip(span.decays, g, rules, strict=True):
        log_decays = rule(window.read(MMA) if wide else fetched(tile, gate_dtype))
        put(tile, jnp.maximum(log_decays, NEGLIGIBLE * LOG2_E * GAIN))
    plgpu.commit_smem()


def _gate_rule(span: Span, first: int) -> Callable[[jax.Array], jax.Array]:
    """From the gates of a tile of channels to log decays, in base 2 and times GAIN.

    There is one for every element of k, so this does only the work that float16 can show.
    """
    tokens, bound = span.tokens, span.problem.rule.lower_bound
    if not isinstance(tokens, Tokens):
        return lambda g: g * (LOG2_E * GAIN)
    channel = first + iota(TILE, MMA.per_column)
    exists = channel < span.problem.heads.K
    bias = gather(tokens.dt_bias.at[span.head], [channel], exists, MMA.per_column)
    A_log = load(tokens.A_log.at[span.head])

    def log_decays(a: jax.Array) -> jax.Array:
        rate, gain = jnp.exp(A_log), jnp.where(iota(CHUNK, MMA.per_row) < span.count, GAIN, 0.0)
        slope = LOG2_E if bound is None else -LOG2_E * rate
        x = a * slope + MMA.columns(bias.astype(F32) * slope, SQUARE)
        if bound is not None:
            root = lax.rsqrt(1.0 + jnp.exp2(x))
            return root * root * MMA.rows(gain * (bound * LOG2_E), SQUARE)
        y = jnp.exp2(-jnp.abs(x))
        softplus = jnp.maximum(x, 0.0) + y * functools.reduce(lambda p, c: p * y + c, LOGARITHM)
        return softplus * MMA.rows(gain * -rate, SQUARE)

    return log_decays
