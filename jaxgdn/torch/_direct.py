"""The direct route: Mosaic kernels on the caller's own memory and stream."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch

from interop import direct
from jaxgdn import _operation
from jaxgdn.torch import _views
from jaxgdn.torch._call import Call, Route, Tensors, dense_copy

#: A view's offset from its boundary is compiled in, and slices such as `slots[i:]` can have dozens.
#: So only this many placements of a call's tensors get a kernel of their own.
PLACEMENTS = 2
_placements: dict[Any, list[Any]] = collections.defaultdict(list)


def route(call: Call, tensors: Tensors) -> Route:
    device, tokens, capacity = next(iter(tensors.values())).device, 0, 0
    if call.buckets:
        tokens = len(tensors[call.buckets.names[0]])
        capacity = call.buckets.capacity(tokens)
    types, copied = _placed(call, tensors, tokens, capacity)
    staged = [n for n in call.into if not _views.is_plain(tensors[n])]
    given = [name for name in tensors if name not in staged] + ["count"] * (capacity > tokens)
    returns = *call.returns, *staged
    signature = call.operation, call.backend, tuple(call.options.items()), tuple(types.items())
    program, mask = _program(*signature, device, tuple(given), returns), -_views.BOUNDARY
    if not copied and not staged and capacity == tokens:
        return lambda _, addresses: program([address & mask for address in addresses])

    def trimmed(name: str, result: torch.Tensor) -> torch.Tensor:
        if not call.buckets or capacity == tokens:
            return result
        rows = call.buckets.rows.get(name)
        return result[: rows(tokens, call.inputs) if rows else len(result) // capacity * tokens]

    def with_extras(tensors: Sequence[torch.Tensor | None], _: list[int]) -> list[torch.Tensor]:
        x = call.adapt(tensors)
        x |= {name: dense_copy(x[name]) for name in copied}
        if capacity > tokens:
            x["count"] = torch.full((1,), tokens, dtype=torch.int32, device=device)
        results = program([x[name].data_ptr() & mask for name in given])
        named = {name: trimmed(name, y) for name, y in zip(returns, results, strict=True)}
        for name in staged:
            x[name].copy_(named[name])
        return [named[name] for name in call.returns]

    return with_extras


def _placed(
    call: Call, tensors: Tensors, tokens: int, capacity: int
) -> tuple[dict[str, Any], list[str]]:
    """`_types` for the tensors as they lie or, past `PLACEMENTS`, with offset inputs copied."""
    types, copied = _types(call, tensors, tokens, capacity, realign=False)
    shapes = [(name, kind.shape, kind.dtype) for name, kind in types.items()]
    known = _placements[call.operation, *shapes]
    if types not in known:
        if len(known) >= PLACEMENTS:
            return _types(call, tensors, tokens, capacity, realign=True)
        known.append(types)
    return types, copied


def _types(
    call: Call, tensors: Tensors, tokens: int, capacity: int, realign: bool
) -> tuple[dict[str, Any], list[str]]:
    """The type under which the kernels see each input, and the inputs that must be copied."""
    types, copied = {}, []
    for name, arg in call.inputs.items():
        per_token = call.buckets and name in call.buckets.names
        rows = arg.shape[0] // tokens * capacity if per_token else arg.shape[0]
        types[name] = _views.describe(name, tensors[name], rows)
        is_updated = name in call.operation.updates
        moves = realign and not is_updated and tensors[name].data_ptr() % _views.BOUNDARY
        if types[name] is not None and not moves:
            continue
        if is_updated:
            raise ValueError(
                f"`{arg.name}` is updated in place, so it must be dense within each slot, and each "
                f"slot must start on a multiple of {_views.VECTOR_BYTES} bytes; got strides "
                f"{arg.strides} at storage offset {tensors[name].storage_offset()}"
            )
        dtype = arg.dtype if tensors[name].is_floating_point() else "int32"
        types[name] = jax.ShapeDtypeStruct((rows, *arg.shape[1:]), dtype)
        copied.append(name)
    if capacity > tokens:
        types["count"] = jax.ShapeDtypeStruct((1,), "int32")
    return types, copied


@functools.cache
def _program(
    operation: _operation.Operation,
    backend: str,
    options: Any,
    types: Any,
    device: torch.device,
    given: tuple[str, ...],
    returns: tuple[str, ...],
) -> direct.Program:
    function = functools.partial(_operation.run, operation, backend, False, options)
    return direct.Program(direct.schedule(function, dict(types)), device, given, returns)
