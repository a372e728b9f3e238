"""Launches a kernel body over named buffers, on the GPU or in Pallas's interpreter."""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.compat import Ref

#: Streaming multiprocessors of an H100 or H200. Heuristics use it; no result depends on it.
SM_COUNT = 132
SMEM_BYTES = 227 * 1024

#: Set while tracing for the interpreter, which cannot run inline PTX.
interpreting = contextvars.ContextVar("interpreting", default=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strided:
    """Stands in for an array that is not dense or not aligned, which JAX has no way to express.

    From `offset` on, the flat `parent` is cut into rows of `stride` elements. The array is the
    start of each row, reshaped to `stored` and then transposed by `axes`. Kernels see it as an
    ordinary reference.
    """

    parent: Any
    offset: int = dataclasses.field(metadata={"static": True})
    stride: int = dataclasses.field(metadata={"static": True})
    stored: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored[axis] for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.stored)

    @property
    def dtype(self) -> np.dtype:
        return self.parent.dtype

    def reshape(self, *shape: int) -> "Strided":
        """Regroups the axes. The first must keep its size unless the rows are adjacent."""
        adjacent = self.stride == math.prod(self.stored[1:])
        assert self.axes == tuple(range(self.ndim)) and (adjacent or shape[0] == self.stored[0])
        stride = math.prod(shape[1:]) if adjacent else self.stride
        return Strided(self.parent, self.offset, stride, shape, tuple(range(len(shape))))

    def view(self, parent: Ref) -> Ref:
        rows = parent.at[self.offset :].reshape(self.stored[0], self.stride)
        width = math.prod(self.stored[1:])
        ref = rows.at[:, 0] if self.ndim == 1 else rows.at[:, :width].reshape(self.stored)
        return ref if self.axes == tuple(range(self.ndim)) else ref.transpose(self.axes)


Buffer = jax.Array | Strided
Results = dict[str, Any]


def launch(
    body: Callable[..., None],
    *,
    name: str,
    blocks: int,
    reads: Mapping[str, Buffer],
    updates: Mapping[str, Buffer] | None = None,
    outputs: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    scratch: Mapping[str, Any] | None = None,
    cluster: int = 1,
    warpgroups: int = 1,
) -> Results:
    """Runs `body(refs, block)` once for each block, and returns the outputs and the updates.

    `refs` has one attribute for each name in `reads`, `updates`, `outputs` and `scratch`.
    The grid is flat because only CUDA's first axis passes 65,535.
    Consecutive runs of `cluster` blocks are scheduled together and may share a cluster barrier.

    No barriers are inserted for the body: it calls `intrinsics.sync` where threads hand over.
    """
    given = {**reads, **(updates or {})}
    dense = {k: x.parent if isinstance(x, Strided) else x for k, x in given.items()}
    inputs = {k: dense[k] for k in reads}
    in_place = {k: jax.new_ref(dense[k]) for k in updates or {}}
    outputs = outputs or {}

    def kernel(*buffers: Ref, **scratch_refs: Ref) -> None:
        refs = in_place | scratch_refs
        refs |= zip([*inputs, *outputs], buffers, strict=True)
        refs |= {k: x.view(refs[k]) for k, x in given.items() if isinstance(x, Strided)}
        block = lax.axis_index("block")
        if cluster > 1:
            block = block * cluster + lax.axis_index("cluster")
        body(SimpleNamespace(**refs), block)

    mesh: dict[str, Any] = {"grid": (blocks // cluster,), "grid_names": ("block",)}
    if cluster > 1:
        mesh |= {"cluster": (cluster,), "cluster_names": ("cluster",)}
    if warpgroups > 1:
        mesh |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    with jax.enable_x64(False):
        results = plgpu.kernel(
            kernel,
            out_type=tuple(outputs.values()),
            scratch_types=scratch or {},
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,
                approx_math=True,
                reduction_scratch_bytes=0,
            ),
            interpret=plgpu.InterpretGPUParams() if interpreting.get() else None,
            kernel_name=f"jaxgdn_{name}",
            **mesh,
        )(*inputs.values())

    def frozen(k: str) -> Buffer:
        value, like = jax.freeze(in_place[k]), given[k]
        return dataclasses.replace(like, parent=value) if isinstance(like, Strided) else value

    return dict(zip(outputs, results, strict=True)) | {k: frozen(k) for k in in_place}


def unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """The coordinates of a flat, non-negative index. The first is not wrapped."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(lax.rem(index, size))
        index = lax.div(index, size)
    return [index, *reversed(coordinates)]


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple
