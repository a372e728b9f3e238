"""What jaxgdn costs besides kernel time: compile time, and the torch shim's GPU memory.

python -m benchmarks.resources > resources.json    # needs a GPU that nothing else is using
"""

import json
import time
from collections.abc import Callable

import torch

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


def main() -> None:
    call_for(Case("decode", 1))  # Loads torch's own kernels.
    before = outside_torch()
    report: dict[str, object] = {"device": torch.cuda.get_device_name()}
    report["first_call_s"] = seconds(Case("decode", 1))
    cases = [Case(suite, 24) for suite in ("decode", "replay", "verify", "layer", "moe")]
    report["new_shape_s"] = {c.suite: seconds(c) for c in (*cases, Case("prefill", 8, length=128))}
    report["shim_mib"] = round(outside_torch() - before)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
