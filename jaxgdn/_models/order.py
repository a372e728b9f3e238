"""The mark by which a layer and its state know the order of their channels."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxgdn._core.contracts import require


class Order(NamedTuple):
    """A layer had `value_heads` when its channels were ordered for `shards`."""

    shards: int
    value_heads: int

    def parts(self, value_heads: int) -> int:
        """How many packed `qkv` lie side by side in a piece of the layer with `value_heads`."""
        parts, rest = divmod(self.shards * value_heads, self.value_heads)
        require(not rest, self._misuse(value_heads))
        return parts

    def check(self, value_heads: int) -> None:
        """Raises unless a piece of the layer with `value_heads` can run."""
        if self.parts(value_heads) != 1:
            raise ValueError(self._misuse(value_heads))

    def _misuse(self, value_heads: int) -> str:
        shards = f"{self.value_heads / value_heads:g}"
        return (
            f"`layer` has its channels in order for {self.shards} shard(s), but runs on {shards}: "
            f"call jaxgdn.sharding.reorder_layer(layer, {shards}) on the whole layer first"
        )


@dataclasses.dataclass(frozen=True)
class AnyOrder:
    """The mark of a tree of partition specs, which fits arrays in any order.

    A tree of arrays never has it, so jit cannot mistake one order for another.
    """

    def __eq__(self, other: object) -> bool:
        return True


def mark_for(leaf: Any, given: Any) -> Any:
    """The mark of a tree that has this `leaf`, and was made with the `given` one."""
    mark = None if isinstance(given, AnyOrder) else given
    is_spec = isinstance(leaf, jax.sharding.PartitionSpec | jax.sharding.Sharding)
    is_array = hasattr(leaf, "shape") or isinstance(leaf, list)
    return AnyOrder() if is_spec or not (mark or is_array) else mark


def read_order(stored: Any) -> Order | None:
    """A stored order whose `shards` is None is the original one."""
    if stored is None or isinstance(stored, AnyOrder):
        return None
    return Order(stored[0] or 1, stored[1])
