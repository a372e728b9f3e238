"""What the references of the conv's and the norm's backward passes share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def pull_back(forward: Callable[..., tuple[jax.Array]], operands: Any, d_out: jax.Array) -> Any:
    """The gradients of `operands`, in float32."""
    *operands, d_out = jax.tree.map(lambda x: x.astype(jnp.float32), (*operands, d_out))
    return jax.vjp(forward, *operands)[1]((d_out,))


def as_shares(totals: Any, tokens: int, span: int) -> Any:
    """A kernel gives a share of a weight's gradient for each `span`. Here the first is all."""
    spans = -(-tokens // span)
    return jax.tree.map(lambda x: jnp.zeros((spans, *x.shape), x.dtype).at[:1].set(x), totals)
