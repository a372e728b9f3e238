"""Prefill on tensors, with SGLang's signature and FLA's."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from jaxgdn._compat import fla
from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.prefill import READY_PREFILL
from jaxgdn.torch._runtime.bridge import Bridge
from jaxgdn.torch._runtime.plan import describe
from pallas_kernels.spec import CHUNK, ReadyTokens, Rule, Saves


def _unbatch(tokens: ReadyTokens, slots: Arg, cu_seqlens: Arg, **_: Any) -> dict[str, Any]:
    fla.check_batched(tokens, cu_seqlens)
    rows, sequences = slots.size, cu_seqlens.size - 1
    given = f"The number of initial states, {rows} in `{slots.name}`"
    contracts.require(rows == sequences, f"{given}, must be that of the sequences, {sequences}")
    first = (dataclasses.replace(x, shape=x.shape[1:], strides=x.strides[1:]) for x in tokens)
    return {"tokens": ReadyTokens(*first)}


_PREFILL = Bridge(
    READY_PREFILL,
    "chunk_gated_delta_rule",
    labels={"pool": "initial_state", "slots": "initial_state_indices"},
    adapt=_unbatch,
)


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
    *,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    chunk_states: bool = True,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, None, Tensor | None]:
    """SGLang's prefill. `initial_state` is the pool [slots, HV, V, K], and is updated in place.

    `g` is [B, T, HV], or [B, T, HV, K] for KDA. `save_at` and `save_slots` are those of
    `jaxgdn.prefill`.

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
    tokens, cu_seqlens = _packed(ReadyTokens(q, k, v, g, beta), cu_seqlens)
    sequences = len(cu_seqlens) - 1
    if initial_state is None:
        initial_state = v.new_zeros((sequences, *v.shape[2:], k.shape[-1]), dtype=torch.float32)
    if initial_state_indices is None:
        initial_state_indices = torch.arange(sequences, dtype=torch.int32, device=q.device)
    saves = Saves(save_at, save_slots)
    operands = tokens, initial_state, initial_state_indices, cu_seqlens, None, saves
    rule = Rule(scale, use_qk_l2norm_in_kernel)
    out, states = _PREFILL(
        *operands,
        rule=rule,
        chunk_states=chunk_states,
        backend=backend,
        deterministic=deterministic,
    )
    if not chunk_states:
        return out.view(v.shape), None, None
    B, each = len(q), len(states) if len(q) == 1 else -(-q.shape[1] // CHUNK)
    return out.view(v.shape), None, states[: B * each].unflatten(0, (B, each))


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
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`jaxgdn.fla_chunk_gated_delta_rule`. It changes no argument; `cu_seqlens_cpu` is unused."""
    if not torch.compiler.is_compiling():
        args = ReadyTokens(*map(describe, ReadyTokens._fields, (q, k, v, g, beta)))
        initial = None if initial_state is None else describe("initial_state", initial_state)
        offsets = None if cu_seqlens is None else describe("cu_seqlens", cu_seqlens)
        fla.state_shape(args, initial, offsets, state_v_first)
    tokens, cu_seqlens = _packed(ReadyTokens(q, k, v, g, beta), cu_seqlens)
    pool = v.new_zeros((len(cu_seqlens) - 1, *v.shape[2:], k.shape[-1]), dtype=torch.float32)
    state = pool if state_v_first else pool.mT
    if initial_state is not None:
        state.copy_(initial_state.detach())
    slots = torch.arange(len(pool), dtype=torch.int32, device=q.device)
    operands = tokens, pool, slots, cu_seqlens, None, None
    rule = Rule(scale, use_qk_l2norm_in_kernel)
    out, _ = _PREFILL(
        *operands, rule=rule, chunk_states=False, backend=backend, deterministic=deterministic
    )
    return out.view(v.shape), state.contiguous() if output_final_state else None


def _packed(tokens: ReadyTokens, cu_seqlens: Tensor | None) -> tuple[ReadyTokens, Tensor]:
    """Makes a batch of equal sequences into one packed row."""
    if cu_seqlens is not None:
        return tokens, cu_seqlens
    B, T = tokens.q.shape[:2]
    offsets = torch.arange(B + 1, dtype=torch.int32, device=tokens.q.device) * T
    return ReadyTokens(*[x.flatten(0, 1)[None] for x in tokens]), offsets
