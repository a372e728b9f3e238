"""A whole Gated DeltaNet or KDA layer, with no framework."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgdn._core import contracts, meshes
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg
from jaxgdn._core.operands import as_array, newest, value_of
from jaxgdn._models import batches, mixed
from jaxgdn._models.families import family_named
from jaxgdn._models.folder import Folder
from jaxgdn._models.order import Order, mark_for, read_order
from jaxgdn._models.state import LayerState
from jaxgdn._models.weights import read_layer
from jaxgdn._ops.dispatcher import Dispatcher
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.indexing import where_rows
from jaxgdn._ops.layer import api as composites
from jaxgdn._ops.layer import training
from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.layer.training import ConvInput, Gates
from jaxgdn._ops.matmul.api import Norm, project
from jaxgdn._ops.norm.api import check_norm
from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn._state.cache import ReplayCache, compressed_type, ring_types, wants_int8
from jaxgdn._state.serialization import Format
from pallas_kernels.spec import FLOATS, ConvAndNorm, GatedNorm, Heads, Rule, Saves, Tokens

#: A matrix, or the two factors [inputs, rank] and [rank, outputs] of one of low rank.
Projection = jax.Array | tuple[jax.Array, jax.Array]
Method = TypeVar("Method", bound=Callable[..., Any])


def _unboxed(method: Method) -> Method:
    """Lets each weight lie in a pytree of its own, such as Flax's `nnx.Param`."""

    @functools.wraps(method)
    def run(self: "Layer", *args: Any, **kwargs: Any) -> Any:
        def is_weight(x: Any) -> bool:
            return x is not self and not isinstance(x, tuple | list)

        if not jax.tree_util.all_leaves(jax.tree.leaves(self, is_weight)):
            self = jax.tree.map(lambda box: jax.tree.leaves(box)[0], self, is_leaf=is_weight)
        return method(self, *args, **kwargs)

    return cast(Method, run)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """The parameters, as a pytree. Projections are [inputs, outputs].

    Calling it is for training. The other methods take hidden states [tokens, hidden] and return the
    same, with the new state. Their `norm` goes before the layer and their `residual` is added after
    it, both as in `jaxgdn.project`. `dispatcher` chooses the backends. Under `jax.shard_map` by
    heads, the result is a partial sum: see `jaxgdn.sharding`.

    The layer is KDA if `dt_bias` is [HV, K], and `a_proj` then has HV K outputs. `activation` is
    that of the norm's gate, and `beta_scale` and `lower_bound` are those of `jaxgdn.decode`.
    """

    qkv_proj: jax.Array
    z_proj: Projection
    a_proj: Projection
    b_proj: jax.Array
    conv_weight: jax.Array
    A_log: jax.Array
    dt_bias: jax.Array
    norm_weight: jax.Array
    out_proj: jax.Array
    key_size: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})
    beta_scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    activation: str = dataclasses.field(default="silu", metadata={"static": True})
    lower_bound: float | None = dataclasses.field(default=None, metadata={"static": True})
    _: dataclasses.KW_ONLY
    #: The `Order` of the channels. The constructor takes them to be in the original one.
    _mark: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta_scale", contracts.number("beta_scale", self.beta_scale))
        if (bound := self.lower_bound) is not None:
            object.__setattr__(self, "lower_bound", contracts.number("lower_bound", bound))
        contracts.rule(Rule(**self._rule))
        check_norm(GatedNorm(self.eps, self.activation))
        object.__setattr__(self, "_mark", mark_for(self.A_log, self._mark))
        if not self._mark and (shape := getattr(self.A_log, "shape", ())):
            object.__setattr__(self, "_mark", Order(1, shape[-1]))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A stored pickle may pair the mark with the conv's weight."""
        mark = fields["_mark"]
        vars(self).update(fields, _mark=read_order(mark[0]) if type(mark) is tuple else mark)
        self.__post_init__()

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], index: int, *, dtype: DTypeLike | None = None
    ) -> "Layer":
        """Reads layer `index` of a Hugging Face safetensors folder, sharded or not.

        Only that layer's tensors are read. `dtype` casts all but `A_log` and `dt_bias`. FP8
        weights are widened, by default to the model's dtype.
        """
        return jax.tree.map(jnp.asarray, cls(**read_layer(Folder(folder), index, dtype)))

    @classmethod
    def random(
        cls,
        key: jax.Array,
        hidden_size: int,
        *,
        family: str = "qwen3_next",
        num_key_heads: int = 16,
        num_value_heads: int = 32,
        key_size: int = 128,
        value_size: int = 128,
        conv_width: int = 4,
        beta_scale: float | None = None,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "Layer":
        """A newly initialised layer, by default with the heads of Qwen3-Next.

        `family`, a `model_type`, gives it that family's gates and options, but not its sizes.
        """
        kind = family_named("family", family)
        contracts.count("hidden_size", hidden_size)
        contracts.count("conv_width", conv_width)
        heads = checked_heads(num_key_heads, num_value_heads, key_size, value_size)
        keys = list(jax.random.split(key, 8))

        def matrix(inputs: int, outputs: int) -> jax.Array:
            return (jax.random.normal(keys.pop(), (inputs, outputs)) * inputs**-0.5).astype(dtype)

        def projection(stages: Sequence[str], outputs: int) -> Projection:
            if len(stages) == 1:
                return matrix(hidden_size, outputs)
            keys.extend(jax.random.split(keys.pop()))
            return matrix(hidden_size, heads.K), matrix(heads.K, outputs)

        def log_uniform(shape: tuple[int, ...], low: float, high: float) -> jax.Array:
            bounds = math.log(low), math.log(high)
            return jax.random.uniform(keys.pop(), shape, jnp.float32, *bounds)

        values, gates = heads.HV * heads.V, (heads.HV, heads.K) if kind.kda else (heads.HV,)
        kind = kind if beta_scale is None else dataclasses.replace(kind, beta_scale=beta_scale)
        return cls(
            qkv_proj=matrix(hidden_size, heads.width),
            z_proj=projection(kind.z, values),
            a_proj=projection(kind.a, math.prod(gates)),
            b_proj=matrix(hidden_size, heads.HV),
            conv_weight=matrix(conv_width, heads.width).T,
            A_log=log_uniform(gates[:1], 1, 16),
            dt_bias=log_uniform(gates, 1e-3, 1e-1),
            norm_weight=jnp.ones(heads.V, dtype),
            out_proj=matrix(values, hidden_size),
            key_size=key_size,
            **kind.options,
        )

    @property
    def _state_mark(self) -> Order | None:
        return self._mark if self._mark.shards > 1 else None

    @property
    def _heads(self) -> Heads:
        HV, K, V = len(self.A_log), self.key_size, len(self.norm_weight)
        return Heads((len(self.conv_weight) - HV * V) // (2 * K), HV, K, V, self.dt_bias.ndim == 2)

    @property
    def _rule(self) -> dict[str, Any]:
        """The options of the recurrence."""
        return {"beta_scale": self.beta_scale, "lower_bound": self.lower_bound}

    def init_state(
        self,
        num_slots: int,
        *,
        ring_length: int | None = None,
        max_draft: int | None = None,
        dtype: DTypeLike = jnp.float32,
        checkpoint_dtype: DTypeLike | None = None,
    ) -> LayerState:
        """Empty slots, with states of `dtype`.

        With `ring_length` decode is replay decode, and `max_draft` then allows `verify` too.
        `checkpoint_dtype="int8"` needs a ring, and takes the place of `dtype`.
        """
        contracts.count("num_slots", num_slots)
        heads, (channels, width) = self._heads, self.conv_weight.shape
        pool = Arg("pool", (num_slots, heads.HV, heads.V, heads.K), jnp.dtype(dtype).name)
        if compressed := wants_int8(checkpoint_dtype):
            contracts.require(ring_length is not None, "`checkpoint_dtype` needs a `ring_length`")
            message = f"`checkpoint_dtype` takes the place of `dtype`, which is {pool.dtype_name}"
            contracts.require(pool.dtype_name == "float32", message)
        recurrent: Any = jnp.zeros(*compressed_type(pool) if compressed else (pool.shape, dtype))
        if ring_length is not None:
            rings = ring_types(pool, heads.H, ring_length, None, heads.kda, compressed)
            recurrent = ReplayCache(recurrent, *(jnp.zeros(*x) for x in rings))
        drafts = None
        if max_draft is not None:
            contracts.count("max_draft", max_draft)
            needs = f"`max_draft` = {max_draft} needs a `ring_length` of at least that"
            contracts.require((ring_length or 0) >= max_draft, f"{needs}, got {ring_length}")
            drafts = jnp.zeros((num_slots, max_draft, channels), self.qkv_proj.dtype)
        conv_state = jnp.zeros((num_slots, channels, width - 1), self.qkv_proj.dtype)
        return LayerState(conv_state, recurrent, drafts, _mark=self._state_mark)

    @_unboxed
    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        *,
        dispatcher: Dispatcher | None = None,
    ) -> jax.Array:
        """The layer on x [B, T, hidden], with no state and with gradients for all of its weights.

        `segment_ids` [B, T] are those of `jaxgdn.gated_delta_rule`: a run of one id is a document,
        and id 0 is padding, which gives zeros. The backend is that of the dispatcher's prefill.
        """
        run, backend = _backends(dispatcher, "prefill")
        contracts.shape(Arg.of("x", x), (None, None, len(self.qkv_proj)), "[B, T, hidden]")
        for path, weight in jax.tree.leaves_with_path(self):
            contracts.dtype(Arg.of(jax.tree_util.keystr(path)[1:], weight), FLOATS)
        if (segment_ids := as_array(segment_ids)) is not None:
            training.check_segments(JAX, segment_ids, x.shape[:2])
            segment_ids = meshes.replicated(segment_ids, 1)

        def unpadded(y: jax.Array) -> jax.Array:
            """Or NaN there, in `x` or in the output's gradient, would reach a projection's."""
            return y if segment_ids is None else where_rows(segment_ids != 0, y)

        def projected(weight: Projection, *shape: int) -> jax.Array:
            return batches.product(x, *jax.tree.leaves(weight)).reshape(*x.shape[:2], *shape)

        x, heads = unpadded(x), self._heads
        parts, shapes = self._mark.parts(heads.HV), [(heads.H, heads.K)] * 2 + [(heads.HV, heads.V)]
        weights = batches.unpack(self.qkv_proj, 1, heads, parts)
        taps = batches.unpack(self.conv_weight, 0, heads, parts)
        qkv = [
            ConvInput(projected(w, *s), y) for w, s, y in zip(weights, shapes, taps, strict=True)
        ]
        a, b = projected(self.a_proj, *self.dt_bias.shape), projected(self.b_proj, heads.HV)
        out, _ = training.documents(
            JAX,
            qkv,
            Gates(a, b, self.A_log, self.dt_bias),
            projected(self.z_proj, heads.HV, heads.V),
            self.norm_weight,
            segment_ids,
            rule=Rule(**self._rule),
            norm=GatedNorm(self.eps, self.activation),
            backend=backend,
            deterministic=run.deterministic,
        )
        return unpadded(batches.product(jax.lax.collapse(out, 2), self.out_proj))

    @_unboxed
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
        norm: Norm | None = None,
        residual: jax.Array | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """Packed sequences, as for `jaxgdn.prefill`. A save holds the conv's window too."""
        (run, backend), state = _backends(dispatcher, "prefill"), self._own(state)
        prompts = Prompts(slots, cu_seqlens, fresh, Saves(save_at, save_slots))
        out, new = self._between_projections(
            self._project(x, norm, backend), _values(state), prompts, run
        )
        return self._project_out(out, residual, backend), jax.tree.map(newest, state, new)

    @_unboxed
    def decode(
        self,
        x: jax.Array,
        state: LayerState,
        slots: jax.Array,
        *,
        norm: Norm | None = None,
        residual: jax.Array | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """One token for each row, in one launch between the projections."""
        (run, backend), state = _backends(dispatcher, "decode"), self._own(state)
        _check_residual(x, residual)
        inputs = self._project(x, norm, backend)
        out, state = self._between_projections(inputs, state, Steps(slots), run)
        return self._project_out(out, residual, backend), state

    @_unboxed
    def step(
        self,
        x: jax.Array,
        state: LayerState,
        decode_slots: jax.Array,
        slots: jax.Array,
        cu_seqlens: jax.Array,
        fresh: jax.Array | None = None,
        *,
        save_at: jax.Array | None = None,
        save_slots: jax.Array | None = None,
        norm: Norm | None = None,
        residual: jax.Array | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """`decode` for the first rows of `x` and `prefill` for the rest, projected together.

        `cu_seqlens` counts rows of `x`. If it starts among the decode rows, as at 0, it counts from
        their end. Either part may be empty or all padding. No slot may be in both.
        """
        count = mixed.count_rows("decode_slots", decode_slots)
        prefills = mixed.count_rows("slots", slots) > 0 or not count
        run, backend = _backends(dispatcher, "prefill" if prefills else "decode")
        state = self._own(state)
        inputs, new = self._project(x, norm, backend), _values(state)
        mixed.check_apart(len(new.conv), decode_slots, slots, save_slots)
        contracts.require(count <= len(x), f"`decode_slots` has {count} rows, and `x` {len(x)}")
        if prefills:
            # Prefill gets every row, since cutting the first ones off would copy the rest.
            offsets = mixed.offsets_after(count, cu_seqlens)
            prompts = Prompts(slots, offsets, fresh, Saves(save_at, save_slots))
            out, new = self._between_projections(inputs, new, prompts, run)
        else:
            out = jnp.zeros_like(inputs[1], inputs[0].dtype)
        if count:
            inputs = tuple(y[:count] for y in inputs)
            first, new = self._between_projections(inputs, new, Steps(decode_slots), run)
            out = jax.lax.dynamic_update_slice_in_dim(out, first[:, 0], 0, axis=0)
        return self._project_out(out, residual, backend), jax.tree.map(newest, state, new)

    @_unboxed
    def verify(
        self,
        x: jax.Array,
        state: LayerState,
        slots: jax.Array,
        cu_seqlens: jax.Array,
        *,
        parents: jax.Array | None = None,
        norm: Norm | None = None,
        residual: jax.Array | None = None,
        dispatcher: Dispatcher | None = None,
    ) -> tuple[jax.Array, LayerState]:
        """Packed drafts, as for `jaxgdn.verify`. No sequence advances until `commit`."""
        state = self._own(state)
        (run, backend), old = _backends(dispatcher, "verify"), _values(state)
        (qkv, z, *gates), drafts = self._project(x, norm, backend), _drafts(old)
        held = self.conv_weight, old.conv, drafts, slots, cu_seqlens
        qkv, drafts = JAX.conv_verify(qkv, *held, parents=parents, backend=backend)
        inputs = qkv, *gates, self.A_log, self.dt_bias, old.recurrent, slots, cu_seqlens
        out, recurrent = run.verify(
            *inputs, max_draft=drafts.shape[1], parents=parents, **self._rule
        )
        gated = GatedNorm(self.eps, self.activation)
        out = composites.normed(JAX, out, z, self.norm_weight, gated, backend)
        out = self._project_out(out, residual, backend)
        new = dataclasses.replace(old, recurrent=recurrent, conv_drafts=drafts)
        return out, jax.tree.map(newest, state, new)

    def commit(
        self,
        state: LayerState,
        slots: jax.Array,
        accepted: jax.Array,
        *,
        dispatcher: Dispatcher | None = None,
    ) -> LayerState:
        """Advances the conv and the recurrence by the accepted drafts, as `jaxgdn.commit` does."""
        state = self._own(state)
        (run, backend), old = _backends(dispatcher, "verify"), _values(state)
        drafts, recurrent = _drafts(old), old.recurrent
        conv_state = JAX.conv_commit(old.conv, drafts, recurrent, slots, accepted, backend=backend)
        # Told nothing of their order, XLA would copy the cursors for the conv to read.
        conv_state, cursors = jax.lax.optimization_barrier((conv_state, recurrent.cursors))
        recurrent = run.commit(dataclasses.replace(recurrent, cursors=cursors), slots, accepted)
        new = dataclasses.replace(old, conv=conv_state, recurrent=recurrent)
        return jax.tree.map(newest, state, new)

    def _own(self, state: LayerState) -> LayerState:
        """`state`, once the channels of both are known to be in the order that this runs in."""
        self._mark.check(len(self.A_log))
        return state._in_order(self._state_mark)

    def _project(
        self, x: jax.Array, norm: Norm | None, backend: BackendName
    ) -> tuple[jax.Array, ...]:
        """qkv, z, a and b."""
        contracts.shape(Arg.of("x", x), (None, len(self.qkv_proj)), "[tokens, hidden]")
        (z_first, *z_rest), (a_first, *a_rest) = map(jax.tree.leaves, (self.z_proj, self.a_proj))
        weights = self.qkv_proj, z_first, a_first, self.b_proj
        qkv, z, a, b = project(x, *weights, norm=norm, backend=backend)
        [z] = project(z, *z_rest, backend=backend) if z_rest else [z]
        [a] = project(a, *a_rest, backend=backend) if a_rest else [a]
        heads = self._heads
        a = a.reshape(len(x), heads.HV, heads.K) if heads.kda else a
        return qkv, z.reshape(len(x), heads.HV, heads.V), a, b

    def _between_projections(
        self, inputs: Sequence[Any], state: LayerState, rows: Any, run: Dispatcher
    ) -> tuple[jax.Array, LayerState]:
        """Decodes `Steps`, or prefills `Prompts`."""
        (qkv, z, a, b), decodes = inputs, isinstance(rows, Steps)
        composite: Any = composites.step if decodes else composites.prefill
        out, conv, recurrent = composite(
            JAX,
            Tokens(qkv, a, b, self.A_log, self.dt_bias),
            ConvAndNorm(z, self.conv_weight, None, self.norm_weight, state.conv),
            state.recurrent,
            rows,
            rule=Rule(**self._rule),
            norm=GatedNorm(self.eps, self.activation),
            backend=run._backend("fused_decode" if decodes else "prefill"),
            deterministic=run.deterministic,
        )
        return out, dataclasses.replace(state, conv=conv, recurrent=recurrent)

    def _project_out(
        self, out: jax.Array, residual: jax.Array | None, backend: BackendName
    ) -> jax.Array:
        out = out.reshape(len(out), len(self.out_proj))
        return project(out, self.out_proj, residual=residual, backend=backend)[0]


#: The options that came after the first release, with their defaults.
_ADDED = {"beta_scale": 1.0, "activation": "silu", "lower_bound": None}
_STATIC = "key_size", "eps", *_ADDED, "order"
Format(Layer, "jaxgdn.Layer", _STATIC, _ADDED, {"order": read_order}).register()


def checked_heads(H: int, HV: int, K: int, V: int) -> Heads:
    names = "num_key_heads", "num_value_heads", "key_size", "value_size"
    H, HV, K, V = map(contracts.count, names, (H, HV, K, V))
    contracts.head_groups(H, HV, f"`num_key_heads` is {H}")
    return Heads(H, HV, K, V)


def _values(state: LayerState) -> LayerState:
    """A state without refs. Those change only at the end, once every operation has agreed."""
    return jax.tree.map(value_of, state)


def _backends(dispatcher: Dispatcher | None, mode: str) -> tuple[Dispatcher, BackendName]:
    """The dispatcher, and the backend that goes with its choice for the other operations."""
    dispatcher = dispatcher or Dispatcher()
    return dispatcher, dispatcher._family(mode)


def _check_residual(x: jax.Array, residual: jax.Array | None) -> None:
    """The out-projection would notice only after a state that is held in refs had advanced."""
    if residual is not None:
        contracts.shape(Arg.of("residual", residual), Arg.of("x", x).shape, "[tokens, hidden]")


def _drafts(state: LayerState) -> jax.Array:
    if state.conv_drafts is None:
        raise ValueError("`state` has no room for drafts: give init_state a `max_draft`")
    return state.conv_drafts
