"""Plain decode."""

from collections.abc import Callable
from typing import Any

from jaxgdn._core import backends, contracts
from jaxgdn._core.backends import Backend, BackendName
from jaxgdn._core.contracts import Result
from jaxgdn._core.operation import Operation
from jaxgdn._ops import faults
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.recurrent import decode_reference as recurrence
from jaxgdn._ops.recurrent.rowwise import rowwise
from pallas_kernels.decode import plain
from pallas_kernels.spec import Array, Pool, Rule, Tokens, TokenSlots, Updated, is_compressed
from pallas_kernels.triton import launch as triton


def contract(
    tokens: Tokens,
    pool: Updated[Pool],
    slots: TokenSlots,
    *,
    rule: Rule,
    out_dtype: str | None = None,
) -> tuple[Result]:
    heads = contracts.packed_heads(tokens.qkv, pool)
    contracts.rule(rule)
    return (Result((*slots.shape, 1, heads.HV, heads.V), out_dtype or tokens.qkv.dtype_name),)


def on_triton(kernel: Callable[..., Any], **more: Any) -> Backend:
    def obstacle(pool: Array, **_: Any) -> str | None:
        return "the Triton kernels do not serve an 8-bit cache" if is_compressed(pool) else None

    return Backend("triton", backends.TRITON, kernel, obstacle, **more)


DECODE = Operation(
    "decode",
    contract,
    *backends.mosaic(plain.decode, obstacle=plain.obstacle),
    on_triton(triton.decode),
    backends.xla(recurrence.decode, deterministically=rowwise),
    faults=faults.OF_ROWS,
)


def decode(
    front: FrontEnd,
    qkv: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    pool: Array,
    slots: Array,
    *,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """Advances each row's sequence by one token.

    For each value head, in float32:

        g = -exp(A_log) softplus(a + dt_bias);  beta = beta_scale sigmoid(b)
        S = S diag(exp g);  S += beta (v - S k) k^T;  out = S q

    Args:
      qkv: [B, 2 H K + HV V]: all q, all k, all v. Value head j uses key head j // (HV / H).
      a: [B, HV] for GDN, [B, HV, K] for KDA.
      b: [B, HV].
      A_log: [HV].
      dt_bias: [HV] for GDN, [HV, K] for KDA.
      pool: [slots, HV, V, K]. A tensor is updated in place. So is a JAX array that is donated
        under jit; any other is copied.
      slots: [B] int32, distinct where live. One outside the pool is padding: its output is zero
        and no state is read or written.
      scale: Multiplies q. None means K ** -0.5.
      l2norm: Whether to normalise q and k first.
      lower_bound: If given, g = lower_bound sigmoid(exp(A_log) (a + dt_bias)).
      beta_scale: In (0, 2]. Above 1 a write can reverse what the state holds for its key.
      backend: "auto", or one of "mosaic", "triton", "xla" and "interpret", which runs or raises.
      deterministic: Whether a row must give the same bits whatever else is in the batch.

    Returns:
      The output [B, 1, HV, V] in the dtype of `qkv`, and the new pool.
    """
    tokens, rule = Tokens(qkv, a, b, A_log, dt_bias), Rule(scale, l2norm, lower_bound, beta_scale)
    return front.run(
        DECODE, tokens, pool, slots, rule=rule, backend=backend, deterministic=deterministic
    )
