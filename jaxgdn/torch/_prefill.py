"""Prefill on tensors, with jaxgdn's signature, SGLang's and FLA's."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn import _contracts as contracts
from jaxgdn._contracts import Args
from jaxgdn._ops.prefill import PREFILL, check_batched, fla_state_shape, flush_backend
from jaxgdn.torch._bridge import RULE, Bridge, Options, describe
from jaxgdn.torch._cache import ReplayCache, clear, flush
from jaxgdn.torch._call import Buckets, Tensors
from pallas_kernels.prefill.problem import state_rows

SEPARATE = ("q", "k", "v", "g", "beta")


def _state_rows(tokens: int, x: Args) -> int:
    return state_rows(tokens, x["slots"].size)


def _bridges(name: str, tensors: str, per_token: tuple[str, ...], **more: Any) -> list[Bridge]:
    """One without the chunk states and one with them."""
    return [
        Bridge(
            name + suffix,
            PREFILL,
            tensors,
            RULE | {"chunk_states": "bool"},
            returns=returns,
            buckets=Buckets(per_token, least=256, widest=2**15, rows={"states": _state_rows}),
            **more,
        )
        for suffix, returns in (("", ["out"]), ("_with_states", ["out", "states"]))
    ]


def _check_separate(x: Args, **_: Any) -> None:
    check_batched(x)
    rows, sequences = x["slots"].size, x["cu_seqlens"].size - 1 if "cu_seqlens" in x else 0
    given = f"The number of initial states, {rows} in `{x['slots'].name}`"
    contracts.require(rows == sequences, f"{given}, must be that of the sequences, {sequences}")


def _unbatch(x: Tensors, options: Options) -> tuple[Tensors, Options]:
    return x | {name: x[name][0] for name in SEPARATE}, options


_PACKED = _bridges(
    "prefill", "qkv a b A_log dt_bias pool slots cu_seqlens fresh?", ("qkv", "a", "b")
)
_SEPARATE = _bridges(
    "chunk_gated_delta_rule",
    "q k v g beta pool slots cu_seqlens",
    SEPARATE,
    labels={"pool": "initial_state", "slots": "initial_state_indices"},
    check=_check_separate,
    adapt=_unbatch,
)


def prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor | ReplayCache,
    slots: Tensor,
    cu_seqlens: Tensor,
    fresh: Tensor | None = None,
    *,
    chunk_states: bool = False,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Any, ...]:
    """`jaxgdn.prefill`, in place."""
    states = pool.pool if isinstance(pool, ReplayCache) else pool
    tensors = qkv, a, b, A_log, dt_bias, states, slots, cu_seqlens, fresh
    args = *tensors, scale, l2norm, lower_bound, chunk_states, backend, deterministic
    bridge = _PACKED[1 if chunk_states else 0]
    if isinstance(pool, ReplayCache):
        bridge.validate(*args)
        flush(pool, slots, backend=flush_backend(backend), deterministic=deterministic)
        clear(slots, pool.cursors)
    results = bridge(*args)
    return (results[0], pool, results[1]) if chunk_states else (results, pool)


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
    chunk_states: bool = True,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, None, Tensor | None]:
    """SGLang's prefill. `initial_state` is the pool [slots, HV, V, K], and is updated in place.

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
    tensors, cu_seqlens = _packed([q, k, v, g, beta], cu_seqlens)
    sequences = len(cu_seqlens) - 1
    if initial_state is None:
        initial_state = v.new_zeros((sequences, *v.shape[2:], k.shape[-1]), dtype=torch.float32)
    if initial_state_indices is None:
        initial_state_indices = torch.arange(sequences, dtype=torch.int32, device=q.device)
    args = *tensors, initial_state, initial_state_indices, cu_seqlens
    options = scale, use_qk_l2norm_in_kernel, None, chunk_states, backend, deterministic
    if not chunk_states:
        return _SEPARATE[0](*args, *options).view(v.shape), None, None
    out, states = _SEPARATE[1](*args, *options)
    B, each = len(q), len(states) if len(q) == 1 else -(-q.shape[1] // 64)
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
        given: dict[str, Any] = dict(q=q, k=k, v=v, g=g, beta=beta)
        given |= dict(initial_state=initial_state, cu_seqlens=cu_seqlens)
        args = {n: describe(n, x, narrow=True) for n, x in given.items() if x is not None}
        fla_state_shape(args, state_v_first)
    tensors, cu_seqlens = _packed([q, k, v, g, beta], cu_seqlens)
    pool = v.new_zeros((len(cu_seqlens) - 1, *v.shape[2:], k.shape[-1]), dtype=torch.float32)
    state = pool if state_v_first else pool.mT
    if initial_state is not None:
        state.copy_(initial_state.detach())
    slots = torch.arange(len(pool), dtype=torch.int32, device=q.device)
    options = scale, use_qk_l2norm_in_kernel, None, False, backend, deterministic
    out = _SEPARATE[0](*tensors, pool, slots, cu_seqlens, *options)
    return out.view(v.shape), state.contiguous() if output_final_state else None


def _packed(tensors: list[Tensor], cu_seqlens: Tensor | None) -> tuple[list[Tensor], Tensor]:
    """Makes a batch of equal sequences into one packed row."""
    if cu_seqlens is not None:
        return tensors, cu_seqlens
    B, T = tensors[0].shape[:2]
    offsets = torch.arange(B + 1, dtype=torch.int32, device=tensors[0].device) * T
    return [x.flatten(0, 1)[None] for x in tensors], offsets
