"""Plain decode."""

from typing import Any

import jax

from jaxgdn import _contracts as contracts
from jaxgdn import _debug
from jaxgdn._contracts import Args
from jaxgdn._operation import Operation
from jaxgdn._xla import recurrence
from jaxgdn._xla.rowwise import rowwise
from pallas_kernels import decode as mosaic
from pallas_kernels.model import Heads, head_size_obstacle
from pallas_kernels.portable import launch as portable


def check(x: Args, **_: Any) -> Heads:
    heads = contracts.tokens(x)
    contracts.indices(x["slots"], x["qkv"].shape[:1], "[B]")
    return heads


DECODE = Operation(
    "decode",
    check,
    {"mosaic": mosaic.decode, "triton": portable.decode, "xla": recurrence.decode},
    obstacle=lambda x, **_: head_size_obstacle(x["pool"]),
    updates=("pool",),
    faults=lambda x, **_: _debug.distinct(x["slots"], x["pool"]),
    invariant_xla=rowwise(recurrence.decode, ["pool"]),
)


def decode(
    qkv: jax.Array,
    a: jax.Array,
    b: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    pool: jax.Array,
    slots: jax.Array,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Advances each row's sequence by one token.

    For each value head, in float32:

        g = -exp(A_log) softplus(a + dt_bias);  beta = sigmoid(b)
        S = S diag(exp g);  S += beta (v - S k) k^T;  out = S q

    Args:
      qkv: [B, 2 H K + HV V]: all q, all k, all v. Value head j uses key head j // (HV / H).
      a: [B, HV] for GDN, [B, HV, K] for KDA.
      b: [B, HV].
      A_log: [HV].
      dt_bias: [HV] for GDN, [HV, K] for KDA.
      pool: [slots, HV, V, K]. Donate it under jit to update it in place; otherwise it is copied.
      slots: [B] int32, distinct where live. One outside the pool is padding: its output is zero
        and no state is read or written.
      scale: Multiplies q. None means K ** -0.5.
      l2norm: Whether to normalise q and k first.
      lower_bound: If given, g = lower_bound sigmoid(exp(A_log) (a + dt_bias)).
      backend: "auto", or one of "mosaic", "triton", "xla" and "interpret", which runs or raises.
      deterministic: Whether a row must give the same bits whatever else is in the batch.

    Returns:
      The output [B, 1, HV, V] in the dtype of `qkv`, and the new pool.
    """
    x = dict(qkv=qkv, a=a, b=b, A_log=A_log, dt_bias=dt_bias, pool=pool, slots=slots)
    results = DECODE(x, backend, deterministic, rule=contracts.rule(scale, l2norm, lower_bound))
    return results["out"], results["pool"]
