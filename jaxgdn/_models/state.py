"""What a layer remembers of its sequences."""

import dataclasses
from typing import Any

import jax

from jaxgdn._state.cache import join, split
from jaxgdn._state.slots import COPY, RESET
from jaxgdn._state.stored import Format


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerState:
    """What a layer remembers of each slot's sequence. A pytree; donate it under jit.

    Attributes:
      conv: [slots, C, W - 1].
      recurrent: A pool or a `ReplayCache`.
      conv_drafts: [slots, max_draft, C], or None if the state is not for `verify`.
    """

    conv: jax.Array
    recurrent: Any
    conv_drafts: jax.Array | None = None

    def reset(self, slots: jax.Array) -> "LayerState":
        """Empties `slots` for new sequences."""
        pool, ring, conv = RESET(*split(self.recurrent), self.conv, slots, backend="xla")
        return LayerState(conv, join(pool, ring), self.conv_drafts)

    def copy_slots(self, sources: jax.Array, destinations: jax.Array) -> "LayerState":
        """As `jaxgdn.copy_slots`, for the conv too."""
        held = *split(self.recurrent), self.conv, self.conv_drafts
        pool, ring, conv, drafts = COPY(*held, sources, destinations, backend="xla")
        return LayerState(conv, join(pool, ring), drafts)


Format(LayerState, "jaxgdn.LayerState").register()
