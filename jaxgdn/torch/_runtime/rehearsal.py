"""Runs code that calls operations without launching any, to compile what it will need."""

import concurrent.futures
import contextlib
import contextvars
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from tqdm import tqdm

from interop import plugin
from jaxgdn._core import backends
from jaxgdn.torch._runtime import direct, routes
from jaxgdn.torch._runtime.compile import Compiled, compiled
from jaxgdn.torch._runtime.plan import Plan, Tensors
from pallas_kernels.spec import CHUNK

Calls = list[tuple[Plan, Tensors]]


class Rehearsal(NamedTuple):
    #: Where the meta tensors are taken to be.
    device: torch.device
    calls: Calls


CURRENT: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar(
    "rehearsal", default=None
)


@contextlib.contextmanager
def rehearse(device: torch.device) -> Iterator[Calls]:
    """Within it, an operation is only checked and planned, and returns meta tensors."""
    calls: Calls = []
    token = CURRENT.set(Rehearsal(device, calls))
    try:
        yield calls
    finally:
        CURRENT.reset(token)


def blank(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def ladder(most: int, step: float = 1.2) -> list[int]:
    """Sizes up to `most`, close enough together to meet every form of a kernel."""
    return sorted({min(round(step**i), most) for i in range(math.ceil(math.log(most, step)) + 1)})


def prompt_sizes(max_batch: int, max_tokens: int) -> Iterator[tuple[int, int]]:
    """Rows and tokens. Prefill's forms follow the number of rows, and the chunks that each has."""
    for rows in ladder(max_batch):
        chunks = ladder(-(-max_tokens // (rows * CHUNK)), 1.5)
        for count in {1, *(min(rows * each * CHUNK, max_tokens) for each in chunks)}:
            yield rows, count


def compile_all(calls: Calls, progress: bool) -> int:
    """Returns how many forms there were."""
    forms: Iterable[Compiled] = _forms(calls)
    if progress:  # Without a bar, the first forms compile while the others are still being found.
        forms = tqdm(list(forms), "jaxgdn: compiling", unit="form")
    # Lowering needs the GIL, so it stays on this thread, where Ctrl-C can stop it.
    threads, jobs = concurrent.futures.ThreadPoolExecutor(os.cpu_count()), []
    try:
        for form in forms:
            kernels = form.lower().kernels
            jobs.append([threads.submit(plugin.load, x, form.device) for x, _ in kernels])
        for job in itertools.chain(*jobs):
            job.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    on_triton = [call for call in calls if call[0].program.backend.family is backends.TRITON]
    for planned, tensors in on_triton:  # It compiles when first called, here on padding alone.
        given = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=planned.device).fill_(-1)
            if x is not None and x.is_meta
            else x
            for x in tensors
        ]
        routes.route(planned)(given, [])
    return len(jobs) + len(on_triton)


def _forms(calls: Calls) -> Iterator[Compiled]:
    """Those of the Mosaic kernels, each once."""
    seen = set()
    for planned, _ in calls:
        if planned.program.backend.family.launches_mosaic and not plugin.obstacle():
            form = compiled(direct.sketch(planned)[0], planned.device.index or 0)
            if form not in seen:
                seen.add(form)
                yield form
