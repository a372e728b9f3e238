"""Reads a Qwen3.5 folder, and divides its weights among the devices of a mesh."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import safetensors
import transformers
from jax import P
from qwen import AXIS, Options
from tqdm import tqdm

import jaxgdn
from jaxgdn.sharding import Specs, reorder_layer


class Model(NamedTuple):
    #: transformers' config of the text model.
    config: Any
    weights: Any
    mesh: jax.sharding.Mesh

    def options(self, backend: jaxgdn.BackendName, attention: str, temperature: float) -> Options:
        config, rope = self.config, self.config.rope_parameters
        # cuDNN serves heads of 256 from Hopper on.
        capability = getattr(self.mesh.local_devices[0], "compute_capability", "")
        recent = capability.replace(".", "").isdigit() and float(capability) >= 9
        best = "cudnn" if recent and self.weights["norm"].dtype.itemsize == 2 else "xla"
        attention = best if attention == "auto" else attention
        if attention == "cudnn" and best != "cudnn":
            raise ValueError("`attention` 'cudnn' needs 16-bit weights, and a GPU from Hopper on")
        rotary = rope["rope_theta"], int(config.head_dim * rope.get("partial_rotary_factor", 1))
        top_k = getattr(config, "num_experts_per_tok", 0)
        return Options(config.rms_norm_eps, *rotary, top_k, backend, attention, temperature)


class SavedWeights:
    """A folder's tensors, by their names within the text model."""

    def __init__(self, folder: Path, dtype: Any) -> None:
        self.folder, self.dtype = folder, dtype
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if index.exists() and not single.exists():
            try:
                listed = json.loads(index.read_bytes())["weight_map"]
            except (ValueError, KeyError) as error:
                raise ValueError(f"{index} is not an index of weights: {error}") from None
        else:
            listed = dict.fromkeys(self._open(single).keys(), single.name)
        self.files = {
            key.removeprefix("model.").removeprefix("language_model."): (folder / name, key)
            for key, name in listed.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str, *shape: int) -> jax.Array:
        if name not in self.files:
            raise ValueError(f"{self.folder} has no tensor `{name}`")
        path, key = self.files[name]
        with self._open(path) as file:
            found = file.get_slice(key).get_dtype(), tuple(file.get_slice(key).get_shape())
            if found[0] not in ("BF16", "F16", "F32") or found[1] != shape:
                raise ValueError(f"`{key}` in {path} is {found}, and not {shape} unquantised")
            return jnp.asarray(file.get_tensor(key), self.dtype)

    def layer(self, index: int) -> jaxgdn.Layer:
        return jaxgdn.Layer.load(self.folder, index, dtype=self.dtype)

    def _open(self, path: Path) -> Any:
        try:
            return safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a safetensors file: {error}") from None


def load(folder: Path, devices: Any, dtype: Any = jnp.bfloat16) -> Model:
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} has no config.json")
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} has an adapter_config.json: merge the adapter first")
    whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = whole.get_text_config()
    given = config.to_dict() | whole.to_dict() | (getattr(config, "rope_parameters", None) or {})
    for key, served in {
        "model_type": ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "rope_type": ("default",),
        "quantization_config": (None,),
    }.items():
        if given.get(key) not in served:
            found = f"{folder / 'config.json'} has `{key}` = {given.get(key)!r}"
            raise ValueError(f"{found}, and this example serves only {served}")
    config.tie_word_embeddings |= whole.tie_word_embeddings
    return build(config, SavedWeights(folder, dtype), devices)


