"""A whole hybrid language model, with no framework."""

import dataclasses
import functools
import itertools
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._core.contracts import Arg, require
from jaxgdn._core.operands import as_array
from jaxgdn._models import documents, loading, saving
from jaxgdn._models.architecture import Architecture, Kind, kind_named
from jaxgdn._models.blocks import Run, Weights, pytree
from jaxgdn._models.folder import Folder
from jaxgdn._models.layer import Layer
from jaxgdn._models.outline import BY_WORD, assemble, by_path, specs_of
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.layer.training import check_segments
from pallas_kernels.spec import FLOATS, INDICES

#: The sizes of a random model, where its caller is silent. The kernels serve them.
SMALL = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SMALL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
SMALL |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SMALL_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SMALL_EXPERTS |= {"shared_expert_intermediate_size": 128}
#: The other keys that `Model.random` takes, with all that start with "linear_".
OPTIONS = (
    *("layer_types", "full_attention_interval", "max_position_embeddings", "rms_norm_eps"),
    *("rope_parameters", "partial_rotary_factor", "mtp_num_hidden_layers", *loading.OUTER),
    *("mlp_only_layers", "decoder_sparse_step", "norm_topk_prob", "output_gate_type"),
)


def _static() -> Any:
    return dataclasses.field(repr=False, metadata={"static": True})


@pytree
class Model(Weights):
    """Qwen3-Next, Qwen3.5 or OLMo-Hybrid, as a pytree whose paths are transformers' names.

    Calling it gives logits, with gradients for all of its weights. `jaxgdn.generate` samples.

    Attributes:
      mesh: Its last axis divides the heads and the inner widths. None on one device.
    """

    mesh: Mesh | None = _static()
    _architecture: Architecture = _static()
    #: As JSON, which jit can hash.
    _config: str = _static()
    _generation_config: str = _static()

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
    ) -> "Model":
        """Reads the language model, and its MTP head if it has one.

        `dtype` is by default the stored one. FP8 weights are widened.
        """
        dtype = None if dtype is None else _float(dtype)
        folder = Folder(loading.find(name_or_folder))
        (config, architecture), sampling = loading.read_config(folder), folder.generation_config()
        weights = loading.read_weights(folder, architecture, dtype, mesh)
        return cls._of(weights, mesh, architecture, config, sampling)

    @classmethod
    def random(
        cls,
        key: jax.Array,
        family: str = "qwen3_5",
        *,
        dtype: DTypeLike = jnp.bfloat16,
        mesh: Mesh | None = None,
        **config: Any,
    ) -> "Model":
        """A newly initialised model. `config` has transformers' keys, and by default is small.

        `mtp_num_hidden_layers=1` gives it an MTP head.
        """
        config, dtype = _completed(kind_named("family", family), config), _float(dtype)
        architecture, numbers = Architecture.of(config), itertools.count()

        def tensor(path: str, shape: tuple[int, ...]) -> jax.Array:
            if len(shape) == 1:
                return jnp.full(shape, 1 - architecture.norm_offset, dtype)
            inputs = shape[-1 if path in BY_WORD else -2]
            return _normal(jax.random.fold_in(key, next(numbers)), shape, inputs**-0.5, dtype)

        def layer(_: int) -> Layer:
            return _layer(jax.random.fold_in(key, next(numbers)), architecture, dtype)

        weights = assemble(
            architecture,
            tensor,
            layer,
            is_tied=bool(config.get("tie_word_embeddings")),
            has_drafter=bool(config.get("mtp_num_hidden_layers")),
            mesh=mesh,
        )
        ends = {"eos_token_id": config["eos_token_id"]}
        return cls._of(weights, mesh, architecture, config, ends)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the language model's part of config.json."""
        return json.loads(self._config)

    @property
    def generation_config(self) -> dict[str, Any]:
        """A copy of the settings from which `generate` takes its defaults."""
        return json.loads(self._generation_config)

    def __call__(
        self,
        tokens: jax.Array,
        segment_ids: jax.Array | None = None,
        *,
        mtp: bool = False,
        backend: BackendName = "auto",
    ) -> Any:
        """The float32 logits [B, T, vocabulary] of the token after each of `tokens` [B, T].

        `segment_ids` are those of `jaxgdn.gated_delta_rule`. With `mtp` it returns a pair, whose
        second has the MTP head's logits of the token after the next. The other axes of the model's
        `mesh` divide the rows.
        """
        tokens, segment_ids = as_array(tokens), as_array(segment_ids)
        self._check(tokens, segment_ids)
        require(not mtp or self.mtp, "`mtp` needs a model that has an MTP head")
        mesh, inputs = self.mesh, (tokens, segment_ids)
        run = Run(self._architecture, mesh.axis_names[-1] if mesh else None, backend, trains=True)
        if mesh:
            groups = mesh.size // mesh.axis_sizes[-1]
            message = f"`tokens` has {len(tokens)} rows, which the mesh divides in {groups}"
            require(len(tokens) % groups == 0, message)
            inputs = jax.device_put(inputs, jax.NamedSharding(mesh, P(mesh.axis_names[:-1])))
        return _logits(run, mesh, mtp, self._weights, *inputs)

    def astype(self, dtype: DTypeLike) -> "Model":
        """Casts all but the linear layers' `A_log` and `dt_bias`."""

        def cast(_: str, x: Any) -> Any:
            new = jax.tree.map(lambda y: y.astype(_float(dtype)), x)
            if isinstance(x, Layer):
                return dataclasses.replace(new, A_log=x.A_log, dt_bias=x.dt_bias)
            return new

        return by_path(cast, self)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights and the two configs. The tokenizer saves its own files."""
        saving.save(folder, self._weights, self._architecture, self.config, self.generation_config)

    @classmethod
    def _of(cls, weights: Weights, mesh: Any, architecture: Architecture, *configs: Any) -> "Model":
        config, sampling = (json.dumps(x, sort_keys=True) for x in configs)
        fields = {"_config": config, "_generation_config": sampling, **vars(weights)}
        return cls(**fields, mesh=mesh, _architecture=architecture)

    @property
    def _weights(self) -> Weights:
        """Without the configs' text, in which models that share their programs may differ."""
        return Weights(self.embed_tokens, self.layers, self.norm, self.lm_head, self.mtp)

    def _check(self, tokens: Any, segment_ids: Any) -> None:
        contracts.shape(given := Arg.of("tokens", tokens), (None, None), "[B, T]")
        contracts.dtype(given, INDICES)
        require(given.size, f"`tokens` must not be empty, got shape {given.shape}")
        if segment_ids is not None:
            check_segments(JAX, segment_ids, tokens.shape)
        if isinstance(tokens, np.ndarray) and not isinstance(segment_ids, jax.Array):
            used = tokens if segment_ids is None else tokens[segment_ids != 0]
            words = self._architecture.words
            message = f"`tokens` has one outside the model's {words}"
            require(((used >= 0) & (used < words)).all(), message)


