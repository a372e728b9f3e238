"""The parts of a whole model, as one device computes them on [tokens, hidden].

Fields have transformers' names, and projections are [inputs, outputs]. Where the heads and the
inner widths are divided among devices, a mixer or an MLP gives this device's share of a sum.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import lax

from jaxgdn._core.backends import BackendName
from jaxgdn._models.architecture import Architecture
from jaxgdn._models.layer import Layer
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.matmul import head
from jaxgdn._ops.matmul.api import Norm, project
from jaxgdn._ops.moe import few_tokens
from jaxgdn._ops.moe.api import moe_permute, moe_unpermute
from jaxgdn._ops.moe.grouped import grouped_product
from pallas_kernels.spec import Experts, Gating, InputNorm, RawHeads, SharedExpert

T = TypeVar("T")
#: Gets the hidden states, their `norm` and a `residual`. Gives the output and its new state.
Mix = Callable[[jax.Array, Norm | None, jax.Array | None], tuple[jax.Array, Any]]


@dataclass_transform(frozen_default=True)
def pytree(kind: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(kind))


class Run(NamedTuple):
    """What is compiled in besides shapes."""

    architecture: Architecture
    #: The manual mesh axis that divides the heads, if there is one.
    axis: Any
    backend: BackendName
    #: Whether a gradient may be taken, for which the projections and the routing have no kernel.
    trains: bool = False

    @property
    def shards(self) -> int:
        return 1 if self.axis is None else lax.axis_size(self.axis)

    @property
    def plain_backend(self) -> BackendName:
        return "xla" if self.trains else self.backend

    def total(self, x: jax.Array) -> jax.Array:
        return x if self.shards == 1 else lax.psum(x, self.axis)

    def share(self, x: jax.Array) -> jax.Array:
        """Of a residual, which the `total` must count only once."""
        return x if self.shards == 1 else jnp.where(lax.axis_index(self.axis) == 0, x, 0)

    def project(self, x: jax.Array, *weights: jax.Array, **options: Any) -> tuple[jax.Array, ...]:
        return project(x, *weights, **options, backend=self.plain_backend)

    @property
    def input_norm(self) -> InputNorm:
        return InputNorm(self.architecture.eps, self.architecture.norm_offset)

    def norm(self, weight: jax.Array) -> Norm:
        return weight, *self.input_norm

    def normed(self, x: jax.Array, weight: jax.Array, is_divided: bool = False) -> jax.Array:
        wide = x.astype(jnp.float32)
        squares = jnp.mean(wide * wide, axis=-1, keepdims=True)
        squares = self.total(squares) / self.shards if is_divided else squares
        gains = self.architecture.norm_offset + weight.astype(jnp.float32)
        return (wide * lax.rsqrt(squares + self.architecture.eps) * gains).astype(x.dtype)


@pytree
class Attention:
    #: In Qwen, each head's query is followed by the gate of its output.
    q_proj: jax.Array
    k_proj: jax.Array
    v_proj: jax.Array
    o_proj: jax.Array
    q_norm: jax.Array
    k_norm: jax.Array

    def mixer(self, run: Run, positions: jax.Array, attend: Callable[..., Any]) -> Mix:
        """`attend` takes `RawHeads`, and gives [tokens, heads, size] and its new state."""

        def mix(x: jax.Array, norm: Norm | None, residual: jax.Array | None) -> Any:
            q, k, v = run.project(x, self.q_proj, self.k_proj, self.v_proj, norm=norm)
            out, state = attend(heads := self._heads(run, positions, q, k, v))
            if not run.architecture.kind.is_olmo:
                out *= jax.nn.sigmoid(heads.q[..., 1, :].reshape(out.shape))
            return run.project(lax.collapse(out, 1), self.o_proj, residual=residual)[0], state

        return mix

    def _heads(self, run: Run, positions: jax.Array, q: Any, k: Any, v: Any) -> RawHeads:
        """OLMo-Hybrid norms all of a token's heads together."""
        sizes, is_olmo = run.architecture, run.architecture.kind.is_olmo
        has_all_keys = run.shards > sizes.key_heads
        if is_olmo:
            q, k = run.normed(q, self.q_norm, True), run.normed(k, self.k_norm, not has_all_keys)
        k, v = (x.reshape(len(x), -1, sizes.head_size) for x in (k, v))
        if has_all_keys:
            own = lax.axis_index(run.axis) * sizes.key_heads // run.shards
            k, v = (lax.dynamic_slice_in_dim(x, own, 1, axis=1) for x in (k, v))
        q = q.reshape(*k.shape[:2], -1, 1 if is_olmo else 2, sizes.head_size)
        norms = (None, None) if is_olmo else (self.q_norm, self.k_norm)
        return RawHeads._make([q, k, v, *norms, *sizes.rotary.turns(positions)])


