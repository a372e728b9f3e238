"""Picks how a checked call on tensors runs: launched directly, or by JAX through DLPack."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from interop import dlpack, plugin
from jaxgdn import _backends
from jaxgdn.torch import _direct
from jaxgdn.torch._call import Call, Route, Tensors, dense_copy
from pallas_kernels.portable import launch as portable


def route(call: Call, tensors: Tensors) -> Route:
    call.operation.refuse(call.backend, _backends.hardware_obstacle(call.backend, call.target))
    if not tensors.get("slots", next(iter(tensors.values()))).numel():
        return lambda *_: call.outputs(torch.zeros)  # A CUDA graph can capture an empty batch.
    if call.backend == "triton":
        return _triton(call, tensors)
    if call.backend.startswith("mosaic"):
        if not (reason := plugin.obstacle()):
            return _direct.route(call, tensors)
        _warn_slow(reason)
    return functools.partial(_through_dlpack, call)


def _triton(call: Call, tensors: Tensors) -> Route:
    """Triton's own launcher, which uses torch's current stream."""

    def usable(name: str, tensor: torch.Tensor) -> bool:
        dense = (tensor[0] if name in portable.STRIDED else tensor).is_contiguous()
        return dense and tensor.dtype not in (torch.int64, torch.bool)

    copied = [name for name in call.inputs if not usable(name, tensors[name])]
    for name in set(copied) & set(call.operation.updates):
        raise ValueError(f"`{call.inputs[name].name}` must be contiguous for the triton backend")
    x = tensors | {name: dense_copy(tensors[name]) for name in copied}
    strides = {name: x[name].stride(0) for name in call.inputs}
    plan = portable.plan(call.inputs, strides, call.options["rule"])

    def launch(tensors: Sequence[torch.Tensor | None], _: list[int]) -> list[torch.Tensor]:
        x = call.adapt(tensors)
        x |= {name: dense_copy(x[name]) for name in copied}
        out = x["out"] if call.into else x["qkv"].new_empty(plan.out_shape)
        operands = [x.get(name, x["slots"]) for name in plan.operands]
        with torch.cuda.device(out.get_device()):
            plan.kernel[(plan.programs,)](*operands, out, **plan.constants)
        return [] if call.into else [out]

    return launch


@torch.no_grad()
def _through_dlpack(call: Call, tensors: Sequence[Any], _: list[int]) -> list[torch.Tensor]:
    """JAX sees only the slots in use, so a pool of any size and stride is never copied whole."""
    x = call.adapt(tensors)
    inputs = {
        k: x[k] if x[k].is_floating_point() else dense_copy(x[k])
        for k in call.inputs
        if k not in call.operation.updates
    }
    updated = [name for name in call.operation.updates if name in x]
    if updated:
        slots, count = inputs["slots"], len(x[updated[0]])
        live = (slots >= 0) & (slots < count)
        inputs |= {name: x[name][slots.clamp(0, count - 1)] for name in updated}
        rows = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
        inputs["slots"] = torch.where(live, rows, -1)
    results = dlpack.wrap(call.function(call.backend))(inputs)
    for name in updated:
        x[name][slots[live]] = results[name][live]
    for name in call.into:
        x[name].copy_(results[name])
    return [results[name] for name in call.returns]


@functools.cache
def _warn_slow(reason: str) -> None:
    message = f"jaxgdn: calls go through DLPack, slowly and without CUDA graphs, because {reason}"
    warnings.warn(message, _backends.FallbackWarning, stacklevel=2)
