"""Moves one layer's states between a transformers cache and the kernels."""

from typing import Any

import torch
from torch import Tensor


class Entry:
    """What a call finds in the cache for its layer. The cache may be None.

    Attributes:
      continues: Whether the sequences have a state already.
      states: The tensors that hold it.
      records: Whether the cache may be rolled back, as in assisted generation.
      steps: Before how many of the call's last tokens it then wants the state.
      may_pack: Whether a row may hold several sequences.
    """

    def __init__(self, cache: Any, index: int, T: int) -> None:
        self.cache, self.index = cache, index
        self.held: Any = None if cache is None else cache.layers[index]
        self.continues = cache is not None and cache.has_previous_state(index, state_idx=0)
        held: Any = self.held
        self.states = [held.conv_states[0], held.recurrent_states[0]] if self.continues else []
        self.records = getattr(self.held, "record_past", False)
        self.steps = (
            min(getattr(self.held, "recurrent_states_to_keep", 0), T) if self.records else 0
        )
        self.may_pack = not (self.continues or self.steps)

    def exchange(self, qkv: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
        """Stores the conv's inputs. Returns the conv's window and the pool from before them."""
        if self.cache is None:
            return None
        inputs = self.cache.update_conv_state(qkv.mT, self.index, conv_kernel_size=width)
        if not self.continues:
            return None
        # The cache holds [K, V] states. Ours are their transposed views, so this is no copy.
        past, pool = inputs[..., : -qkv.shape[1]], self.held.recurrent_states[0].mT.contiguous()
        if self.records:  # It then pads no short prompt, and will add the old state to its history.
            past, pool = torch.nn.functional.pad(past, (width - 1, 0)), pool.clone()
        return past[..., -width + 1 :].contiguous(), pool

    def store(self, pools: list[Tensor]) -> None:
        """`pools` ends with the final states. With `steps`, the earlier ones come before them."""
        if self.cache is not None:
            states = [pool.mT for pool in pools]
            self.cache.update_recurrent_state(states if self.steps else states[-1], self.index)
