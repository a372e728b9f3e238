"""Which subjects are timed on which cases, and how those tasks are shared among processes."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxgdn._bench import peers, timing, workloads
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import FROM_JAX, LARGE_FROM_JAX, Case
from jaxgdn._bench.runner import Job, Row
from jaxgdn._core.backends import MOSAIC, TENSOR_CORES, TRITON
from pallas_kernels.spec import Device

TASKS_A_JOB = 16
TIMERS = {
    "kernel": timing.in_cuda_graph,
    "host": timing.host_cost,
    "call": timing.jitted_calls,
    "loop": timing.jitted_loop,
}


class Task(NamedTuple):
    #: A backend of jaxgdn, or one of `peers.SUBJECTS`.
    subject: Any
    #: Its name in the report.
    label: str
    timer: str
    case: Case

    @property
    def row(self) -> Row:
        return {"subject": self.label, "timer": self.timer, **dataclasses.asdict(self.case)}

    @property
    def is_torch(self) -> bool:
        return self.timer in ("kernel", "host")

    def build(self) -> workloads.Workload:
        case, arrays = self.case, Arrays(torch=self.is_torch)
        if self.subject not in peers.SUBJECTS:
            return workloads.BUILDERS[case.suite](case, arrays, self.subject)
        find = peers.finder(self.subject.partition("-")[0])
        return peers.SUBJECTS[self.subject][case.suite].build(case, arrays, find)

    def measure(self, turn: timing.Turn) -> Row:
        try:
            work = self.build()
            times = TIMERS[self.timer](work, turn)
        except peers.NotInstalled as reason:
            return self.row | {"skipped": str(reason)}
        spread = {"us": statistics.median(times), "us_min": min(times), "us_max": max(times)}
        if self.case.suite == "training":
            spread["temporary_mib"] = timing.temporary_bytes(work, self.is_torch) / 2**20
        return self.row | {name: round(value, 2) for name, value in spread.items()}


def from_jax(cases: Sequence[Case], on_gpu: bool) -> Iterator[Task]:
    """JAX's own cost is the same at any size, so a few cases of each suite are enough."""
    few = [case for case in cases if case in FROM_JAX and (on_gpu or case.suite != "model")]
    yield from _tasks("auto", "jaxgdn" if on_gpu else "jaxgdn xla", "call", few)
    if on_gpu:
        yield from _tasks("auto", "jaxgdn", "call", [c for c in cases if c in LARGE_FROM_JAX])
        yield from _tasks("xla", "jaxgdn xla", "call", few)
        inner = [c for c in few if c.suite in ("decode", "moe", "model")]
        yield from _tasks("auto", "jaxgdn", "loop", inner)
        yield from _tasks("xla", "jaxgdn xla", "loop", inner)


def from_torch(cases: Sequence[Case], target: Device) -> Iterator[Task]:
    cases = [c for c in cases if c.suite != "model"]  # Only JAX has a `Layer`.
    usual = [c for c in cases if not c.variant]
    yield from _tasks("auto", "jaxgdn", "kernel", cases)
    served = [c for c in usual if c.suite in ("replay", "prefill") and c.state != "int8"]
    yield from _tasks("jaxgdn-as-sglang", "jaxgdn as sglang", "kernel", served)
    yield from _tasks("jaxgdn-as-sglang", "jaxgdn as sglang", "host", _host_case(cases))
    if MOSAIC.hardware_obstacle(target) or MOSAIC.software_obstacle():
        return
    if not MOSAIC.hardware_obstacle(target, TENSOR_CORES):  # Elsewhere "auto" is the portable form.
        several = [c for c in cases if c.variant in ("", "kda") and c.batch in (1, 8, 64, 256)]
        several = [c for c in several if c.suite in ("decode", "replay", "verify", "prefill")]
        yield from _tasks("mosaic-portable", "jaxgdn portable", "kernel", several)
        few_heads = [c for c in cases if c.batch == 1 and c.has("tp4", "tp8", "h4")]
        yield from _tasks("mosaic", "jaxgdn unsplit", "kernel", few_heads)
    if not TRITON.software_obstacle(from_torch=True):
        steps = [c for c in usual if c.suite in ("decode", "replay") and c.state != "int8"]
        yield from _tasks("triton", "jaxgdn triton", "kernel", steps)


def of_peer(cases: Sequence[Case], install: str) -> Iterator[Task]:
    """`install` is a library's name, and may go on with a hyphen and its version."""
    library = install.partition("-")[0]
    for name, entries in peers.SUBJECTS.items():
        first, *mode = name.split("-")
        for case in cases:
            if first == library and (entry := entries.get(case.suite)) and entry.serves(case):
                yield Task(name, " ".join([install, *mode]), entry.timer, case)
    if library == "sglang":
        yield from _tasks("sglang", install, "host", _host_case(cases))


def jobs(tasks: Sequence[Task], paths: tuple[str, ...] = ()) -> Iterator[Job]:
    """Tasks that need the same kernels share a process. `paths` are those of one install."""
    groups = collections.defaultdict(list)
    for task in tasks:
        name, case = task.subject.partition("-")[0], task.case
        library = peers.LIBRARIES.get(name, peers.LIBRARIES["jaxgdn"])
        groups[name, task.timer, case.suite, case.heads, library.kernels(case)].append(task)
    for group in groups.values():
        for start in range(0, len(group), TASKS_A_JOB):
            yield Job(tuple(group[start : start + TASKS_A_JOB]), paths)


def in_groups(queue: Sequence[Job]) -> list[list[Job]]:
    """Jobs of different groups must not run side by side.

    The whole layers take most of an 80 GB GPU. And a process that is stopped cannot recall a long
    JAX program that it has started, which would then share the GPU with a kernel's brief turn.
    """
    groups = collections.defaultdict(list)
    for job in queue:
        row = job.tasks[0].row
        groups[row["suite"] == "model", row["timer"] in ("call", "loop")].append(job)
    return list(groups.values())


def _tasks(subject: str, label: str, timer: str, cases: Sequence[Case]) -> list[Task]:
    return [Task(subject, label, timer, case) for case in cases]


def _host_case(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case == Case("decode", 1)]
