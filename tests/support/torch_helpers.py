import jax
import numpy as np
import torch


def on_backend(backend):
    return "cpu" if backend in ("xla", "interpret") else "cuda"


def tensors(backend, *arrays):
    """NumPy arrays as tensors, on the device where `backend` is tested."""

    def convert(x):
        x = np.asarray(x)
        wide = x.astype(np.float32) if x.dtype.name == "bfloat16" else x.copy()
        return torch.from_numpy(wide).to(on_backend(backend), getattr(torch, x.dtype.name))

    return [None if x is None else convert(x) for x in arrays]


def capture(function):
    """Runs `function` once, then captures it. Returns the graph and what the capture returned."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # JAX uses this GPU too.
        result = function()
    return graph, result


def allow_scalar_masks(monkeypatch):
    """Triton 3.9's interpreter broadcasts a scalar comparison as integers, then refuses it."""
    from triton.runtime.interpreter import InterpreterBuilder

    store = InterpreterBuilder.create_masked_store

    def with_boolean_mask(self, pointers, value, mask, *rest):
        mask.data = mask.data.astype(bool)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", with_boolean_mask)


def interpret_triton_call(*args, kernel, out_type, grid, **constants):
    """Stands in for `jax_triton.triton_call`, with the kernel in Triton's interpreter."""
    is_ref = [isinstance(arg, jax.Ref) for arg in args]
    *values, slot_count = (arg[...] if ref else arg for arg, ref in zip(args, is_ref, strict=True))
    is_ref.pop()
    types = [out_type, *(x for x, ref in zip(values, is_ref, strict=True) if ref)]

    def run(*arrays):
        # That interpreter cuts to bfloat16 where a GPU rounds, so it is given float32 to store.
        out = np.full(out_type.shape, np.nan, np.float32)
        wide = [
            np.asarray(x, np.float32) if ref and x.dtype.itemsize == 2 else x
            for x, ref in zip(arrays, is_ref, strict=True)
        ]
        *inputs, out = tensors("xla", *wide, out)
        kernel[grid](*inputs, slot_count, out, **constants)
        results = out, *(x for x, ref in zip(inputs, is_ref, strict=True) if ref)
        return [x.numpy().astype(like.dtype) for x, like in zip(results, types, strict=True)]

    out, *updated = jax.pure_callback(run, types, *values)
    for ref, value in zip((a for a in args if isinstance(a, jax.Ref)), updated, strict=True):
        ref[...] = value
    return out


def within(x, *, gap, lead=0):
    """`x` as a view of a buffer of sevens, with `gap` elements after each row; and the buffer."""
    buffer = x.new_full((lead + len(x) * (x[0].numel() + gap),), 7)
    view = buffer[lead:].view(len(x), -1)[:, : x[0].numel()].view(x.shape)
    return view.copy_(x), buffer
