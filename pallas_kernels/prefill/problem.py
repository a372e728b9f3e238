"""The sizes of a prefill call, and where its tokens lie."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.compat import Ref
from pallas_kernels.model import Heads, Rule
from pallas_kernels.sequences import chunk_capacity

CHUNK, SIZE = 64, 128
#: The rows of a chunk's `scales`: of K S^T and of Q S^T for each token, and of S itself.
KEY_SCALE, QUERY_SCALE, STATE_SCALE = range(3)


def state_rows(tokens: Any, sequences: int) -> Any:
    """The most chunks that `sequences` can have between them."""
    return (tokens + (CHUNK - 1) * sequences) // CHUNK


@dataclasses.dataclass(frozen=True)
class Problem:
    """Tokens come packed as `qkv` with raw gate inputs, or as `q`, `k`, `v`, `g` and `beta`."""

    heads: Heads
    tokens: int
    sequences: int
    dtype: Any
    rule: Rule

    @classmethod
    def of(cls, x: Mapping[str, Any], rule: Rule) -> "Problem":
        _, HV, V, K = x["pool"].shape
        values = x["qkv"] if "qkv" in x else x["v"]
        heads = Heads.of(values, x["pool"]) if "qkv" in x else Heads(x["q"].shape[1], HV, K, V)
        return cls(heads, values.shape[0], x["slots"].shape[0], values.dtype, rule)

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

    def sources(self, r: SimpleNamespace, head: jax.Array) -> list[tuple[Ref, jax.Array]]:
        """For a value head's q, k and v: a matrix with a row a token, and the first column."""
        if hasattr(r, "qkv"):
            return [(r.qkv, start) for start in self.heads.starts(head)]
        key_column = self.heads.key_head(head) * SIZE
        return [(r.q, key_column), (r.k, key_column), (r.v, head * SIZE)]
