"""Causal attention: over pages while a model generates, and over whole rows while it trains."""

from typing import Annotated

import jax
import jax.numpy as jnp

from jaxgdn._core import backends, contracts, from_jax
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops.attention import reference as xla
from pallas_kernels import attention as kernel
from pallas_kernels.spec import INDICES, Array, Operand, Pages

PerSequence = Annotated[Array, Operand("sequences", INDICES)]


def _contract(
    queries: Annotated[Array, Operand("sequences heads length group size")],
    pages: Pages,
    starts: PerSequence,
    counts: PerSequence,
) -> tuple[Result]:
    for pool in pages[:2]:
        contracts.dtype(pool, [queries.dtype_name])
    return (Result(queries.shape, queries.dtype_name),)


PAGED = Operation(
    "paged_attention",
    _contract,
    *backends.mosaic(kernel.attend, needs=backends.TENSOR_CORES, obstacle=kernel.obstacle),
    backends.xla(xla.paged),
)


def paged_attention(
    queries: jax.Array, pages: Pages, starts: jax.Array, counts: jax.Array, backend: BackendName
) -> jax.Array:
    """A sequence has `counts` tokens from position `starts` on, whose keys are in the pages too.

    `queries` are [sequences, key heads, tokens, queries of a key head, size]. So is the result,
    which is zero past each sequence's count.
    """
    return from_jax.run(PAGED, queries, pages, starts, counts, backend=backend)[0]


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array | None, backend: BackendName
) -> jax.Array:
    """On [B, T, heads, size]. A token sees only those that have its number in `documents`."""
    (_, length, _, size), is_hopper = q.shape, backends.device_of().has("wgmma")
    suits = q.dtype != jnp.float32 and size % 64 == 0 and size <= 256 and length % 64 == 0
    if documents is None and is_hopper and suits and backend in ("auto", "mosaic"):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return xla.in_blocks(q, k, v, documents)
