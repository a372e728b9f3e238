"""The conv, the gated norm and the fused decode step on tensors. States change in place."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn import _contracts as contracts
from jaxgdn._contracts import Args
from jaxgdn._ops import conv, norm
from jaxgdn._ops.fused import FUSED
from jaxgdn.torch._bridge import RULE, Bridge, Options
from jaxgdn.torch._cache import ReplayCache, tensors_of
from jaxgdn.torch._call import Buckets, Tensors

CONV, ACTIVATION = "x weight bias? conv_state slots", {"activation": "str?"}
NORM = {"eps": "float", "activation": "str"}


def _with_norm(x: Tensors, options: Options) -> tuple[Tensors, Options]:
    options["norm"] = norm.make_norm(options.pop("eps"), options.pop("activation"))
    return x, options


def _check_norm(x: Args, group_size: int, **_: Any) -> None:
    norm.check_shapes(x, AssertionError)
    size = x["x"].shape[-1]
    message = f"`group_size` = {group_size} must divide the {size} channels of `x`"
    contracts.require(group_size > 0 and size % group_size == 0, message, AssertionError)


def _adapt_norm(x: Tensors, options: Options) -> tuple[Tensors, Options]:
    size = options.pop("group_size")
    return _with_norm({k: v.unflatten(-1, (-1, size)) for k, v in x.items()}, options)


_CONV_DECODE = Bridge("conv_decode", conv.CONV_DECODE, CONV, ACTIVATION, returns=["out"])
_CONV_PREFILL = Bridge(
    "conv_prefill",
    conv.CONV_PREFILL,
    f"{CONV} cu_seqlens fresh?",
    ACTIVATION,
    returns=["out"],
    buckets=Buckets(("x",), least=256, widest=2**15),
)
_CONV_VERIFY = Bridge(
    "conv_verify",
    conv.CONV_VERIFY,
    f"{CONV} conv_drafts cu_seqlens parents?",
    ACTIVATION,
    returns=["out"],
)
_CONV_COMMIT = Bridge(
    "conv_commit", conv.CONV_COMMIT, "conv_state conv_drafts cursors slots accepted"
)
_NORM = Bridge(
    "rms_norm_gated",
    norm.NORM,
    "x gate? weight bias?",
    NORM | {"group_size": "int", "centered": "bool", "gate_first": "bool"},
    returns=["out"],
    labels={"gate": "z"},
    check=_check_norm,
    adapt=_adapt_norm,
    buckets=Buckets(("x", "gate")),
)
_FUSED = Bridge(
    "fused_decode",
    FUSED,
    "qkv z a b conv_weight A_log dt_bias norm_weight conv_state "
    "pool deltas? keys? log_decays? cursors? slots conv_bias? force_flush?",
    NORM | RULE,
    returns=["out"],
    adapt=_with_norm,
)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: None = None,
    intermediate_conv_window: None = None,
    intermediate_state_indices: None = None,
    retrieve_next_token: None = None,
    retrieve_next_sibling: None = None,
    retrieve_parent_token: None = None,
    pad_slot_id: int = -1,
    metadata: Any = None,
    validate_data: bool = False,
    *,
    backend: str = "auto",
) -> Tensor:
    """SGLang's decode conv, on x [B, C] or [B, C, T]. Returns a new tensor of that shape.

    Its arguments for speculative decoding are refused: `conv_verify` and `conv_commit` do that.
    """
    windows = num_accept_tokens, intermediate_conv_window, intermediate_state_indices
    links = retrieve_next_token, retrieve_next_sibling, retrieve_parent_token
    if any(given is not None for given in windows + links):
        raise NotImplementedError(
            "`num_accept_tokens`, `intermediate_*` and `retrieve_*` are not supported: "
            "use jaxgdn.torch.conv_verify and conv_commit"
        )
    held = weight, bias, conv_state, _slots(conv_state_indices, len(x), pad_slot_id, x)
    if x.ndim != 3:
        return _CONV_DECODE(x, *held, _activation(activation), backend, False)
    B, _, T = x.shape
    offsets = torch.arange(B + 1, dtype=torch.int32, device=x.device) * T
    out = _CONV_PREFILL(
        x.mT.flatten(0, 1), *held, offsets, None, _activation(activation), backend, False
    )
    return out.unflatten(0, (B, T)).mT


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: Any = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = -1,
    validate_data: bool = False,
    *,
    metadata: Any = None,
    backend: str = "auto",
) -> Tensor:
    """SGLang's prefill conv, on packed x [C, T]. History is zero unless `has_initial_state`."""
    slots = _slots(cache_indices, len(query_start_loc) - 1, pad_slot_id, x)
    fresh = (
        torch.ones_like(slots, dtype=torch.bool)
        if has_initial_state is None
        else has_initial_state == 0
    )
    tensors = x.T, weight, bias, conv_states, slots, query_start_loc, fresh
    return _CONV_PREFILL(*tensors, _activation(activation), backend, False).T


def conv_verify(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    conv_drafts: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    bias: Tensor | None = None,
    *,
    parents: Tensor | None = None,
    activation: str | None = "silu",
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`jaxgdn.conv_verify`."""
    tensors = x, weight, bias, conv_state, slots, conv_drafts, cu_seqlens, parents
    return _CONV_VERIFY(*tensors, activation, backend, False), conv_drafts


def conv_commit(
    conv_state: Tensor,
    conv_drafts: Tensor,
    cache: ReplayCache,
    slots: Tensor,
    accepted: Tensor,
    *,
    backend: str = "auto",
) -> Tensor:
    """`jaxgdn.conv_commit`."""
    _CONV_COMMIT(conv_state, conv_drafts, tensors_of(cache)[-1], slots, accepted, backend, False)
    return conv_state


def rms_norm_gated(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
    activation: str = "swish",
    backend: str = "auto",
) -> Tensor:
    """SGLang's gated norm. As there, it is a LayerNorm unless `is_rms_norm` is set."""
    if z is not None and z.shape != x.shape:
        raise AssertionError(f"`z` must have shape {tuple(x.shape)}, got {tuple(z.shape)}")
    rows, gate = (None if y is None else y.reshape(-1, x.shape[-1]) for y in (x, z))
    size = x.shape[-1] if group_size is None else group_size
    options = eps, activation, size, not is_rms_norm, not norm_before_gate
    return _NORM(rows, gate, weight, bias, *options, backend, False).view(x.shape)


def fused_decode(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    pool: Tensor | ReplayCache,
    slots: Tensor,
    conv_bias: Tensor | None = None,
    force_flush: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Any]:
    """`jaxgdn.fused_decode`."""
    held = tensors_of(pool) if isinstance(pool, ReplayCache) else (pool, None, None, None, None)
    tensors = qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_state, *held, slots
    options = eps, activation, scale, l2norm, lower_bound, backend, deterministic
    return _FUSED(*tensors, conv_bias, force_flush, *options), conv_state, pool


def _activation(activation: bool | str | None) -> str | None:
    if activation not in (None, False, True, "silu", "swish"):
        raise AssertionError(
            f"`activation` must be None, a bool, 'silu' or 'swish', got {activation!r}"
        )
    return "silu" if activation else None


def _slots(indices: Tensor | None, rows: int, pad_slot_id: int | None, like: Tensor) -> Tensor:
    if indices is None:
        return torch.arange(rows, dtype=torch.int32, device=like.device)
    if pad_slot_id is None or pad_slot_id < 0:
        return indices
    return torch.where(indices == pad_slot_id, -1, indices)
