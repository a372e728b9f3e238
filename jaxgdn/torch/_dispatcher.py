"""The dispatcher and the ragged verify layout, on tensors."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from jaxgdn import _dispatcher, _ragged
from jaxgdn._backends import Target
from jaxgdn._contracts import Arg
from jaxgdn.torch._bridge import NARROWED, describe, target_of


class Dispatcher(_dispatcher.Dispatcher):
    """`jaxgdn.Dispatcher` over the functions of `jaxgdn.torch`."""

    def _function(self, method: str) -> Callable[..., Any]:
        return getattr(importlib.import_module("jaxgdn.torch"), method)

    def _target(self, array: Any = None) -> Target:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return target_of(default if array is None else array.device)

    def _describe(self, name: str, array: Any) -> Arg:
        return describe(name, array, narrow=name in NARROWED)


class RaggedVerifyLayout(_ragged.RaggedVerifyLayout):
    """`jaxgdn.RaggedVerifyLayout` with tensors."""

    @staticmethod
    def _library() -> Any:
        return torch
