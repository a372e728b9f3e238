"""Takes arrays apart into a thread's registers, and puts them together again."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.mosaic.compat import Layout
from pallas_kernels.mosaic.target import interpreting


def first_element(register: ir.Value) -> ir.Value:
    return vector.extract(register, [], [0])


def elements_of(array: Any) -> list[ir.Value]:
    """For inline code: a thread's elements, register by register."""
    size = array.layout.vector_length
    return [vector.extract(x, [], [i]) for x in array.registers.flat for i in range(size)]


def vector_of(elements: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(elements),), elements[0].type), elements)


def with_registers(array: Any, registers: Sequence[ir.Value], is_signed: bool | None) -> Any:
    grid = np.asarray(registers, dtype=object).reshape(array.registers.shape)
    return mgpu.FragmentedArray(_registers=grid, _layout=array.layout, _is_signed=is_signed)


def from_elements(elements: Sequence[ir.Value], like: Any) -> Any:
    """For inline code: an array of the type `like`, from a thread's elements in their order."""
    layout = like.layout.to_mgpu()
    size, shape = layout.vector_length, layout.registers_shape(like.shape)
    vectors = [vector_of(elements[i : i + size]) for i in range(0, len(elements), size)]
    grid, signed = np.array(vectors, object).reshape(shape), mgpu.utils.is_signed(like.dtype)
    return mgpu.FragmentedArray(_registers=grid, _layout=layout, _is_signed=signed)


def words_of(array: Any) -> list[ir.Value]:
    """For inline code: the registers of a 16-bit array in the tensor cores' layout."""
    return [mgpu.utils.bitcast(x, ir.IntegerType.get_signless(32)) for x in array.registers.flat]


def from_words(words: Iterable[ir.Value], like: Any) -> Any:
    """The reverse, for an array of the type `like`."""
    layout = like.layout.to_mgpu()
    pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(like.dtype))
    grid = np.array([mgpu.utils.bitcast(x, pair) for x in words], object)
    return mgpu.FragmentedArray(
        _registers=grid.reshape(layout.registers_shape(like.shape)), _layout=layout, _is_signed=None
    )


def widen(x: jax.Array, layout: Layout) -> jax.Array:
    """To float32, from pairs of 16 bits. The compiler would take three instructions for a pair."""
    if interpreting() or x.dtype != jnp.bfloat16:
        return x.astype(jnp.float32)
    result = plgpu.ShapeDtypeStruct(x.shape, jnp.float32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        words = words_of(array)
        shift, mask = (mgpu.c(n, words[0].type) for n in (16, -1 << 16))
        bits = (y for word in words for y in (arith.shli(word, shift), arith.andi(word, mask)))
        return from_elements([arith.bitcast(ir.F32Type.get(), y) for y in bits], result)

    return run(x)


def select_vectors(mask: jax.Array, x: jax.Array, y: jax.Array, layout: Layout) -> jax.Array:
    """`where(mask, x, y)` for a mask that is constant within each vector, which stays packed."""
    if interpreting():
        return jnp.where(mask, x, y)

    @plgpu.inline_mgpu(
        arg_types=(layout,) * 3, return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    )
    def select(_: Any, *arrays: Any) -> Any:
        registers = zip(*(array.registers.flat for array in arrays), strict=True)
        return with_registers(
            arrays[1], [arith.select(first_element(m), a, b) for m, a, b in registers], None
        )

    return select(mask, x, y)


def relabel(x: jax.Array, source: Layout, target: Layout) -> jax.Array:
    """Permutes a matrix at no cost: each thread's elements, row by row, become those of `target`.

    The interpreter permutes nothing, so a kernel's permutations must cancel.
    """
    if interpreting():
        return x
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=target)

    def row_by_row(layout: Any) -> np.ndarray:
        """The numbers of the first thread's elements, in the order of their places."""
        shape = [*layout.registers_shape(x.shape)]
        shape[layout.vector_dim] = layout.vector_length
        rows, columns = zip(*map(layout.tiling.untile_indices, np.ndindex(*shape)), strict=True)
        return np.lexsort((columns, rows))

    @plgpu.inline_mgpu(arg_types=(source,), return_type=result)
    def run(_: Any, array: Any) -> Any:
        elements, old, new = elements_of(array), *map(row_by_row, (array.layout, target.to_mgpu()))
        return from_elements([elements[i] for i in old[np.argsort(new)]], result)

    return run(x)