@pytree
class Mlp:
    gate_proj: jax.Array
    up_proj: jax.Array
    down_proj: jax.Array

    @property
    def matrices(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.gate_proj, self.up_proj, self.down_proj

    def __call__(self, run: Run, x: jax.Array, norm: Any, residual: Any, live: Any) -> jax.Array:
        [inner] = run.project(x, self.gate_proj, self.up_proj, norm=norm, swiglu=True)
        return run.project(inner, self.down_proj, residual=residual)[0]


@pytree
class Moe:
    #: The router.
    gate: jax.Array
    #: Its weights have the experts as a first axis.
    experts: Mlp
    shared_expert: Mlp
    shared_expert_gate: jax.Array

    def __call__(self, run: Run, x: jax.Array, norm: Any, residual: Any, live: Any) -> jax.Array:
        """Among many, only the `live` tokens go to experts."""
        routing: Any = run.architecture.routing
        gating = Gating(routing.top_k, "softmax", routing.renormalize, scale=1.0)
        routed = Experts(*self.experts.matrices)
        shared = SharedExpert(*self.shared_expert.matrices, self.shared_expert_gate[:, 0])
        if not few_tokens.serves(x, routed, shared, gating, run.plain_backend):
            return residual + self._by_sorting(run, run.normed(x, norm[0]), live)
        inputs = x, norm[0], *run.project(x, self.gate, norm=norm), routed, shared
        options: Any = {"norm": run.input_norm, "gating": gating, "backend": run.backend}
        return (residual + few_tokens.mix_experts(*inputs, **options)).astype(x.dtype)

    def _by_sorting(self, run: Run, x: jax.Array, live: jax.Array) -> jax.Array:
        routing: Any = run.architecture.routing
        backend, own = run.plain_backend, self.experts
        logits, share = run.project(x, self.gate, self.shared_expert_gate)
        weights, ids = JAX.topk_gating(
            logits, routing.top_k, renormalize=routing.renormalize, backend=backend
        )
        ids = jnp.where(live[:, None], ids, -1)
        rows, src2dst, offsets = moe_permute(x, ids, routing.experts, backend=backend)
        inner = grouped_product(rows, offsets, own.gate_proj, own.up_proj, run.backend)
        rows = grouped_product(inner, offsets, own.down_proj, None, run.backend)
        routed = moe_unpermute(rows, src2dst, ids, weights, backend=backend)
        shared = self.shared_expert(run, x, None, None, live) * jax.nn.sigmoid(share)
        return routed + shared


@pytree
class Block:
    """It has either `linear_attn` or `self_attn`, and two of the three norms."""

    linear_attn: Layer | None
    self_attn: Attention | None
    mlp: Mlp | Moe
    input_layernorm: jax.Array | None
    post_attention_layernorm: jax.Array
    post_feedforward_layernorm: jax.Array | None

    def __call__(self, run: Run, x: jax.Array, mix: Mix, live: jax.Array) -> tuple[jax.Array, Any]:
        between = self.post_attention_layernorm
        if self.input_layernorm is not None:  # The projections do the norms and the residuals.
            y, state = mix(x, run.norm(self.input_layernorm), run.share(x))
            x = run.total(y)
            return run.total(self.mlp(run, x, run.norm(between), run.share(x), live)), state
        after: Any = self.post_feedforward_layernorm
        y, state = mix(x, None, None)
        x += run.normed(run.total(y), between)
        return x + run.normed(run.total(self.mlp(run, x, None, None, live)), after), state


@pytree
class Drafter:
    """The head for multi-token prediction (MTP), which shares the model's embedding and output."""

    fc: jax.Array
    pre_fc_norm_embedding: jax.Array
    pre_fc_norm_hidden: jax.Array
    #: One block of full attention.
    layers: tuple[Block, ...]
    norm: jax.Array

    def joined(self, run: Run, hidden: jax.Array, following: jax.Array) -> jax.Array:
        """Its block's input, from the last hidden states and the next tokens' embeddings."""
        pairs = (following, self.pre_fc_norm_embedding), (hidden, self.pre_fc_norm_hidden)
        return run.project(jnp.concatenate([run.normed(*x) for x in pairs], axis=1), self.fc)[0]


@pytree
class Weights:
    """The embedding and the output head are [vocabulary, hidden]. Tied, there is no `lm_head`."""

    embed_tokens: jax.Array
    layers: tuple[Block, ...]
    norm: jax.Array
    lm_head: jax.Array | None
    mtp: Drafter | None

    @property
    def _head(self) -> jax.Array:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def _logits(self, hidden: jax.Array) -> jax.Array:
        return head.logits(hidden, self._head)

    def _likeliest(self, run: Run, hidden: jax.Array) -> jax.Array:
        return head.likeliest(hidden, self._head, run.backend)
