"""Runs jobs, a process each. They compile side by side, and then take the GPU in turn."""

import dataclasses
import gc
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from jaxgdn._bench import peers, timing, workloads
from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import Case

TIMERS = {
    "kernel": timing.in_cuda_graph,
    "host": timing.host_cost,
    "call": timing.jitted_calls,
    "loop": timing.jitted_loop,
}
SAMPLES = {"kernel": 9, "host": 9, "call": 3, "loop": 3}
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """One subject: a backend of jaxgdn, or one of `peers.SUBJECTS`."""

    subject: str
    timer: str
    cases: tuple[Case, ...]
    #: Its name in the report, and folders to import it from.
    label: str
    paths: tuple[str, ...] = ()

    def measure(self, case: Case, samples: int) -> Row | None:
        """None if the subject does not serve the case. With no samples it only compiles."""
        row = {"subject": self.label, "timer": self.timer, **dataclasses.asdict(case)}
        try:
            arrays = Arrays(torch=self.timer in ("kernel", "host"))
            if self.subject in peers.SUBJECTS:
                library, builders = peers.SUBJECTS[self.subject]
                work = builders[case.suite](case, arrays, peers.finder(library))
            else:
                work = workloads.BUILDERS[case.suite](case, arrays, self.subject)
            if work is None:
                return None
            times = TIMERS[self.timer](work, samples)
        except peers.NotInstalled:
            return None
        except Exception as error:  # A failure is a result too, and must not cost the other rows.
            cause = error.__context__ or error  # Ending a capture raises again, and says less.
            return row | {"error": f"{type(cause).__name__}: {cause}"[:300]}
        if not times:
            return None
        spread = {"us": statistics.median(times), "us_min": min(times), "us_max": max(times)}
        return row | {name: round(value, 2) for name, value in spread.items()}


def _work(job: Job, pipe: Connection) -> None:
    sys.path[:0] = job.paths
    for samples in (0, SAMPLES[job.timer]):
        rows = []
        for case in job.cases:
            rows.append(job.measure(case, samples))
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
        gc.collect()
        pipe.send([row for row in rows if row])
        pipe.recv()


def run(jobs: Sequence[Job], width: int, patience: float = 600) -> Iterator[list[Row]]:
    """Yields each job's rows. At most `width` processes exist at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "jaxgdn.torch"])  # Neither touches a device.
    for start in range(0, len(jobs), width):
        workers = []
        for job in jobs[start : start + width]:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(job, theirs), daemon=True)
            process.start()
            theirs.close()
            workers.append((job, process, ours))
        deadline = time.monotonic() + patience
        compiled = [_receive(process, pipe, deadline) is not None for _, process, pipe in workers]
        for (job, process, pipe), ready in zip(workers, compiled, strict=True):
            rows = None
            if ready:
                pipe.send("your turn")
                rows = _receive(process, pipe, time.monotonic() + patience)
            lost = {"subject": job.label, "timer": job.timer, "error": "its process died or hung"}
            yield [lost | dataclasses.asdict(job.cases[0])] if rows is None else rows
        for _, process, _ in workers:  # Only now: tearing down a CUDA context disturbs a timing.
            process.kill()
            process.join()


def _receive(process: Any, pipe: Connection, deadline: float) -> list[Row] | None:
    try:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
    except EOFError:
        pass
    process.kill()
    return None