@jax.jit(static_argnums=(0, 1, 2))
def _logits(run: Run, mesh: Mesh | None, mtp: bool, weights: Weights, *inputs: Any) -> Any:
    own = functools.partial(documents.logits, run, mtp=mtp)
    if mesh:
        rows = P(mesh.axis_names[:-1])
        specs = specs_of(run.architecture, weights, mesh), rows, rows
        own = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return own(weights, *inputs)


def _completed(kind: Kind, given: dict[str, Any]) -> dict[str, Any]:
    """With every size, since transformers' own defaults are those of a large model."""
    sizes = SMALL | (SMALL_EXPERTS if kind.has_experts else {})
    for key in given:
        known = key in (*sizes, *OPTIONS) or key.startswith("linear_")
        require(known, f"`{key}` is no key of a {kind.model_type} config", TypeError)
    require(given.get("mtp_num_hidden_layers", 0) in (0, 1), "`mtp_num_hidden_layers` is 0 or 1")
    tokens = dict.fromkeys(("eos_token_id", "pad_token_id"))
    return {"model_type": kind.model_type, **tokens, **sizes, **given}


def _float(dtype: DTypeLike) -> Any:
    require(jnp.dtype(dtype).name in FLOATS, f"`dtype` must be one of {FLOATS}, got {dtype}")
    return jnp.dtype(dtype)


@jax.jit(static_argnums=(1, 2, 3))
def _normal(key: jax.Array, shape: tuple[int, ...], scale: float, dtype: Any) -> jax.Array:
    return (jax.random.normal(key, shape) * scale).astype(dtype)


@jax.jit(static_argnums=(1, 2))
def _layer(key: jax.Array, architecture: Architecture, dtype: Any) -> Layer:
    family, heads, hidden, taps = architecture.linear
    H, HV, K, V = heads.H, heads.HV, heads.K, heads.V
    sizes = {"num_key_heads": H, "num_value_heads": HV, "key_size": K, "value_size": V}
    layer = Layer.random(key, hidden, **sizes, conv_width=taps, dtype=dtype)  # type: ignore[arg-type]
    return dataclasses.replace(layer, **family.options)
