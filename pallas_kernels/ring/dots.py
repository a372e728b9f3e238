"""The dot products of a step's probes with the history's keys, and with one another.

Probe 2 t is the k of token t, and probe 2 t + 1 its q. Column p of `dots_smem` gets probe p's: a
row for each ring entry, and then one for each probe. Each includes the decay between the two.
Those with a dead entry or a later token hold anything.

The probes meet the checkpoint and the ring's keys without the factors that are one number for a
whole probe. Their product is its *reach*, which `solve` applies to the sum of both results.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Ref, store
from pallas_kernels.mosaic.intrinsics import sync
from pallas_kernels.mosaic.launch import round_up
from pallas_kernels.mosaic.layouts import WARP, Tile, floats, iota, load
from pallas_kernels.mosaic.products import tf32
from pallas_kernels.mosaic.warps import on_warps, sync_warp
from pallas_kernels.ring.inputs import Inputs
from pallas_kernels.ring.records import GATEKEEPER, History
from pallas_kernels.spec import Heads

_DOTS = Tile.by_rows(lanes=8, vector=1)
#: The rows of `Probes.facts`. The first two have a column for each token, and the rest for each
#: probe: its log decay since the history, what normalises it, and its reach.
BETAS, LOG_DECAYS, PATHS, SCALES, REACHES = range(5)
FACTS = floats(5, WARP)


def dots_shape(depth: int, count: int) -> tuple[int, int]:
    return depth + round_up(count, 16), count


class Probes(NamedTuple):
    inputs: Inputs
    #: A row for each probe, before it is normalised, and a dtype that holds those.
    raw: Ref
    exact: DTypeLike
    facts: Ref

    def measure(self, raw: jax.Array) -> jax.Array:
        """The probes' scales, which it also stores. In `Tile.spanning`, warp t has token t's."""
        (count, K), rule = raw.shape, self.inputs.rule
        is_query = (iota(count, Tile.spanning(K).per_row) & 1) == 1
        scales = jnp.where(is_query, jnp.float32(rule.query_scale(K)), jnp.float32(1))
        if rule.l2norm:
            scales *= gates.inverse_norm(jnp.sum(raw * raw, axis=1))
        store(self.facts.at[SCALES, :count], scales)
        return scales


class HeadGate(NamedTuple):
    """GDN's decay is one number for each pair, so the tensor cores multiply the raw vectors."""

    probes: Probes
    #: Three warps' shares of the raw products. The other one's waits in the dots' place.
    shares: Ref

    @staticmethod
    def scratch(depth: int, count: int, K: int) -> Any:
        return floats(3, *dots_shape(depth, count))

    def share(self) -> list[jax.Array]:
        """Stores the gates, before a `sync`. Returns the log decays that it does not store."""
        inputs, facts = self.probes.inputs, self.probes.facts

        @on_warps(GATEKEEPER)
        def _gates() -> None:
            inputs.share_gates(facts.at[BETAS], facts.at[LOG_DECAYS])
            sync_warp()
            paths = inputs.paths([facts[LOG_DECAYS, t] for t in range(inputs.size)])
            for p in range(2 * inputs.size):
                facts[PATHS, p] = paths[p // 2]

        return []

    def take_dots(
        self,
        history: History,
        prepare: Callable[[jax.Array], None],
        await_keys: Callable[[], None],
        dots_smem: Ref,
    ) -> None:
        """Also has the checkpoint `prepare` its vectors. A `sync` must follow."""
        probes, facts, depth = self.probes, self.probes.facts, history.depth
        (count, K), keys_smem = probes.raw.shape, history.smem.keys

        @on_warps(0, probes.inputs.size)
        def _vectors() -> None:
            prepare(raw := load(probes.raw, Tile.spanning(K).layout))
            paths = load(facts.at[PATHS, :count], Tile.spanning(K).per_row)
            store(facts.at[REACHES, :count], probes.measure(raw) * jnp.exp(paths))

        def multiply(left: tf32.Terms, rows: pl.Slice) -> None:
            tf32.store_shares(dots_smem.at[rows], self.shares.at[:, rows], left, own)

        def total(rows: slice) -> jax.Array:
            others = (load(self.shares.at[i, rows], _DOTS.layout) for i in range(3))
            return sum(others, load(dots_smem.at[rows], _DOTS.layout))

        own = tf32.terms(load(probes.raw, tf32.quarters(K)), probes.exact)
        multiply(own, pl.ds(depth, count))
        await_keys()
        multiply(tf32.terms(load(keys_smem, tf32.quarters(K)), keys_smem.dtype), pl.ds(0, depth))
        sync()
        dots = total(slice(depth))
        store(dots_smem.at[:depth], dots * history.weights(_DOTS, dots.shape))

        @on_warps(0, (probes.inputs.size + 1) // 2)
        def _among_probes() -> None:
            dots = total(slice(depth, None))

            def pair(fact: int) -> tuple[jax.Array, jax.Array]:
                earlier, later = (facts.at[fact, :size] for size in dots.shape)
                return _DOTS.load_rows(earlier, dots.shape), _DOTS.load_columns(later, dots.shape)

            (before, after), (left, right) = pair(PATHS), pair(SCALES)
            store(dots_smem.at[depth:], dots * left * right * jnp.exp(after - before))


class ChannelGates(NamedTuple):
    """`HeadGate` for KDA, whose decay differs in each channel. The threads share the work."""

    probes: Probes
    #: A row for each probe's log decay since the history, and then the history's decay.
    paths: Ref

    @staticmethod
    def scratch(depth: int, count: int, K: int) -> Any:
        return floats(count + 1, K)

    def share(self) -> list[jax.Array]:
        inputs = self.probes.inputs
        on_warps(GATEKEEPER)(lambda: inputs.share_gates(self.probes.facts.at[BETAS], None))
        logs = [gate.log_decay(inputs.rule) for gate in inputs.channel_gates]
        for p, path in enumerate(path for path in inputs.paths(logs) for _ in "kq"):
            store(self.paths.at[p], path)
        return logs

    def take_dots(
        self,
        history: History,
        prepare: Callable[[jax.Array], None],
        await_keys: Callable[[], None],
        dots_smem: Ref,
    ) -> None:
        probes, depth, shape = self.probes, history.depth, self.probes.raw.shape
        count, tile, tokens = shape[0], Tile.spanning(shape[1]), probes.inputs.size
        raw, paths = (load(x, tile.layout) for x in (probes.raw, self.paths.at[:count]))
        scales = probes.measure(raw)
        store(probes.facts.at[REACHES, :count], scales)
        store(self.paths.at[count], history.decay)
        sync()
        on_warps(0, tokens)(
            lambda: prepare(raw * jnp.exp(paths) * tile.load_columns(self.paths.at[count], shape))
        )
        await_keys()
        keys, normalized = history.keys(), raw * tile.rows(scales, shape)

        def dots(matrix: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.sum(matrix * tile.columns(x, matrix.shape), axis=1)

        @pl.loop(0, tokens, unroll=math.gcd(tokens, 2))
        def _token(t: jax.Array) -> None:
            here = load(self.paths.at[2 * t], tile.per_column)
            # Rows of later tokens would grow; the minimum keeps those unused sums finite.
            since = jnp.minimum(tile.columns(here, shape) - paths, 0.0)
            earlier = normalized * jnp.exp(since) if tokens > 1 else normalized
            for p in (2 * t, 2 * t + 1):
                x, scale = load(probes.raw.at[p], tile.per_column), probes.facts[SCALES, p]
                store(dots_smem.at[depth : depth + count, p], dots(earlier, x) * scale)
                store(dots_smem.at[:depth, p], dots(keys, x * jnp.exp(here)))


def kind_of_gate(heads: Heads) -> type[HeadGate] | type[ChannelGates]:
    return ChannelGates if heads.kda else HeadGate
