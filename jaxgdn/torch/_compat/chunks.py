"""What prefill's signatures share: batches of separate q, k and v, and where the output goes."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from interop import gradients
from jaxgdn._compat import fla
from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg
from jaxgdn._ops.recurrent.prefill import CHUNK_RULE
from jaxgdn.torch._runtime.bridge import Bridge
from pallas_kernels.spec import ReadyTokens, Saves, Tracks


def _unbatch(tokens: ReadyTokens, slots: Arg, cu_seqlens: Arg, **_: Any) -> dict[str, Any]:
    fla.check_batched(tokens, cu_seqlens)
    rows, sequences = slots.size, cu_seqlens.size - 1
    given = f"The number of initial states, {rows} in `{slots.name}`"
    contracts.require(rows == sequences, f"{given}, must be that of the sequences, {sequences}")

    def first(x: Any) -> Arg:
        return dataclasses.replace(x, shape=x.shape[1:], strides=x.strides[1:])

    return {"tokens": fla.each_token_array(first, tokens)}


_PREFILL = Bridge(
    CHUNK_RULE,
    labels={"pool": "initial_state", "slots": "initial_state_indices", "b": "beta"},
    adapt=_unbatch,
)


def prefill(
    tokens: ReadyTokens,
    pool: Tensor | None,
    slots: Tensor | None,
    cu_seqlens: Tensor | None,
    saves: Saves | None = None,
    tracks: Tracks | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Returns the output, like v or else in `out`, and the states [B, NT, HV, V, K] or None."""
    q, _, v, *_ = tokens
    if out is not None or output_indices is not None:
        _check_placement(v, out, output_indices, cu_seqlens)
    B, T = q.shape[:2]
    if cu_seqlens is None:  # A batch of equal sequences becomes one packed row.
        cu_seqlens = torch.arange(B + 1, dtype=torch.int32, device=q.device) * T
        tokens = fla.each_token_array(lambda x: x.flatten(0, 1)[None], tokens)
    if pool is None:
        pool = v.new_zeros((len(cu_seqlens) - 1, *v.shape[2:], q.shape[-1]), dtype=torch.float32)
    if slots is None:
        slots = torch.arange(len(cu_seqlens) - 1, dtype=torch.int32, device=q.device)
    o, states = _PREFILL(tokens, pool, slots, cu_seqlens, None, saves, tracks, **options)
    o, h = o.view(v.shape), fla.by_batch(states, B, T) if options["chunk_states"] else None
    if out is None:
        return o, h
    gradients.mark([out], gradients.tracked([o, out]))
    _place_tokens(o.detach(), out.detach(), output_indices, cu_seqlens)
    return out, h


def _check_placement(v: Tensor, out: Any, output_indices: Any, cu_seqlens: Tensor | None) -> None:
    if out is None or output_indices is None or cu_seqlens is None:
        raise ValueError("`out` and `output_indices` must be supplied together, with `cu_seqlens`")
    got, needs = (((len(x), *x.shape[2:]), x.dtype, x.device) for x in (out, v))
    if got != needs or not out.is_contiguous():
        like = "contiguous, and like `v` but for its length"
        raise ValueError(f"`out` must be {like}: {needs}; got {got} with strides {out.stride()}")
    shape, dtype, device = tuple(output_indices.shape), output_indices.dtype, output_indices.device
    if (shape, device) != ((v.shape[1],), v.device) or dtype not in (torch.int32, torch.int64):
        one = f"an int32 or int64 for each of the {v.shape[1]} tokens, on {v.device}"
        raise ValueError(f"`output_indices` must have {one}; got {shape, dtype, device}")


@torch.library.custom_op("jaxgdn::place_tokens", mutates_args=["out"])
def _place_tokens(o: Tensor, out: Tensor, output_indices: Tensor, cu_seqlens: Tensor) -> None:
    """Token t goes to row `output_indices[t]`, unless that is outside `out` or t in no sequence."""
    rows, token = out.shape[1], torch.arange(o.shape[1], device=o.device)
    if not len(token):
        return
    wanted = (token >= cu_seqlens[0]) & (token < cu_seqlens.max())
    wanted &= (output_indices >= 0) & (output_indices < rows)
    # Each row looks its token up, because torch has no scatter that skips.
    places = torch.where(wanted, output_indices.long(), rows)
    sources = token.new_full((rows + 1,), -1).scatter_(0, places, token)[:rows]
    with torch.inference_mode():  # Outside it, a tensor made inside refuses a write.
        torch.where(sources[:, None, None] >= 0, o[:, sources], out, out=out)
