"""SGLang's recurrent function for several tokens a row, which its speculative verify calls."""

import torch
from torch import Tensor

from jaxgdn._core.backends import BackendName
from jaxgdn._ops.engines.verify import RECORD
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.engines.spec import RawRing, Scratch, SplitTokens
from pallas_kernels.spec import Rule

_RECORD = Bridge(
    RECORD,
    labels={
        "pool": "initial_state_source",
        "slots": "initial_state_indices",
        "parents": "retrieve_parent_token",
        "snapshots": "intermediate_states_buffer",
        "deltas": "u_states_buffer",
        "keys": "k_states_buffer",
        "log_decays": "g_states_buffer",
        "scratch_rows": "intermediate_state_indices",
        "raw_values": "replayssm_rawv",
        "raw_keys": "replayssm_rawk",
        "raw_log_decays": "replayssm_g",
        "betas": "replayssm_beta",
        "ring_rows": "ring_indices",
    },
)


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
    *,
    backend: BackendName = "auto",
) -> Tensor:
    """Takes q, k [B, T, H, K] and v [B, T, HV, V] through their states, and returns o like v.

    It fills whichever of the snapshots, the (u, k, g) records and the raw rings it is given. As in
    SGLang, the buffers' own sizes count, and `cache_steps` does not.
    """
    if softplus_beta != 1 or softplus_threshold < 20:
        given = f"got {softplus_beta} and {softplus_threshold}"
        raise NotImplementedError(
            f"`softplus_beta` must be 1 and `softplus_threshold` at least 20, {given}"
        )
    if match_cutedsl_decode:
        raise NotImplementedError("`match_cutedsl_decode` asks for another kernel's rounding")
    if scale is not None and scale <= 0:
        raise AssertionError(f"scale must be positive, got `scale` = {scale}")
    if not q.ndim == k.ndim == v.ndim == 4:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"`q`, `k` and `v` must be [B, T, heads, size], got {shapes}")
    (B, T, HV, V), K = v.shape, k.shape[3]
    if cu_seqlens is None:
        cu_seqlens = torch.arange(B + 1, dtype=torch.int32, device=q.device) * T
    rows, gate = cu_seqlens.shape[0] - 1, (HV, K) if is_kda else (HV,)
    if initial_state_source is None:
        initial_state_source = v.new_zeros((1, HV, V, K), dtype=torch.float32)
        initial_state_indices, disable_state_update = cu_seqlens.new_zeros(rows), True
    slots = _rows("initial_state_indices", initial_state_indices, rows)
    tokens = SplitTokens(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        _shaped("a", a, B * T, *gate),
        _shaped("b", b, B * T, HV),
        _shaped("A_log", A_log, HV),
        _shaped("dt_bias", dt_bias, *gate),
    )

    scratch = raw = None
    buffers = intermediate_states_buffer, u_states_buffer, k_states_buffer, g_states_buffer
    if any(x is not None for x in buffers):
        scratch_rows = _rows("intermediate_state_indices", intermediate_state_indices, rows)
        scratch = Scratch(*buffers, scratch_rows)
    if cache_ring:
        rings = replayssm_rawv, replayssm_rawk, replayssm_g, replayssm_beta
        if [getattr(x, "ndim", None) for x in rings] != [4, 4, 3 + is_kda, 3]:
            raise AssertionError("`cache_ring` expects per-layer ring views in `replayssm_*`")
        ring_rows = slots if ring_indices is None else _rows("ring_indices", ring_indices, rows)
        raw = RawRing(*rings, ring_rows)
    parents = None if retrieve_parent_token is None else retrieve_parent_token[:rows]
    [out] = _RECORD(
        *(tokens, initial_state_source, slots, cu_seqlens, parents, scratch, raw),
        rule=Rule(scale, use_qk_l2norm_in_kernel, lower_bound),
        update=not disable_state_update,
        round_beta=round_beta_to_input_dtype,
        backend=backend,
    )
    return out.view(v.shape)


def _rows(name: str, indices: Tensor | None, rows: int) -> Tensor:
    """SGLang may pass more indices than there are rows."""
    if indices is None:
        raise TypeError(f"`{name}` must be a torch tensor, got NoneType")
    return indices[:rows] if indices.shape[0] > rows else indices


def _shaped(name: str, x: Tensor, *shape: int) -> Tensor:
    if x.numel() != torch.Size(shape).numel():
        raise ValueError(f"`{name}` must have the elements of {shape}, got {tuple(x.shape)}")
    return x.reshape(shape)
