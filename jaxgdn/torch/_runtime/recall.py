"""Finds what was made for tensors like these, without describing them anew for every call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch._C._dynamo.guards import TensorGuards

from jaxgdn.torch._runtime.plan import BOUNDARY, Tensors

#: How many signatures of each operation keep their plans.
PLANS = 4096

T = TypeVar("T")


class Recall(Generic[T]):
    """Caches `make(settings, offsets, *layouts)`. An absent tensor has None for both.

    Reading a tensor's layout from Python takes over half a microsecond. So the guard that
    torch.compile uses first compares all of them with those of the last such call.
    """

    def __init__(self, make: Callable[..., T]) -> None:
        self._made = functools.lru_cache(maxsize=PLANS)(make)
        self._last = functools.lru_cache(maxsize=PLANS)(lambda *_: [(None, None)])

    def find(self, tensors: Tensors, settings: Hashable) -> tuple[T, list[int]]:
        """Also returns the addresses of the tensors that are not None."""
        given, addresses = [], []
        offsets: list[int | None] = []
        for x in tensors:
            if x is None:
                offsets.append(None)
            else:
                given.append(x)
                addresses.append(address := x.data_ptr())
                offsets.append(address % BOUNDARY)
        cell: list[Any] = self._last(settings, *offsets)
        matches, found = cell[0]
        if not (matches and matches(*given)):
            layouts = [
                None if x is None else (x.shape, x.dtype, x.stride(), x.device) for x in tensors
            ]
            found = self._made(settings, tuple(offsets), *layouts)
            if len({*map(id, given)}) == len(given):  # A guard never passes one tensor twice.
                guard = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
                cell[0] = guard.check, found  # One store, since threads share it.
        return found, addresses
