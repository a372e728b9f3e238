"""What a layer remembers of its sequences."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._core import contracts, from_jax, meshes
from jaxgdn._models.order import AnyOrder, Order, mark_for, read_order
from jaxgdn._ops.dispatcher import Dispatcher
from jaxgdn._ops.recurrent.reading import checked_slots, read_states, rows_of
from jaxgdn._ops.recurrent.slots import COPY, PUT, RESET
from jaxgdn._state.cache import ReplayCache, join, split
from jaxgdn._state.serialization import Format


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
    _: dataclasses.KW_ONLY
    #: The order of the conv's channels, unless it is the original one.
    _mark: Order | None = dataclasses.field(default=None, repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "_mark", mark_for(self.conv, self._mark))

    def reset(self, slots: jax.Array) -> "LayerState":
        """Empties `slots` for new sequences."""
        pool, ring, conv = from_jax.run(
            RESET, *split(self.recurrent), self.conv, slots, backend="xla"
        )
        return dataclasses.replace(self, conv=conv, recurrent=join(pool, ring))

    def copy_slots(self, sources: jax.Array, destinations: jax.Array) -> "LayerState":
        """As `jaxgdn.copy_slots`, for the conv too."""
        held = *split(self.recurrent), self.conv, self.conv_drafts
        pool, ring, conv, drafts = from_jax.run(COPY, *held, sources, destinations, backend="xla")
        return LayerState(conv, join(pool, ring), drafts, _mark=self._mark)

    def take(self, slots: jax.Array) -> "LayerState":
        """A copy of the sequences in `slots`, as plain arrays with one slot for each row.

        Its `recurrent` is what `jaxgdn.read_states` gives. Drafts are left out, a padding row is
        zero, and the conv's channels are in the original order, however the layer is split.
        """
        slots = checked_slots(self.recurrent, self.conv, slots)
        states = read_states(self.recurrent, slots, backend="xla")
        taken = LayerState(rows_of(self.conv, slots), states, _mark=self._mark)
        return taken._reordered(None) if taken._is_whole(self._mark) else taken

    def put(self, slots: jax.Array, taken: "LayerState") -> "LayerState":
        """Makes `slots` continue the sequences that `take` gave, from the device or the host.

        They may come from a state of any size, ring or dtype. Whatever `slots` held is dropped.
        """
        if not isinstance(taken, LayerState) or isinstance(taken.recurrent, ReplayCache):
            given = "one with a ring" if isinstance(taken, LayerState) else type(taken).__name__
            raise TypeError(f"`taken` must be a LayerState from `take`, got {given}")
        held = *split(self.recurrent), self.conv
        if taken._mark != self._mark:
            from_jax.validate(PUT, *held, slots, taken.recurrent, taken.conv, backend="xla")
            taken = taken._reordered(self._mark)
        pool, ring, conv = from_jax.run(
            PUT, *held, slots, taken.recurrent, taken.conv, backend="xla"
        )
        return dataclasses.replace(self, conv=conv, recurrent=join(pool, ring))

    def flush(self, slots: jax.Array, *, dispatcher: Dispatcher | None = None) -> "LayerState":
        """As `jaxgdn.flush`. A state without a ring has nothing to fold."""
        slots = checked_slots(self.recurrent, self.conv, slots)
        if not isinstance(self.recurrent, ReplayCache):
            return self
        cache = (dispatcher or Dispatcher()).flush(self.recurrent, slots)
        return dataclasses.replace(self, recurrent=cache)

    def _in_order(self, mark: Order | None) -> "LayerState":
        """For a layer with this `mark`. An empty state fits any, which only its values can show."""
        if self._mark == mark:
            return self
        _refuse_order(self._mark is not None or isinstance(self.conv, jax.Ref))
        flag = jax.ShapeDtypeStruct((), bool)
        used = jax.pure_callback(_refuse_order, flag, self.conv.any(), vmap_method="sequential")
        # The layer's work depends on that check, so that no collective starts before it.
        return dataclasses.replace(self, conv=jnp.where(used, 0, self.conv), _mark=mark)

    def _is_whole(self, mark: Order | None) -> bool:
        """Whether this has all the heads of a layer with that `mark`, and not those of a shard."""
        return mark is None or mark.value_heads == self.recurrent.shape[1]

    def _reordered(self, mark: Order | None) -> "LayerState":
        """For what `take` gives."""
        whole = self._is_whole(self._mark) and self._is_whole(mark)
        needs = "`taken` has its channels in order for another number of shards"
        contracts.require(whole, f"{needs}: call `put` outside shard_map, on the whole state")
        conv, (_, HV, V, _) = self.conv, self.recurrent.shape
        widths = [(conv.shape[1] - HV * V) // 2] * 2 + [HV * V]
        if self._mark:
            conv = meshes.by_part(meshes.replicated(conv), 1, widths, self._mark.shards)
        if mark:
            conv = meshes.by_shard(meshes.replicated(conv), 1, widths, mark.shards)
        return dataclasses.replace(self, conv=conv, _mark=mark)


def _refuse_order(wrong: Any) -> Any:
    if wrong:
        raise ValueError(
            "`state` has its channels in order for another number of shards than `layer`: make it "
            "with the reordered layer's init_state, and move sequences with `take` and `put`"
        )
    return wrong


Format(
    LayerState, "jaxgdn.LayerState", ("order",), {"order": AnyOrder()}, {"order": read_order}
).register()
