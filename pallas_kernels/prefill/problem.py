"""The sizes of a prefill call, and where its tokens lie."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.common.sequences import Packing, chunk_capacity
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.spec import CHUNK, Array, Heads, ReadyTokens, Rule, Tokens

SIZE = 128
#: The rows of a chunk's `scales`: of K S^T and of Q S^T for each token, and of S itself.
KEY_SCALE, QUERY_SCALE, STATE_SCALE = range(3)


class Batch(NamedTuple):
    """What every prefill kernel reads. Ready-made q, k and v are matrices, with a row a token."""

    tokens: Tokens | ReadyTokens
    slots: Array
    packing: Packing


class Prepared(NamedTuple):
    """What `prepare` leaves for each chunk."""

    #: The matrices from R to the state's update, and from R to O.
    mixers: Array
    scales: Array
    #: Copies of the chunks that cannot be read where they lie.
    staged: Array


@dataclasses.dataclass(frozen=True)
class Problem:
    heads: Heads
    tokens: int
    sequences: int
    dtype: Any
    rule: Rule

    @classmethod
    def of(cls, tokens: Tokens | ReadyTokens, pool: Array, slots: Array, rule: Rule) -> "Problem":
        return cls(
            Heads.of(tokens, pool), tokens[0].shape[0], slots.shape[0], tokens[0].dtype, rule
        )

    @property
    def chunks(self) -> int:
        return chunk_capacity(self.tokens, self.sequences, CHUNK)

    @property
    def staged_chunks(self) -> int:
        return self.sequences if self.dtype == jnp.bfloat16 else self.chunks

    def staging(
        self, count: jax.Array, sequence: jax.Array, number: jax.Array
    ) -> tuple[Any, Any, Any]:
        """Whether a chunk of `count` tokens is read directly, or from a bfloat16 copy; and which.

        A partial chunk's copy is padded with zeros, so no neighbour's NaN can reach it. float16
        is always copied, because it cannot hold the state that it would be multiplied with.
        """
        if self.dtype == jnp.bfloat16:
            return count == CHUNK, count < CHUNK, sequence
        return False, True, number

    def sources(self, tokens: Tokens | ReadyTokens, head: jax.Array) -> list[tuple[Ref, jax.Array]]:
        """For a value head's q, k and v: a matrix with a row a token, and the first column."""
        if isinstance(tokens, Tokens):
            return [(tokens.qkv, start) for start in self.heads.starts(head)]
        key_column = self.heads.key_head(head) * SIZE
        return [(tokens.q, key_column), (tokens.k, key_column), (tokens.v, head * SIZE)]