def build(config: Any, source: Any, devices: Any) -> Model:
    """`source` is a `SavedWeights`, or anything with its methods."""
    mesh, shards, hidden = jax.sharding.Mesh(devices, (AXIS,)), len(devices), config.hidden_size
    # With more devices than key heads, several devices hold the same key head.
    groups, size = max(config.num_key_value_heads, shards), config.head_dim
    for key, value in config.to_dict().items():
        divided = key in ("num_attention_heads", "linear_num_key_heads") or "intermediate" in key
        if (divided and value and value % shards) or (
            key == "num_key_value_heads" and groups % value
        ):
            raise ValueError(f"`{key}` = {value} cannot be divided among {shards} devices")

    def place(x: jax.Array, spec: P = P()) -> jax.Array:  # noqa: B008
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

    def read(name: str, *shape: int) -> jax.Array:
        return source.tensor(f"{name}.weight", *shape)

    def delta_net(index: int) -> jaxgdn.Layer:
        layer = reorder_layer(source.layer(index), shards)
        return jax.tree.map(place, layer, Specs(heads=AXIS).of(layer))

    def attention(name: str) -> Any:
        heads, width = config.num_key_value_heads, config.num_attention_heads * size
        q = read(f"{name}.q_proj", 2 * width, hidden).reshape(groups, -1, hidden)
        kv = [read(f"{name}.{x}_proj", heads * size, hidden) for x in "kv"]
        kv = [x.reshape(heads, size, hidden).repeat(groups // heads, axis=0) for x in kv]
        return {
            "qkv": place(jnp.concatenate([q, *kv], axis=1).transpose(2, 0, 1), P(None, AXIS)),
            "out": place(read(f"{name}.o_proj", hidden, width).T, P(AXIS)),
            **{x: place(read(f"{name}.{x}", size)) for x in ("q_norm", "k_norm")},
        }

    def mlp(name: str, width: int) -> tuple[jax.Array, jax.Array]:
        gate_up = [read(f"{name}.{x}_proj", width, hidden) for x in ("gate", "up")]
        return jnp.stack(gate_up), read(f"{name}.down_proj", hidden, width)

    def experts(name: str, count: int, width: int) -> tuple[jax.Array, jax.Array]:
        if f"{name}.gate_up_proj" not in source:
            gate_up, down = zip(*(mlp(f"{name}.{i}", width) for i in range(count)), strict=True)
            return jnp.stack(gate_up), jnp.stack(down)
        fused = source.tensor(f"{name}.gate_up_proj", count, 2 * width, hidden)
        fused = fused.reshape(count, 2, width, hidden)
        return fused, source.tensor(f"{name}.down_proj", count, hidden, width)

    def place_mlp(gate_up: jax.Array, down: jax.Array) -> Any:
        """As `jaxgdn.project` takes them, [inputs, outputs]."""
        gate, up = (place(x.T, P(None, AXIS)) for x in gate_up)
        return {"gate": gate, "up": up, "down": place(down.T, P(AXIS))}

    def place_experts(gate_up: jax.Array, down: jax.Array) -> Any:
        spec = P(None, None, AXIS)
        return {"gate_up": place(gate_up, spec), "down": place(down, spec)}

    def block(index: int, kind: str) -> Any:
        name = f"layers.{index}"
        weights = {
            "mixer": attention(f"{name}.self_attn") if "full" in kind else delta_net(index),
            "before": place(read(f"{name}.input_layernorm", hidden)),
            "between": place(read(f"{name}.post_attention_layernorm", hidden)),
        }
        name += ".mlp"
        if "moe" not in config.model_type:
            return weights | {"mlp": place_mlp(*mlp(name, config.intermediate_size))}
        count, width = config.num_experts, config.moe_intermediate_size
        return weights | {
            "mlp": place_mlp(*mlp(f"{name}.shared_expert", config.shared_expert_intermediate_size)),
            "shared_gate": place(read(f"{name}.shared_expert_gate", 1, hidden)),
            "router": place(read(f"{name}.gate", count, hidden)),
            "experts": place_experts(*experts(f"{name}.experts", count, width)),
        }

    kinds = tqdm(config.layer_types, "Loading", unit="layer", disable=None)
    weights = {
        "blocks": [block(index, kind) for index, kind in enumerate(kinds)],
        "embedding": place(read("embed_tokens", config.vocab_size, hidden)),
        "norm": place(read("norm", hidden)),
    }
    if "lm_head.weight" in source or not config.tie_word_embeddings:
        weights["head"] = place(read("lm_head", config.vocab_size, hidden))
    return Model(config, weights, mesh)
