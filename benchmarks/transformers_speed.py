"""Tokens a second through an eager transformers model with the layer sizes of Qwen3.5-4B.

It has 8 of that model's 32 layers, random weights and a small vocabulary. The linear-attention
layers run on transformers' own torch code, on FLA if that is importable, and on jaxgdn.
"""

import contextlib
import importlib.util
import inspect
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

import jaxgdn.torch as gdn

PROMPT, NEW_TOKENS = 2048, 32
FUNCTIONS = {
    "torch_chunk_gated_delta_rule": "chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule": "fused_recurrent_gated_delta_rule",
}


def build() -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=8192,
        hidden_size=2560,
        intermediate_size=9216,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
    )
    with torch.device("cuda"):
        return transformers.Qwen3_5ForCausalLM(config).bfloat16().eval()


@contextlib.contextmanager
def running_on(library: str, model: Any) -> Iterator[None]:
    """transformers would pick FLA by itself wherever it is installed, so both are set here."""

    def from_fla(name: str) -> Callable[..., Any]:
        function = getattr(importlib.import_module("fla.ops.gated_delta_rule"), name)
        known = inspect.signature(function).parameters
        return lambda *args, **kwargs: function(
            *args, **{k: kwargs[k] for k in kwargs if k in known}
        )

    with contextlib.ExitStack() as stack:
        if library == "jaxgdn":
            stack.enter_context(gdn.patch_transformers(model))
        for ours, theirs in FUNCTIONS.items():
            function = (
                from_fla(theirs) if library == "fla" else inspect.unwrap(getattr(modeling, ours))
            )
            stack.enter_context(mock.patch.object(modeling, ours, function))
        yield


def clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def rates(model: Any, batch: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode."""
    ids, start = torch.randint(8192, (batch, PROMPT), device="cuda"), clock()
    result, prefilled = model(ids, use_cache=True, logits_to_keep=1), clock()
    for _ in range(NEW_TOKENS):
        result = model(
            result.logits.argmax(-1), past_key_values=result.past_key_values, use_cache=True
        )
    return batch * PROMPT / (prefilled - start), batch * NEW_TOKENS / (clock() - prefilled)


def main() -> None:
    model, rows = build(), []
    for library in ("torch", *["fla"] * bool(importlib.util.find_spec("fla")), "jaxgdn"):
        for batch in (1, 16):
            with running_on(library, model):
                runs = [rates(model, batch) for _ in range(4)][1:]
            prefill, decode = (round(statistics.median(x)) for x in zip(*runs, strict=True))
            rows.append({"library": library, "batch": batch, "prefill": prefill, "decode": decode})
    header = {"device": torch.cuda.get_device_name(), "transformers": transformers.__version__}
    print(json.dumps(header | {"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
