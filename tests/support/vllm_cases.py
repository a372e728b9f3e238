"""Single situations that the vLLM plug-in must handle. Each runs in vLLM's process."""

import sys
from unittest import mock

import torch
from vllm_life import Life, launches, log, use_backend
from vllm_model import Model, Row, Setup


def started():
    return {"jax": "jax" in sys.modules, "cuda": torch.cuda.is_initialized()}


def register_in(release):
    from jaxgdn_plugins import Engine, vllm

    with log() as lines, mock.patch.object(Engine, "installed", lambda _: release):
        vllm.register()
    return lines


def build_other_models():
    """One without linear attention, and then one with a kind that the plug-in does not know."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

    class Novel(GatedDeltaNetAttention):
        get_state_shape = None

    with log() as lines:
        made = [type(cls.__new__(cls)) is cls for cls in (LogitsProcessor, Novel)]
    return made, lines


@torch.inference_mode()
def decode_twice(backend=None, **setup):
    """Returns the outputs, our operations that ran, and the log."""
    with log() as lines:
        life = Life(Setup(**setup))
        use_backend(backend)
        with launches() as (ours, _):
            life.model.allocate()
            metadata = life.model.metadata([Row([1], 5, 1), Row([2], 9, 1)])
            outputs = [life.model.forward(life.hidden(2), metadata) for _ in range(2)]
    return torch.stack(outputs).cpu(), set(ours), lines


@torch.inference_mode()
def traced(**setup):
    """The graph that torch.compile makes of a layer in the profiling run."""
    model, graphs = Model(Setup(**setup)), []
    [layer] = model.layers.values()
    layer._prefill_kernels_warmed_up = True

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    hidden = torch.ones(2, model.setup.hidden, dtype=torch.bfloat16, device=layer.A_log.device)
    with model.context(None):
        torch.compile(layer, backend=keep, fullgraph=True)(hidden)
    return graphs
