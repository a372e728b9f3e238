"""The dispatcher and the ragged verify layout, on tensors."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from jaxgdn._compat import ragged
from jaxgdn._core.contracts import Arg
from jaxgdn._ops import dispatcher
from jaxgdn.torch._runtime.plan import describe, device_of
from pallas_kernels.spec import Device


class Dispatcher(dispatcher.Dispatcher):
    """`jaxgdn.Dispatcher` over the functions of `jaxgdn.torch`."""

    _on_torch = True

    def _function(self, method: str) -> Callable[..., Any]:
        return getattr(importlib.import_module("jaxgdn.torch"), method)

    def _device(self, array: Any = None) -> Device:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return device_of(default if array is None else array.device)

    def _describe(self, name: str, array: Any) -> Arg:
        return describe(name, array)


class RaggedVerifyLayout(ragged.RaggedVerifyLayout):
    """`jaxgdn.RaggedVerifyLayout` with tensors."""

    @staticmethod
    def _library() -> Any:
        return torch
