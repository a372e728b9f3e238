"""What a config says of a whole model, around its linear layers."""

from typing import Any, NamedTuple

from jaxgdn._core.contracts import count, require
from jaxgdn._models.configs import Settings, number, read_settings
from jaxgdn._models.rotary import Rotary

LINEAR, FULL = "linear_attention", "full_attention"
#: transformers' values where a config is silent. A size has none, but for `head_dim`.
_QWEN = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
_OLMO = {"partial_rotary_factor": 1.0, "max_position_embeddings": 65536}
_COMMON = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "full_attention_interval": 4}
#: Switches that are off in every model that we run.
OFF = "attention_bias", "attention_dropout", "use_sliding_window", "mtp_use_dedicated_embeddings"


class Kind(NamedTuple):
    """A family of whole models."""

    #: In the folder of its language model alone.
    model_type: str
    class_name: str
    has_experts: bool = False
    #: OLMo's attention has no gate, and norms q and k across their heads. Its block norms the
    #: outputs where others norm the inputs, and no norm adds one to its weight.
    is_olmo: bool = False


KINDS = {
    "qwen3_next": Kind("qwen3_next", "Qwen3NextForCausalLM", has_experts=True),
    "qwen3_5": Kind("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": Kind("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", has_experts=True),
    "olmo_hybrid": Kind("olmo_hybrid", "OlmoHybridForCausalLM", is_olmo=True),
}


class Routing(NamedTuple):
    experts: int
    top_k: int
    #: The inner widths of an expert, and of the shared one.
    width: int
    shared_width: int
    renormalize: bool


class Architecture(NamedTuple):
    kind: Kind
    linear: Settings
    words: int
    #: For each layer: whether it is linear, and the inner width of its MLP, or None for experts.
    layers: tuple[tuple[bool, int | None], ...]
    heads: int
    key_heads: int
    head_size: int
    rotary: Rotary
    eps: float
    routing: Routing | None

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Architecture":
        kind = kind_named("model_type", config.get("model_type"))
        linear = read_settings(config)
        config = _COMMON | (_OLMO if kind.is_olmo else _QWEN) | config
        for key in OFF:
            require(not config.get(key), f"`{key}` = {config.get(key)!r} is not supported")
        require(config.get("attn_output_gate", True), "`attn_output_gate` must be true")

        heads, key_heads = (_size(config, f"num_{x}_heads") for x in ("attention", "key_value"))
        require(heads % key_heads == 0, "`num_key_value_heads` must divide `num_attention_heads`")
        head_size = _size({"head_dim": linear.hidden_size // heads} | config, "head_dim")
        rotary = Rotary.of(config, head_size, _size(config, "max_position_embeddings"))
        layers = _layers(config, kind)
        routing = _routing(config, kind) if any(x is None for _, x in layers) else None
        eps, words = number("rms_norm_eps", config["rms_norm_eps"]), _size(config, "vocab_size")
        return cls(kind, linear, words, layers, heads, key_heads, head_size, rotary, eps, routing)

    @property
    def hidden(self) -> int:
        return self.linear.hidden_size

    @property
    def norm_offset(self) -> float:
        return 0.0 if self.kind.is_olmo else 1.0

    def check_shards(self, shards: int) -> None:
        """With more devices than attention has key heads, several devices compute the same one."""
        sizes = {"num_attention_heads": self.heads, "linear_num_key_heads": self.linear.heads.H}
        sizes["intermediate_size"] = max(width or 0 for _, width in self.layers)
        if self.routing:
            sizes["moe_intermediate_size"] = self.routing.width
            sizes["shared_expert_intermediate_size"] = self.routing.shared_width
        if shards % self.key_heads:
            sizes["num_key_value_heads"] = self.key_heads
        for key, size in sizes.items():
            require(
                size % shards == 0, f"`{key}` = {size} cannot be divided among {shards} devices"
            )


def kind_named(argument: str, name: Any) -> Kind:
    if kind := KINDS.get(str(name).removesuffix("_text")):
        return kind
    raise ValueError(
        f"`{argument}` is {name!r}, and a whole model must be one of {list(KINDS)}. Other hybrids "
        "can use jaxgdn.torch.patch_transformers, or the plug-ins for SGLang and vLLM"
    )


def _size(config: dict[str, Any], key: str) -> int:
    require(key in config, f"the key `{key}` is missing")
    return count(key, config[key])


def _layers(config: dict[str, Any], kind: Kind) -> tuple[tuple[bool, int | None], ...]:
    depth, types = _size(config, "num_hidden_layers"), config.get("layer_types")
    if types is None:
        interval = _size(config, "full_attention_interval")
        types = [LINEAR if (i + 1) % interval else FULL for i in range(depth)]
        types[-1] = FULL if kind.is_olmo and FULL not in types else types[-1]
    is_sound = isinstance(types, list) and all(x in (LINEAR, FULL) for x in types)
    needs = f"`layer_types` must list {LINEAR!r} or {FULL!r} for each of the {depth} layers"
    require(is_sound and len(types) == depth, needs)

    sparse: Any = range(depth * kind.has_experts)
    if kind.model_type == "qwen3_next":
        step = count("decoder_sparse_step", config.get("decoder_sparse_step", 1))
        dense = sparse if config.get("num_experts") == 0 else config.get("mlp_only_layers") or ()
        sparse = {*range(step - 1, depth, step)} - {*dense}
    widths = [None if i in sparse else _size(config, "intermediate_size") for i in range(depth)]
    return tuple((x == LINEAR, y) for x, y in zip(types, widths, strict=True))


def _routing(config: dict[str, Any], kind: Kind) -> Routing:
    widths = "moe_intermediate_size", "shared_expert_intermediate_size"
    sizes = [_size(config, key) for key in ("num_experts", "num_experts_per_tok", *widths)]
    require(sizes[1] <= sizes[0], "`num_experts_per_tok` exceeds `num_experts`")
    renormalize = kind.model_type != "qwen3_next" or bool(config.get("norm_topk_prob", True))
    return Routing(sizes[0], sizes[1], sizes[2], sizes[3], renormalize)
