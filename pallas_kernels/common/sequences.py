"""Finds packed sequences from `cu_seqlens`, inside a kernel. No value leads out of bounds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.intrinsics import gather
from pallas_kernels.mosaic.launch import Count
from pallas_kernels.mosaic.layouts import THREADS, WARP, iota, per_thread
from pallas_kernels.mosaic.target import Live
from pallas_kernels.mosaic.warps import uniform, warp_max
from pallas_kernels.spec import Array


class Packing(NamedTuple):
    """Which tokens belong to which sequence. The counts are `Live` until a kernel has them."""

    cu_seqlens: Array
    tokens: Any
    sequences: Any
    #: The steps of a binary search among the sequences.
    steps: Any

    @classmethod
    def of(cls, cu_seqlens: Array, tokens: int) -> "Packing":
        sequences = cu_seqlens.shape[0] - 1
        return cls(cu_seqlens, Live(tokens), Live(sequences), Live((sequences - 1).bit_length()))

    def start(self, sequence: Count) -> jax.Array:
        return jnp.clip(self.cu_seqlens[sequence], 0, self.tokens)

    def span(self, sequence: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A sequence's first token and the one after its last."""
        start = self.start(sequence)
        return start, jnp.clip(self.cu_seqlens[sequence + 1], start, self.tokens)

    def lengths(self, group: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The numbers and the lengths of a `group` of 32 sequences, one in each lane."""
        index = group * WARP + (iota(THREADS) & (WARP - 1))
        start, end = (
            gather(self.cu_seqlens, [index + i], index < self.sequences, per_thread())
            for i in range(2)
        )
        start, end = (jnp.clip(x, 0, self.tokens) for x in (start, end))
        return index, jnp.maximum(end - start, 0)

    def longest(self) -> jax.Array:
        def compare(group: jax.Array, most: jax.Array) -> jax.Array:
            return jnp.maximum(most, self.lengths(group)[1])

        groups = lax.div(self.sequences + WARP - 1, WARP)
        return uniform(warp_max(lax.fori_loop(0, groups, compare, iota(THREADS) * 0)))

    def zero_uncovered(self, sequence: jax.Array, zero: Callable[[jax.Array], None]) -> None:
        """Calls `zero` on this sequence's share of the tokens that belong to no sequence."""
        first, last = self.start(0), self.start(self.sequences)
        share(0, first, sequence, self.sequences, zero)
        share(last, self.tokens, sequence, self.sequences, zero)

    def find_chunk(self, number: jax.Array, chunk: int) -> tuple[jax.Array, ...]:
        """A chunk's sequence, that sequence's span, and the chunk's first token.

        For a spare number the first token lies outside the span.
        """
        sequence = self.find_sequence(number, lambda n: first_chunk(self.start(n), n, chunk))
        start, end = self.span(sequence)
        return sequence, start, end, start + (number - first_chunk(start, sequence, chunk)) * chunk

    def find_sequence(
        self, number: jax.Array, first: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """The last sequence whose `first` number is at most `number`."""

        def narrow(sequence: jax.Array, step: Count) -> jax.Array:
            later = jnp.minimum(sequence + (1 << (self.steps - 1 - step)), self.sequences - 1)
            return jnp.where(first(later) <= number, later, sequence)

        if isinstance(self.steps, int):
            return functools.reduce(narrow, range(self.steps), jnp.int32(0))
        return lax.fori_loop(0, self.steps, lambda i, s: narrow(s, i), jnp.int32(0))


def share(
    start: Count, end: Count, part: jax.Array, parts: Count, visit: Callable[[jax.Array], None]
) -> None:
    """Visits every `parts`-th index of a range, from its `part`-th on."""
    count = lax.div(end - start - part + parts - 1, parts)
    pl.loop(0, count)(lambda i: visit(start + part + i * parts))


def chunk_capacity(tokens: int, sequences: int, chunk: int) -> int:
    """How many chunk numbers `first_chunk` can hand out."""
    return tokens // chunk + sequences


def first_chunk(start: jax.Array, sequence: jax.Array, chunk: int) -> jax.Array:
    """The number of a sequence's first chunk; the rest follow it.

    Leaving one number spare for each sequence makes this independent of the other lengths.
    """
    return lax.div(start, chunk) + sequence
