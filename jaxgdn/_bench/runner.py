"""Runs jobs, a process each. They compile side by side, and stand still while one is timed."""

import collections
import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol

from jaxgdn._bench import autotune
from jaxgdn._bench.timing import Turn

#: A process is taken to hang after this many seconds in a turn, or between two.
TURN_SECONDS, COMPILE_SECONDS = 120, 600
#: Says what was timed, and has either times, or why it failed ("error") or was "skipped".
Row = dict[str, Any]


class Task(Protocol):
    """It is pickled, and measured in its job's process."""

    @property
    def row(self) -> Row: ...

    def measure(self, turn: Turn) -> Row: ...


class Job(NamedTuple):
    tasks: tuple[Task, ...]
    #: Folders to import the subject from.
    paths: tuple[str, ...] = ()


def run(jobs: Sequence[Job], width: int) -> Iterator[Row]:
    """Yields the result of each task as it ends. At most `width` processes exist at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "jaxgdn.torch"])  # Neither touches a device.
    waiting = collections.deque(jobs)
    workers: dict[Any, _Worker] = {}
    try:
        while waiting or workers:
            while waiting and len(workers) < width:
                worker = _Worker(context, waiting.popleft())
                workers[worker.pipe] = worker
            ready = wait(list(workers), timeout=1)
            for pipe, worker in list(workers.items()):
                if pipe in ready:
                    yield from worker.serve([w for w in workers.values() if w is not worker])
                elif time.monotonic() > worker.deadline:
                    yield from worker.give_up()
                if not worker.tasks:
                    workers.pop(pipe).end()
    finally:
        for worker in workers.values():
            worker.end()


class _Worker:
    """A job's process. It sends a result for each task, and `_TURN` around what it times."""

    def __init__(self, context: Any, job: Job) -> None:
        self.tasks = collections.deque(job.tasks)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(job, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.deadline = time.monotonic() + COMPILE_SECONDS

    def serve(self, others: Sequence["_Worker"]) -> Iterator[Row]:
        try:
            if (message := self.pipe.recv()) == _TURN:
                self._give_turn(others)
            else:
                self.tasks.popleft()
                yield message
        except (EOFError, OSError):
            yield from self.give_up()
        self.deadline = time.monotonic() + COMPILE_SECONDS

    def give_up(self) -> Iterator[Row]:
        while self.tasks:
            yield self.tasks.popleft().row | {"error": "its process died or hung"}

    def end(self) -> None:
        """Waits too, because tearing down a CUDA context would disturb the next turn."""
        self.process.kill()
        self.process.join()

    def _give_turn(self, others: Sequence["_Worker"]) -> None:
        start = time.monotonic()
        try:
            for other in others:
                other._signal(signal.SIGSTOP)
            self.pipe.send(_TURN)
            if not self.pipe.poll(TURN_SECONDS):
                raise TimeoutError
            self.pipe.recv()
        finally:
            for other in others:
                other._signal(signal.SIGCONT)
                other.deadline += time.monotonic() - start

    def _signal(self, number: int) -> None:
        if self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


_TURN = "turn"


@contextlib.contextmanager
def _turn(pipe: Connection) -> Iterator[None]:
    pipe.send(_TURN)
    pipe.recv()
    try:
        yield
    finally:
        pipe.send(_TURN)


def _work(job: Job, pipe: Connection) -> None:
    sys.path[:0] = job.paths
    turn = functools.partial(_turn, pipe)
    with contextlib.suppress(ImportError):  # A subject that needs Triton then says so.
        autotune.tune_in_turns(turn)
    for task in job.tasks:
        try:
            row = task.measure(turn)
        except Exception as error:  # A failure is a result too, and must not cost the other rows.
            cause = error.__context__ or error  # Ending a capture raises again, and says less.
            row = task.row | {"error": f"{type(cause).__name__}: {cause}"[:300]}
        gc.collect()
        if torch := sys.modules.get("torch"):
            with contextlib.suppress(RuntimeError):  # A kernel's fault is in its row already.
                torch.cuda.empty_cache()
        pipe.send(row)
    pipe.recv()
