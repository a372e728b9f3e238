"""The delta rule as a pure function of a batch, which its library can differentiate."""

from typing import Any

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.differentiable import Differentiable
from jaxgdn._ops.front import FrontEnd
from jaxgdn._ops.recurrent.rule_operations import RULE
from jaxgdn._ops.recurrent.rule_shortcuts import STEP
from pallas_kernels.spec import FLOATS, Array, ReadyTokens, Rule


def gated_delta_rule(
    front: FrontEnd,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    initial_state: Array | None = None,
    segment_ids: Array | None = None,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Array, Array]:
    """The step of `decode` over a batch of rows. It has no pool, and is differentiable.

    Args:
      q, k: [B, T, H, K].
      v: [B, T, HV, V], in the same dtype.
      g: The log decay, [B, T, HV] for GDN and [B, T, HV, K] for KDA.
      beta: The write strength, [B, T, HV].
      initial_state: [B, HV, V, K], from which a row's first document starts. None means zeros.
      segment_ids: [B, T] integers or bools. A document is a run of one id, and each after a row's
        first starts from zero. Id 0 is padding, whose outputs and gradients are zero.
      A_log: [HV]. If it is given, `g` and `beta` are the raw `a` and `b` of `decode`.
      dt_bias: [HV] for GDN and [HV, K] for KDA, with `A_log`. None means zeros.
      lower_bound, beta_scale: As for `decode`. They shape raw gates, and so need `A_log`.

    Returns:
      The output in the shape and dtype of `v`, and the float32 state [B, HV, V, K] after each
      row's last document.
    """
    given = described(front, ReadyTokens(q, k, v, g, beta))
    check_batched(given)
    (B, T, HV, V), K = given.v.shape, given.q.shape[3]
    if initial_state is not None:
        contracts.shape(
            front.describe("initial_state", initial_state), (B, HV, V, K), "[B, HV, V, K]"
        )
    if segment_ids is not None:
        contracts.shape(front.describe("segment_ids", segment_ids), (B, T), "[B, T]")
    if A_log is None:
        tokens = ReadyTokens(q, k, v, g, beta)
        used = dt_bias is not None, lower_bound is not None, beta_scale != 1
        for name, is_used in zip(("dt_bias", "lower_bound", "beta_scale"), used, strict=True):
            needs = "needs `A_log`: without it `g` and `beta` are ready-made, and taken as they are"
            contracts.require(not is_used, f"`{name}` {needs}")
    else:
        dt_bias = front.zeros(g.shape[2:], g) if dt_bias is None else dt_bias
        tokens = ReadyTokens(q, k, v, g, None, beta, A_log, dt_bias)
    return run(
        front,
        STEP if T == 1 else RULE,
        tokens,
        first_states(front, initial_state, (B, HV, V, K), v),
        segment_ids=segment_ids,
        rule=Rule(scale, l2norm, lower_bound, beta_scale),
        backend=backend,
        deterministic=deterministic,
    )


def described(front: FrontEnd, tokens: ReadyTokens) -> ReadyTokens:
    """Descriptions of q, k, v, g and beta."""
    return ReadyTokens(*map(front.describe, tokens._fields, tokens[:5]))


def check_batched(tokens: ReadyTokens) -> None:
    """For descriptions of tokens that have a batch axis."""
    q, k, v, g, beta, b, *_ = tokens
    contracts.rank(q, 4, "[B, T, H, K]")
    B, T, H, K = q.shape
    contracts.shape(k, (B, T, H, K), "[B, T, H, K]")
    contracts.shape(v, (B, T, None, None), "[B, T, HV, V]")
    HV = v.shape[2]
    contracts.head_groups(H, HV, f"`q` has H = {H} heads")
    contracts.shape(g, (B, T, HV, K) if g.ndim == 4 else (B, T, HV), "[B, T, HV] or [B, T, HV, K]")
    contracts.shape(beta or b, (B, T, HV), "[B, T, HV]")
    for x in (k, v):
        contracts.dtype(x, (q.dtype_name,))
    for x in (q, g, beta or b):
        contracts.dtype(x, FLOATS)


def first_states(front: FrontEnd, given: Array | None, shape: tuple[int, ...], v: Array) -> Array:
    """`given` in float32, or zeros on the device of `v`."""
    if given is None:
        return front.zeros(shape, v)
    contracts.dtype(arg := front.describe("initial_state", given), FLOATS)
    return given if arg.dtype_name == "float32" else given + front.zeros((1,), given)


def run(
    front: FrontEnd,
    pair: Differentiable,
    tokens: ReadyTokens,
    states: Array,
    cu_seqlens: Array | None = None,
    segment_ids: Array | None = None,
    **options: Any,
) -> tuple[Array, Array]:
    """Runs a `pair` with the operands of `RULE`, on checked tokens that have a batch axis."""
    *arrays, ids = (x if x is None else front.merge_rows(x) for x in (*tokens[:6], segment_ids))
    flat = ReadyTokens._make([*arrays, *tokens[6:]])
    out, states = front.differentiable(pair, flat, states, cu_seqlens, ids, **options)
    return out.reshape(tokens.v.shape), states
