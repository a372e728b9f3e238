"""The front end for tensors, which gives `jaxgdn.torch` the functions that JAX has too."""

import functools
from typing import Any

import torch
from torch import Tensor

from interop import gradients
from jaxgdn._compat import ragged
from jaxgdn._ops import dispatcher
from jaxgdn._ops.functions import Functions
from jaxgdn.torch._ops import bridges
from jaxgdn.torch._ops.cache import ReplayCache
from jaxgdn.torch._runtime import plan
from pallas_kernels.spec import Array, Device, Ring


class Torch(Functions):
    is_torch, xp, Cache = True, torch, ReplayCache
    run, validate = staticmethod(bridges.run), staticmethod(bridges.validate)
    differentiable, describe = staticmethod(bridges.differentiable), staticmethod(plan.describe)

    @functools.wraps(Functions.gated_delta_rule)
    def gated_delta_rule(self, q: Any, k: Any, v: Any, *gates: Any, **options: Any) -> Any:
        options["segment_ids"] = _renumbered(options.get("segment_ids"))
        return super().gated_delta_rule(*map(_autocast, (q, k, v)), *gates, **options)

    def join(self, state: Any, pool: Array, ring: Ring | None) -> Any:
        return state

    def device_of(self, array: Any = None) -> Device:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return plan.device_of(default if array is None else array.device)

    @staticmethod
    def as_int32(x: Any) -> Any:
        return x if x is None or x.dtype == torch.int32 else plan.dense_copy(x)

    def inherit(self, array: Tensor, source: Tensor) -> None:
        gradients.mark([array], gradients.tracked([source]))


TORCH = Torch()


def _renumbered(ids: Any) -> Any:
    """The same documents in int32. Wider ids would otherwise be clamped, and so might merge."""
    if not isinstance(ids, Tensor) or ids.dtype != torch.int64 or not ids.ndim:
        return ids
    return ((ids != ids.roll(1, -1)).cumsum(-1, dtype=torch.int32) + 1) * (ids != 0)


def _autocast(x: Any) -> Any:
    """In the dtype of autocast if that is on, as for torch's attention."""
    kind = x.device.type if isinstance(x, Tensor) and x.is_floating_point() else None
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


class Dispatcher(dispatcher.Dispatcher):
    """`jaxgdn.Dispatcher` over the functions of `jaxgdn.torch`."""

    _front = TORCH


class RaggedVerifyLayout(ragged.RaggedVerifyLayout):
    """`jaxgdn.RaggedVerifyLayout` with tensors."""

    @staticmethod
    def _library() -> Any:
        return torch
