"""Arrays that are not dense or not aligned, which JAX has no way to express."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.compat import Ref

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Stands in for such an array. Kernels see it as an ordinary reference.

    From `offset` on, the flat `parent` is cut into rows of `stride` elements. The array is the
    start of each row, reshaped to `extents`, cut short by `gaps` and then transposed by `axes`.
    """

    parent: Any
    offset: int = dataclasses.field(metadata=_STATIC)
    stride: int = dataclasses.field(metadata=_STATIC)
    extents: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    axes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    #: Whether each launch passes the offset. Otherwise it is compiled in.
    floats: bool = dataclasses.field(default=False, metadata=_STATIC)
    #: How much of each of the `extents` lies past the array. Empty if none does.
    gaps: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)

    @classmethod
    def dense(cls, like: Any) -> "View":
        return cls(like, 0, math.prod(like.shape[1:]), like.shape, tuple(range(like.ndim)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[i] - (self.gaps[i] if self.gaps else 0) for i in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def dtype(self) -> np.dtype:
        return self.parent.dtype

    @property
    def is_dense(self) -> bool:
        plain = self.axes == tuple(range(self.ndim)) and not self.gaps
        return plain and self.stride == math.prod(self.extents[1:])

    def reshape(self, *shape: int) -> "View":
        """Regroups the axes. The first must keep its size unless the view is dense."""
        assert self.is_dense or (shape[0] == self.extents[0] and self.shape == self.extents)
        stride = math.prod(shape[1:]) if self.is_dense else self.stride
        return dataclasses.replace(
            self, stride=stride, extents=shape, axes=tuple(range(len(shape)))
        )

    def within(self, parent: Ref, offset: Any) -> Ref:
        ref = parent.at[pl.ds(offset, self.extents[0] * self.stride)]
        if self.is_dense:
            return ref.reshape(self.extents) if self.ndim > 1 else ref
        rows, width = ref.reshape(self.extents[0], self.stride), math.prod(self.extents[1:])
        ref = rows.at[:, 0] if self.ndim == 1 else rows.at[:, :width].reshape(self.extents)
        if self.gaps:
            ref = ref.at[tuple(slice(self.shape[self.axes.index(i)]) for i in range(self.ndim))]
        return ref if self.axes == tuple(range(self.ndim)) else ref.transpose(self.axes)
