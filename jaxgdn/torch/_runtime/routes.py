"""Picks how a planned call runs: launched directly, by Triton, or by JAX through DLPack."""

import functools
from typing import Any

import torch

from interop import plugin
from jaxgdn._core import backends, contracts
from jaxgdn.torch._runtime import direct, through_jax
from jaxgdn.torch._runtime.direct import Route
from jaxgdn.torch._runtime.plan import Plan, Tensors, dense_copy
from pallas_kernels.spec import FLOATS
from pallas_kernels.triton import launch as triton


def route(plan: Plan, pads: bool = True) -> Route:
    family = plan.program.backend.family
    if plan.is_empty:
        return lambda *_: plan.allocate(torch.zeros)  # A CUDA graph can capture this.
    if plan.device.type == "meta":
        return lambda *_: plan.allocate(torch.empty)
    if family is backends.TRITON:
        return _triton(plan)
    if family.launches_mosaic:
        if not (reason := plugin.obstacle()):
            return direct.route(plan)
        how = "calls go through DLPack, slowly and without CUDA graphs"
        backends.warn_once(f"{how}, because {reason}")
    return functools.partial(through_jax.run, plan, pads=pads)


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
