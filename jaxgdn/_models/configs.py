"""What a model's config says of its linear-attention layers."""

import dataclasses
from typing import Any, NamedTuple

from jaxgdn._core import contracts
from jaxgdn._core.contracts import require
from jaxgdn._models.families import FULL_RANK_GATE, Family, family_named
from pallas_kernels.spec import Heads

GDN_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)
KDA_SIZES = "linear_num_heads", "linear_num_heads", "linear_head_dim", "linear_head_dim"
TAPS = "linear_conv_kernel_dim"
#: The keys of `linear_attn_config` that override one outside it.
NESTED = {"num_heads": KDA_SIZES[0], "head_dim": KDA_SIZES[2], "short_conv_kernel_size": TAPS}
FLAGS = "linear_allow_neg_eigval", "use_full_rank_gate", "safe_gate", "kda_safe_gate"
BOUNDS = "linear_lower_bound", "gate_lower_bound", "kda_lower_bound"
#: Switches that are on in every layer that we serve.
ALWAYS_ON = "linear_use_gate", "linear_silu", "no_kda_lora"
#: These are the layer's keys, and so are all that start with "linear_".
OWN = "output_gate_type", *FLAGS, *BOUNDS, *ALWAYS_ON
#: These say how weights are initialised, or which layers are linear.
HARMLESS = "linear_a_log_", "linear_dt_", "linear_layer_ids", "kda_layers", "full_attn_layers"


class Settings(NamedTuple):
    #: With the config's options in place of its own.
    family: Family
    heads: Heads
    hidden_size: int
    conv_width: int


def read_settings(config: dict[str, Any]) -> Settings:
    """Raises for a key of the layer that the family does not read."""
    family = family_named("model_type", config["model_type"])
    names: tuple[str, ...] = *(KDA_SIZES if family.kda else GDN_SIZES), "hidden_size", TAPS
    nested = config.get("linear_attn_config") or {}
    require(isinstance(nested, dict), "`linear_attn_config` must be a JSON object")
    nested = {NESTED.get(key, key): value for key, value in nested.items()}
    given = config | nested

    own = [key for key in config if key.startswith("linear_") or key in OWN]
    for key in (*own, *nested):
        known = key in (*names, *family.keys, "linear_attn_config") or key.startswith(HARMLESS)
        moot = given[key] is None or (key in ALWAYS_ON and given[key] is True)
        require(known or moot, f"the key `{key}` = {given[key]!r} is unknown in this family")
    activation = config.get("hidden_act", "silu")
    require(activation in family.hidden_acts, f"`hidden_act` must be silu, got {activation!r}")

    if "rms_norm_eps" in given:
        eps = given["rms_norm_eps"] = number("rms_norm_eps", given["rms_norm_eps"])
        require(eps > 0, f"`rms_norm_eps` must be above 0, got {eps}")

    names = tuple(x if x in given else dict(family.other_sizes).get(x, x) for x in names)
    for name in names:
        require(name in given, f"the key `{name}` is missing")
    H, HV, K, V, hidden_size, conv_width = (contracts.count(name, given[name]) for name in names)
    contracts.head_groups(H, HV, f"`{names[0]}` is {H}")
    options = {key: given[key] for key in family.keys if key in given}
    family = _with_options(family, options, is_nested=bool(nested))
    return Settings(family, Heads(H, HV, K, V, family.kda), hidden_size, conv_width)


def _with_options(family: Family, given: dict[str, Any], is_nested: bool) -> Family:
    for key in FLAGS:
        flag = given.get(key)
        require(flag in (None, False, True), f"`{key}` must be true or false, got {flag!r}")
    family = dataclasses.replace(
        family,
        z=FULL_RANK_GATE if given.get("use_full_rank_gate") else family.z,
        eps=given.get("rms_norm_eps", family.eps),
        beta_scale=family.beta_scale if given.get("linear_allow_neg_eigval", True) else 1.0,
        activation=given.get("output_gate_type") or family.activation,
        lower_bound=_lower_bound(family, given, is_nested),
    )
    known = family.activation in ("silu", "swish", "sigmoid")
    require(known, f"`output_gate_type` must be silu or sigmoid, got {family.activation!r}")
    return family


def _lower_bound(family: Family, given: dict[str, Any], is_nested: bool) -> float | None:
    if not given.get("kda_safe_gate", True):
        return None
    bound = family.lower_bound
    for key in filter(given.__contains__, BOUNDS):
        # Ling lifts its bound with the flag above, and has no meaning for null.
        is_lifted = given[key] is None and key != "kda_lower_bound"
        bound = None if is_lifted else number(key, given[key])
        require((bound or 0) <= 0, f"`{key}` bounds a log decay, so it is at most 0; got {bound}")
    # GLM's rule: in the nested form, only `safe_gate: false` lifts the bound.
    if bound is None and is_nested and given.get("safe_gate", "safe_gate" in family.keys):
        return family.lower_bound
    return bound


def number(key: str, value: Any) -> float:
    """A finite number in a JSON file. Python would also take true and false for numbers."""
    require(type(value) in (int, float), f"`{key}` must be a number, got {value!r}")
    return contracts.number(key, value)
