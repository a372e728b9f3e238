"""What a layer remembers of its sequences."""

import dataclasses
from typing import Any

import jax

from jaxgdn._core.dispatcher import Dispatcher
from jaxgdn._state.cache import ReplayCache, join, split
from jaxgdn._state.reading import checked_slots, read_states, rows_of
from jaxgdn._state.slots import COPY, PUT, RESET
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

    def take(self, slots: jax.Array) -> "LayerState":
        """A copy of the sequences in `slots`, as plain arrays with one slot for each row.

        Its `recurrent` is what `jaxgdn.read_states` gives. Drafts are left out, a padding row is
        zero, and the conv's channels stay in the order of the layer that wrote them.
        """
        slots = checked_slots(self.recurrent, self.conv, slots)
        states = read_states(self.recurrent, slots, backend="xla")
        return LayerState(rows_of(self.conv, slots), states)

    def put(self, slots: jax.Array, taken: "LayerState") -> "LayerState":
        """Makes `slots` continue the sequences that `take` gave, from the device or the host.

        They may come from a state of any size, ring or dtype. Whatever `slots` held is dropped.
        """
        if not isinstance(taken, LayerState) or isinstance(taken.recurrent, ReplayCache):
            given = "one with a ring" if isinstance(taken, LayerState) else type(taken).__name__
            raise TypeError(f"`taken` must be a LayerState from `take`, got {given}")
        held = *split(self.recurrent), self.conv
        pool, ring, conv = PUT(*held, slots, taken.recurrent, taken.conv, backend="xla")
        return LayerState(conv, join(pool, ring), self.conv_drafts)

    def flush(self, slots: jax.Array, *, dispatcher: Dispatcher | None = None) -> "LayerState":
        """As `jaxgdn.flush`. A state without a ring has nothing to fold."""
        slots = checked_slots(self.recurrent, self.conv, slots)
        if not isinstance(self.recurrent, ReplayCache):
            return self
        cache = (dispatcher or Dispatcher()).flush(self.recurrent, slots)
        return LayerState(self.conv, cache, self.conv_drafts)


Format(LayerState, "jaxgdn.LayerState").register()
