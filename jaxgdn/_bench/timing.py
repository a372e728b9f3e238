"""Timers. Each returns samples of microseconds a call."""

import contextlib
import gc
import importlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxgdn._bench.workloads import Workload

#: The fewest calls in one sample.
CALLS = 16


def in_cuda_graph(work: Workload, samples: int) -> list[float]:
    """Device time: whole cycles are captured in one CUDA graph, and its replays are timed."""
    torch = importlib.import_module("torch")
    rounds = _rounds(work)

    def run(rounds: int) -> None:
        for _ in range(rounds):
            for slots in work.slots:
                work.step(work.state, work.inputs, slots)
            work.end_round(work.state)

    run(work.rounds if samples else 1)
    if not samples:
        return []
    graph = torch.cuda.CUDAGraph()
    with _without_gc(), torch.cuda.graph(graph):
        run(rounds)
    warm_until = time.perf_counter() + 0.02  # Until the clocks are up.
    while time.perf_counter() < warm_until:
        graph.replay()
        torch.cuda.synchronize()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    calls = rounds * len(work.slots)
    return [a.elapsed_time(b) * 1e3 / calls for a, b in itertools.pairwise(events)]


def host_cost(work: Workload, samples: int) -> list[float]:
    """Host time of an eager torch call, without waiting for the GPU."""
    torch, calls = importlib.import_module("torch"), 300

    def run() -> None:
        for _ in range(calls):
            work.step(work.state, work.inputs, work.slots[0])

    return _wall_clock(run, calls, samples, before=torch.cuda.synchronize)


def jitted_calls(work: Workload, samples: int) -> list[float]:
    """Wall time of one jitted, donating call after another, with JAX's dispatch."""
    step, end_round = (jax.jit(f, donate_argnums=0) for f in (work.step, work.end_round))
    rounds, slots = _rounds(work), work.slots[:CALLS]

    def run() -> None:
        for _ in range(rounds):
            for layer in slots:
                out, work.state = step(work.state, work.inputs, layer)
            work.state = end_round(work.state)
        jax.block_until_ready((out, work.state))

    return _wall_clock(run, rounds * len(slots), samples)


def jitted_loop(work: Workload, samples: int) -> list[float]:
    """Wall time a call inside one jitted program, as the layers of a model have it."""
    rounds = _rounds(work)

    def cycle(state: Any, inputs: Any, slots: Any) -> Any:
        def layer(carry: Any, slots: Any) -> Any:
            # The barrier keeps XLA from dropping or hoisting a call whose output is not used.
            state, inputs = carry
            out, state = work.step(state, inputs, slots)
            return (state, jax.lax.optimization_barrier((inputs, out))[0]), None

        def one_round(_: Any, carry: Any) -> Any:
            (state, inputs), _ = jax.lax.scan(layer, carry, slots, len(work.slots), unroll=CALLS)
            return work.end_round(state), inputs

        return jax.lax.fori_loop(0, rounds, one_round, (state, inputs))

    compiled = jax.jit(cycle, donate_argnums=(0, 1))
    slots = jax.tree.map(lambda *x: jnp.stack(x), *work.slots)

    def run() -> None:
        work.state, work.inputs = jax.block_until_ready(compiled(work.state, work.inputs, slots))

    return _wall_clock(run, rounds * len(work.slots), samples)


def memory_limits(size: int) -> dict[str, float]:
    """GB/s for reading `size` bytes, and for reading and rewriting them in place."""
    x = jax.random.normal(jax.random.key(0), (size // 4,))
    read = Workload(x, None, [None], lambda x, *_: (jnp.sum(x), x))
    update = Workload(-x, None, [None], lambda x, *_: (None, -x))
    return {
        "read": size / min(jitted_calls(read, 5)) / 1e3,
        "update": 2 * size / min(jitted_calls(update, 5)) / 1e3,
    }


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """A finaliser that calls CUDA would invalidate a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _rounds(work: Workload) -> int:
    return work.rounds * math.ceil(CALLS / (work.rounds * len(work.slots)))


def _wall_clock(
    run: Callable[[], None], calls: int, samples: int, before: Callable[[], None] = lambda: None
) -> list[float]:
    times = []
    for _ in range(samples + 1):
        before()
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return times[1:]
