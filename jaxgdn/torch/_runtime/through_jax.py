"""The route through DLPack, on which JAX runs the call. It is slow, and serves every backend."""

import functools
from typing import Any

import torch

from interop import dlpack
from interop.interrupts import uninterrupted
from jaxgdn._core import from_jax
from jaxgdn._core.contracts import Arg
from jaxgdn._core.operands import INT32_MAX
from jaxgdn._core.signature import Field
from jaxgdn._ops.indexing import written_slots
from jaxgdn._ops.moe.api import GATING, PREPARE, ROUTE
from jaxgdn.torch._runtime.plan import Plan, Tensors, dense_copy, describe
from pallas_kernels.spec import Sorting

#: Outside every pool, and past every expert.
PADDING = INT32_MAX


@torch.no_grad()
def run(plan: Plan, tensors: Tensors, _: Any = None, *, pads: bool = True) -> list[Any]:
    """JAX sees only the slots in use, so a pool of any size and stride is never copied whole.

    With `pads`, tokens and rows are padded to powers of two, so that few sizes are compiled.
    """
    if plan.program.operation is ROUTE:
        return _route(plan, tensors)
    given = plan.viewed(tensors)
    inputs, pools = given.copy(), [i for i, x, _ in plan.operands if x.first_axis == "slots"]
    sizes = {field.operand.axes.split()[0]: arg.shape[0] for _, field, arg in plan.operands}
    for i, field, arg in plan.operands:
        if i not in pools and field.role != "states" and not given[i].is_floating_point():
            inputs[i] = dense_copy(given[i])
        if field.varies and pads:
            inputs[i] = _padded(inputs[i], field, arg, sizes)
    if pools:
        named = [i for i, field, _ in plan.operands if field.role in ("slots", "save slots")]
        slots, count = inputs[named[0]], len(given[pools[0]])
        if len(named) > 1:
            slots = written_slots(torch, count, slots, inputs[named[1]])
        live = (slots >= 0) & (slots < count)
        places = torch.where(live, torch.arange(len(slots), device=plan.device), -1).int()
        for i, own in zip(named, places.chunk(len(named)), strict=True):
            inputs[i] = own
        if len(named) > 1:  # A save to a row's own slot must still look like one.
            rows, saved = (inputs[i] for i in named)
            same = torch.eq(*slots.chunk(2))
            inputs[named[1]] = torch.where(same, rows, saved)
            live[len(rows) :] &= ~same
        for i in pools:
            inputs[i] = given[i][slots.clamp(0, count - 1)]
    with plan.program.lowering():
        padded, updated = dlpack.wrap(
            functools.partial(from_jax.stage, plan.program, False, False)
        )(inputs)
    results = [x and y[: x.shape[0]] for x, y in zip(plan.results, padded, strict=True)]
    writes = [
        (given[i], slots[live], new[live]) if i in pools else (given[i], ..., new[: len(given[i])])
        for i, new in enumerate(updated)
        if new is not None
    ]
    # Outside inference mode, a tensor that was made inside refuses a write.
    with uninterrupted(), torch.inference_mode():
        for tensor, index, rows in writes:
            tensor[index] = rows
        if plan.into:
            tensors[-1].copy_(results.pop(0))
    return results


def _padded(x: torch.Tensor, field: Field, arg: Arg, sizes: dict[str, int]) -> torch.Tensor:
    axis = "tokens" if field.first_axis == "routes" and "tokens" in sizes else field.first_axis
    size = sizes[axis]
    more = size and ((1 << (size - 1).bit_length()) - size) * (sizes[field.first_axis] // size)
    if field.role == "offsets":
        x = torch.where(x > sizes["tokens"], PADDING, x)
        return torch.cat([x, x[-1:].expand(more)])
    fill = 0 if x.is_floating_point() else PADDING
    return torch.cat([x, x.new_full((more, *arg.shape[1:]), fill)]) if more else x


def _route(plan: Plan, tensors: Tensors) -> list[Any]:
    """In two steps, or the padding's tokens would be counted among the routes."""
    program, experts = plan.program, tensors[0].shape[1]
    gating = program._replace(operation=GATING, backend=GATING.backends[program.backend.name])
    weights, ids = run(plan._replace(program=gating, results=plan.results[:2]), tensors)
    backend, flat = PREPARE.backends[program.backend.name], ids.flatten()
    sort = program._replace(operation=PREPARE, backend=backend, options=tuple(Sorting(experts)))
    return [weights, ids, *run(Plan(sort, [describe("ids", flat)], plan.results[2:], None), [flat])]
