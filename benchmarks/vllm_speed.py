"""vLLM's own layers between their projections, with the plug-in and without.

    make engines
    python -m benchmarks.vllm_speed > vllm.json    # needs a Hopper GPU

A graph runs the conv, the recurrence and the norm of 8 layers that share their metadata, from a
cold L2 cache. The layers have the sizes of Qwen3.5-35B and of Kimi-Linear-48B, and float32 states.
vLLM gets its defaults, and so FlashInfer's prefill if that can be imported.
"""

import concurrent.futures
import functools
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

LAYERS, DRAFTS = 8, 4
BATCHES, PROMPTS = (1, 8, 64, 256), ((1, 8192), (8, 1024), (64, 130))
MODELS = {
    "GDN": {"model": "qwen3.5", "key_heads": 16, "value_heads": 32},
    "KDA": {"model": "kimi", "value_heads": 32},
}
SERVERS = {
    "plain": {"slots": 257, "max_tokens": 64 * 130},
    "replay": {"slots": 257, "ring": 16},
    "drafts": {"slots": 256 * DRAFTS + 1, "drafts": DRAFTS - 1},
}
#: The model, the server's settings, the kind of batch, its requests, and the tokens of each.
CASES = [
    *((x, "plain", "decode", n, 1) for x in MODELS for n in BATCHES),
    *(("GDN", "replay", "replay", n, 1) for n in BATCHES),
    *((x, "drafts", "verify", n, DRAFTS) for x in MODELS for n in BATCHES),
    *((x, "plain", "prefill", *size) for x in MODELS for size in PROMPTS),
]


class Remembered(torch.nn.Module):
    """A projection that runs only once for each number of tokens."""

    def __init__(self, projection: Any) -> None:
        super().__init__()
        self.projection, self.results = projection, {}

    def forward(self, x: torch.Tensor) -> Any:
        if x.shape not in self.results:
            self.results = {x.shape: self.projection(x)}
        return self.results[x.shape]


@functools.cache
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
def prepare(model: str, settings: str, kind: str, requests: int, tokens: int) -> Callable[[], Any]:
    from vllm_model import Row

    built = server(model, settings)
    width, accepted = built.setup.drafts + 1, 2 if kind == "verify" else None
    blocks = torch.arange(1, 1 + requests * width).view(requests, width).tolist()
    metadata = built.metadata([Row(x, 100, tokens, kind == "prefill", accepted) for x in blocks])
    hidden = torch.randn(requests * tokens, built.setup.hidden, device="cuda").bfloat16()
    step = functools.partial(built.run, hidden, metadata)
    step()
    return step


def compile_case(*case: Any) -> None:
    prepare(*case)


@torch.inference_mode()
def measure(*case: Any) -> dict[str, float]:
    """Microseconds a layer: on the GPU in a graph, and on the host in an eager call."""
    step, graph, host, device = prepare(*case), torch.cuda.CUDAGraph(), [], []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        host.append(time.perf_counter() - start)
    with torch.cuda.graph(graph):
        step()
    ballast = torch.zeros(2**26, device="cuda")
    for _ in range(3):
        turns = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(16)]
        for before, after in turns:  # A ring of 16 is flushed once in these.
            ballast.sum()
            before.record()
            graph.replay()
            after.record()
        torch.cuda.synchronize()
        device.append(statistics.mean(before.elapsed_time(after) for before, after in turns))
    times = {"gpu": statistics.median(device) * 1e3, "host": statistics.median(host) * 1e6}
    return {name: round(value / LAYERS, 1) for name, value in times.items()}


def conditions() -> dict[str, Any]:
    import triton

    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "vllm_gdn_prefill": next(iter(server("GDN", "plain").layers.values())).gdn_prefill_backend,
        "vllm_compiled_ops": hasattr(torch.ops._C, "gdn_prefill_conv"),
    }


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    import engines

    here, rows = "benchmarks.vllm_speed", []
    with (
        engines.Process(engines.VLLM) as off,
        engines.Process(engines.VLLM, JAXGDN_PLUGIN="1") as on,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        list(threads.map(lambda x: [x(f"{here}.compile_case", *case) for case in CASES], (off, on)))
        for case in CASES:
            row = dict(zip(("model", "server", "kind", "requests", "tokens"), case, strict=True))
            row |= {"off": off(f"{here}.measure", *case), "on": on(f"{here}.measure", *case)}
            rows.append(row)
            print(*row.values(), file=sys.stderr)
        print(json.dumps(off(f"{here}.conditions") | {"microseconds": rows}, indent=1))


if __name__ == "__main__":
    main()
