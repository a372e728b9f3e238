"""The model families, each described once for `Layer` and for the patch of transformers."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Family:
    """A family's linear-attention layer, by the names that transformers gives its parts."""

    #: The layer's class, and its attribute in a decoder layer.
    module: str
    attribute: str = "linear_attn"

    #: Projections whose outputs lie side by side.
    qkv: tuple[str, ...] = ("in_proj_qkv",)
    #: One projection, or the two stages of one of low rank.
    z: tuple[str, ...] = ("in_proj_z",)
    a: tuple[str, ...] = ("in_proj_a",)
    b: str = "in_proj_b"
    #: Whether `qkv` holds z too and `b` holds a too, all of them key head by key head.
    interleaved: bool = False
    #: The submodule that holds `a`, `A_log` and `dt_bias`, if any. Saved models may leave it out.
    gates: str = ""
    norm: str = "norm"
    out: str = "out_proj"
    #: Whether each key channel has its own decay.
    kda: bool = False

    #: Pairs of a name that saved models may use, and the one above that it stands for.
    aliases: tuple[tuple[str, str], ...] = ()
    #: The projection in which saved models may stack `qkv`, `z`, `b` and `a`, in that order.
    stacked: str = ""

    # `Layer`'s options, where the config is silent.
    eps: float = 1e-6
    beta_scale: float = 1.0
    activation: str = "silu"
    lower_bound: float | None = None
    #: The config's keys that it reads, besides those of its sizes.
    keys: tuple[str, ...] = ("rms_norm_eps", "output_gate_type")
    #: Pairs of a size's key, and the key that gives the size where that one is absent.
    other_sizes: tuple[tuple[str, str], ...] = ()
    #: The values of `hidden_act` under which its conv applies SiLU.
    hidden_acts: tuple[str, ...] = ("silu", "swish")

    @property
    def options(self) -> dict[str, Any]:
        names = "eps", "beta_scale", "activation", "lower_bound"
        return {name: getattr(self, name) for name in names}

    @property
    def attributes(self) -> tuple[str, ...]:
        """What saved models may call the layer."""
        return self.attribute, *(alias for alias, name in self.aliases if name == self.attribute)

    def usual_name(self, stored: str) -> str:
        """A tensor's name within the layer, with no alias and without `gates`."""
        module, dot, rest = stored.removeprefix(f"{self.gates}.").partition(".")
        return dict(self.aliases).get(module, module) + dot + rest


_KDA = Family(
    "KimiLinearDeltaAttention",
    "self_attn",
    qkv=("q_proj", "k_proj", "v_proj"),
    z=("g_a_proj", "g_b_proj"),
    a=("f_a_proj", "f_b_proj"),
    b="b_proj",
    gates="forget_gate",
    norm="o_norm",
    out="o_proj",
    kda=True,
    eps=1e-5,
    activation="sigmoid",
    keys=("rms_norm_eps", "gate_lower_bound", "use_full_rank_gate"),
    hidden_acts=("silu", "swish", "situ"),  # Kimi-K3's "situ" is for its MLPs alone.
)
FULL_RANK_GATE = ("g_proj",)

#: By `model_type`.
FAMILIES = {
    "qwen3_next": Family(
        "Qwen3NextGatedDeltaNet", qkv=("in_proj_qkvz",), b="in_proj_ba", interleaved=True
    ),
    "qwen3_5": Family("Qwen3_5GatedDeltaNet"),
    "qwen3_5_moe": Family("Qwen3_5MoeGatedDeltaNet"),
    "qwen4_exp": Family("Qwen4ExpTextGatedDeltaNet"),
    "qwen4": Family("Qwen4TextGatedDeltaNet"),
    "qwen4_moe": Family("Qwen4MoeTextGatedDeltaNet"),
    "lara_mini": Family(
        "LaraMiniGatedDeltaNet",
        aliases=(("out_norm", "norm"),),
        stacked="in_proj",
        keys=("rms_norm_eps",),
    ),
    "kimi_linear": _KDA,
    # A kimi_linear config with two more keys. transformers has no class for it.
    "kimi_k3": dataclasses.replace(_KDA, module="", z=FULL_RANK_GATE, lower_bound=-5.0),
    "glm5_next": dataclasses.replace(
        _KDA,
        module="Glm5NextTextLinearAttention",
        lower_bound=-5.0,
        keys=("rms_norm_eps", "linear_lower_bound", "gate_lower_bound", "safe_gate"),
        hidden_acts=("silu", "swish"),
    ),
    "bailing_hybrid": dataclasses.replace(
        _KDA,
        module="BailingHybridDeltaAttention",
        z=FULL_RANK_GATE,
        a=("f_proj",),
        aliases=(("attention", "self_attn"), ("dense", "o_proj")),
        eps=1e-6,
        lower_bound=-5.0,
        keys=("rms_norm_eps", "kda_lower_bound", "kda_safe_gate"),
        other_sizes=(
            ("linear_num_heads", "num_attention_heads"),
            ("linear_head_dim", "head_dim"),
            ("linear_conv_kernel_dim", "short_conv_kernel_size"),
        ),
        hidden_acts=("silu", "swish"),
    ),
    "olmo_hybrid": Family(
        "OlmoHybridGatedDeltaNet",
        qkv=("q_proj", "k_proj", "v_proj"),
        z=("g_proj",),
        a=("a_proj",),
        b="b_proj",
        norm="o_norm",
        out="o_proj",
        eps=1e-5,  # Whatever `rms_norm_eps` is.
        beta_scale=2.0,
        keys=("linear_allow_neg_eigval",),
    ),
}


def family_named(argument: str, name: Any) -> Family:
    """A multimodal model's language model has the suffix "_text"."""
    if family := FAMILIES.get(str(name).removesuffix("_text")):
        return family
    raise ValueError(f"`{argument}` is {name!r}, an unknown family: use one of {list(FAMILIES)}")
