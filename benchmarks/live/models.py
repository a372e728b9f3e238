"""Folders of models with random weights, and what transformers makes of them in float32.

The heads forget slowly, so a state that is stale or lost still shows many tokens later.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.sizes import QWEN_4B

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"vocab_size": 4096, "intermediate_size": 1024, "num_hidden_layers": 4}
SMALL |= {"tie_word_embeddings": False}
#: A token takes every expert. With a choice of two, rounding changes it, and the error is 5 times
#: as large even in transformers' own bfloat16.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
EXPERTS |= {"shared_expert_intermediate_size": 256}
KIMI = SMALL | {"hidden_size": 2304, "num_attention_heads": 16, "num_key_value_heads": 16}
#: "terse" has few likely tokens, so that even a random drafter is often right.
MODELS: dict[str, dict[str, Any]] = {
    "4b": QWEN_4B,
    "small": QWEN_4B | SMALL,
    "terse": QWEN_4B | SMALL,
    "moe": QWEN_4B | SMALL | EXPERTS,
    "kda": KIMI,
}
SPECIAL = "endoftext", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"


def write(folder: Path, names: Iterable[str]) -> None:
    """Those that are not there yet."""
    for name in set(names):
        if not (folder / name).exists():
            partial = folder / f"{name}.part"
            partial.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            (_write_kimi if name == "kda" else _write_qwen)(partial, name)
            _write_tokenizer(partial)
            partial.rename(folder / name)
    torch.cuda.empty_cache()


def _write_qwen(folder: Path, name: str) -> None:
    family, sizes = "Qwen3_5Moe" if name == "moe" else "Qwen3_5", MODELS[name]
    width = sizes["hidden_size"]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text = sizes | {"rope_parameters": rope, "eos_token_id": 0, "dtype": "bfloat16"}
    text |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "attn_output_gate": True}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    marks = "vision_start", "vision_end", "image", "video"
    config = getattr(transformers, f"{family}Config")(
        text_config=text,
        vision_config=vision | {"out_hidden_size": width, "deepstack_visual_indexes": []},
        tie_word_embeddings=sizes["tie_word_embeddings"],
        architectures=[f"{family}ForConditionalGeneration"],
        **{f"{mark}_token_id": number for number, mark in enumerate(marks, 2)},
    )
    stored = config.to_diff_dict()
    stored["text_config"]["full_attention_interval"] = 4  # SGLang reads this, and no layer types.
    (folder / "config.json").write_text(json.dumps(stored))

    shapes = _shapes(getattr(transformers, config.architectures[0]), config)
    attention = "model.language_model.layers.3."
    drafter = {k.replace(attention, "layers.0."): x for k, x in shapes.items() if attention in k}
    drafter |= {f"pre_fc_norm_{x}.weight": (width,) for x in ("embedding", "hidden")}
    drafter |= {"norm.weight": (width,), "fc.weight": (width, 2 * width)}
    shapes |= {f"mtp.{key}": shape for key, shape in drafter.items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    weights = {key: _weight(key, shape, centred=True) for key, shape in shapes.items()}
    if name == "terse":  # One of two opposite rows always has a large logit.
        head = weights["lm_head.weight"]
        likely = head[16:18].clone()
        head.mul_(0.05)[16:20] = torch.cat([likely, -likely])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    for processor in (transformers.Qwen2VLImageProcessor, transformers.Qwen3VLVideoProcessor):
        processor(**patches).save_pretrained(folder)


def _write_kimi(folder: Path, name: str) -> None:
    layers = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "short_conv_kernel_size": 4}
    config = transformers.KimiLinearConfig(
        **MODELS[name],
        linear_attn_config=layers | {"num_heads": 32, "head_dim": 128},
        first_k_dense_replace=4,
        architectures=["KimiLinearForCausalLM"],
        **dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), 0),
    )
    with torch.device(DEVICE):
        model = transformers.KimiLinearForCausalLM(config).bfloat16()
    for key, x in model.named_parameters():
        x.data = _weight(key, x.shape, centred=False)
    model.save_pretrained(folder)
    # transformers names a dense MLP like a sparse one, and the released model does not.
    stored = load_file(file := folder / "model.safetensors")
    weights = {key.replace("block_sparse_moe", "mlp"): x.clone() for key, x in stored.items()}
    save_file(weights, file, {"format": "pt"})


def _shapes(kind: Any, config: Any) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {key: tuple(x.shape) for key, x in kind(config).state_dict().items()}


def _weight(key: str, shape: tuple[int, ...], centred: bool) -> torch.Tensor:
    """A `centred` model adds one to its norms' weights, but for that of the gated norm."""
    if key.endswith("A_log"):
        return torch.empty(shape).uniform_(-math.log(2000), -math.log(5))
    fan_in = shape[-1] if ".experts." in key else math.prod(shape[1:])
    scale = 0.1 if len(shape) == 1 else fan_in**-0.5 * (1 + ("lm_head" in key))
    is_gain = "norm" in key and (not centred or "linear_attn" in key)
    return (torch.randn(shape, device=DEVICE) * scale + is_gain).bfloat16().cpu()


def _write_tokenizer(folder: Path) -> None:
    special = [f"<|{name}|>" for name in SPECIAL]
    words = [*special, *map(str, range(len(special), SMALL["vocab_size"]))]
    words_alone = tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, words[-1])
    tokenizer = tokenizers.Tokenizer(words_alone)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=special[0],
        additional_special_tokens=special[1:],
        chat_template="{% for message in messages %}99 {% endfor %}",
    ).save_pretrained(folder)


class Judge:
    """The model in `folder`, on transformers' own torch code."""

    def __init__(self, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder)
        if config.model_type == "kimi_linear":
            model = transformers.KimiLinearForCausalLM.from_pretrained(folder)
        else:
            with torch.device(DEVICE):
                model = transformers.AutoModelForCausalLM.from_config(config.text_config)
            stored = load_file(folder / "model.safetensors")
            names = {key.replace(".language_model", ""): key for key in stored}
            model.float().load_state_dict({key: stored[names[key]] for key in model.state_dict()})
        self._model = model.to(DEVICE, torch.float32).eval()

    @torch.no_grad()
    def logprobs(self, texts: list[list[int]]) -> list[torch.Tensor]:
        """For each text, those of its tokens from the second on."""
        order, found = sorted(range(len(texts)), key=lambda i: len(texts[i])), {}
        while order:
            longest = len(texts[order[-1]])
            batch = [order.pop() for _ in range(min(len(order), max(4096 // longest, 1)))]
            rows = [texts[i] + [0] * (longest - len(texts[i])) for i in batch]
            ids = torch.tensor(rows, device=DEVICE)
            logits = self._model(ids, use_cache=False).logits[:, :-1]
            chosen = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].cpu()
            found |= {i: row[: len(texts[i]) - 1] for i, row in zip(batch, chosen, strict=True)}
        return [found[i] for i in range(len(texts))]
