"""What jaxgdn costs besides kernel time: compile time, and the torch shim's GPU memory."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

import jaxgdn.torch as gdn
from jaxgdn._bench import workloads
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import Case


def outside_torch() -> float:
    """MiB of GPU memory in use that torch's allocator does not hold."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) / 2**20


def call_for(case: Case) -> Callable[[], object]:
    work = workloads.BUILDERS[case.suite](case, Arrays(torch=True), "auto")
    return lambda: work.step(work.state, work.inputs, work.slots[0])


def seconds(case: Case) -> float:
    call, start = call_for(case), time.perf_counter()
    call()
    return round(time.perf_counter() - start, 2)


def first_calls() -> dict[str, float]:
    call_for(Case("decode", 1))  # Loads torch's own kernels.
    before = outside_torch()
    cases = [Case(suite, 24) for suite in ("decode", "layer", "replay", "verify", "moe")]
    times = {case.suite: seconds(case) for case in (*cases, Case("prefill", 8, length=128))}
    return times | {"shim_mib": round(outside_torch() - before)}


def warm_up() -> dict[str, float]:
    """Qwen3-Next's decode, replay, verify and prefill."""
    pool, gate = torch.zeros(600, 32, 128, 128, device="cuda"), torch.zeros(32, device="cuda")
    cache, start = gdn.ReplayCache.create(pool, num_key_heads=16), time.perf_counter()
    forms = gdn.warm_up(cache, gate, gate, num_key_heads=16, max_draft=4, progress=False)
    return {"seconds": round(time.perf_counter() - start, 1), "forms": forms}


def main() -> None:
    """Each measurement has a process of its own, first with an empty disk cache and then again."""
    report: dict[str, object] = {"device": torch.cuda.get_device_name(), "cores": os.cpu_count()}
    for measure in (first_calls, warm_up):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JAXGDN_CACHE_DIR"] = folder
            for start in ("cold", "cached"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    report[f"{measure.__name__}_{start}"] = process.submit(measure).result()
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
