"""The direct route: Mosaic kernels on the caller's own memory and stream."""

from collections.abc import Callable
from typing import Any

import torch

from interop.interrupts import uninterrupted
from interop.launch import Kernel, Launches
from jaxgdn._core import contracts
from jaxgdn.torch._runtime import views
from jaxgdn.torch._runtime.compile import Form, compiled
from jaxgdn.torch._runtime.plan import BOUNDARY, Plan, Tensors, dense_copy
from pallas_kernels.mosaic.launch import FIRST_WORD
from pallas_kernels.mosaic.target import Sketch

#: Takes the caller's tensors, and the addresses of those that are not None. Returns the results.
Route = Callable[[Tensors, list[int]], list[Any]]


def sketch(plan: Plan) -> tuple[Form, Sketch, list[int]]:
    """What to compile, what each launch passes, and the operands that must be copied first."""
    seen: list[Any] = [None] * len(plan.args)
    types, copied, result = seen.copy(), [], Sketch()
    for i, field, arg in plan.operands:
        most = views.capacity(field) or arg.shape[0]
        message = f"`{arg.name}` has {arg.shape[0]} rows, and a call can have {most}"
        contracts.require(arg.shape[0] <= most, message)
        if not (view := views.as_it_lies(field, arg)):
            contracts.require(
                field.first_axis != "slots" and not field.updated,
                f"`{arg.name}` is used where it lies, so it must be dense within each slot, and "
                f"each slot must start on a multiple of {views.VECTOR_BYTES} bytes; got strides "
                f"{arg.strides}, from {arg.offset % views.VECTOR_BYTES} bytes past such a start",
            )
            view = views.as_a_copy(field, arg)
            copied.append(i)
        seen[i], types[i] = view, views.for_any_size(field, view)
    plan.program.apply(seen, result)
    program = plan.program._replace(deterministic=False)  # That only steers the choice of backend.
    return Form(program, tuple(types), tuple(result.choices)), result, copied


def route(plan: Plan) -> Route:
    form, sizes, copied = sketch(plan)
    schedule, launchers = compiled(form, plan.device.index or 0).get()
    first, into = len(plan.operands), plan.into
    outputs = [output for launch in sizes.launches for output in launch.outputs]
    types = {n: (x.shape, getattr(torch, x.dtype.name)) for n, x in enumerate(outputs, first)}
    numbers = iter(schedule.results)
    results: list[Any] = [x and next(numbers) for x in plan.results]
    types |= {n: (x.shape, types[n][1]) for n, x in zip(results, plan.results, strict=True) if x}

    # A call's buffers are its operands, the caller's output if a kernel can write it, and the rest.
    writable = into and not into.offset and contracts.is_contiguous(into)
    given = [results.pop(0)] if writable else []
    new = [n for n in types if n not in given]
    order = [*range(first), *given, *new]
    kernels = [
        Kernel(
            launcher,
            [order.index(n) for n in buffers],
            [*[0] * (FIRST_WORD - len(buffers)), *words],
        )
        for launcher, (_, buffers), (words, _) in zip(
            launchers, schedule.kernels, sizes.launches, strict=True
        )
    ]
    run: Callable[[list[int]], Any] = Launches(kernels, [types[n] for n in new], plan.device)
    updated = {n for n, (_, field, _) in enumerate(plan.operands) if field.updated}
    if sum(not updated.isdisjoint(buffers) for _, buffers in schedule.kernels) > 1:
        run = uninterrupted()(run)
    places, mask = [n and new.index(n) for n in results], -BOUNDARY

    def launch(_: Tensors, addresses: list[int]) -> list[Any]:
        made = run([address & mask for address in addresses])
        return [None if i is None else made[i] for i in places]

    def with_copies(tensors: Tensors, _: list[int]) -> list[Any]:
        held = [dense_copy(x) if i in copied else x for i, x in enumerate(tensors) if x is not None]
        made = launch(held, [x.data_ptr() for x in held[: first + len(given)]])
        if into and not given:
            with torch.inference_mode():  # Outside it, a tensor made inside refuses a write.
                tensors[-1].copy_(made.pop(0))
        return made

    return with_copies if copied or (into and not given) else launch
