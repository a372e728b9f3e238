"""SGLang's conv and gated norm. The conv's state changes in place."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn._ops.conv import CONV_DECODE, CONV_PREFILL
from jaxgdn._ops.norm import NORM
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import GatedNorm, Saves

_CONV_DECODE, _CONV_PREFILL, _NORM = map(Bridge, (CONV_DECODE, CONV_PREFILL, NORM))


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
        return _CONV_DECODE(x, *held, activation=_activation(activation), backend=backend)[0]
    B, _, T = x.shape
    offsets = torch.arange(B + 1, dtype=torch.int32, device=x.device) * T
    operands = x.mT.flatten(0, 1), *held, offsets, None, None
    [out] = _CONV_PREFILL(*operands, activation=_activation(activation), backend=backend)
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
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """SGLang's prefill conv, on packed x [C, T]. History is zero unless `has_initial_state`.

    `save_at` and `save_slots` are those of `jaxgdn.conv_prefill`.
    """
    slots = _slots(cache_indices, len(query_start_loc) - 1, pad_slot_id, x)
    fresh = (
        torch.ones_like(slots, dtype=torch.bool)
        if has_initial_state is None
        else has_initial_state == 0
    )
    if save_slots is not None:
        save_slots = _slots(save_slots, len(slots), pad_slot_id, x)
    saves = Saves(save_at, save_slots)
    tensors = x.T, weight, bias, conv_states, slots, query_start_loc, fresh, saves
    return _CONV_PREFILL(*tensors, activation=_activation(activation), backend=backend)[0].T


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
    channels = x.shape[-1]
    for name, y, shape in (
        ("z", z, x.shape),
        ("weight", weight, (channels,)),
        ("bias", bias, (channels,)),
    ):
        if y is not None and y.shape != shape:
            raise AssertionError(f"`{name}` must have shape {tuple(shape)}, got {tuple(y.shape)}")
    size = channels if group_size is None else group_size
    if size < 1 or channels % size:
        raise AssertionError(f"`group_size` = {size} must divide the {channels} channels of `x`")
    values = [None if y is None else y.reshape(-1, channels // size, size) for y in (x, z)]
    weights = [None if y is None else y.view(-1, size) for y in (weight, bias)]
    kind: dict[str, Any] = {"centered": not is_rms_norm, "gate_first": not norm_before_gate}
    [out] = _NORM(*values, *weights, norm=GatedNorm(eps, activation), backend=backend, **kind)
    return out.view(x.shape)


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
