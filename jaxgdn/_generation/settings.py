"""How tokens are sampled: what the caller asks for, and otherwise the model's own files."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxgdn._core.contracts import number, require

#: What transformers takes where a generation config samples and is otherwise silent.
TOP_K = 50
#: These keys say nothing of which token comes next.
HARMLESS = (
    *("bos_token_id", "pad_token_id", "max_length", "max_new_tokens", "transformers_version"),
    *("use_cache", "cache_", "output_", "return_dict_in_generate", "trust_remote_code", "_"),
    *("assistant_", "num_assistant_", "target_lookbehind"),
)
#: These are off at one, and any others at zero, false or null.
FACTORS = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"),
    "encoder_repetition_penalty",
)


class Sampling(NamedTuple):
    """A temperature of 0 takes the likeliest token, and a `top_k` of 0 sets no limit."""

    temperature: Any
    top_k: Any
    top_p: Any
    presence_penalty: Any
    repetition_penalty: Any

    @classmethod
    def of(cls, config: dict[str, Any], given: "Sampling") -> "Sampling":
        """`given` has None for each setting that is left to the generation `config`."""
        config = {key: x for key, x in config.items() if x is not None}
        for key, value in config.items():
            known = key in (*cls._fields, "do_sample", "eos_token_id") or key.startswith(HARMLESS)
            message = f"generation_config.json has `{key}` = {value!r}, which is not supported"
            require(known or (value == 1 if key in FACTORS else not value), message)
        asked = {key: x for key, x in given._asdict().items() if x is not None}
        own = cls(1.0, TOP_K if config.get("do_sample") else 0, 1.0, 0.0, 1.0)
        own = own._replace(**{key: config[key] for key in cls._fields if key in config})
        if not (config.get("do_sample") or {"top_k", "top_p"} & {*asked}):
            own = own._replace(temperature=0.0)
        return own._replace(**asked)._checked(asked)

    def _checked(self, asked: dict[str, Any]) -> "Sampling":
        rules = {
            "temperature": ("at least 0", lambda x: x >= 0),
            "top_k": ("a whole number from 0", lambda x: x >= 0 and x == int(x)),
            "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
            "presence_penalty": ("a number", lambda x: True),
            "repetition_penalty": ("above 0", lambda x: x > 0),
        }
        for key, (needs, holds) in rules.items():
            name = key if key in asked else f"generation_config.json: {key}"
            value = getattr(self, key)
            require(holds(number(name, value)), f"`{name}` must be {needs}, got {value}")
        return Sampling(*map(float, self))._replace(top_k=int(self.top_k))


def listed(value: Any) -> list[Any]:
    """None, one value or several."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [] if value is None else [value]
    return value.tolist() if hasattr(value, "tolist") else [*value]
