"""Moves one layer's states between a transformers cache and the kernels."""

from typing import Any

import torch
from torch import Tensor


class Entry:
    """What a call finds in the cache for its layer. The cache may be None.

    Attributes:
      continues: Whether the sequences have a state already.
      records: Whether the cache may be rolled back, as in assisted generation.
      steps: Before how many of the call's last tokens it then wants the state.
      may_pack: Whether a row may hold several sequences.
    """

    def __init__(self, cache: Any, index: int, B: int, T: int) -> None:
        self.cache, self.index, self.shape = cache, index, (B, T)
        self.held: Any = None if cache is None else cache.layers[index]
        self.continues = cache is not None and cache.has_previous_state(index, state_idx=0)
        self.records = getattr(self.held, "record_past", False)
        self.steps = (
            min(getattr(self.held, "recurrent_states_to_keep", 0), T) if self.records else 0
        )
        self.may_pack = cache is None or not (self.continues or self.steps or B > 1)

    def exchange(
        self, qkv: Tensor, width: int, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """Stores the conv's inputs. Returns the conv's window and the pool from before them."""
        if self.cache is None:
            return None
        if cu_seqlens is not None:
            token = torch.arange(len(qkv), device=qkv.device)
            qkv = qkv.masked_fill(token[:, None] < cu_seqlens[_last_sequence(cu_seqlens)], 0)
        new = qkv.unflatten(0, self.shape).mT
        inputs = self.cache.update_conv_state(new, self.index, conv_kernel_size=width)
        if not self.continues:
            return None
        # The cache holds [K, V] states. Ours are their transposed views, so this is no copy.
        past, pool = inputs[..., : -self.shape[1]], self.held.recurrent_states[0].mT.contiguous()
        if self.records:  # It then pads no short prompt, and will add the old state to its history.
            past, pool = torch.nn.functional.pad(past, (width - 1, 0)), pool.clone()
        return past[..., -width + 1 :].contiguous(), pool

    def store(self, pools: list[Tensor], cu_seqlens: Tensor | None) -> None:
        """`pools` ends with the final states. With `steps`, the earlier ones come before them."""
        if cu_seqlens is not None:
            pools = [pool[_last_sequence(cu_seqlens)] for pool in pools]
        states = [pool.mT for pool in pools]
        self.cache.update_recurrent_state(states if self.steps else states[-1], self.index)


def _last_sequence(cu_seqlens: Tensor) -> Tensor:
    """The last one that has tokens, to which the one row of a packed call's cache goes."""
    return (cu_seqlens[1:] < cu_seqlens[-1]).sum()[None]
