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
from pallas_kernels.spec import Array, is_sound

#: Writes a scalar to all of a token's output.
Fill = Callable[[jax.Array, Any], None]


class Packing(NamedTuple):
    """Which tokens belong to which sequence. The counts are `Live` until a kernel has them.

    The offsets may end in zeros, which make empty sequences. A search needs those `in_order`.
    """

    cu_seqlens: Array
    tokens: Any
    sequences: Any
    #: The steps of a binary search among the sequences.
    steps: Any
    #: Once they are in order: the number of the last offset before any such zeros, and its value.
    last: Any = None
    #: [1], if a kernel has found the sequences: how many there are. The rest is not written.
    found: Array = None

    @classmethod
    def of(cls, cu_seqlens: Array, tokens: int) -> "Packing":
        sequences = cu_seqlens.shape[0] - 1
        return cls(cu_seqlens, Live(tokens), Live(sequences), Live((sequences - 1).bit_length()))

    @property
    def used(self) -> Count:
        return self.sequences if self.found is None else self.found[0]

    def in_order(self) -> "Packing":
        """With zeros at the end read as the offset before them. Only those cost a search."""

        def search() -> tuple[jax.Array, jax.Array]:
            number = self._used_rows()
            return number, self.start(number)

        end = self.start(self.sequences)
        return self._replace(
            last=lax.cond(end > 0, lambda: (jnp.int32(self.sequences), end), search)
        )

    def start(self, sequence: Count) -> jax.Array:
        start = jnp.clip(self.cu_seqlens[sequence], 0, self.tokens)
        return (
            start if self.last is None else jnp.where(sequence > self.last[0], self.last[1], start)
        )

    def span(self, sequence: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A sequence's first token and the one after its last."""
        start = self.start(sequence)
        return start, jnp.clip(self.cu_seqlens[sequence + 1], start, self.tokens)

    def is_sound(self, sequence: jax.Array) -> jax.Array:
        return is_sound(self.cu_seqlens[sequence], self.cu_seqlens[sequence + 1], self.tokens)

    def served(self, sequence: jax.Array, live: jax.Array, most: Count) -> jax.Array:
        """The tokens to compute: none for padding, unsound offsets, or more than `most`."""
        start, end = self.span(sequence)
        return jnp.where(live & self.is_sound(sequence) & (end - start <= most), end - start, 0)

    def fill_others(
        self, sequence: jax.Array, live: jax.Array, count: jax.Array, fill: Fill
    ) -> None:
        """Fills the tokens past the `count` served: with zeros for padding, and else with NaN."""
        (start, end), first, last = self.span(sequence), self.start(0), self.start(self.sequences)

        @pl.when((start + count < end) | (first > 0) | (last < self.tokens))
        def _rarely() -> None:
            value = jnp.where(live, jnp.float32(jnp.nan), jnp.float32(0))
            pl.loop(start + count, end)(lambda token: fill(token, value))
            self.zero(self.uncovered(), sequence, fill)

    def lengths(self, group: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The numbers and the lengths of a `group` of 32 sequences, one in each lane."""
        index = group * WARP + (iota(THREADS) & (WARP - 1))
        start, end = (
            gather(self.cu_seqlens, [index + i], index < self.sequences, per_thread())
            for i in range(2)
        )
        start, end = (jnp.clip(x, 0, self.tokens) for x in (start, end))
        return index, jnp.maximum(end - start, 0)

    def _used_rows(self) -> jax.Array:
        """The number of sequences up to the last that has tokens."""

        def compare(group: jax.Array, most: jax.Array) -> jax.Array:
            index, lengths = self.lengths(group)
            return jnp.maximum(most, (index + 1) * jnp.minimum(lengths, 1))

        groups = lax.div(self.sequences + WARP - 1, WARP)
        return uniform(warp_max(lax.fori_loop(0, groups, compare, iota(THREADS) * 0)))

    def uncovered(self) -> list[tuple[Count, Count]]:
        """The ranges of the tokens that belong to no sequence."""
        first, (_, end) = self.start(0), self.last or self.in_order().last
        return [(0, first), (end, self.tokens)]

    def zero(self, ranges: list[tuple[Count, Count]], sequence: jax.Array, fill: Fill) -> None:
        """Fills this sequence's share of some tokens with zeros."""
        for start, end in ranges:
            share(start, end, sequence, self.sequences, lambda token: fill(token, 0.0))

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
            return functools.reduce(narrow, range(self.steps), 0 * number)
        return lax.fori_loop(0, self.steps, lambda i, s: narrow(s, i), 0 * number)


def share(
    start: Count, end: Count, part: jax.Array, parts: Count, visit: Callable[[jax.Array], None]
) -> None:
    """Visits every `parts`-th index of a range, from its `part`-th on."""
    count = lax.div(end - start - part + parts - 1, parts)
    pl.loop(0, count)(lambda i: visit(start + part + i * parts))


def chunk_capacity(tokens: Any, sequences: Any, chunk: int) -> Any:
    """How many chunk numbers `first_chunk` can hand out."""
    return tokens // chunk + sequences


def first_chunk(start: jax.Array, sequence: jax.Array, chunk: int) -> jax.Array:
    """The number of a sequence's first chunk; the rest follow it.

    Leaving one number spare for each sequence makes this independent of the other lengths.
    """
    return lax.div(start, chunk) + sequence
