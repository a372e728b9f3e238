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
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
