"""Moves each thread's run of adjacent channels, in the widest accesses that its strides allow.

A run may have several columns, such as the taps of a state. Whether the channels or the columns
are adjacent in memory, one access then moves several elements, which are sorted in registers.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.mosaic.compat import Layout, Ref, ref_type
from pallas_kernels.mosaic.intrinsics import Index, gather, scatter
from pallas_kernels.mosaic.layouts import I32, THREADS, full, per_thread
from pallas_kernels.mosaic.registers import first_element, from_elements, vector_of
from pallas_kernels.mosaic.target import fixed, interpreting
from pallas_kernels.mosaic.views import View
from pallas_kernels.spec import Array, InPlace

#: The most bytes in a run of tokens, and in one access.
RUN_BYTES, ACCESS_BYTES = 8, 16
#: The most values that a thread should hold.
REGISTERS = 64

#: An access's address, and the column and the channel of each element that it moves.
Piece = tuple[ir.Value, list[tuple[int, int]]]


class Place(NamedTuple):
    """`columns` steps along the last axis of `ref`, from each thread's `indices` on."""

    ref: Ref
    indices: Sequence[Index]
    #: The axis of the channels.
    axis: int
    columns: int = 1


@dataclasses.dataclass(frozen=True)
class Runs:
    #: The channels that a thread owns.
    length: int
    #: Every buffer starts on a multiple of this many elements.
    alignment: int

    @classmethod
    def of(cls, channels: int, dtype: Any, held: int, *buffers: Any) -> "Runs":
        """For a kernel that holds `held` values of each channel."""
        room = 1 << (max(REGISTERS // held, 1).bit_length() - 1)
        arrays = [x.value if isinstance(x, InPlace) else x for x in buffers]
        offsets = [x.offset for x in arrays if isinstance(x, View)]
        length = math.gcd(channels, room, max(RUN_BYTES // dtype.itemsize, 1))
        return cls(*fixed((length, math.gcd(ACCESS_BYTES // 2, *offsets))))

    @property
    def size(self) -> int:
        """The channels that a block owns."""
        return THREADS * self.length

    @property
    def layout(self) -> Layout:
        return per_thread(self.size, self.length)

    def load(self, place: Place) -> list[jax.Array]:
        """A value for each column. All must exist: with no mask, many loads can be in flight."""
        if interpreting():
            indices = self._each_element(place)
            return list(gather(place.ref, indices, jnp.full(indices[0].shape, True), None))

        def run(pieces: Iterator[Piece], element: ir.Type) -> list[Any]:
            found: dict[tuple[int, int], ir.Value] = {}
            for pointer, names in pieces:
                kind = ir.VectorType.get((len(names),), element)
                loaded = llvm.load(kind, pointer, alignment=mgpu.bytewidth(kind))
                found |= {name: vector.extract(loaded, [], [i]) for i, name in enumerate(names)}
            columns = [[found[j, c] for c in range(self.length)] for j in range(place.columns)]
            return [from_elements(column, result) for column in columns]

        result = plgpu.ShapeDtypeStruct((self.size,), place.ref.dtype, layout=self.layout)
        return self._inline(run, place, [], [result] * place.columns)

    def store(self, place: Place, values: Sequence[jax.Array], mask: jax.Array) -> None:
        """Stores a value in each column, in the threads for which `mask` holds."""
        values = [x.astype(place.ref.dtype) for x in values]
        if interpreting():
            indices = self._each_element(place)
            mask = jnp.broadcast_to(jnp.repeat(mask, self.length), indices[0].shape)
            return scatter(place.ref, indices, jnp.stack(values), mask, None)

        def run(pieces: Iterator[Piece], _: ir.Type, live: ir.Value, *columns: ir.Value) -> None:
            with mgpu.when(first_element(live)):
                for pointer, names in pieces:
                    piece = vector_of([vector.extract(columns[j], [], [c]) for j, c in names])
                    llvm.store(piece, pointer, alignment=mgpu.bytewidth(piece.type))

        self._inline(run, place, [(mask, per_thread()), *((x, self.layout) for x in values)], None)

    def _each_element(self, place: Place) -> list[jax.Array]:
        """Indices [columns, channels], for the interpreter."""
        indices = [jnp.repeat(jnp.broadcast_to(i, THREADS), self.length) for i in place.indices]
        indices[place.axis] += jnp.arange(self.size) % self.length
        indices[-1] += jnp.arange(place.columns)[:, None]
        return list(jnp.broadcast_arrays(*indices))

    def _inline(
        self, run: Callable[..., Any], place: Place, more: list[tuple[Array, Layout]], results: Any
    ) -> Any:
        """Calls `run(pieces, element type, *registers)`, with a register for each of `more`."""
        ref, order = place.ref, range(len(place.indices))
        *earlier, last = getattr(ref, "transforms", None) or [None]
        if hasattr(last, "permutation"):  # Inline code cannot take a transposed reference.
            ref, order = dataclasses.replace(ref, transforms=tuple(earlier)), last.permutation
        given = [(full([THREADS], i, dtype=I32), per_thread()) for i in place.indices] + more
        types = ref_type(writes=results is None), *(layout for _, layout in given)

        @plgpu.inline_mgpu(arg_types=types, return_type=results)
        def inline(_: Any, memref: ir.Value, *arrays: Any) -> Any:
            kind, i64 = ir.MemRefType(memref.type), ir.IntegerType.get_signless(64)
            strides = [kind.get_strides_and_offset()[0][axis] for axis in order]
            registers, element = [x.registers.item() for x in arrays], kind.element_type
            indices = [arith.extsi(i64, first_element(i)) for i in registers[: len(strides)]]
            offset = mgpu.utils.dyn_dot(indices, [mgpu.c(stride, i64) for stride in strides])
            start = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [offset], element)
            pieces = (
                (mgpu.utils.getelementptr(start, [distance], element), names)
                for distance, names in self._pieces(place, strides)
            )
            return run(pieces, element, *registers[len(strides) :])

        return inline(ref, *(plgpu.layout_cast(x, layout) for x, layout in given))

    def _pieces(self, place: Place, strides: list[int]) -> Iterator[tuple[int, list[Any]]]:
        """Cuts a thread's elements into aligned vectors, each with its distance from the first."""
        # What each index is known to be a multiple of.
        factors = [i if isinstance(i, int) else 1 for i in place.indices]
        factors[place.axis] = self.length
        steps = (factor * stride for factor, stride in zip(factors, strides, strict=True))
        widest = math.gcd(self.alignment, ACCESS_BYTES // place.ref.dtype.itemsize, *steps)
        left = {
            column * strides[-1] + channel * strides[place.axis]: (column, channel)
            for column in range(place.columns)
            for channel in range(self.length)
        }
        while left:
            first = min(left)
            count = math.gcd(widest, first)
            while any(first + i not in left for i in range(count)):
                count //= 2
            yield first, [left.pop(first + i) for i in range(count)]
