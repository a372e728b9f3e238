"""Prefill as FLA and SGLang call it: separate q, k, v and gates, with a batch axis."""

import jax
import jax.numpy as jnp

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.prefill import READY_PREFILL
from pallas_kernels.spec import INDICES, ReadyTokens, Rule


def check_batched(tokens: ReadyTokens, cu_seqlens: Arg | None) -> None:
    q, k, v, g, beta = tokens
    contracts.rank(q, 4, "[B, T, H, K]")
    B, T, H, K = q.shape
    contracts.shape(k, (B, T, H, K), "[B, T, H, K]")
    contracts.shape(v, (B, T, None, None), "[B, T, HV, V]")
    HV = v.shape[2]
    contracts.head_groups(H, HV, f"`q` has H = {H} heads")
    contracts.shape(g, (B, T, HV, K) if g.ndim == 4 else (B, T, HV), "[B, T, HV] or [B, T, HV, K]")
    contracts.shape(beta, (B, T, HV), "[B, T, HV]")
    for x in (k, v):
        contracts.dtype(x, (q.dtype_name,))
    if cu_seqlens:
        message = f"The batch size of `q` is expected to be 1 with `cu_seqlens`, got {B}"
        contracts.require(B == 1, message)
        contracts.shape(cu_seqlens, (None,), "[sequences + 1]")
        contracts.dtype(cu_seqlens, INDICES)


def state_shape(
    tokens: ReadyTokens, initial_state: Arg | None, cu_seqlens: Arg | None, state_v_first: bool
) -> tuple[int, int, int, int]:
    """Checks FLA's arguments, and returns [sequences, HV, V, K]."""
    check_batched(tokens, cu_seqlens)
    (B, _, HV, V), K = tokens.v.shape, tokens.q.shape[3]
    sequences = cu_seqlens.size - 1 if cu_seqlens else B
    if initial_state:
        sizes, axes = ((V, K), "V, K") if state_v_first else ((K, V), "K, V")
        contracts.shape(initial_state, (sequences, HV, *sizes), f"[N, HV, {axes}]")
    return sequences, HV, V, K


def fla_chunk_gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    scale: float | None = None,
    initial_state: jax.Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: jax.Array | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Prefill with the signature of FLA's `chunk_gated_delta_rule`, and no pool.

    q and k are [B, T, H, K], v is [B, T, HV, V], and the log decay g and beta are [B, T, HV].
    For KDA, g is [B, T, HV, K]. States are [N, HV, K, V], unlike everywhere else in jaxgdn, unless
    `state_v_first`.

    Returns:
      The output in the shape of v, and the float32 final state or None.
    """
    given = ReadyTokens(q, k, v, g, beta)
    initial = None if initial_state is None else Arg.of("initial_state", initial_state)
    offsets = None if cu_seqlens is None else Arg.of("cu_seqlens", cu_seqlens)
    args = ReadyTokens(*map(Arg.of, given._fields, given))
    shape, (B, T) = state_shape(args, initial, offsets, state_v_first), v.shape[:2]

    def layout(state: jax.Array) -> jax.Array:
        return state if state_v_first else state.swapaxes(2, 3)

    out, _, pool = READY_PREFILL(
        ReadyTokens(*(x.reshape(B * T, *x.shape[2:]) for x in given)),
        (jnp.zeros(shape) if initial_state is None else layout(initial_state)).astype(jnp.float32),
        jnp.arange(shape[0], dtype=jnp.int32),
        jnp.arange(B + 1, dtype=jnp.int32) * T if cu_seqlens is None else cu_seqlens,
        None,
        None,
        rule=Rule(scale, use_qk_l2norm_in_kernel),
        chunk_states=False,
        backend=backend,
        deterministic=deterministic,
    )
    return out.reshape(v.shape), layout(pool) if output_final_state else None
