"""Rows of int32 scalars in shared memory, which every lane of a warp reads and writes alike."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic.compat import Ref, ref_type
from pallas_kernels.mosaic.intrinsics import SCALAR, Index, ptx_function, run_ptx, vector_ptx
from pallas_kernels.mosaic.layouts import I32
from pallas_kernels.mosaic.target import interpreting


def read_words(row: Ref) -> list[jax.Array]:
    """Its length is a multiple of four."""
    if interpreting():
        return list(row[...])
    [count], scalar = row.shape, plgpu.ShapeDtypeStruct((), I32, layout=SCALAR)
    ptx = "".join(f"ld.shared.v4.b32 {_four(i)}, [${count} + {4 * i}];" for i in range(0, count, 4))

    @plgpu.inline_mgpu(arg_types=(ref_type(writes=True),), return_type=[scalar] * count)
    def run(_: Any, memref: ir.Value) -> list[Any]:
        words = run_ptx(ptx, [mgpu.utils.memref_ptr(memref)], "=r," * count + "r,~{memory}")
        return [mgpu.FragmentedArray.splat(word, (), is_signed=True) for word in words]

    return run(row)


def write_words(row: Ref, words: Sequence[Index]) -> None:
    """Zeros fill the rest of the row."""
    [count] = row.shape
    padded = [jnp.asarray(x, I32) for x in (*words, *[0] * (count - len(words)))]
    if interpreting():
        row[...] = jnp.stack(padded)
        return
    ptx = "".join(f"st.shared.v4.b32 [${count} + {4 * i}], {_four(i)};" for i in range(0, count, 4))
    types = *[SCALAR] * count, ref_type(writes=True)
    ptx_function(ptx, "r," * (count + 1) + "~{memory}", *types)(*padded, row)


def _four(first: int) -> str:
    return vector_ptx(range(first, first + 4))
