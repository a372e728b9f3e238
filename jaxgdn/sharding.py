"""Partition specs for `jax.shard_map`: heads across one mesh axis, and requests across another.

Every operation is local to a shard, so none has a collective. Slots and `cu_seqlens` count within
their own shard.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxgdn._core import contracts
from jaxgdn._models.layer import Layer, checked_heads
from jaxgdn._models.order import Order
from jaxgdn._models.state import LayerState, TakenState
from jaxgdn._state.cache import ReplayCache

__all__ = ["Specs", "channel_order", "reorder_layer"]


@dataclasses.dataclass(frozen=True)
class Specs:
    """The specs for mesh axes named `heads` and `rows`. None leaves that split out."""

    heads: Any = None
    rows: Any = None

    @property
    def by_row_and_head(self) -> P:
        """`qkv` (see `channel_order`), `z`, `a`, `b`, a pool, a conv state, a packed output."""
        return P(self.rows, self.heads)

    @property
    def by_head(self) -> P:
        """`A_log`, `dt_bias`, and the conv's weight and bias (see `channel_order`)."""
        return P(self.heads)

    @property
    def by_row(self) -> P:
        """`slots`, `cu_seqlens`, saves, `accepted`, `parents`, flags, and hidden states."""
        return P(self.rows)

    @property
    def decode_output(self) -> P:
        return P(self.rows, None, self.heads)

    @property
    def tokens(self) -> tuple[P, ...]:
        """`qkv`, `a`, `b`, `A_log` and `dt_bias`, in that order."""
        return (self.by_row_and_head,) * 3 + (self.by_head,) * 2

    def of(self, tree: Any) -> Any:
        """The specs of a pool, a `ReplayCache`, a `LayerState` or a `Layer`."""
        spec: Any = self.by_row_and_head
        if isinstance(tree, ReplayCache | TakenState):
            return jax.tree.map(lambda _: spec, tree)
        if isinstance(tree, LayerState):
            drafts: Any = None if tree.conv_drafts is None else P(self.rows, None, self.heads)
            return LayerState(spec, self.of(tree.recurrent), drafts)
        if isinstance(tree, Layer):
            specs: dict[str, Any] = {"norm_weight": P()}
            for name in ("qkv_proj", "z_proj", "a_proj", "b_proj"):
                # Every shard needs the whole first factor of a projection of low rank.
                low_rank, outputs = isinstance(getattr(tree, name), tuple), P(None, self.heads)
                specs[name] = (P(), outputs) if low_rank else outputs
            specs |= dict.fromkeys(("conv_weight", "A_log", "dt_bias", "out_proj"), self.by_head)
            return dataclasses.replace(tree, **specs)
        return spec


def channel_order(
    shards: int, *, num_key_heads: int, num_value_heads: int, key_size: int, value_size: int
) -> np.ndarray:
    """Indices such that each of `shards` equal parts of `qkv[:, order]` is a packed `qkv` itself.

    Whatever else has those channels needs the same order: the conv's weight, bias and state.
    """
    contracts.count("shards", shards)
    checked_heads(num_key_heads, num_value_heads, key_size, value_size)
    heads = f"{num_key_heads} key heads and {num_value_heads} value heads"
    contracts.require(num_key_heads % shards == 0, f"`shards` = {shards} must divide the {heads}")
    keys = num_key_heads * key_size
    parts = np.split(np.arange(2 * keys + num_value_heads * value_size), [keys, 2 * keys])
    return np.concatenate([part.reshape(shards, -1) for part in parts], axis=1).ravel()


def reorder_layer(layer: Layer, shards: int) -> Layer:
    """Puts a layer's channels in `channel_order`. It then runs only split into `shards`.

    An earlier reordering is undone first, so one shard gives back a layer that runs whole.
    """
    heads = layer._heads
    order_for = functools.partial(
        channel_order,
        num_key_heads=heads.H,
        num_value_heads=heads.HV,
        key_size=heads.K,
        value_size=heads.V,
    )
    order = np.argsort(order_for(layer._mark.parts(heads.HV)))[order_for(shards)]
    return dataclasses.replace(
        layer,
        qkv_proj=layer.qkv_proj[:, order],
        conv_weight=layer.conv_weight[order],
        _mark=Order(int(shards), heads.HV),
    )
