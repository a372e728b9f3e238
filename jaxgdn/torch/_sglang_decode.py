"""SGLang's packed and ReplaySSM decode functions, with its order of checks and its key phrases."""

from typing import Any

from torch import Tensor

from interop.dlpack import dtype_name
from jaxgdn import _contracts as contracts
from jaxgdn._contracts import Arg, Args
from jaxgdn._ops.cache import check_rings
from jaxgdn._ops.decode import DECODE
from jaxgdn._ops.replay import REPLAY
from jaxgdn.torch._bridge import RULE, Bridge, Options
from jaxgdn.torch._call import Tensors

LABELS = {
    "qkv": "mixed_qkv",
    "pool": "initial_state",
    "slots": "ssm_state_indices",
    "deltas": "d_cache",
    "keys": "k_cache",
    "log_decays": "g_cache",
}


def _check_out(out: Arg, rows: int, HV: int, V: int) -> None:
    contracts.shape(out, (rows, 1, HV, V))
    contracts.dtype(out, contracts.FLOATS)


def _check_packed(x: Args, kda: bool, **_: Any) -> None:
    qkv, a, b, slots = x["qkv"], x["a"], x["b"], x["slots"]
    A_log, dt_bias = x["A_log"], x["dt_bias"]
    contracts.rank(qkv, 2, "a 2D tensor")
    contracts.contiguous(qkv, -1)
    for pair, rank, first_axis in (((a, b), 2, -1), ((A_log, dt_bias), 1, 0)):
        shapes = " and ".join(str(arg.shape) for arg in pair)
        message = f"`{pair[0].name}` and `{pair[1].name}` must be {rank}D tensors, got {shapes}"
        contracts.require(all(arg.ndim == rank for arg in pair), message)
        for arg in pair:
            contracts.contiguous(arg, first_axis)
    contracts.rank(slots, 1, "1D for packed decode")
    contracts.contiguous(x["out"])
    contracts.same_device(x)
    rows = qkv.shape[0]
    message = (
        f"Mismatched batch sizes: `{qkv.name}` has {rows} rows, `a` {a.shape[0]}, `b` {b.shape[0]}"
    )
    contracts.require(a.shape[0] == b.shape[0] == rows, message)
    contracts.shape(slots, (rows,), "[B]")
    contracts.pool(x["pool"])
    HV, V, K = x["pool"].shape[1:]
    gates = HV * K if kda else HV
    contracts.shape(a, (rows, gates), "[B, HV*K]" if kda else "[B, HV]")
    contracts.shape(b, (rows, HV), "[B, HV]")
    for arg, size in ((A_log, HV), (dt_bias, gates)):
        contracts.require(
            arg.size == size, f"`{arg.name}` must have {size} elements, got {arg.size}"
        )
    _check_out(x["out"], rows, HV, V)


def _check_replay(x: Args, kda: bool, **_: Any) -> None:
    qkv, a, dt_bias = x["qkv"], x["a"], x["dt_bias"]
    contracts.rank(qkv, 2, "2D")
    contracts.contiguous(qkv, -1)
    contracts.rank(x["b"], 2, "2D")
    contracts.rank(x["A_log"], 1, "a 1D tensor")
    contracts.pool(x["pool"], "4D")
    contracts.contiguous(x["out"])
    for arg in (x[name] for name in ("write_pos", "force_flush") if name in x):
        message = (
            f"`{arg.name}` must be a 1D int32 tensor, got {arg.dtype_name} of shape {arg.shape}"
        )
        contracts.require(arg.ndim == 1 and arg.dtype_name == "int32", message)
    heads, rows = contracts.packed_heads(qkv, x["pool"]), qkv.shape[0]
    kind, channel = ("KDA", (heads.K,)) if kda else ("GDN", ())
    for arg, expected in ((a, (rows, heads.HV, *channel)), (dt_bias, (heads.HV, *channel))):
        message = f"{kind} `{arg.name}` must have shape {expected}, got {arg.shape}"
        contracts.require(arg.shape == expected, message)
    if kda:
        contracts.contiguous(a)
        contracts.contiguous(dt_bias)
    check_rings(x, heads.H, kda)
    _check_out(x["out"], rows, heads.HV, heads.V)
    lengths = x["write_pos"].shape, x["slots"].shape
    message = f"`write_pos` and `{x['slots'].name}` must both have length B = {rows}, got {lengths}"
    contracts.require(lengths == ((rows,), (rows,)), message)


def _adapt(x: Tensors, options: Options) -> tuple[Tensors, Options]:
    if options.pop("kda") and x["a"].ndim == 2:
        x |= {name: x[name].unflatten(-1, (x["pool"].shape[1], -1)) for name in ("a", "dt_bias")}
    return x, options | {"out_dtype": dtype_name(x["out"].dtype)}


_PACKED = Bridge(
    "packed_decode",
    DECODE,
    "qkv a b A_log dt_bias pool out slots",
    RULE | {"kda": "bool"},
    into=["out"],
    labels=LABELS,
    check=_check_packed,
    adapt=_adapt,
)
_REPLAY = Bridge(
    "replayssm_decode",
    REPLAY,
    "qkv a b A_log dt_bias pool deltas keys log_decays out slots write_pos force_flush?",
    RULE | {"kda": "bool"},
    into=["out"],
    labels=LABELS,
    check=_check_replay,
    adapt=_adapt,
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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.decode` for GDN. Writes `out` [B, 1, HV, V] and the pool, and returns both."""
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices
    _PACKED(*tensors, scale, use_qk_l2norm_in_kernel, None, False, backend, False)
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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The same for KDA, with `a` [B, HV K] and `dt_bias` [HV K]."""
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices
    _PACKED(*tensors, scale, use_qk_l2norm_in_kernel, lower_bound, True, backend, False)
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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.replay_decode` on SGLang's rings, with cursors that the caller advances.

    A row flushes if its `write_pos` is L - 1 or its `force_flush` is set; its next `write_pos`
    is then 0. A `write_pos` outside [0, L) makes the row padding. `block_v`, `num_warps`,
    `num_stages` and `nk` tune SGLang's kernel, and are ignored.
    """
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, d_cache, k_cache, g_cache, out
    options = scale, use_qk_l2norm_in_kernel, lower_bound, is_kda
    _REPLAY(*tensors, ssm_state_indices, write_pos, force_flush, *options, backend, False)
    return out, initial_state


fused_recurrent_gdn_replayssm_decode = fused_recurrent_linear_replayssm_decode
