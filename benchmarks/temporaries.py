"""The temporary memory of prefill and of MoE routing prep, at a large size and ten times that."""

import json

import torch

from jaxgdn._bench import timing, workloads
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import Case


def temporary_mib(case: Case) -> float:
    work = workloads.BUILDERS[case.suite](case, Arrays(torch=True), "auto")
    return round(timing.temporary_bytes(work, is_torch=True) / 2**20, 2)


def main() -> None:
    sizes = 32768, 327680
    report = {
        "device": torch.cuda.get_device_name(),
        "prefill_mib": {n: temporary_mib(Case("prefill", 1, length=n)) for n in sizes},
        "kda_prefill_mib": {
            n: temporary_mib(Case("prefill", 1, length=n, variant="kda")) for n in sizes
        },
        "moe_mib": {n: temporary_mib(Case("moe", n)) for n in sizes},
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
