"""Fits Triton's autotuner, which peers use, into processes that share a GPU.

It compiles its candidates one after another, and times each. So the timing must be in a turn, and
other processes can compile ahead of it, into Triton's disk cache.
"""

import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

from jaxgdn._bench.timing import Turn

#: Milliseconds for each candidate. Triton's own 25 and 100 would add minutes.
WARM_UP, TIMED = 2, 10


def tune_in_turns(turn: Turn) -> None:
    testing: Any = importlib.import_module("triton.testing")
    do_bench = testing.do_bench

    def in_turn(candidate: Callable[[], Any], **options: Any) -> Any:
        candidate()  # This compiles it.
        with turn():
            return do_bench(candidate, **options | {"warmup": WARM_UP, "rep": TIMED})

    testing.do_bench = in_turn


def only_compile(part: int, parts: int) -> None:
    """From now on this process compiles its share of the candidates, and stores no choice."""
    testing: Any = importlib.import_module("triton.testing")
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    bench, numbers = tuner._bench, itertools.count()

    def if_ours(*args: Any, **options: Any) -> Any:
        return bench(*args, **options) if next(numbers) % parts == part else [math.inf] * 3

    def run_once(candidate: Callable[[], Any], **_: Any) -> list[float]:
        candidate()
        return [0.0] * 3

    tuner._bench, testing.do_bench = if_ours, run_once
    tuner.check_disk_cache = lambda _, key, candidates, choose: choose()
