"""Timers. Each returns samples of microseconds a call, and takes them inside a `turn`."""

import contextlib
import importlib
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._bench.workloads import Workload

#: The fewest calls in one sample or loop body, and in one program of `jitted_loop`.
CALLS, LOOP_CALLS = 16, 1024
#: The shortest sample of jitted calls. Waiting for the device can add half a millisecond to each.
SAMPLE_SECONDS = 0.05
#: Inside one, the benchmark's other processes stand still.
Turn = Callable[[], contextlib.AbstractContextManager[None]]


def in_cuda_graph(work: Workload, samples: int, turn: Turn) -> list[float]:
    """Device time: whole cycles are captured in one CUDA graph, and its replays are timed."""
    torch = importlib.import_module("torch")
    rounds = _rounds(work)

    def run(rounds: int) -> None:
        for _ in range(rounds):
            for slots in work.slots:
                work.step(work.state, work.inputs, slots)
            work.end_round(work.state)

    run(work.rounds)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(rounds)
    graph.replay()
    torch.cuda.synchronize()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    with turn():
        warm_until = time.perf_counter() + 0.02  # Until the clocks are up.
        while time.perf_counter() < warm_until:
            graph.replay()
            torch.cuda.synchronize()
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
    calls = rounds * len(work.slots)
    return [a.elapsed_time(b) * 1e3 / calls for a, b in itertools.pairwise(events)]


def host_cost(work: Workload, samples: int, turn: Turn) -> list[float]:
    """Host time of an eager torch call, without waiting for the GPU."""
    torch, calls, times = importlib.import_module("torch"), 300, []
    work.step(work.state, work.inputs, work.slots[0])
    with turn():
        for _ in range(samples + 1):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work.step(work.state, work.inputs, work.slots[0])
            times.append((time.perf_counter() - start) * 1e6 / calls)
    return times[1:]


def jitted_calls(work: Workload, samples: int, turn: Turn) -> list[float]:
    """Wall time of one jitted, donating call after another, with JAX's dispatch."""
    step, end_round = (jax.jit(f, donate_argnums=0) for f in (work.step, work.end_round))
    rounds, slots = _rounds(work), work.slots[:CALLS]

    def run() -> Any:
        for _ in range(rounds):
            for layer in slots:
                out, work.state = step(work.state, work.inputs, layer)
            work.state = end_round(work.state)
        return out, work.state

    return _wall_clock(run, rounds * len(slots) * work.depth, samples, turn)


def jitted_loop(work: Workload, samples: int, turn: Turn) -> list[float]:
    """Wall time a call inside one jitted program, as the layers of a model have it."""
    calls = len(work.slots) * work.depth
    # A model's step is long enough to be the loop's body, and to need few repeats.
    rounds = _rounds(work) if work.depth == 1 else 1
    cycles = math.ceil(LOOP_CALLS / work.depth / (_rounds(work) * calls))
    repeats = cycles * _rounds(work) // rounds

    def cycle(state: Any, inputs: Any, slots: Any) -> Any:
        """XLA would drop a call whose output is not kept, and merge calls with the same inputs."""
        outputs = []
        for _ in range(rounds):
            for layer in slots:
                out, state = work.step(state, inputs, layer)
                inputs, out = jax.lax.optimization_barrier((inputs, out))
                outputs.append(out)
            state = work.end_round(state)
        return state, inputs, outputs

    @jax.jit(donate_argnums=0)
    def program(carry: Any, slots: Any) -> Any:
        return jax.lax.fori_loop(0, repeats, lambda _, c: cycle(c[0], c[1], slots), carry)

    outputs = jax.eval_shape(cycle, work.state, work.inputs, work.slots)[2]
    carry = work.state, work.inputs, jax.tree.map(jnp.zeros_like, outputs)

    def run() -> Any:
        nonlocal carry
        carry = program(carry, work.slots)
        return carry

    return _wall_clock(run, repeats * rounds * calls, samples, turn)


def memory_limits(size: int) -> dict[str, float]:
    """GB/s for reading `size` bytes, and for reading and rewriting them in place."""
    x = jax.random.normal(jax.random.key(0), (size // 4,))
    read = Workload(x, None, [None], lambda x, *_: (jnp.sum(x), x))
    update = Workload(-x, None, [None], lambda x, *_: (None, -x))
    return {
        "read": size / min(jitted_calls(read, 5, contextlib.nullcontext)) / 1e3,
        "update": 2 * size / min(jitted_calls(update, 5, contextlib.nullcontext)) / 1e3,
    }


def _rounds(work: Workload) -> int:
    return work.rounds * math.ceil(CALLS / (work.rounds * len(work.slots) * work.depth))


def _wall_clock(run: Callable[[], Any], calls: int, samples: int, turn: Turn) -> list[float]:
    """`run` starts `calls` calls, and returns the arrays to wait for."""
    jax.block_until_ready(run())
    times: list[float] = []
    repeats = 1
    with turn():
        while len(times) < samples:
            start = time.perf_counter()
            for _ in range(repeats):
                results = run()
            jax.block_until_ready(results)
            seconds = time.perf_counter() - start
            if seconds < SAMPLE_SECONDS:
                repeats = math.ceil(repeats * 1.5 * SAMPLE_SECONDS / seconds)
            else:
                times.append(seconds * 1e6 / (repeats * calls))
    return times
