"""SGLang's packed and ReplaySSM decode functions, with its order of checks and its key phrases."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.recurrent.decode import DECODE
from jaxgdn._ops.recurrent.replay import REPLAY
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import FLOATS, Ring, Rule, Tokens

LABELS = {
    "qkv": "mixed_qkv",
    "pool": "initial_state",
    "slots": "ssm_state_indices",
    "deltas": "d_cache",
    "keys": "k_cache",
    "log_decays": "g_cache",
}


def _output(out: Arg, qkv: Arg, HV: int, V: int) -> dict[str, Any]:
    contracts.shape(out, (qkv.shape[0], 1, HV, V))
    contracts.dtype(out, FLOATS)
    return {"out_dtype": None if out.dtype_name == qkv.dtype_name else out.dtype_name}


def _packed(kda: bool, tokens: Tokens, pool: Arg, slots: Arg, out: Arg, **_: Any) -> dict[str, Any]:
    qkv, a, b, A_log, dt_bias = tokens
    contracts.rank(qkv, 2, "a 2D tensor")
    contracts.contiguous(qkv, -1)
    for pair, rank, first_axis in (((a, b), 2, -1), ((A_log, dt_bias), 1, 0)):
        shapes = " and ".join(str(arg.shape) for arg in pair)
        message = f"`{pair[0].name}` and `{pair[1].name}` must be {rank}D tensors, got {shapes}"
        contracts.require(all(arg.ndim == rank for arg in pair), message)
        for arg in pair:
            contracts.contiguous(arg, first_axis)
    contracts.rank(slots, 1, "1D for packed decode")
    contracts.contiguous(out)
    contracts.same_device([*tokens, pool, out, slots])
    rows = qkv.shape[0]
    message = (
        f"Mismatched batch sizes: `{qkv.name}` has {rows} rows, `a` {a.shape[0]}, `b` {b.shape[0]}"
    )
    contracts.require(a.shape[0] == b.shape[0] == rows, message)
    contracts.shape(slots, (rows,), "[B]")
    contracts.pool(pool)
    HV, V, K = pool.shape[1:]
    gates = HV * K if kda else HV
    contracts.shape(a, (rows, gates), "[B, HV*K]" if kda else "[B, HV]")
    contracts.shape(b, (rows, HV), "[B, HV]")
    for arg, size in ((A_log, HV), (dt_bias, gates)):
        contracts.require(
            arg.size == size, f"`{arg.name}` must have {size} elements, got {arg.size}"
        )
    if kda:
        a = dataclasses.replace(a, shape=(rows, HV, K), strides=(a.strides[0], K, 1))
        dt_bias = dataclasses.replace(dt_bias, shape=(HV, K), strides=(K, 1))
    return _output(out, qkv, HV, V) | {"tokens": Tokens(qkv, a, b, A_log, dt_bias)}


def _replay(
    kda: bool,
    tokens: Tokens,
    pool: Arg,
    ring: Ring,
    slots: Arg,
    force_flush: Arg | None,
    write_pos: Arg | None,
    out: Arg,
    **_: Any,
) -> dict[str, Any]:
    qkv, a, b, A_log, dt_bias = tokens
    if not write_pos:
        raise TypeError("`write_pos` must be a torch tensor, got NoneType")
    contracts.rank(qkv, 2, "2D")
    contracts.contiguous(qkv, -1)
    contracts.rank(b, 2, "2D")
    contracts.rank(A_log, 1, "a 1D tensor")
    contracts.pool(pool, "4D")
    contracts.contiguous(out)
    for arg in filter(None, (write_pos, force_flush)):
        message = (
            f"`{arg.name}` must be a 1D int32 tensor, got {arg.dtype_name} of shape {arg.shape}"
        )
        contracts.require(arg.ndim == 1 and arg.dtype_name == "int32", message)
    heads, rows = contracts.packed_heads(qkv, pool), qkv.shape[0]
    kind, channel = ("KDA", (heads.K,)) if kda else ("GDN", ())
    for arg, expected in ((a, (rows, heads.HV, *channel)), (dt_bias, (heads.HV, *channel))):
        message = f"{kind} `{arg.name}` must have shape {expected}, got {arg.shape}"
        contracts.require(arg.shape == expected, message)
    if kda:
        contracts.contiguous(a)
        contracts.contiguous(dt_bias)
    contracts.rank(ring.deltas, 4, "4D: its per-slot shape must be [HV, L, V]")
    HV, L = heads.HV, ring.length
    shapes = (HV, L, heads.V), (heads.H, L, heads.K), (HV, L, *channel)
    for arg, per_slot in zip(ring[:3], shapes, strict=True):
        one = dataclasses.replace(arg, shape=arg.shape[1:])
        contracts.shape(one, per_slot, phrase="per-slot shape must be")
        message = f"`{arg.name}` must have the pool's {pool.shape[0]} slots, got {arg.shape[0]}"
        contracts.require(arg.shape[0] == pool.shape[0], message)
    contracts.dtype(ring.log_decays, ("float32",), ValueError)
    output, lengths = _output(out, qkv, HV, heads.V), (write_pos.shape, slots.shape)
    message = f"`write_pos` and `{slots.name}` must both have length B = {rows}, got {lengths}"
    contracts.require(lengths == ((rows,), (rows,)), message)
    return output


_GDN, _KDA, _GDN_REPLAY, _KDA_REPLAY = (
    Bridge(operation, name, into="out", labels=LABELS, adapt=functools.partial(rules, kda))
    for operation, name, rules, kda in (
        (DECODE, "gdn_packed_decode", _packed, False),
        (DECODE, "kda_packed_decode", _packed, True),
        (REPLAY, "gdn_replayssm_decode", _replay, False),
        (REPLAY, "kda_replayssm_decode", _replay, True),
    )
)


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.decode` for GDN. Writes `out` [B, 1, HV, V] and the pool, and returns both."""
    operands = Tokens(mixed_qkv, a, b, A_log, dt_bias), initial_state, ssm_state_indices
    rule = Rule(scale, use_qk_l2norm_in_kernel)
    _GDN(*operands, out=out, rule=rule, backend=backend)
    return out, initial_state


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    lower_bound: float | None = None,
    *,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """The same for KDA, with `a` [B, HV K] and `dt_bias` [HV K]."""
    operands = Tokens(mixed_qkv, a, b, A_log, dt_bias), initial_state, ssm_state_indices
    rule = Rule(scale, use_qk_l2norm_in_kernel, lower_bound)
    _KDA(*operands, out=out, rule=rule, backend=backend)
    return out, initial_state


def fused_recurrent_linear_replayssm_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    write_pos: Tensor,
    force_flush: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    block_v: int | None = None,
    num_warps: int = 1,
    num_stages: int = 3,
    nk: int = 2,
    *,
    lower_bound: float | None = None,
    backend: BackendName = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.replay_decode` on SGLang's rings, with cursors that the caller advances.

    A row flushes if its `write_pos` is L - 1 or its `force_flush` is set; its next `write_pos`
    is then 0. A `write_pos` outside [0, L) makes the row padding. `block_v`, `num_warps`,
    `num_stages` and `nk` tune SGLang's kernel, and are ignored.
    """
    tokens, ring = Tokens(mixed_qkv, a, b, A_log, dt_bias), Ring(d_cache, k_cache, g_cache, None)
    operands = tokens, initial_state, ring, ssm_state_indices, force_flush, write_pos
    bridge = _KDA_REPLAY if is_kda else _GDN_REPLAY
    rule = Rule(scale, use_qk_l2norm_in_kernel, lower_bound)
    bridge(*operands, out=out, rule=rule, backend=backend)
    return out, initial_state


fused_recurrent_gdn_replayssm_decode = fused_recurrent_linear_replayssm_decode
