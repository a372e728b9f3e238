"""Prefill on tensors, with SGLang's signatures and FLA's."""

from typing import Any

import torch
from torch import Tensor

from interop import gradients
from jaxgdn._compat import fla
from jaxgdn._core.backends import BackendName
from jaxgdn._ops.engines.gates import GDN_GATING
from jaxgdn._ops.recurrent import rule
from jaxgdn._ops.recurrent.prefill import CHUNK_RULE
from jaxgdn._ops.recurrent.rule_operations import RULE
from jaxgdn.torch._compat import chunks
from jaxgdn.torch._ops.functions import TORCH
from jaxgdn.torch._runtime.bridge import Bridge
from jaxgdn.torch._runtime.plan import describe
from pallas_kernels.spec import ReadyTokens, Rule, Saves, Tracks

_GATING = Bridge(GDN_GATING)


def fused_gdn_gating(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """The log decay and the write strength, each float32 [1, T, HV], from `a` and `b` [T, HV].

    `beta` and `threshold` are those of `torch.nn.functional.softplus`.
    """
    g, strength = _GATING(a, b, A_log, dt_bias, beta=beta, threshold=threshold, backend=backend)
    return g[None], strength[None]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    *,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    chunk_states: bool = True,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, None, Tensor | None]:
    """SGLang's prefill. `initial_state` is the pool [slots, HV, V, K], and is updated in place.

    Args:
      g: [B, T, HV], or [B, T, HV, K] for KDA.
      inplace_update: If False, no final state is stored, and sequences may share a slot.
      chunk_indices, chunk_offsets: Not read, since they follow from `cu_seqlens`.
      out, output_indices: Token t goes to `out[0, output_indices[t]]`, and `out` is returned.
      track_state, track_chunk_idx: Row n of the float32 [N, HV, V, K] receives sequence n's state
        before its chunk `track_chunk_idx[n]`, if it has that chunk.
      save_at, save_slots: As for `jaxgdn.prefill`.

    Returns:
      (o, None, h), where h [B, NT, HV, V, K] is the state before each chunk. With `cu_seqlens`,
      NT is the most chunks that the sequences could have, so that no length reaches the host; the
      rows past SGLang's are zeros. With `chunk_states=False` h is None, which is faster.
    """
    if not q.dtype == k.dtype == v.dtype:
        raise AssertionError(
            f"`q`, `k` and `v` must have one dtype, got {q.dtype}, {k.dtype}, {v.dtype}"
        )
    if q.dtype == torch.float32:
        raise AssertionError(
            "chunk_gated_delta_rule does not support float32 `q`: "
            "use bfloat16, or jaxgdn.torch.prefill"
        )
    if beta.ndim != 3:
        raise AssertionError(f"beta must be of shape [B, T, HV], got {tuple(beta.shape)}")
    if k.shape[-1] > 256:
        raise AssertionError(f"`k` has a head size larger than 256: {k.shape[-1]}")
    if head_first:
        raise DeprecationWarning("head_first is deprecated: pass [B, T, H, ...] tensors")
    o, h = chunks.prefill(
        ReadyTokens(q, k, v, g, beta),
        initial_state,
        initial_state_indices,
        cu_seqlens,
        Saves(save_at, save_slots),
        Tracks(track_state, track_chunk_idx),
        out,
        output_indices,
        rule=Rule(scale, use_qk_l2norm_in_kernel),
        chunk_states=chunk_states,
        inplace_update=inplace_update,
        backend=backend,
        deterministic=deterministic,
    )
    return o, None, h


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    beta_is_raw: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    *,
    inplace_update: bool = True,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    backend: BackendName = "auto",
    deterministic: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """SGLang's prefill for KDA. See `chunk_gated_delta_rule` for the arguments that both have.

    Args:
      g: [B, T, HV, K]. It is the log decay, or with `A_log` the gate's raw input.
      dt_bias, lower_bound: Used only with `A_log`.
      beta_is_raw: Whether `beta` still needs its sigmoid.

    Returns:
      o, or (o, h) with `output_intermediate_states`.
    """
    if g.ndim != 4:
        raise ValueError(f"`g` must have shape [B, T, HV, K], got {tuple(g.shape)}")
    o, h = chunks.prefill(
        fla.with_gates(ReadyTokens(q, k, v, g, beta), A_log, dt_bias, beta_is_raw, g.new_zeros),
        initial_state,
        initial_state_indices,
        cu_seqlens,
        Saves(save_at, save_slots),
        Tracks(track_state, track_chunk_idx),
        out,
        output_indices,
        rule=Rule(scale, use_qk_l2norm_in_kernel, None if A_log is None else lower_bound),
        chunk_states=output_intermediate_states,
        inplace_update=inplace_update,
        backend=backend,
        deterministic=deterministic,
    )
    return (o, h) if output_intermediate_states else o


def fla_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: BackendName = "auto",
    deterministic: bool = False,
    **keywords: Any,
) -> tuple[Any, ...]:
    """`jaxgdn.fla_chunk_gated_delta_rule`. It changes no argument; `cu_seqlens_cpu` is unused.

    It has gradients, unless it is to `return_intermediate_states`.
    """
    more = fla.Keywords(**keywords)
    more.check(cu_seqlens)
    state_v_first = state_v_first or more.transpose_state_layout
    given = ReadyTokens(q, k, v, g, beta)
    initial = None if initial_state is None else describe("initial_state", initial_state)
    offsets = None if cu_seqlens is None else describe("cu_seqlens", cu_seqlens)
    shape = fla.state_shape(rule.described(TORCH, given), initial, offsets, state_v_first)

    def layout(state: Tensor) -> Tensor:
        return state if state_v_first else state.mT

    pool = v.new_zeros(shape, dtype=torch.float32)
    if initial_state is not None:
        layout(pool).copy_(initial_state)
    tokens, options = more.tokens(given, g.new_zeros), more.options(scale, use_qk_l2norm_in_kernel)
    options |= {"backend": backend, "deterministic": deterministic}
    if gradients.tracked([*tokens, pool]) and not more.return_intermediate_states:
        options["backend"] = CHUNK_RULE.family(backend)
        (out, pool), h = rule.run(TORCH, RULE, tokens, pool, cu_seqlens, **options), None
    else:
        out, h = chunks.prefill(tokens, pool, None, cu_seqlens, **options)
    results = out, layout(pool).contiguous() if output_final_state else None
    return results if h is None else (*results, layout(h).contiguous())
