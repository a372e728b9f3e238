"""What GDN and KDA each make of a step's queries, keys and gates, and what they share in that."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.blocks import LANES
from pallas_kernels.mosaic.compat import Ref
from pallas_kernels.mosaic.intrinsics import gather
from pallas_kernels.mosaic.layouts import WARP, iota
from pallas_kernels.prefill.problem import F16, Problem, Span
from pallas_kernels.spec import L2_EPSILON

LOG2_E = math.log2(math.e)


class Pairs(NamedTuple):
    """Keys and queries are scaled to about unit length, so all of this fits float16."""

    #: -beta <K, K> below the diagonal, and <Q, K> up to it. Anything may lie beyond.
    keys: jax.Array
    queries: Any
    #: <K, K> as it is, and in `LANES` the true length of a key whose length in that is one.
    overlaps: Any
    length: Any
    #: Writes the state's mixer, given T^T in float32.
    to_state: Callable[[jax.Array], None]
    #: In `LANES`: each token's beta, and what brings its key and its query to unit length.
    beta: jax.Array
    unit: jax.Array
    query_unit: Any = None


def unit_scale(problem: Problem, squares: jax.Array) -> jax.Array:
    """What brings a vector to unit length. Without `l2norm`, that is undone elsewhere."""
    if problem.rule.l2norm:
        return lax.rsqrt(squares + L2_EPSILON)
    return lax.rsqrt(squares + (1e-8 if problem.dtype == F16 else 1e-36))


def across_keys(problem: Problem, width: int, visit: Callable[..., Any], carry: Any = None) -> Any:
    """Passes `carry` through `visit(first column, carry)`.

    It is a real loop, which spares registers and the instruction cache.
    """
    return lax.fori_loop(0, problem.key_width // width, lambda i, x: visit(i * width, x), carry)


def read_gate(span: Span, gate: Ref) -> jax.Array:
    """Padding reads the last token's. Under a mask, the load would be awaited where it starts."""
    lane = iota(WARP)
    return gather(
        gate, [span.first + jnp.minimum(lane, span.length - 1), span.head], lane >= 0, LANES
    )


def read_beta(span: Span) -> Callable[[], jax.Array]:
    """Starts the load. Padding has beta = 0."""
    b, inside = read_gate(span, span.gates[1]), iota(WARP) < span.length
    return lambda: jnp.where(inside, span.beta(b), 0.0)
