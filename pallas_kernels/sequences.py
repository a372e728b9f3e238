"""Finds packed sequences from `cu_seqlens`, inside a kernel. No value leads out of bounds."""

from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.compat import Ref

Count = jax.Array | int


def rows_in_use(refs: SimpleNamespace, capacity: int) -> Count:
    """How many leading rows of the inputs exist.

    Torch callers share one kernel among many token counts. They declare a round `capacity` and
    pass the true number as `count`; the memory past it is not theirs.
    """
    return refs.count[0] if hasattr(refs, "count") else capacity


def span(cu_seqlens: Ref, sequence: jax.Array, tokens: Count) -> tuple[jax.Array, jax.Array]:
    """A sequence's first token and the one after its last."""
    start = jnp.clip(cu_seqlens[sequence], 0, tokens)
    return start, jnp.clip(cu_seqlens[sequence + 1], start, tokens)


def zero_uncovered(
    cu_seqlens: Ref, sequence: jax.Array, tokens: Count, zero: Callable[[jax.Array], None]
) -> None:
    """Calls `zero` on this sequence's share of the tokens that belong to no sequence."""
    sequences = cu_seqlens.shape[0] - 1
    first, last = (jnp.clip(cu_seqlens[i], 0, tokens) for i in (0, sequences))
    share(0, first, sequence, sequences, zero)
    share(last, tokens, sequence, sequences, zero)


def share(
    start: Count, end: Count, part: jax.Array, parts: int, visit: Callable[[jax.Array], None]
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


def find_chunk(
    cu_seqlens: Ref, number: jax.Array, tokens: Count, chunk: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """A chunk's sequence, that sequence's span, and the chunk's first token.

    For a spare number the first token lies outside the span.
    """
    sequences = cu_seqlens.shape[0] - 1
    sequence = jnp.int32(0)
    for bit in reversed(range((sequences - 1).bit_length())):
        later = jnp.minimum(sequence + (1 << bit), sequences - 1)
        begun = first_chunk(jnp.clip(cu_seqlens[later], 0, tokens), later, chunk) <= number
        sequence = jnp.where(begun, later, sequence)
    start, end = span(cu_seqlens, sequence, tokens)
    return sequence, start, end, start + (number - first_chunk(start, sequence, chunk)) * chunk
