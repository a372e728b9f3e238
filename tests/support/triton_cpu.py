"""What Triton's interpreter lacks to run an engine's kernels on the CPU.

Call `interpret()` before the kernels are imported. It cannot be undone.
"""

import ast
import dataclasses
import functools
import os
import types

import ml_dtypes
import numpy as np


def interpret():
    os.environ |= {"TRITON_INTERPRET": "1", "TRITON_FRONT_END_DEBUGGING": "1"}
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    np.seterr(all="ignore")
    builder = interpreter.interpreter_builder  # These checks take most of the interpreter's time.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.TensorHandle.__post_init__ = lambda handle: None
    # Triton patches its language for each call, which is slow and misses aliases such as `exp`.
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda fn: interpreter._LangPatchScope()
    for name in ("exp", "exp2", "log", "log2", "rsqrt", "sqrt"):
        setattr(libdevice, name, getattr(tl, name))
    libdevice.fast_expf, libdevice.fast_logf = tl.exp, tl.log
    compute_in_bfloat16(tl, interpreter)
    allow_block_pointers(tl, interpreter)
    allow_casts_of_counters(interpreter)
    skip_autotuning()


def skip_autotuning():
    """Takes each kernel's first configuration. It saves minutes of compiling on a GPU too."""
    from triton.runtime.autotuner import Autotuner

    run = Autotuner.run

    def with_the_first(self, *args, **kwargs):
        self.configs = self.configs[:1]
        return run(self, *args, **kwargs)

    Autotuner.run = with_the_first


def compute_in_bfloat16(tl, interpreter):
    """The interpreter keeps bfloat16 as integers, and would add and multiply those."""
    builder, plain = interpreter.InterpreterBuilder, interpreter._get_np_dtype
    dot, binary = builder.create_dot, builder.binary_op

    @functools.cache
    def by_name(name):
        return np.dtype(ml_dtypes.bfloat16) if name == "bf16" else plain(tl.dtype(name))

    def numpy_dtype(dtype):
        return np.dtype(np.uint64) if dtype.scalar.is_ptr() else by_name(dtype.scalar.name)

    def cast(self, x, to, rounding=None):
        return interpreter.TensorHandle(x.data.astype(numpy_dtype(to)), to.scalar)

    def wide_dot(self, a, b, *rest):
        return dot(self, cast(self, a, tl.float32), cast(self, b, tl.float32), *rest)

    def typed_binary(self, *args):
        result = binary(self, *args)
        if result.data.dtype == bool:  # A scalar comparison would be broadcast as integers.
            result.dtype = tl.int1
        return result

    interpreter._get_np_dtype = numpy_dtype
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot, builder.binary_op = wide_dot, typed_binary


def allow_casts_of_counters(interpreter):
    """A loop's counter is a tensor in a compiled kernel, but a Python integer here."""

    class Counter(int):
        def to(self, dtype):
            return interpreter.interpreter_semantic.to_tensor(int(self)).to(dtype)

    def visit_for(transformer, loop):
        transformer.generic_visit(loop)
        loop.iter = ast.Call(ast.Name("_counters", ast.Load()), [loop.iter], [])
        return loop

    # The interpreter lends its globals to each kernel.
    interpreter._counters = lambda values: (Counter(x) if type(x) is int else x for x in values)
    interpreter.ASTTransformer.visit_For = visit_for


@dataclasses.dataclass
class BlockPointer:
    base: object
    shape: tuple
    strides: tuple
    offsets: tuple
    block_shape: tuple
    order: tuple

    dtype = type = property(lambda self: self.base.dtype)

    def advance(self, offsets):
        moved = [int_of(at) + int_of(by) for at, by in zip(self.offsets, offsets, strict=True)]
        return dataclasses.replace(self, offsets=moved)

    def addresses(self, checked_axes):
        """Of each element, and whether it is inside the tensor."""
        shape = [int_of(size) for size in self.block_shape]
        elements, inside = 0, np.ones(shape, bool)
        for axis, index in enumerate(np.indices(shape, sparse=True)):
            index = index + int_of(self.offsets[axis])
            elements = elements + index * int_of(self.strides[axis])
            if axis in checked_axes:
                inside &= (index >= 0) & (index < int_of(self.shape[axis]))
        width = self.dtype.element_ty.primitive_bitwidth // 8
        return (int_of(self.base) + width * elements).astype(np.uint64), inside


def int_of(x):
    return int(x.handle.data.item()) if hasattr(x, "handle") else int(getattr(x, "value", x))


def allow_block_pointers(tl, interpreter):
    """Triton 3.9 has removed them."""

    def tensor(data, dtype):
        handle = interpreter.TensorHandle(data, dtype)
        return tl.tensor(handle, tl.block_type(dtype, list(data.shape)))

    def on_blocks(access):
        def run(pointer, *args, boundary_check=(), padding_option="", **kwargs):
            if not isinstance(pointer, BlockPointer):
                return access(pointer, *args, **kwargs)
            addresses, inside = pointer.addresses([int_of(axis) for axis in boundary_check])
            return access(tensor(addresses, pointer.dtype), *args, mask=tensor(inside, tl.int1))

        return run

    tl.make_block_ptr, tl.advance = BlockPointer, BlockPointer.advance
    tl.load, tl.store = on_blocks(tl.load), on_blocks(tl.store)
