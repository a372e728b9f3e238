"""SGLang's conv, with vLLM's keywords too. Its state changes in place."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.conv.api import CONV_DECODE, CONV_PREFILL
from jaxgdn._ops.engines.conv import CONV_ROLL, CONV_SPECULATE
from jaxgdn.torch._ops.bridges import run
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import Saves


def _check_out(x: Arg, out: Arg, **_: Any) -> dict[str, Arg]:
    contracts.shape(out, x.shape)
    contracts.dtype(out, [x.dtype_name])
    return {}


_ROLLED = {
    "slots": "conv_state_indices",
    "cu_seqlens": "query_start_loc",
    "accepted": "num_accepted_tokens",
}
_DRAFTED = {
    "slots": "conv_state_indices",
    "accepted": "num_accept_tokens",
    "windows": "intermediate_conv_window",
    "trails": "intermediate_conv_window",
    "scratch_rows": "intermediate_state_indices",
    "children": "retrieve_next_token",
    "siblings": "retrieve_next_sibling",
}
_DECODE_INTO = Bridge(CONV_DECODE, "conv_decode_into", into="out", adapt=_check_out)
_RESUME = Bridge(CONV_PREFILL, "causal_conv1d_fn", labels={"fresh": "has_initial_state"})
_ROLL = Bridge(CONV_ROLL, labels=_ROLLED)
_ROLL_INTO = Bridge(CONV_ROLL, "conv_roll_into", into="out", labels=_ROLLED, adapt=_check_out)
_SPECULATE = Bridge(CONV_SPECULATE, labels=_DRAFTED)
_TREES = Bridge(CONV_SPECULATE, "conv_trees", into="retrieve_parent_token", labels=_DRAFTED)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int = -1,
    metadata: Any = None,
    validate_data: bool = False,
    *,
    out: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    num_accepted_tokens: Tensor | None = None,
    null_block_id: int | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """SGLang's conv for decode and verify, on x [N, C] or [N, C, D]. The keywords are vLLM's.

    Args:
      num_accept_tokens, num_accepted_tokens: [N], under either name. A row's history starts at
        this column less one, and the state becomes its last W - 2 inputs and then the drafts.
      intermediate_conv_window: [rows, D, C, W - 1]. The row that `intermediate_state_indices`
        names receives the last W - 1 inputs up to each draft.
      retrieve_next_token, retrieve_next_sibling: [N, D], each draft's first child and its next
        sibling. They make the drafts a tree, whose parents go to `retrieve_parent_token`.
      out: Receives the result, and may be `x`. Without it the result is a new tensor.
      query_start_loc: [N + 1]. Then x is packed, [tokens, C], with up to `max_query_len` a row.
      null_block_id: One more slot that stands for padding.
    """
    if cache_seqlens is not None:
        raise NotImplementedError("`cache_seqlens` must be None: no state is a circular buffer")
    packed = query_start_loc is not None
    rows = (
        (x.shape[0] if query_start_loc is None else query_start_loc.shape[0] - 1) if x.ndim else 0
    )
    slots = _slots(conv_state_indices, rows, x, pad_slot_id, null_block_id)
    held = weight, bias, conv_state, slots
    options: dict[str, Any] = {"activation": activation_of(activation), "backend": backend}
    if num_accept_tokens is not None and num_accepted_tokens is not None:
        raise ValueError("`num_accept_tokens` and `num_accepted_tokens` are one argument: give one")
    accepted = _first(num_accepted_tokens if num_accept_tokens is None else num_accept_tokens, rows)
    tree = retrieve_next_token, retrieve_next_sibling, retrieve_parent_token
    records = intermediate_conv_window is not None or any(link is not None for link in tree)
    if packed and records:
        raise ValueError("`query_start_loc` goes with no `intermediate_*` or `retrieve_*` argument")
    if packed and accepted is not None:
        options["max_draft"] = _positive("max_query_len", max_query_len)
        if out is None:
            return _ROLL(x, *held, query_start_loc, accepted, **options)[0]
        _ROLL_INTO(x, *held, query_start_loc, accepted, out=out, **options)
        return out
    if not packed and not records and accepted is None and x.ndim != 3:
        if out is None:
            return run(CONV_DECODE, x, *held, **options)[0]
        _DECODE_INTO(x, *held, out=out, **options)
        return out

    if out is not None and (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device):
        raise ValueError("`out` must have the shape, the dtype and the device of `x`")
    if records or accepted is not None:
        kept = _windows(intermediate_conv_window, intermediate_state_indices, rows)
        result = _speculate(x, (*held, accepted, kept), tree, options)
    else:
        result = _prompts(x, held, query_start_loc, options)
    return result if out is None else out.copy_(result)


def _prompts(x: Tensor, held: Any, offsets: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Any number of tokens a row, all of which count."""
    resumes = torch.ones_like(held[-1], dtype=torch.bool)
    if offsets is not None:
        return _RESUME(x, *held, offsets, resumes, None, inverted=True, **options)[0]
    rows, _, length = x.shape
    offsets = torch.arange(rows + 1, dtype=torch.int32, device=x.device) * length
    return _prompts(x.mT.flatten(0, 1), held, offsets, options).unflatten(0, (rows, length)).mT


