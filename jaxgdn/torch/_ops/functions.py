"""The front end for tensors, which gives `jaxgdn.torch` the functions that JAX has too."""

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
    describe = staticmethod(plan.describe)

    def join(self, state: Any, pool: Array, ring: Ring | None) -> Any:
        return state

    def device_of(self, array: Any = None) -> Device:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return plan.device_of(default if array is None else array.device)

    @staticmethod
    def as_int32(x: Any) -> Any:
        return x if x is None or x.dtype == torch.int32 else plan.dense_copy(x)

    def whole(self, array: Tensor) -> Tensor:
        return array

    def inherit(self, array: Tensor, source: Tensor) -> None:
        gradients.mark([array], gradients.tracked([source]))


TORCH = Torch()


class Dispatcher(dispatcher.Dispatcher):
    """`jaxgdn.Dispatcher` over the functions of `jaxgdn.torch`."""

    _front = TORCH


class RaggedVerifyLayout(ragged.RaggedVerifyLayout):
    """`jaxgdn.RaggedVerifyLayout` with tensors."""

    @staticmethod
    def _library() -> Any:
        return torch
