"""The mark by which a layer knows the order of its channels, which its arrays do not show."""

import warnings
from typing import NamedTuple

from jaxgdn._core.contracts import require


class Order(NamedTuple):
    """A layer had `value_heads` when its channels were ordered for `shards`, if that is known."""

    shards: int | None
    value_heads: int

    def __eq__(self, other: object) -> bool:
        """Unknown counts as one shard, so that a loaded layer stacks with a constructed one."""
        if not isinstance(other, Order):
            return NotImplemented
        return (self.shards or 1, self.value_heads) == (other.shards or 1, other.value_heads)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.value_heads)

    def parts(self, value_heads: int) -> int:
        """How many packed `qkv` lie side by side in a piece of the layer with `value_heads`."""
        if self.shards is None:
            return 1
        parts, rest = divmod(self.shards * value_heads, self.value_heads)
        require(not rest, self._misuse(value_heads))
        return parts

    def check(self, value_heads: int) -> None:
        """Raises unless a piece of the layer with `value_heads` can run."""
        if self.parts(value_heads) != 1:
            raise ValueError(self._misuse(value_heads))
        if self.shards is None and value_heads != self.value_heads:
            warnings.warn(
                "`layer` is split by heads, and the order of its channels is unknown: its results "
                "are wrong unless they are in `channel_order`; see jaxgdn.sharding.reorder_layer",
                stacklevel=4,
            )

    def _misuse(self, value_heads: int) -> str:
        shards = f"{self.value_heads / value_heads:g}"
        return (
            f"`layer` has its channels in order for {self.shards} shard(s), but runs on {shards}: "
            f"call jaxgdn.sharding.reorder_layer(layer, {shards}) on the whole layer first"
        )


class AnyOrder:
    """The mark of a tree of partition specs, which fits a layer in any order.

    A tree of arrays never has it, so jit cannot mistake one order for another.
    """

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "AnyOrder()"
