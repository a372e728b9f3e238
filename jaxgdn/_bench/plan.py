"""Which subjects are timed on which cases, and how those tasks are shared among processes."""

import collections
from collections.abc import Iterator, Sequence

from jaxgdn._bench import peers
from jaxgdn._bench.cases import FROM_JAX, Case
from jaxgdn._bench.runner import Job, Task
from jaxgdn._core.backends import MOSAIC, TENSOR_CORES, TRITON
from pallas_kernels.spec import Device

TASKS_A_JOB = 16
#: Processes that compile ahead of one that autotunes.
COMPILERS = 4


def from_jax(cases: Sequence[Case], on_gpu: bool) -> Iterator[Task]:
    """JAX's own cost is the same at any size, so a few cases of each suite are enough."""
    few = [case for case in cases if case in FROM_JAX and (on_gpu or case.suite != "model")]
    yield from _tasks("auto", "jaxgdn" if on_gpu else "jaxgdn xla", "call", few)
    if on_gpu:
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
    for name, subject in peers.SUBJECTS.items():
        first, *mode = name.split("-")
        if first == library:
            served = [case for case in cases if subject.serves(case)]
            yield from _tasks(name, " ".join([install, *mode]), "kernel", served)
    if library == "sglang":
        yield from _tasks("sglang", install, "host", _host_case(cases))


def jobs(tasks: Sequence[Task], paths: tuple[str, ...] = ()) -> Iterator[Job]:
    """Tasks that need the same kernels share a process. `paths` are those of one install."""
    groups = collections.defaultdict(list)
    for task in tasks:
        name, case = task.subject.partition("-")[0], task.case
        library = peers.LIBRARIES.get(name, peers.LIBRARIES["jaxgdn"])
        key = name, task.timer, case.suite, case.heads, library.kernels(case)
        groups[key, library.autotunes(case)].append(task)
    for (_, autotunes), group in groups.items():
        for start in range(0, len(group), TASKS_A_JOB):
            job = Job(tuple(group[start : start + TASKS_A_JOB]), paths)
            yield from (job._replace(share=(i, COMPILERS)) for i in range(COMPILERS * autotunes))
            yield job


def _tasks(subject: str, label: str, timer: str, cases: Sequence[Case]) -> list[Task]:
    return [Task(subject, label, timer, case) for case in cases]


def _host_case(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case == Case("decode", 1)]
