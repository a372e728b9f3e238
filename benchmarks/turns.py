"""Lets the processes of a benchmark compile side by side, and take turns to time on one GPU."""

import concurrent.futures
import contextlib
import fcntl
import functools
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil


@contextlib.contextmanager
def _lock() -> Iterator[None]:
    with open(Path(tempfile.gettempdir(), "jaxgdn-benchmark.lock"), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """For a benchmark's worker. The others stand still, because their set-up uses the GPU too."""
    own = psutil.Process()
    with _lock(), contextlib.ExitStack() as stopped:
        for other in own.parent().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if other != own and other.cmdline()[:2] == own.cmdline()[:2]:
                    other.suspend()
                    stopped.callback(_resume, other)
        time.sleep(0.03)  # What they had launched finishes.
        yield


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def when_there_is_room(work: Callable[[], object]) -> None:
    """Runs `work` again if other processes hold the GPU's memory, and then frees its own."""
    import torch

    for tries_left in reversed(range(60)):
        try:
            work()
            return
        except torch.OutOfMemoryError:
            if not tries_left:
                raise
        finally:
            gc.collect()
            torch.cuda.empty_cache()
        time.sleep(2)


@functools.cache
def autotune_in_turns() -> None:
    """Has Triton compile all of a kernel's candidates first, and time each in a turn."""
    from triton.runtime.autotuner import Autotuner

    bench = Autotuner._bench

    def in_a_turn(tuner: Any, *args: Any, config: Any, **options: Any) -> Any:
        if config is tuner.configs[0]:
            with concurrent.futures.ThreadPoolExecutor(8) as threads:
                for x in tuner.configs:  # One that fails will fail again below.
                    only_compile = options | x.all_kwargs() | {"warmup": True}
                    threads.submit(tuner.fn.run, *args, **only_compile)
        with _lock():
            return bench(tuner, *args, config=config, **options)

    Autotuner._bench = in_a_turn
