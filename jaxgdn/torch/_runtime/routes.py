"""Picks how a planned call runs: launched directly, by Triton, or by JAX through DLPack."""

import functools
from typing import Any

import torch

from interop import dlpack, plugin
from jaxgdn._core import backends, contracts, operation
from jaxgdn.torch._runtime import direct
from jaxgdn.torch._runtime.direct import Route
from jaxgdn.torch._runtime.plan import Plan, Tensors, dense_copy
from pallas_kernels.spec import FLOATS
from pallas_kernels.triton import launch as triton


def route(plan: Plan) -> Route:
    family = plan.program.backend.family
    if plan.is_empty:
        return lambda *_: plan.allocate(torch.zeros)  # A CUDA graph can capture this.
    if family is backends.TRITON:
        return _triton(plan)
    if family is backends.MOSAIC:
        if not (reason := plugin.obstacle()):
            return direct.route(plan)
        how = "calls go through DLPack, slowly and without CUDA graphs"
        backends.warn_once(f"{how}, because {reason}")
    return functools.partial(_through_dlpack, plan)


def _triton(plan: Plan) -> Route:
    """Triton's own launcher, which uses torch's current stream."""
    copied = []
    for i, field, arg in plan.operands:
        # The kernels take a stride between the rows of tokens and of states, and no other.
        strided = arg.dtype_name in FLOATS and (field.varies or field.updated)
        if not contracts.is_contiguous(arg, int(strided)) or arg.dtype_name not in (
            *FLOATS,
            "int32",
        ):
            message = f"`{arg.name}` must be contiguous for the triton backend"
            contracts.require(not field.updated, message)
            copied.append(i)
    signature, options = plan.program.operation.signature, plan.program.options

    def size(*operands: Any, rule: Any, out_dtype: Any) -> triton.Call:
        return triton.call(lambda x: x.stride(0), *operands, rule=rule)

    def launch(tensors: Tensors, _: list[int]) -> list[Any]:
        x = [dense_copy(y) if i in copied else y for i, y in enumerate(plan.viewed(tensors))]
        call, results = signature.call(size, [*x, *options]), plan.allocate(torch.empty)
        with torch.cuda.device(plan.device):
            out = tensors[-1] if plan.into else results[0]
            call.kernel[(call.programs,)](*call.operands, out, **call.constants)
        return results

    return launch


@torch.no_grad()
def _through_dlpack(plan: Plan, tensors: Tensors, _: list[int]) -> list[Any]:
    """JAX sees only the slots in use, so a pool of any size and stride is never copied whole."""
    given = plan.viewed(tensors)
    inputs, pools = (
        given.copy(),
        [i for i, field, _ in plan.operands if field.first_axis == "slots"],
    )
    for i, field, _arg in plan.operands:
        if i not in pools and not given[i].is_floating_point():
            inputs[i] = dense_copy(given[i])
        if field.name == "slots":
            slots, count = inputs[i], len(given[pools[0]])
            live, rows = (
                (slots >= 0) & (slots < count),
                torch.arange(len(slots), device=plan.device),
            )
            inputs[i] = torch.where(live, rows, -1).int()
    for i in pools:
        inputs[i] = given[i][slots.clamp(0, count - 1)]
    results, updated = dlpack.wrap(functools.partial(operation.run, plan.program))(inputs)
    for tensor, new in zip(given, updated, strict=True):
        if new is not None:
            tensor[slots[live]] = new[live]
    if plan.into:
        tensors[-1].copy_(results[0])
    return list(results[bool(plan.into) :])
