"""vLLM's own layers between their projections, with the plug-in and without.

A graph runs the conv, the recurrence and the norm of 6 layers that share their metadata, from a
cold L2 cache. The layers have the sizes of Qwen3.5-35B and of Kimi-Linear-48B, and float32 states.
vLLM gets its defaults, and so FlashInfer's prefill if that can be imported.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import plugins
from jaxgdn._bench import timing

LAYERS, DRAFTS, RING = 6, 4, 16
BATCHES, PROMPTS = (1, 8, 64, 256), ((1, 8192), (8, 1024), (64, 130))
MODELS = {
    "GDN": {"model": "qwen3.5", "key_heads": 16, "value_heads": 32},
    "KDA": {"model": "kimi", "value_heads": 32},
}
SERVERS = {
    "plain": {"slots": 257, "max_tokens": 64 * 130},
    "replay": {"slots": 257, "ring": RING},
    "drafts": {"slots": 256 * DRAFTS + 1, "drafts": DRAFTS - 1},
}
#: For each kind of batch: the server's settings, and each batch's requests and tokens a request.
CASES: dict[str, Any] = {
    "prefill": ("plain", PROMPTS),
    "decode": ("plain", [(n, 1) for n in BATCHES]),
    "replay decode": ("replay", [(n, 1) for n in BATCHES]),
    "verify": ("drafts", [(n, DRAFTS) for n in BATCHES]),
}


class Remembered(torch.nn.Module):
    """A projection that runs only once for each number of tokens."""

    def __init__(self, projection: Any) -> None:
        super().__init__()
        self.projection, self.results = projection, {}

    def forward(self, x: torch.Tensor) -> Any:
        if x.shape not in self.results:
            self.results = {x.shape: self.projection(x)}
        return self.results[x.shape]


def server(model: str, settings: str) -> Any:
    from vllm_model import Model, Setup

    flashinfer = importlib.util.find_spec("flashinfer") and settings == "plain"
    options = {"prefill_backend": "auto" if flashinfer else "triton", "prefix_caching": False}
    built = Model(
        Setup(layers=LAYERS, max_requests=256, **MODELS[model], **SERVERS[settings], **options)
    )
    for layer in built.layers.values():
        for name, child in layer.named_children():
            if "proj" in name and name not in ("out_proj", "o_proj"):
                setattr(layer, name, Remembered(child))
        layer._prefill_kernels_warmed_up = True  # Each case is run before it is timed.
    built.run(torch.zeros(1, built.setup.hidden, dtype=torch.bfloat16, device="cuda"), None)
    built.allocate()
    return built


@torch.inference_mode()
def prepare(built: Any, kind: str, requests: int, tokens: int) -> Callable[[], Any]:
    from vllm_model import Row

    width, accepted = built.setup.drafts + 1, 2 if kind == "verify" else None
    blocks = torch.arange(1, 1 + requests * width).view(requests, width).tolist()
    metadata = built.metadata([Row(x, 100, tokens, kind == "prefill", accepted) for x in blocks])
    hidden = torch.randn(requests * tokens, built.setup.hidden, device="cuda").bfloat16()
    step = functools.partial(built.run, hidden, metadata)
    step()
    return step


def measure(model: str, kind: str, turn: timing.Turn) -> dict[str, Any]:
    importlib.import_module("vllm_engine")
    settings, sizes = CASES[kind]
    built, ballast = server(model, settings), torch.zeros(2**26, device="cuda")
    results: dict[str, Any] = {}
    for requests, tokens in sizes:
        name = f"{requests} x {tokens}" if kind == "prefill" else f"batch {requests}"
        step = torch.inference_mode()(prepare(built, kind, requests, tokens))
        times = timing.graph_times(step, LAYERS, turn, RING, before=ballast.sum)
        results[f"{kind}, {name}"] = round(statistics.median(times), 2)
        if (requests, tokens) == (1, DRAFTS if kind == "verify" else 1):
            results[f"host time, {kind}"] = round(min(timing.host_times(step, LAYERS, turn)), 2)
    if kind == "prefill":
        layer = next(iter(built.layers.values()))
        results["prefill kernel"] = getattr(layer, "gdn_prefill_backend", "triton")
    return results


if __name__ == "__main__":
    # vLLM has no replay decode for KDA.
    parts = {"GDN": list(CASES), "KDA": [x for x in CASES if x != "replay decode"]}
    plugins.report(measure, [plugins.engines.NEW_VLLM], parts)
