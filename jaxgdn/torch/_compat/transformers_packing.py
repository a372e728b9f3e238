"""The arguments by which a call of a transformers model packs several sequences into a row."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn._core import debug

#: transformers' own name, and FLA's, which its KDA layers pass on.
OFFSETS = "cu_seq_lens_q", "cu_seqlens"
#: The first parameters of a stack of decoder layers.
PARAMETERS = "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds"


def segment_ids(kwargs: dict[str, Any], x: Tensor, may_pack: bool) -> Tensor | None:
    """Numbers the sequences of a layer's input, rising along each row. None if each row is one."""
    given = {
        name: _from_offsets(name, kwargs[name], x)
        for name in OFFSETS
        if kwargs.get(name) is not None
    }
    if kwargs.get("seq_idx") is not None:
        given["seq_idx"] = _from_labels(kwargs["seq_idx"], x)
    if not given:
        return None
    (name, ids), *others = given.items()
    for other, theirs in others:
        if _is_checked(x) and not torch.equal(_cuts(ids), _cuts(theirs)):
            places = " and at ".join(str(_cuts(y).nonzero().tolist()) for y in (ids, theirs))
            raise ValueError(f"`{name}` and `{other}` must agree, but cut the tokens at {places}")
    if may_pack:
        return ids
    if _cuts(ids).any():
        raise ValueError(
            f"with a cache, `{name}` can pack sequences only in a first call that is never rolled "
            "back: pass use_cache=False, or give each sequence a row"
        )
    return None


def label_sequences(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A hook that hands packed `position_ids` on as `seq_idx`, because the layers never get them.

    As for transformers' attention, they pack only a call that is given no mask and no cache.
    """
    given = dict(zip(PARAMETERS, args, strict=False)) | kwargs
    others = "attention_mask", "past_key_values", "cache", "seq_idx", *OFFSETS
    positions, inputs = given.get("position_ids"), given.get("inputs_embeds")
    inputs = given.get("input_ids") if inputs is None else inputs
    if positions is None or inputs is None or any(given.get(x) is not None for x in others):
        return None
    if (
        positions.ndim == 3 and len(positions) == 3
    ):  # Times, heights and widths, without the text's.
        return None
    jumps = (positions[0] if positions.ndim == 3 else positions).diff() != 1
    if not torch.compiler.is_compiling() and not jumps.any():
        return None
    return args, kwargs | {"seq_idx": _numbered(jumps).expand(len(inputs), -1)}


def _from_offsets(name: str, offsets: Tensor, x: Tensor) -> Tensor:
    """They count the tokens of all rows. Those outside them are padding."""
    B, T, _ = x.shape
    if offsets.ndim != 1 or offsets.is_floating_point():
        got = f"{offsets.dtype} of shape {tuple(offsets.shape)}"
        raise ValueError(f"`{name}` must be integers of shape [sequences + 1], got {got}")
    if _is_checked(offsets) and (ends := [0, *offsets.tolist(), B * T]) != sorted(ends):
        raise ValueError(f"`{name}` must rise within the {B * T} tokens, got {offsets.tolist()}")
    tokens = torch.arange(B * T, device=x.device).view(B, T)
    return torch.bucketize(tokens, offsets.to(x.device), out_int32=True, right=True) % len(offsets)


def _from_labels(seq_idx: Tensor, x: Tensor) -> Tensor:
    if seq_idx.shape != x.shape[:2]:
        needs = f"`seq_idx` must have shape [batch, tokens] = {tuple(x.shape[:2])}"
        raise ValueError(f"{needs}, got {tuple(seq_idx.shape)}")
    return _numbered(seq_idx.to(x.device).diff() != 0)


def _numbered(changes: Tensor) -> Tensor:
    """From 1 in each row. `changes` says of each token but the first whether a sequence starts."""
    return torch.nn.functional.pad(changes, (1, 0), value=True).cumsum(1, dtype=torch.int32)


def _cuts(ids: Tensor) -> Tensor:
    return ids.diff(prepend=ids[:, :1]) != 0


def _is_checked(x: Tensor) -> bool:
    """Reading values on a GPU would make the host wait in every layer."""
    return not torch.compiler.is_compiling() and (x.is_cpu or debug.is_enabled())
