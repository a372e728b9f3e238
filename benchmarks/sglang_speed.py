"""Times SGLang's own linear-attention layers with the plug-in on and off, on a GPU.

It uses the tests' harness, so the flags, pools and choice of kernels are SGLang's. GDN has 16 key
and 32 value heads, and KDA 32 heads. A figure is microseconds a layer, in a CUDA graph of so many
layers that no state stays in the L2 cache. Verify has 4 drafts, and includes the commit of 3.
SGLang's default GDN prefill needs FlashInfer to be importable, and the results name the kernel.
`benchmarks.live` times decode.
"""

import contextlib
import functools
import importlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import plugins
from jaxgdn._bench import timing

MODELS = {"GDN": {"heads": (16, 32)}, "KDA": {"kda": True, "heads": (32, 32)}}
STEPS = {
    "verify, chain": {"drafts": 4},
    "verify, tree": {"drafts": 4, "tree": True},
    "verify, ReplaySSM-spec": {"drafts": 4, "replay_spec": True},
}
#: Batch sizes that share a server, and how many layers it has.
SERVERS = {(1, 8): 36, (64,): 12, (256,): 3}
#: Sequences, their tokens, and whether a state is tracked. The shortest is for the host's time.
PROMPTS = (1, 8192, False), (8, 1024, False), (64, 130, False), (1, 64, False), (1, 8192, True)
TREE = -1, 0, 0, 2
#: These are whole cycles of a ring of 16.
ROUNDS = 20

Work = Callable[[], object]


class Bench:
    """Runs in SGLang's process."""

    def __init__(self, model: str, turn: timing.Turn) -> None:
        self.model, self.turn = model, turn
        self.results: dict[str, Any] = {}

    @contextlib.contextmanager
    def server(self, requests: int, layers: int, **flags: Any) -> Iterator[Any]:
        from sglang_engine import Launch
        from sglang_server import Server

        sizes = {"requests": requests, "slots": requests + 1, "layers": layers}
        with Server.of(Launch(**MODELS[self.model], **sizes, **flags)) as server:
            slots = (torch.randperm(requests) + 1).tolist()
            server.requests = [server.admit(row, slot) for row, slot in enumerate(slots, 1)]
            for request in server.requests:
                request.length = 65
            yield server
        vars(server).clear()

    def on_device(self, name: str, work: Work, calls: int, replays: int = 1) -> None:
        self.note(name, statistics.median(timing.graph_times(work, calls, self.turn, replays)))

    def on_host(self, name: str, work: Work, calls: int) -> None:
        self.note(f"host time, {name}", min(timing.host_times(work, calls, self.turn)))

    def note(self, name: str, value: float) -> None:
        self.results[name] = round(value, 2)

    def steps(self, name: str) -> None:
        from sglang_server import CHAIN, path_to
        from sglang_watch import held_bytes

        for sizes, layers in SERVERS.items():
            with self.server(max(sizes), layers, **STEPS[name], prefill_backend="triton") as server:
                parents = TREE if server.launch.tree else CHAIN
                accepted = path_to(3 if server.launch.tree else 2, parents)
                for size in sizes:
                    batch = server.step_batch(server.requests[:size], [parents] * size)
                    commit = server.committer(batch, [accepted] * size)
                    work, calls = both(attention(server, batch), commit), len(server.model)
                    self.on_device(f"{name}, batch {size}", work, calls, ROUNDS)
                    if size == 1 and name == "verify, chain":
                        self.on_host(name, work, calls)
                if max(sizes) == 256:
                    cache = server.pool.mamba_cache
                    extra = held_bytes(server.pool) - cache.temporal.nbytes - cache.conv[0].nbytes
                    self.note(f"KiB a request, {name}", extra / 1024 / 257 / len(server.model))

    def prefills(self) -> None:
        with self.server(64, 2, prefill_backend=None) as server:
            kernel = server.backend.linear_attn_backend.kernel_dispatcher.extend_kernel
            self.results["prefill kernel"] = type(kernel).__name__
            for rows, count, tracked in PROMPTS:
                requests, first = server.requests[:rows], server.requests[0]
                first.track, first.length = 65, 0
                # The state 64 tokens before the end, which is how the scheduler asks for one.
                track_at = {first: count - 63} if tracked else None
                batch = server.prompt_batch(dict.fromkeys(requests, count), track_at)
                work, name = attention(server, batch), f"prefill, {rows} x {count}"
                if count == 64:
                    self.on_host(name, work, len(server.model))
                else:
                    self.on_device(name + ", tracked" * tracked, work, len(server.model), 2)

    def norms(self) -> None:
        for tokens, layers in ((1, 36), (64, 36), (8192, 2)):
            with self.server(1, layers) as server:
                mode = server.modes.EXTEND if tokens > 64 else server.modes.DECODE
                work = norm(server, mode, tokens)
                name = f"norm, {tokens} token" + "s" * (tokens > 1)
                self.on_device(name, work, len(server.model), 4)
                if tokens == 1:
                    self.on_host("norm", work, len(server.model))


def both(first: Work, second: Work) -> Work:
    return lambda: (first(), second())


def attention(server: Any, batch: Any) -> Work:
    """The layers' calls alone."""
    tokens, mode = len(batch.input_ids), batch.forward_mode
    inputs = [x.split(mode, *x.project(tokens, "cuda"), packed=False)[0] for x in server.model]
    server.backend.init_forward_metadata(batch)
    return lambda: [layer.attn(batch, **x) for layer, x in zip(server.model, inputs, strict=True)]


def norm(server: Any, mode: Any, tokens: int) -> Work:
    gates = [x.split(mode, *x.project(tokens, "cuda"), packed=False)[1] for x in server.model]
    calls = [(x, z.contiguous()[None] + 1, z) for x, z in zip(server.model, gates, strict=True)]
    return lambda: [layer.normalize(mode, out, z) for layer, out, z in calls]


@functools.cache
def start() -> None:
    importlib.import_module("sglang_engine").start()


def measure(model: str, part: str, turn: timing.Turn) -> dict[str, Any]:
    start()
    bench = Bench(model, turn)
    {"prefill": bench.prefills, "norm": bench.norms}.get(part, lambda: bench.steps(part))()
    return bench.results


if __name__ == "__main__":
    parts = dict.fromkeys(MODELS, ("norm", "prefill", *STEPS))
    plugins.report(measure, [plugins.engines.NEW_SGLANG], parts)