def _speculate(x: Tensor, operands: Any, tree: Any, options: dict[str, Any]) -> Tensor:
    if x.ndim == 2:
        return _speculate(x[..., None], operands, tree, options)[..., 0]
    if all(link is None for link in tree):
        return _SPECULATE(x, *operands, None, **options)[1].mT
    *links, parents = (_first(link, x.shape[0]) for link in tree)
    if parents is None or links[0] is None or links[1] is None:
        raise ValueError("the three `retrieve_*` arguments must be given together")
    if (parents.shape, parents.device) != (links[0].shape, links[0].device):
        raise ValueError("`retrieve_parent_token` must be like `retrieve_next_token`")
    if parents.dtype == torch.int32:
        return _TREES(x, *operands, links, out=parents, **options)[0].mT
    found, result = _SPECULATE(x, *operands, links, **options)
    parents.copy_(found)
    return result.mT


def _windows(windows: Tensor | None, indices: Tensor | None, rows: int) -> Any:
    """The fields of `Windows`."""
    if windows is None:
        return None
    indices = _slots(indices, rows, windows)
    if windows.ndim == 4:
        (count, steps, channels, held), strides = windows.shape, windows.stride()
        if strides[1] == strides[3] and steps > 1 and held > 1:
            shape = count, channels, steps + held - 1
            return None, windows.as_strided(shape, (strides[0], *strides[2:])), indices
    return windows, None, indices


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
    block_table: Tensor | None = None,
    output_split_size: int = 0,
    *,
    metadata: Any = None,
    null_block_id: int | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    backend: BackendName = "auto",
) -> Tensor:
    """SGLang's prefill conv, on packed x [C, T]. History is zero unless `has_initial_state`.

    Args:
      seq_lens_cpu, block_table, metadata: Schedules for the engines' kernels. Ours needs none.
      output_split_size: If it is s > 0, the result is a dense [C / s, T, s].
      null_block_id: One more slot that stands for padding, as in vLLM.
      save_at, save_slots: Those of `jaxgdn.conv_prefill`.
    """
    rows, padding = query_start_loc.shape[0] - 1, (pad_slot_id, null_block_id)
    if output_split_size < 0 or (output_split_size and x.shape[0] % output_split_size):
        needs = f"`output_split_size` must be 0, or divide the {x.shape[0]} channels of `x`"
        raise ValueError(f"{needs}; got {output_split_size}")
    if save_slots is not None:
        save_slots = _slots(save_slots, rows, x, *padding)
    slots, resumes = _slots(cache_indices, rows, x, *padding), _first(has_initial_state, rows)
    [out] = _RESUME(
        *(x.T, weight, bias, conv_states, slots, query_start_loc, resumes),
        Saves(save_at, save_slots),
        activation=activation_of(activation),
        inverted=True,
        split=output_split_size or None,
        backend=backend,
    )
    if not output_split_size:
        return out.T
    return out[:, : x.shape[1]].contiguous()  # Only the route through DLPack pads the tokens.


def activation_of(activation: bool | str | None) -> str | None:
    if activation not in (None, False, True, "silu", "swish"):
        raise AssertionError(
            f"`activation` must be None, a bool, 'silu' or 'swish', got {activation!r}"
        )
    return "silu" if activation else None


def _positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"`{name}` must be at least 1, got {value}")
    return value


def _first(x: Tensor | None, rows: int) -> Tensor | None:
    """The engines' tables may have spare rows."""
    return x[:rows] if isinstance(x, Tensor) and x.ndim and x.shape[0] > rows else x


def _slots(indices: Any, rows: int, like: Tensor, *padding: int | None) -> Tensor:
    if indices is None:
        return torch.arange(rows, dtype=torch.int32, device=like.device)
    indices = _first(indices, rows)
    for slot in padding:
        if slot is not None and slot >= 0:
            indices = torch.where(indices == slot, -1, indices)
    return indices
