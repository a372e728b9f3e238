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
from pallas_kernels.spec import is_compressed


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
        return dataclasses.replace(self, conv=conv, recurrent=join(pool, ring), conv_drafts=drafts)

    def take(self, slots: jax.Array) -> "LayerState":
        """A copy of the sequences in `slots`, as plain arrays with one slot for each row.

        Its `recurrent` is what `jaxgdn.read_states` gives. Drafts are left out, a padding row is
        zero, and the conv's channels are in the original order, however the layer is split.
        """
        slots = checked_slots(self.recurrent, self.conv, slots)
        states = read_states(self.recurrent, slots, backend="xla")
        pool, _ = split(self.recurrent)
        checkpoints = rows_of(pool, slots) if is_compressed(pool) else None
        taken = _state(rows_of(self.conv, slots), states, checkpoints=checkpoints, _mark=self._mark)
        return taken._reordered(None) if taken._is_whole(self._mark) else taken

    def put(self, slots: jax.Array, taken: "LayerState") -> "LayerState":
        """Makes `slots` continue the sequences that `take` gave, from the device or the host.

        They may come from a state of any size, ring or dtype. Whatever `slots` held is dropped.
        Between states of one dtype, a sequence with no pending records moves unchanged.
        """
        if not isinstance(taken, LayerState) or isinstance(taken.recurrent, ReplayCache):
            given = "one with a ring" if isinstance(taken, LayerState) else type(taken).__name__
            raise TypeError(f"`taken` must be a LayerState from `take`, got {given}")
        pool, ring = split(self.recurrent)
        operands = pool, ring, self.conv, slots, taken.recurrent
        checkpoints = taken._checkpoints_for(pool)
        if taken._mark != self._mark:
            from_jax.validate(PUT, *operands, taken.conv, checkpoints, backend="xla")
            taken = taken._reordered(self._mark)
        pool, ring, conv = from_jax.run(PUT, *operands, taken.conv, checkpoints, backend="xla")
        return dataclasses.replace(self, conv=conv, recurrent=join(pool, ring))

    def flush(self, slots: jax.Array, *, dispatcher: Dispatcher | None = None) -> "LayerState":
        """As `jaxgdn.flush`. A state without a ring has nothing to fold."""
        slots = checked_slots(self.recurrent, self.conv, slots)
        if not isinstance(self.recurrent, ReplayCache):
            return self
        cache = (dispatcher or Dispatcher()).flush(self.recurrent, slots)
        return dataclasses.replace(self, recurrent=cache)

    def _checkpoints_for(self, pool: jax.Array) -> jax.Array | None:
        """For what `take` gives: the bytes that `pool` can take as they are, if there are any."""
        return None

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TakenState(LayerState):
    """What `take` gives for an 8-bit cache. Rounding its states anew would add to their error.

    Attributes:
      checkpoints: The rows' bytes. `put` uses those of a head only if they hold its `recurrent`.
    """

    checkpoints: jax.Array

    def _checkpoints_for(self, pool: jax.Array) -> jax.Array | None:
        shape = *self.recurrent.shape[:1], *pool.shape[1:]
        fits = (self.checkpoints.shape, self.checkpoints.dtype) == (shape, pool.dtype)
        return self.checkpoints if fits and is_compressed(pool) else None


def _state(*fields: Any, checkpoints: jax.Array | None = None, **named: Any) -> LayerState:
    if checkpoints is None:
        return LayerState(*fields, **named)
    return TakenState(*fields, checkpoints=checkpoints, **named)


def _refuse_order(wrong: Any) -> Any:
    if wrong:
        raise ValueError(
            "`state` has its channels in order for another number of shards than `layer`: make it "
            "with the reordered layer's init_state, and move sequences with `take` and `put`"
        )
    return wrong


for _kind in LayerState, TakenState:
    Format(
        _kind,
        f"jaxgdn.{_kind.__name__}",
        static=("order",),
        added={"order": AnyOrder()},
        readers={"order": read_order},
        optional=("checkpoints",),
        build=_state,
    ).register()
