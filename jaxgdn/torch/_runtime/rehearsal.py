"""Runs code that calls operations without launching any, to compile what it will need."""

import concurrent.futures
import contextlib
import contextvars
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tqdm import tqdm

from interop import plugin
from jaxgdn._core import backends
from jaxgdn.torch._runtime import direct, routes
from jaxgdn.torch._runtime.compile import compiled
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
    forms, count = {}, 0
    for planned, tensors in calls:
        family = planned.program.backend.family
        if family.launches_mosaic and not plugin.obstacle():
            forms[direct.sketch(planned)[0]] = planned.device.index or 0
        elif family is backends.TRITON:  # It compiles when first called, here on padding alone.
            given = [
                torch.empty_strided(
                    x.shape, x.stride(), dtype=x.dtype, device=planned.device
                ).fill_(-1)
                if x is not None and x.is_meta
                else x
                for x in tensors
            ]
            routes.route(planned)(given, [])
            count += 1
    # Lowering needs the GIL, so it stays on this thread, where Ctrl-C can stop it.
    threads, jobs = concurrent.futures.ThreadPoolExecutor(os.cpu_count()), []
    try:
        for pair in tqdm(forms.items(), "jaxgdn: compiling", unit="form", disable=not progress):
            compiled(*pair).lower()
            jobs.append(threads.submit(compiled(*pair).get))
        for job in jobs:
            job.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return count + len(forms)
