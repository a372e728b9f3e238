"""What GDN and KDA each make of a chunk's queries, keys and gates, and what they share in that."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import gates
from pallas_kernels.mosaic.compat import Layout, Ref, store
from pallas_kernels.mosaic.intrinsics import gather
from pallas_kernels.mosaic.layouts import F32
from pallas_kernels.mosaic.products.tile_products import Product
from pallas_kernels.prefill.problem import F16, OUTPUT, Problem, Span
from pallas_kernels.spec import L2_EPSILON

LOG2_E = math.log2(math.e)


class Pairs(NamedTuple):
    """Keys and queries are scaled to about unit length, so all of this fits float16."""

    #: -T^-1 in float32: -beta <K, K> below the diagonal, and -1 on it.
    keys: jax.Array
    #: Three tiles that are free until `to_state`.
    spare: list[Ref]
    #: From the two terms of T^T, the products that add up to each tile of the state's mixer.
    #: By then <Q, K> is in the place of the output's mixer.
    to_state: Callable[[jax.Array, jax.Array], list[list[Product]]]


def unit_scale(problem: Problem, squares: jax.Array) -> jax.Array:
    """What brings a vector to unit length. Without `l2norm`, that is undone elsewhere."""
    if problem.rule.l2norm:
        return lax.rsqrt(squares + L2_EPSILON)
    return lax.rsqrt(squares + (1e-8 if problem.dtype == F16 else 1e-36))


def restore_queries(problem: Problem, scales: Ref, unit: jax.Array) -> None:
    if not problem.rule.l2norm:
        store(scales.at[OUTPUT], 1.0 / unit)


def note_strengths(problem: Problem, scales: Ref, beta: jax.Array, unit: jax.Array) -> None:
    """Leaves beta |k|^2 for `exact.is_strained`."""
    if problem.may_reflect:
        store(scales.at[problem.strengths], beta if problem.rule.l2norm else beta / (unit * unit))


def read_gate(span: Span, gate: Ref, token: jax.Array, layout: Layout) -> jax.Array:
    """Padding reads the last token's. Under a mask, the load would be awaited where it starts."""
    row = span.first + jnp.minimum(token, span.length - 1)
    return gather(gate, [row, span.head], token >= 0, layout)


def read_beta(span: Span, token: jax.Array, layout: Layout) -> Callable[[], jax.Array]:
    """Starts the load. Padding has beta = 0."""
    inside = token < span.length
    b = read_gate(span, span.gates[1], token, layout)
    if span.tokens.b is None:
        return lambda: jnp.where(inside, b.astype(F32), 0.0)
    scale = span.problem.rule.beta_scale
    return lambda: jnp.where(inside, scale * gates.sigmoid(b.astype(F32)), 0.0)
