"""The arguments by which a call of a transformers model packs several sequences into a row."""

from typing import Any

import torch
from torch import Tensor

#: transformers' own name, and FLA's, which its KDA layers pass on.
OFFSETS = "cu_seq_lens_q", "cu_seqlens"


def offsets(kwargs: dict[str, Any], B: int, T: int, may_pack: bool) -> Tensor | None:
    """Where each sequence starts among the B T tokens, or None if the rows are the sequences."""
    given = {name: kwargs[name] for name in OFFSETS if kwargs.get(name) is not None}
    # Reading `seq_idx` waits for the device, so a compiled graph does without it if it can.
    if kwargs.get("seq_idx") is not None and not (given and torch.compiler.is_compiling()):
        given["seq_idx"] = _from_labels(kwargs["seq_idx"], B, T)
    if not given:
        return None
    (name, cu_seqlens), *others = given.items()
    for other, values in others:
        if {*values.tolist()} != {*cu_seqlens.tolist()}:
            cuts = f"at {cu_seqlens.tolist()} and at {values.tolist()}"
            raise ValueError(f"`{name}` and `{other}` must agree, but cut the tokens {cuts}")
    if may_pack:
        return cu_seqlens
    if cu_seqlens.tolist() != [T * row for row in range(B + 1)]:
        raise ValueError(
            f"with a cache, `{name}` can pack sequences only into one row of a first call that is "
            "never rolled back: pass use_cache=False, or give each sequence a row"
        )
    return None


def _from_labels(seq_idx: Tensor, B: int, T: int) -> Tensor:
    """A sequence starts with each row, and wherever the label changes."""
    if tuple(seq_idx.shape) != (B, T):
        needs = f"`seq_idx` must have shape [batch, tokens] = {(B, T)}"
        raise ValueError(f"{needs}, got {tuple(seq_idx.shape)}")
    starts = torch.nn.functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=B * T).int()
