"""Fits Triton's autotuner, which peers use, into processes that share a GPU."""

import concurrent.futures
import importlib
from collections.abc import Callable
from typing import Any

from jaxgdn._bench.timing import Turn

#: Milliseconds for each candidate. Triton's own 25 and 100 would add minutes.
WARM_UP, TIMED = 2, 10


def tune_in_turns(turn: Turn) -> None:
    """Has Triton compile all of a kernel's candidates side by side, and time each in a turn."""
    testing: Any = importlib.import_module("triton.testing")
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    bench, do_bench = tuner._bench, testing.do_bench

    def compiled_first(self: Any, *args: Any, config: Any, **options: Any) -> Any:
        if config is self.configs[0]:
            with concurrent.futures.ThreadPoolExecutor(8) as threads:
                for x in self.configs:  # One that fails will fail again when it is timed.
                    threads.submit(
                        self.fn.run, *args, **options | x.all_kwargs() | {"warmup": True}
                    )
        return bench(self, *args, config=config, **options)

    def in_turn(candidate: Callable[[], Any], **options: Any) -> Any:
        candidate()
        with turn():
            return do_bench(candidate, **options | {"warmup": WARM_UP, "rep": TIMED})

    tuner._bench, testing.do_bench = compiled_first, in_turn
