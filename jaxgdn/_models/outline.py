"""The shapes of a whole model's weights, and how a mesh divides them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh

from jaxgdn._core.contracts import require
from jaxgdn._models.architecture import Architecture
from jaxgdn._models.blocks import Attention, Block, Drafter, Mlp, Moe, Weights
from jaxgdn._models.layer import Layer
from jaxgdn.sharding import Specs, reorder_layer

#: These are [vocabulary, hidden] here too. Other matrices are the transposes of transformers'.
BY_WORD = "embed_tokens", "lm_head"


def assemble(
    architecture: Architecture,
    tensor: Callable[[str, tuple[int, ...]], Any],
    layer: Callable[[int], Layer],
    *,
    is_tied: bool,
    has_drafter: bool,
    mesh: Mesh | None,
    on_block: Callable[[], Any] = lambda: None,
) -> Weights:
    """Asks for each `tensor` by its path and shape, and places it before it asks for the next."""
    hidden, routing, is_olmo = architecture.hidden, architecture.routing, architecture.kind.is_olmo
    require(mesh is None or isinstance(mesh, Mesh), "`mesh` must be a jax.sharding.Mesh", TypeError)
    architecture.check_shards(shards := mesh.axis_sizes[-1] if mesh else 1)

    def read(path: str, *shape: int) -> jax.Array:
        x = tensor(path, shape)
        return _place(x, mesh, _spec(architecture, mesh, path, x))

    def linear(index: int) -> Layer:
        own = reorder_layer(layer(index), shards) if shards > 1 else layer(index)
        return jax.tree.map(
            lambda x, y: _place(x, mesh, y), own, _spec(architecture, mesh, "", own)
        )

    def attention(path: str) -> Attention:
        size = architecture.head_size
        q, kv = architecture.heads * size, architecture.key_heads * size
        return Attention(
            read(f"{path}.q_proj", hidden, q if is_olmo else 2 * q),
            read(f"{path}.k_proj", hidden, kv),
            read(f"{path}.v_proj", hidden, kv),
            read(f"{path}.o_proj", q, hidden),
            read(f"{path}.q_norm", q if is_olmo else size),
            read(f"{path}.k_norm", kv if is_olmo else size),
        )

    def mlp(path: str, width: int, *experts: int) -> Mlp:
        gate, up = (read(f"{path}.{x}_proj", *experts, hidden, width) for x in ("gate", "up"))
        return Mlp(gate, up, read(f"{path}.down_proj", *experts, width, hidden))

    def moe(path: str) -> Moe:
        assert routing
        return Moe(
            read(f"{path}.gate", hidden, routing.experts),
            mlp(f"{path}.experts", routing.width, routing.experts),
            mlp(f"{path}.shared_expert", routing.shared_width),
            read(f"{path}.shared_expert_gate", hidden, 1),
        )

    def block(root: str, index: int, is_linear: bool, width: int | None) -> Block:
        path, norms_outputs = f"{root}.{index}", is_olmo and not is_linear
        on_block()
        return Block(
            linear(index) if is_linear else None,
            None if is_linear else attention(f"{path}.self_attn"),
            mlp(f"{path}.mlp", width) if width else moe(f"{path}.mlp"),
            None if norms_outputs else read(f"{path}.input_layernorm", hidden),
            read(f"{path}.post_attention_layernorm", hidden),
            read(f"{path}.post_feedforward_layernorm", hidden) if norms_outputs else None,
        )

    def drafter() -> Drafter:
        require(not is_olmo, "OLMo-Hybrid has no MTP head")
        norms = [read(f"mtp.pre_fc_norm_{x}", hidden) for x in ("embedding", "hidden")]
        own = block("mtp.layers", 0, False, None if routing else architecture.layers[0][1])
        fc, last = read("mtp.fc", 2 * hidden, hidden), read("mtp.norm", hidden)
        return Drafter(fc, norms[0], norms[1], (own,), last)

    return Weights(
        read("embed_tokens", architecture.words, hidden),
        tuple(block("layers", i, *x) for i, x in enumerate(architecture.layers)),
        read("norm", hidden),
        None if is_tied else read("lm_head", architecture.words, hidden),
        drafter() if has_drafter else None,
    )


def by_path(visit: Callable[[str, Any], Any], weights: Weights) -> Any:
    """Maps each array or `Layer`, given its path as transformers would spell it."""

    def named(keys: Any, x: Any) -> Any:
        return visit(jax.tree_util.keystr(keys, simple=True, separator="."), x)

    return jax.tree.map_with_path(named, weights, is_leaf=lambda x: isinstance(x, Layer))


def specs_of(architecture: Architecture, weights: Weights, mesh: Mesh) -> Any:
    return by_path(lambda path, x: _spec(architecture, mesh, path, x), weights)


def _spec(architecture: Architecture, mesh: Mesh | None, path: str, x: Any) -> Any:
    """The mesh's last axis divides the heads, and the inner width of each MLP."""
    axis, name = mesh.axis_names[-1] if mesh else None, path.rpartition(".")[2]
    if isinstance(x, Layer):
        return Specs(heads=axis).of(x)
    if name[:2] in ("k_", "v_") and mesh and mesh.axis_sizes[-1] > architecture.key_heads:
        return P()
    if name in ("o_proj", "down_proj"):
        return P(*[None] * (x.ndim - 2), axis, None)
    by_head = name.endswith("_proj") or (name in ("q_norm", "k_norm") and architecture.kind.is_olmo)
    return P(*[None] * (x.ndim - 1), axis) if by_head else P()


def _place(x: Any, mesh: Mesh | None, spec: P) -> jax.Array:
    if mesh is None:
        return jax.device_put(x) if isinstance(x, np.ndarray) else x
    sharding = jax.NamedSharding(mesh, spec)
    if not mesh.is_multi_process:
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])
