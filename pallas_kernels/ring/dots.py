"""The dot products of a step's probes with the history's keys, and with one another.

Column p of `dots_smem` gets probe p's: a row for each ring entry, and then one for each probe. Each
is of normalised probes, and includes the decay between the two. Those with a dead entry or a later
token hold anything.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import commit_smem
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import BF16, Tile, floats, full, load
from pallas_kernels.mosaic.products.tensor_cores import exact_terms, significant_pairs, split
from pallas_kernels.mosaic.warps import quarters, store_row_products
from pallas_kernels.ring.records import History

_DOTS = Tile.by_rows(lanes=8, vector=1)


class Probes(NamedTuple):
    """A row for each probe."""

    #: As the tokens have them, before they are normalised.
    raw_smem: Ref
    #: What normalises each.
    scales: jax.Array
    #: The log decay since the history.
    paths: jax.Array
    tokens: int
    #: The bfloat16 terms that hold a raw probe, and the most that are worth multiplying.
    terms: int
    precision: int


def dot_rows(depth: int, count: int) -> int:
    return depth + round_up(count, 16)


class HeadGate(NamedTuple):
    """GDN's decay is one number for each pair, so the tensor cores multiply the raw vectors."""

    #: For each row of the dots: its log decay until the history ends, and its scale.
    logs: Ref
    scales: Ref
    #: Three warps' shares of the raw products. The other one's waits in the dots' place.
    shares: Ref

    @staticmethod
    def scratch(depth: int, count: int, K: int) -> list[Any]:
        rows = dot_rows(depth, count)
        return [floats(2, rows), floats(3, rows, count)]

    @classmethod
    def of(cls, vectors: Ref, shares: Ref) -> "HeadGate":
        return cls(vectors.at[0], vectors.at[1], shares)

    def share(self, history: History, paths: Sequence[jax.Array]) -> None:
        """Before a `sync`, and then `decays`."""
        assert history.ages is not None
        store(self.logs.at[: history.depth], history.ages)
        store(self.scales.at[: history.depth], full((history.depth,), 1, _DOTS.per_row))
        for p, path in enumerate(paths):
            store(self.logs.at[history.depth + p], -path)

    def decays(self, history: History, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
        """The probes' paths, and the history's decay."""
        own = self.logs.at[history.depth : history.depth + shape[0]]
        return -load(own, Tile.spanning(shape[1]).per_row), history.decay

    def take_dots(
        self, history: History, probes: Probes, await_history: Callable[[], None], dots_smem: Ref
    ) -> None:
        """Includes a `commit_smem`. The dots need one more `sync`."""
        (count, K), depth, shape = probes.raw_smem.shape, history.depth, dots_smem.shape
        own, keys_smem = slice(depth, depth + count), history.smem.keys

        def terms(ref: Ref, exact: int) -> list[jax.Array]:
            if ref.dtype == BF16:
                return [load(ref, quarters(K), BF16)]
            return split(load(ref, quarters(K)), min(exact, probes.precision))

        def multiply(left: list[jax.Array], rows: slice) -> None:
            pairs = significant_pairs(left, right, probes.precision)
            store_row_products(dots_smem.at[rows], self.shares.at[:, rows], pairs)

        store(self.scales.at[own], probes.scales)
        right = terms(probes.raw_smem, probes.terms)
        multiply(right, own)
        await_history()
        multiply(terms(keys_smem, exact_terms(keys_smem.dtype)), slice(depth))
        commit_smem()
        others = (load(self.shares.at[i], _DOTS.layout) for i in range(3))
        since = _DOTS.load_rows(self.logs, shape) - _DOTS.load_columns(self.logs.at[own], shape)
        scales = _DOTS.load_rows(self.scales, shape)
        scales *= _DOTS.load_columns(self.scales.at[own], shape)
        store(dots_smem, sum(others, load(dots_smem, _DOTS.layout)) * scales * jnp.exp(since))

    def scale(self, history: History, p: int) -> jax.Array:
        return self.scales[history.depth + p]


class ChannelGates(NamedTuple):
    """`HeadGate` for KDA, whose decay differs in each channel. The threads share the work."""

    #: A row for each probe's path, and then the history's decay.
    paths: Ref
    scales: Ref

    @staticmethod
    def scratch(depth: int, count: int, K: int) -> list[Any]:
        return [floats(count + 2, K)]

    @classmethod
    def of(cls, vectors: Ref) -> "ChannelGates":
        return cls(vectors, vectors.at[vectors.shape[0] - 1])

    def share(self, history: History, paths: Sequence[jax.Array]) -> None:
        store(self.paths.at[self.paths.shape[0] - 2], history.decay)
        for p, path in enumerate(paths):
            store(self.paths.at[p], path)

    def decays(self, history: History, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
        tile = Tile.spanning(shape[1])
        paths = load(self.paths.at[: shape[0]], tile.layout)
        return paths, tile.load_columns(self.paths.at[shape[0]], shape)

    def take_dots(
        self, history: History, probes: Probes, await_history: Callable[[], None], dots_smem: Ref
    ) -> None:
        (count, K), depth = probes.raw_smem.shape, history.depth
        tile, shape = Tile.spanning(K), (count, K)
        store(self.scales.at[:count], probes.scales)
        commit_smem()
        await_history()
        keys = history.keys()
        normalized = load(probes.raw_smem, tile.layout) * tile.rows(probes.scales, shape)

        def dots(matrix: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.sum(matrix * tile.columns(x, matrix.shape), axis=1)

        @pl.loop(0, probes.tokens, unroll=math.gcd(probes.tokens, 2))
        def _token(t: jax.Array) -> None:
            here = load(self.paths.at[2 * t], tile.per_column)
            # Rows of later tokens would grow; the minimum keeps those unused sums finite.
            since = jnp.minimum(tile.columns(here, shape) - probes.paths, 0.0)
            earlier = normalized * jnp.exp(since)
            for p in (2 * t, 2 * t + 1):
                x, scale = load(probes.raw_smem.at[p], tile.per_column), self.scales[p]
                store(dots_smem.at[depth : depth + count, p], dots(earlier, x) * scale)
                store(dots_smem.at[:depth, p], dots(keys, x * jnp.exp(here)) * scale)

    def scale(self, history: History, p: int) -> jax.Array:
        return self.scales[p]
