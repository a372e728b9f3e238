"""vLLM's own layers between their projections, with the plug-in and without.

    make engines
    python -m benchmarks.vllm_speed > benchmarks/results/vllm.json    # needs a Hopper GPU

A graph runs the conv, the recurrence and the norm of 6 layers that share their metadata, from a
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
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.turns import autotune_in_turns, turn, when_there_is_room

LAYERS, DRAFTS = 6, 4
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
#: The server's settings, the kind of batch, and each batch's requests and tokens a request.
CASES = [
    ("plain", "prefill", PROMPTS),
    ("plain", "decode", [(n, 1) for n in BATCHES]),
    ("replay", "replay decode", [(n, 1) for n in BATCHES]),
    ("drafts", "verify", [(n, DRAFTS) for n in BATCHES]),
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


@torch.inference_mode()
def timed(step: Callable[[], Any]) -> tuple[float, float]:
    """Microseconds a layer: on the GPU in a graph, and on the host in an eager call."""
    graph, host, device = torch.cuda.CUDAGraph(), [], []
    ballast = torch.zeros(2**26, device="cuda")
    with torch.cuda.graph(graph):
        step()
    with turn():
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            host.append(time.perf_counter() - start)
        for _ in range(5):
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(16)]
            for before, after in events:  # A ring of 16 is flushed once in these.
                ballast.sum()
                before.record()
                graph.replay()
                after.record()
            torch.cuda.synchronize()
            device.append(statistics.mean(before.elapsed_time(after) for before, after in events))
    return round(statistics.median(device) * 1e3 / LAYERS, 2), round(min(host) * 1e6 / LAYERS, 2)


def measure(model: str) -> dict[str, Any]:
    importlib.import_module("vllm_engine")
    autotune_in_turns()
    results: dict[str, Any] = {}

    def case(settings: str, kind: str, sizes: Any) -> None:
        built = server(model, settings)
        for requests, tokens in sizes:
            name = f"{requests} x {tokens}" if kind == "prefill" else f"batch {requests}"
            on_gpu, on_host = timed(prepare(built, kind, requests, tokens))
            results[f"{kind}, {name}"] = on_gpu
            if (requests, tokens) == sizes[0]:
                results[f"host time, {kind}"] = on_host
        if kind == "prefill":
            layer = next(iter(built.layers.values()))
            results["prefill kernel"] = getattr(layer, "gdn_prefill_backend", "triton")
        print(json.dumps([model, "jax" in sys.modules, results]), file=sys.stderr)

    for settings, kind, sizes in CASES:
        try:
            if (model, settings) != ("KDA", "replay"):  # vLLM has no such kernel.
                when_there_is_room(functools.partial(case, settings, kind, sizes))
        except Exception:  # The other cases are still worth having.
            traceback.print_exc()
    return results | {
        "device": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "compiled ops": hasattr(torch.ops._C, "gdn_prefill_conv"),
    }


def main() -> None:
    """Prints the figures by model, and the plug-in's being on or off."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    import engines

    def job(model: str, switch: str) -> dict[str, Any]:
        with engines.Process(engines.VLLM, JAXGDN_PLUGIN=str(int(switch == "on"))) as process:
            return process("benchmarks.vllm_speed.measure", model)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        jobs = {x: {y: threads.submit(job, x, y) for y in ("off", "on")} for x in MODELS}
    results = {
        f"{engines.VLLM} {model}": {switch: job.result() for switch, job in both.items()}
        for model, both in jobs.items()
    }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
