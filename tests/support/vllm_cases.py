"""Single situations that the vLLM plug-in must handle. Each runs in vLLM's process."""

import os
import sys
from unittest import mock

import torch
from vllm_life import Life, launches, log, use_backend
from vllm_model import Model, Row, Setup, configure


def started():
    return {"jax": "jax" in sys.modules, "cuda": torch.cuda.is_initialized()}


def pretend(release, fault=False):
    """Makes this another release. With a `fault`, its decode has another decay than ours."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as module

    import jaxgdn_plugins

    jaxgdn_plugins.Engine.installed = lambda self: release
    name = "fused_recurrent_gated_delta_rule_packed_decode"
    original = getattr(module, name)
    setattr(module, name, lambda **x: original(**x | {"A_log": x["A_log"] + 3 * fault}))


def chooses_replay(text=None, environ=(), argv=(), **changes):
    """Whether a GDN model's configuration comes out with replay, and the log."""
    config = configure(Setup())
    vars(config.model_config).update(architecture=None, supports_replayssm=True)
    config.model_config.hf_text_config = text or config.model_config.hf_text_config
    vars(config).update(changes)
    with log() as lines, mock.patch.dict(os.environ, environ), mock.patch("sys.argv", [*argv]):
        config.try_verify_and_update_config()
    return config.cache_config.use_replayssm, lines


def build_batch_invariant():
    """Whether the layer is ours, and the log."""
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    cls = type("OlmoHybridGatedDeltaNetAttention", (QwenGatedDeltaNetAttention,), {})
    with log() as lines, mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        return type(cls.__new__(cls)) is not cls, lines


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
def warm_up(backend=None, **setup):
    """The log of the dummy runs that come before any batch."""
    with log() as lines:
        life = Life(Setup(**setup))
        use_backend(backend)
        life.model.forward(life.hidden(2), None)
        life.model.allocate()
        life.model.forward(life.hidden(2), None)
    return lines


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
