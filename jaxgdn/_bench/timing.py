"""Timers. Each returns samples of microseconds a call, and takes them inside a `turn`."""

import contextlib
import importlib
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgdn._bench.workloads import Workload

#: The fewest calls in one sample or loop body, and in one program of `jitted_loop`.
CALLS, LOOP_CALLS = 16, 1024
#: The shortest sample of jitted calls. Waiting for the device can add half a millisecond to each.
SAMPLE_SECONDS = 0.05
#: Inside one, the benchmark's other processes stand still.
Turn = Callable[[], contextlib.AbstractContextManager[None]]


def graph_times(
    run: Callable[[], object],
    calls: int,
    turn: Turn,
    replays: int = 1,
    before: Callable[[], object] = lambda: None,
) -> list[float]:
    """Device time of `run` in a CUDA graph. A sample is the mean of some `replays` of that.

    What runs `before` each replay is not timed.
    """
    cuda = importlib.import_module("torch").cuda
    run()
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        run()
    events = [[cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(9 * replays)]
    with turn():
        warm_until = time.perf_counter() + 0.02  # Until the clocks are up.
        while time.perf_counter() < warm_until:
            graph.replay()
            cuda.synchronize()
        graph.replay()  # The GPU is then busy when the clock starts.
        for start, end in events:
            before()
            start.record()
            graph.replay()
            end.record()
        cuda.synchronize()
    times = np.array([start.elapsed_time(end) for start, end in events])
    return (times.reshape(-1, replays).mean(axis=1) * 1e3 / calls).tolist()


def host_times(run: Callable[[], object], calls: int, turn: Turn) -> list[float]:
    """Host time of eager torch calls, without waiting for the GPU."""
    cuda, times = importlib.import_module("torch").cuda, []
    run()
    with turn():
        for _ in range(10):
            cuda.synchronize()
            start = time.perf_counter()
            run()
            times.append((time.perf_counter() - start) * 1e6 / calls)
    return times[1:]


def in_cuda_graph(work: Workload, turn: Turn) -> list[float]:
    cuda = importlib.import_module("torch").cuda

    def cycles() -> None:
        for _ in range(_rounds(work)):
            for slots in work.slots:
                work.step(work.state, work.inputs, slots)
                # Calls that a stopped process has queued would share the GPU with another's turn.
                if not cuda.is_current_stream_capturing():
                    cuda.synchronize()
            work.end_round(work.state)

    return graph_times(cycles, _rounds(work) * len(work.slots), turn)


def host_cost(work: Workload, turn: Turn) -> list[float]:
    inputs = work.state, work.inputs, work.slots[0]
    return host_times(lambda: [work.step(*inputs) for _ in range(300)], 300, turn)


def jitted_calls(work: Workload, turn: Turn) -> list[float]:
    """Wall time of one jitted, donating call after another, with JAX's dispatch."""
    step, end_round = (jax.jit(f, donate_argnums=0) for f in (work.step, work.end_round))
    rounds, slots = _rounds(work), work.slots[:CALLS]

    def run() -> Any:
        for _ in range(rounds):
            for layer in slots:
                out, work.state = step(work.state, work.inputs, layer)
            work.state = end_round(work.state)
        return out, work.state

    work.state = jax.block_until_ready(end_round(step(work.state, work.inputs, slots[0])[1]))
    return _wall_clock(run, rounds * len(slots) * work.depth, turn)


def jitted_loop(work: Workload, turn: Turn) -> list[float]:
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
    compiled = program.lower(carry, work.slots).compile()

    def run() -> Any:
        nonlocal carry
        carry = compiled(carry, work.slots)
        return carry

    return _wall_clock(run, repeats * rounds * calls, turn)


def temporary_bytes(work: Workload, is_torch: bool) -> int:
    """The most that a step holds, besides its inputs and its results."""
    arguments = work.state, work.inputs, work.slots[0]
    if not is_torch:
        compiled: Any = jax.jit(work.step, donate_argnums=0).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes
    cuda = importlib.import_module("torch").cuda
    cuda.reset_peak_memory_stats()
    _results = work.step(*arguments)
    cuda.synchronize()
    return cuda.max_memory_allocated() - cuda.memory_allocated()


def memory_limits(size: int) -> dict[str, float]:
    """GB/s for reading `size` bytes, and for reading and rewriting them in place."""
    x = jax.random.normal(jax.random.key(0), (size // 4,))
    read = Workload(x, None, [None], lambda x, *_: (jnp.sum(x), x))
    update = Workload(-x, None, [None], lambda x, *_: (None, -x))
    return {
        "read": size / min(jitted_calls(read, contextlib.nullcontext)) / 1e3,
        "update": 2 * size / min(jitted_calls(update, contextlib.nullcontext)) / 1e3,
    }


def product_limit(size: int) -> float:
    """TFLOP/s for the product of two bfloat16 matrices of this size."""
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    product = Workload(None, x, [None], lambda _, x, __: (x @ x, None))
    return 2 * size**3 / min(jitted_calls(product, contextlib.nullcontext)) / 1e6


def _rounds(work: Workload) -> int:
    return work.rounds * math.ceil(CALLS / (work.rounds * len(work.slots) * work.depth))


def _wall_clock(run: Callable[[], Any], calls: int, turn: Turn) -> list[float]:
    """`run` starts `calls` compiled calls, and returns the arrays to wait for.

    It runs only in the turn, because a long program goes on when its process is stopped.
    """
    times: list[float] = []
    repeats = 1
    with turn():
        jax.block_until_ready(run())
        while len(times) < 3:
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
