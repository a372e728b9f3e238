"""A whole Gated DeltaNet layer, as Qwen3-Next and Qwen3.5 have it, with no framework."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgdn._core import contracts
from jaxgdn._core.contracts import Arg
from jaxgdn._core.dispatcher import Dispatcher
from jaxgdn._models import checkpoints
from jaxgdn._models.order import AnyOrder, Order
from jaxgdn._ops import conv
from jaxgdn._ops.norm import gated_rms_norm
from jaxgdn._state.cache import ReplayCache, join, split
from jaxgdn._state.slots import COPY, RESET
from jaxgdn._state.stored import Format
from pallas_kernels.spec import Heads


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


@dataclasses.dataclass(frozen=True)
class Layer:
    """The parameters, as a pytree. Projections are [inputs, outputs].

    The methods take hidden states [tokens, hidden] and return the same, with the new state. Their
    `dispatcher` chooses the backends. Under `jax.shard_map` by heads, their result is a partial
    sum: see `jaxgdn.sharding`.
    """

    qkv_proj: jax.Array
    z_proj: jax.Array
    a_proj: jax.Array
    b_proj: jax.Array
    conv_weight: jax.Array
    A_log: jax.Array
    dt_bias: jax.Array
    norm_weight: jax.Array
    out_proj: jax.Array
    key_size: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})
    beta_scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    _: dataclasses.KW_ONLY
    # Not a field, but `dataclasses.replace` carries it over: an `Order`, or that with the conv's
    # weight that it is true of. A caller who replaces that weight may have reordered it.
    _mark: dataclasses.InitVar[Any] = None

    def __post_init__(self, _mark: Any) -> None:
        object.__setattr__(self, "beta_scale", contracts.beta_scale(self.beta_scale))
        order, weight = _mark if type(_mark) is tuple else (_mark, self.conv_weight)
        if order and weight is not self.conv_weight:
            order = Order(None, order.value_heads)
        object.__setattr__(self, "_mark", (order, self.conv_weight))

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], index: int, *, dtype: DTypeLike | None = None
    ) -> "Layer":
        """Reads layer `index` of a Hugging Face safetensors folder, sharded or not.

        Only that layer's tensors are read. `dtype` casts all but `A_log` and `dt_bias`.
        """
        arrays, options = checkpoints.read_layer(folder, index)
        for name, array in arrays.items():
            is_gate = name in ("A_log", "dt_bias")
            options[name] = jnp.asarray(array, jnp.float32 if is_gate else dtype)
        return cls(**options, _mark=Order(1, len(options["A_log"])))

    @classmethod
    def random(
        cls,
        key: jax.Array,
        hidden_size: int,
        *,
        num_key_heads: int = 16,
        num_value_heads: int = 32,
        key_size: int = 128,
        value_size: int = 128,
        conv_width: int = 4,
        beta_scale: float = 1.0,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "Layer":
        """A newly initialised layer, by default with the heads of Qwen3-Next."""
        contracts.count("hidden_size", hidden_size)
        contracts.count("conv_width", conv_width)
        heads = checked_heads(num_key_heads, num_value_heads, key_size, value_size)
        keys = list(jax.random.split(key, 8))

        def matrix(inputs: int, outputs: int) -> jax.Array:
            return (jax.random.normal(keys.pop(), (inputs, outputs)) * inputs**-0.5).astype(dtype)

        def log_uniform(low: float, high: float) -> jax.Array:
            bounds = math.log(low), math.log(high)
            return jax.random.uniform(keys.pop(), (heads.HV,), jnp.float32, *bounds)

        values = heads.HV * heads.V
        return cls(
            qkv_proj=matrix(hidden_size, heads.width),
            z_proj=matrix(hidden_size, values),
            a_proj=matrix(hidden_size, heads.HV),
            b_proj=matrix(hidden_size, heads.HV),
            conv_weight=matrix(conv_width, heads.width).T,
            A_log=log_uniform(1, 16),
            dt_bias=log_uniform(1e-3, 1e-1),
            norm_weight=jnp.ones(heads.V, dtype),
            out_proj=matrix(values, hidden_size),
            key_size=key_size,
            beta_scale=beta_scale,
            _mark=Order(1, heads.HV),
        )

    @property
    def _order(self) -> Any:
        """An `Order`, or `AnyOrder` for a tree that only describes a layer's arrays."""
        if isinstance(self.A_log, jax.sharding.PartitionSpec | jax.sharding.Sharding):
            return AnyOrder()
        if order := vars(self).get("_mark", [None])[0]:
            return order
        shape = getattr(self.A_log, "shape", ())
        return Order(None, shape[-1]) if shape else AnyOrder()

    @property
    def _heads(self) -> Heads:
        HV, V = len(self.A_log), len(self.norm_weight)
        return Heads((len(self.conv_weight) - HV * V) // (2 * self.key_size), HV, self.key_size, V)

    def init_state(
        self,
        num_slots: int,
        *,
        ring_length: int | None = None,
        max_draft: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> LayerState:
        """Empty slots, with states of `dtype`.

        With `ring_length` decode is replay decode, and `max_draft` then allows `verify` too.
        """
        contracts.count("num_slots", num_slots)
        heads, (channels, width) = self._heads, self.conv_weight.shape
        recurrent: Any = jnp.zeros((num_slots, heads.HV, heads.V, heads.K), dtype)
        if ring_length is not None:
            recurrent = ReplayCache.create(
                recurrent, num_key_heads=heads.H, ring_length=ring_length
            )
        drafts = None
        if max_draft is not None:
            contracts.count("max_draft", max_draft)
            needs = f"`max_draft` = {max_draft} needs a `ring_length` of at least that"
            contracts.require((ring_length or 0) >= max_draft, f"{needs}, got {ring_length}")
            drafts = jnp.zeros((num_slots, max_draft, channels), self.qkv_proj.dtype)
        conv_state = jnp.zeros((num_slots, channels, width - 1), self.qkv_proj.dtype)
        return LayerState(conv_state, recurrent, drafts)

    def prefill(
        self,
        x: jax.Array,
        state: LayerState,
        slots: jax.Array,
        cu_seqlens: jax.Array,
        fresh: jax.Array | None = None,
        *,
        save_at: jax.Array | None = None,
        save_slots: jax.Array | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """Packed sequences, as for `jaxgdn.prefill`. A save holds the conv's window too."""
        (qkv, z, *gates), (run, backend) = self._project(x), _backends(dispatcher, "prefill")
        rows = slots, cu_seqlens, fresh
        saves: dict[str, Any] = {"save_at": save_at, "save_slots": save_slots}
        qkv, conv_state = conv.conv_prefill(
            qkv, self.conv_weight, state.conv, *rows, **saves, backend=backend
        )
        inputs = qkv, *gates, self.A_log, self.dt_bias, state.recurrent, *rows
        out, recurrent = run.prefill(*inputs, **saves, beta_scale=self.beta_scale)
        return self._finish(out, z, backend), LayerState(conv_state, recurrent, state.conv_drafts)

    def decode(
        self,
        x: jax.Array,
        state: LayerState,
        slots: jax.Array,
        *,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """One token for each row, in one launch between the projections."""
        run, _ = _backends(dispatcher, "decode")
        weights = self.conv_weight, self.A_log, self.dt_bias, self.norm_weight
        inputs = *self._project(x), *weights, state.conv, state.recurrent, slots
        out, conv_state, recurrent = run.fused_decode(
            *inputs, eps=self.eps, beta_scale=self.beta_scale
        )
        return self._project_out(out), LayerState(conv_state, recurrent, state.conv_drafts)

    def verify(
        self,
        x: jax.Array,
        state: LayerState,
        slots: jax.Array,
        cu_seqlens: jax.Array,
        *,
        parents: jax.Array | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """Packed drafts, as for `jaxgdn.verify`. No sequence advances until `commit`."""
        (qkv, z, *gates), (run, backend) = self._project(x), _backends(dispatcher, "verify")
        drafts = _drafts(state)
        held = self.conv_weight, state.conv, drafts, slots, cu_seqlens
        qkv, drafts = conv.conv_verify(qkv, *held, parents=parents, backend=backend)
        inputs = qkv, *gates, self.A_log, self.dt_bias, state.recurrent, slots, cu_seqlens
        out, recurrent = run.verify(
            *inputs, max_draft=drafts.shape[1], parents=parents, beta_scale=self.beta_scale
        )
        return self._finish(out, z, backend), LayerState(state.conv, recurrent, drafts)

    def commit(
        self,
        state: LayerState,
        slots: jax.Array,
        accepted: jax.Array,
        *,
        dispatcher: Dispatcher | None = None,
    ) -> LayerState:
        """Advances the conv and the recurrence by the accepted drafts, as `jaxgdn.commit` does."""
        (run, backend), drafts = _backends(dispatcher, "verify"), _drafts(state)
        conv_state = conv.conv_commit(
            state.conv, drafts, state.recurrent, slots, accepted, backend=backend
        )
        recurrent = state.recurrent
        if not isinstance(conv_state, jax.Ref) and not isinstance(recurrent.cursors, jax.Ref):
            # Told nothing of their order, XLA would copy the cursors for the conv to read.
            conv_state, cursors = jax.lax.optimization_barrier((conv_state, recurrent.cursors))
            recurrent = dataclasses.replace(recurrent, cursors=cursors)
        return LayerState(conv_state, run.commit(recurrent, slots, accepted), drafts)

    def _project(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """qkv, z, a and b."""
        self._order.check(len(self.A_log))
        contracts.shape(Arg.of("x", x), (None, len(self.qkv_proj)), "[tokens, hidden]")
        qkv, z, a, b = (_dot(x, w) for w in (self.qkv_proj, self.z_proj, self.a_proj, self.b_proj))
        return qkv, z.reshape(len(x), self._heads.HV, self._heads.V), a, b

    def _finish(self, out: jax.Array, z: jax.Array, backend: str) -> jax.Array:
        out = gated_rms_norm(out, z, self.norm_weight, eps=self.eps, backend=backend)
        return self._project_out(out)

    def _project_out(self, out: jax.Array) -> jax.Array:
        return _dot(out.reshape(len(out), len(self.out_proj)), self.out_proj)


WEIGHTS = [field.name for field in dataclasses.fields(Layer) if not field.metadata]


def _flatten(layer: Layer) -> tuple[list[Any], tuple[Any, ...]]:
    static = layer.key_size, layer.eps, layer._order, layer.beta_scale
    return [getattr(layer, name) for name in WEIGHTS], static


def _flatten_with_keys(layer: Layer) -> tuple[list[Any], tuple[Any, ...]]:
    weights, static = _flatten(layer)
    return list(zip(map(jax.tree_util.GetAttrKey, WEIGHTS), weights, strict=True)), static


def _unflatten(static: Any, weights: Iterable[Any]) -> Layer:
    *options, order, beta_scale = static
    mark = None if isinstance(order, AnyOrder) else Order(*order)
    return Layer(*weights, *options, beta_scale, _mark=mark)  # type: ignore[misc]


jax.tree_util.register_pytree_with_keys(Layer, _flatten_with_keys, _unflatten, _flatten)
_STATIC = "key_size", "eps", "order", "beta_scale"
Format(Layer, "jaxgdn.Layer", _STATIC, _unflatten, added={"beta_scale": 1.0}).register()
Format(LayerState, "jaxgdn.LayerState").register()


def checked_heads(H: int, HV: int, K: int, V: int) -> Heads:
    names = "num_key_heads", "num_value_heads", "key_size", "value_size"
    H, HV, K, V = map(contracts.count, names, (H, HV, K, V))
    contracts.head_groups(H, HV, f"`num_key_heads` is {H}")
    return Heads(H, HV, K, V)


def _dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    """In the weights' dtype, which if float32 is not cut to TF32."""
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.dot(x.astype(weight.dtype), weight, precision=precision)


def _backends(dispatcher: Dispatcher | None, mode: str) -> tuple[Dispatcher, str]:
    """The dispatcher, and the backend that goes with its choice for the conv and the norm."""
    dispatcher = dispatcher or Dispatcher()
    return dispatcher, dispatcher._family(mode)


def _drafts(state: LayerState) -> jax.Array:
    if state.conv_drafts is None:
        raise ValueError("`state` has no room for drafts: give init_state a `max_draft`")
    return state.conv_drafts
