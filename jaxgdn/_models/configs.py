"""What a model's config says of its linear-attention layers."""

import dataclasses
from typing import Any, NamedTuple

from jaxgdn._core import contracts
from jaxgdn._core.contracts import require
from jaxgdn._models.families import FULL_RANK_GATE, Family, family_named
from pallas_kernels.spec import Heads, Rule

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
#: The layer's keys that do not start with "linear_".
UNPREFIXED = "output_gate_type", "gate_lower_bound", "use_full_rank_gate", "safe_gate"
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
    names = *(KDA_SIZES if family.kda else GDN_SIZES), "hidden_size", TAPS
    nested = config.get("linear_attn_config") or {}
    require(isinstance(nested, dict), "`linear_attn_config` must be a JSON object")
    nested = {NESTED.get(key, key): value for key, value in nested.items()}
    given = config | nested

    own = [key for key in config if key.startswith("linear_") or key in UNPREFIXED]
    for key in (*own, *nested):
        known = key in (*names, *family.keys, "linear_attn_config") or key.startswith(HARMLESS)
        moot = given[key] is None or (key, given[key]) == ("linear_use_gate", True)
        require(known or moot, f"the key `{key}` = {given[key]!r} is unknown in this family")
    activation = config.get("hidden_act", "silu")
    require(activation in family.hidden_acts, f"`hidden_act` must be silu, got {activation!r}")

    for name in names:
        require(name in given, f"the key `{name}` is missing")
    H, HV, K, V, hidden_size, conv_width = (contracts.count(name, given[name]) for name in names)
    contracts.head_groups(H, HV, f"`{names[0]}` is {H}")
    options = {key: given[key] for key in family.keys if key in given}
    family = _with_options(family, options, is_nested=bool(nested))
    return Settings(family, Heads(H, HV, K, V, family.kda), hidden_size, conv_width)


def _with_options(family: Family, given: dict[str, Any], is_nested: bool) -> Family:
    for key in ("linear_allow_neg_eigval", "use_full_rank_gate", "safe_gate"):
        flag = given.get(key)
        require(flag in (None, False, True), f"`{key}` must be true or false, got {flag!r}")
    bound = family.lower_bound
    for key in filter(given.__contains__, ("linear_lower_bound", "gate_lower_bound")):
        bound = None if given[key] is None else contracts.number(key, given[key])
    # GLM's rule: in the nested form, only `safe_gate: false` lifts the bound.
    if bound is None and is_nested and given.get("safe_gate", "safe_gate" in family.keys):
        bound = family.lower_bound
    family = dataclasses.replace(
        family,
        z=FULL_RANK_GATE if given.get("use_full_rank_gate") else family.z,
        eps=contracts.number("rms_norm_eps", given.get("rms_norm_eps", family.eps)),
        beta_scale=family.beta_scale if given.get("linear_allow_neg_eigval", True) else 1.0,
        activation=given.get("output_gate_type") or family.activation,
        lower_bound=bound,
    )
    known = family.activation in ("silu", "swish", "sigmoid")
    require(known, f"`output_gate_type` must be silu or sigmoid, got {family.activation!r}")
    contracts.rule(Rule(lower_bound=bound))
    return family
