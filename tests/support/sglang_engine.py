"""Starts as much of SGLang as its linear-attention layers need, in a process that has entered it.

The pool, the backends and the choice of kernels come from SGLang's own factories. Only the model
runner and the full attention are made up. Without a GPU, SGLang takes its CUDA paths all the same,
and its kernels run in Triton's interpreter.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import os
import sys
import warnings
from types import SimpleNamespace

import engines
import torch
import triton_cpu

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
RELEASE = tuple(map(int, importlib.metadata.version("sglang").split(".")))
IS_OLD = RELEASE < (1,)
#: SGLang saves a state for its prefix cache whenever a request's length is a multiple of this.
TRACK_INTERVAL = 64


@dataclasses.dataclass(frozen=True)
class Launch:
    """A model, and the flags that its server is started with."""

    kda: bool = False
    heads: tuple[int, int] = (2, 4)  # Key heads and value heads. KDA has as many of each.
    size: int = 128
    layers: int = 2
    shards: int = 1
    lower_bound: float | None = None
    #: Of GDN's norm. Qwen4 has a sigmoid.
    gate: str = "swish"
    state_dtype: str = "float32"
    requests: int = 4
    slots: int = 20
    drafts: int = 0
    tree: bool = False
    replay: bool = False
    extra_buffer: bool = True
    replay_spec: bool = False
    page_major: bool = False
    scoring: bool = False
    prefill_graphs: bool = False
    prefill_backend: str | None = "triton"

    @property
    def tracks(self):
        """SGLang refuses the prefix cache's extra slots under these flags."""
        return self.extra_buffer and not (self.replay or self.scoring)

    def flags(self):
        speculation = {
            "speculative_algorithm": "EAGLE",
            "speculative_num_draft_tokens": self.drafts,
            "speculative_num_steps": self.drafts - 1,
            "speculative_eagle_topk": 1 + self.tree,
        }
        return {
            "max_running_requests": self.requests,
            "max_mamba_cache_size": self.slots,
            "chunked_prefill_size": 8192 if ON_GPU else 256,
            "page_size": 1,
            "disable_radix_cache": False,
            "mamba_radix_cache_strategy": "extra_buffer" if self.tracks else "no_buffer",
            "mamba_track_interval": TRACK_INTERVAL,
            "enable_linear_replayssm": self.replay,
            "enable_linear_replayssm_spec": self.replay_spec,
            "enable_page_major_kv_layout": self.page_major,
            "enable_mis": self.scoring,
            "linear_attn_prefill_backend": self.prefill_backend,
            "_mamba_cache_chunk_size": 64,
            **(speculation if self.drafts else {}),
        }


def srt(name):
    """`srt("a.b.c")` is the member c of the module sglang.srt.a.b."""
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(f"sglang.srt.{module}"), member)


@functools.cache
def load_plugins():
    """Has SGLang load its plug-ins, as each of its processes does first."""
    warnings.filterwarnings("ignore", module="sglang")
    engines.do_without(
        "transformers",
        "sglang.lang",
        "sglang.srt.configs.deepseek_ocr",
        "sglang.srt.entrypoints",
        "sglang.srt.utils.hf_transformers_patches",
    )
    torch.set_grad_enabled(False)
    if not ON_GPU:
        triton_cpu.interpret()
    srt("plugins.load_plugins")()


def start():
    load_plugins()
    if not ON_GPU:
        take_the_cuda_paths()


def take_the_cuda_paths():
    from sglang.kernels.ops.attention import triton_gdn_fused_proj as unpacking
    from sglang.kernels.ops.attention.fla import layernorm_gated
    from sglang.srt import runtime_context
    from sglang.srt.layers.attention import hybrid_linear_attn_backend
    from sglang.srt.layers.attention.linear import gdn_backend

    def asked_by_sglang(tensor):
        return sys._getframe(1).f_globals["__name__"].startswith("sglang.")

    def zeros(*args, device=None, real=torch.zeros, **kwargs):  # 0.5.19 names CUDA outright.
        return real(*args, device="cpu" if device == "cuda" else device, **kwargs)

    torch.set_num_threads(1)
    torch.zeros = zeros
    os.environ |= {f"SGLANG_{x}_PREFILL_GRAPH_MAX_SEQS": "3" for x in ("GDN", "KDA")}
    torch.Tensor.is_cuda = property(asked_by_sglang)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cpu.device = contextlib.nullcontext
    vars(gdn_backend).update({name: x for name, x in vars(unpacking).items() if "fused_" in name})
    hybrid_linear_attn_backend._REPLAY_USE_PTX = False
    layernorm_gated._get_sm_count = lambda device: 1
    if not IS_OLD:
        layernorm_gated.RMSNorm.forward = lambda *x: layernorm_gated.RMSNorm.forward_cuda(*x)
        runtime_context.get_platform()._install(is_cuda=True)


def model_config(launch):
    """Every second layer has full attention, so a layer's number is not its place in the pool."""
    (H, HV), count = launch.heads, 2 * launch.layers
    if launch.kda:
        linear = {
            "kda_layers": list(range(1, count, 2)),
            "full_attn_layers": list(range(2, count + 1, 2)),
            "num_heads": HV,
            "head_dim": launch.size,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": launch.lower_bound,
        }
        config = srt("configs.kimi_linear.KimiLinearConfig")(linear_attn_config=linear)
    else:
        config = srt("configs.qwen3_next.Qwen3NextConfig")(
            linear_num_key_heads=H,
            linear_num_value_heads=HV,
            linear_key_head_dim=launch.size,
            linear_value_head_dim=launch.size,
        )
    config.num_hidden_layers, config.full_attention_interval = count, 2
    config.architectures, config.get_text_config = ["Tiny"], lambda: config
    return SimpleNamespace(
        hf_config=config,
        hf_text_config=config,
        context_len=16,
        dtype=torch.bfloat16,
        is_draft_model=False,
        linear_attn_registry_result=None,
    )


@contextlib.contextmanager
def launched(launch, model):
    """A model runner with SGLang's pool and attention backend, under these flags."""
    from sglang.srt import runtime_context as context
    from sglang.srt.model_executor import cuda_graph_config as graphs

    os.environ["SGLANG_MAMBA_SSM_DTYPE"] = launch.state_dtype
    os.environ["SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND"] = str(int(launch.prefill_graphs))
    prefill = graphs.Backend.BREAKABLE if launch.prefill_graphs else graphs.Backend.DISABLED
    graph_config = graphs.CudaGraphConfig(
        decode=graphs.PhaseConfig(backend=graphs.Backend.FULL),
        prefill=graphs.PhaseConfig(backend=prefill),
    )
    flags = launch.flags() | {"cuda_graph_config": graph_config}
    shards = dict.fromkeys(("tp_size", "attn_tp_size", "moe_tp_size"), launch.shards)
    with contextlib.ExitStack() as stack:
        stack.enter_context(context.get_context().override_server_args(**flags))
        stack.enter_context(context.get_parallel().override(**shards))
        runner = SimpleNamespace(
            model=model,
            model_config=model_config(launch),
            server_args=context.get_server_args(),
            spec_algorithm=srt("speculative.spec_info.SpeculativeAlgorithm").from_string(
                flags.get("speculative_algorithm")
            ),
            device=DEVICE,
            gpu_id=0,
            dtype=torch.bfloat16,
            is_draft_worker=False,
            use_mla_backend=False,
        )
        if not IS_OLD:
            stack.enter_context(kernels_chosen(runner))
        allocate_pools(runner, launch)
        wrap = srt("layers.attention.attention_registry.attn_backend_wrapper")
        runner.attn_backend = wrap(runner, no_full_attention(runner))
        forward = importlib.import_module("sglang.srt.model_executor.forward_context")
        stack.enter_context(
            forward.forward_context(forward.ForwardContext(attn_backend=runner.attn_backend))
        )
        yield runner


def kernels_chosen(runner):
    """1.0.1 chooses its linear-attention kernels before it builds anything."""
    from sglang.srt.configs import model_execution
    from sglang.srt.layers.attention.linear import selection

    chosen = model_execution._resolve_one(
        runner.model_config,
        state_config=runner.model_config,
        launch=selection.LinearAttnLaunch.from_published(),
        platform=selection.LinearAttnPlatformFacts.probe(),
    )
    runner.model_role = model_execution.ModelRole.TARGET
    return srt("runtime_context.get_model")().override(
        linear_attn_backends=chosen.linear_attn_backends,
        moe_backends=model_execution.build_moe_backends(runner.model_role),
        execution_configs={runner.model_role: chosen},
    )


def configurator(runner):
    """What budgets for SGLang's pools and builds them."""
    kind = srt("mem_cache.kv_cache_configurator.KVCacheConfigurator")
    layers = SimpleNamespace(
        start_layer=0,
        end_layer=runner.model_config.hf_config.num_hidden_layers,
        draft_owns_its_depth=False,
        is_hybrid_swa_mtp_draft=False,
    )
    alone = {"pp_size": 1, "attn_dp_size": 1}
    known = vars(runner) | alone | {"ps": SimpleNamespace(**alone), "layer_info": layers}
    known |= {"model_dtype": runner.dtype, "page_size": 1}
    needed = [x for x in dataclasses.fields(kind) if x.init and x.default is dataclasses.MISSING]
    return kind(**{x.name: known.get(x.name) for x in needed})


def allocate_pools(runner, launch):
    runner.configurator = configurator(runner)
    runner.memory_left = runner.configurator._handle_max_mamba_cache(total_rest_memory=0)
    width = {"extra_max_context_len": 0} if IS_OLD else {"req_to_token_row_width": 16}
    requests = runner.configurator._build_hybrid_req_pool(max_num_reqs=launch.requests, **width)
    runner.req_to_token_pool, runner.token_to_kv_pool = requests, None
    if IS_OLD:
        return
    runner.token_to_kv_pool = tokens = srt("mem_cache.memory_pool.MHATokenToKVPool")(
        size=16,
        page_size=1,
        dtype=runner.dtype,
        head_num=1,
        head_dim=64,
        layer_num=1,
        device=DEVICE,
        enable_memory_saver=False,
        enable_alt_stream=False,
    )
    requests.state.bind_routes(tokens.layer_router)
    runner.page_size = 1
    runner.token_to_kv_pool_allocator = SimpleNamespace(
        page_size=1,
        get_kvcache=lambda: tokens,
        hands_out_virtual_ids=False,
        state_id_spaces=dict,
        request_id_spaces=dict,
    )
    srt("model_executor.model_runner.ModelRunner").init_runner_ids(runner)


def no_full_attention(runner):
    class Nothing(srt("layers.attention.base_attn_backend.AttentionBackend")):
        req_to_token_pool, token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        runner_ids, kv_index_translator = getattr(runner, "runner_ids", None), None

        def init_forward_metadata(self, *args, **kwargs):
            pass

        init_cuda_graph_state = init_forward_metadata_out_graph = init_forward_metadata

    return Nothing()
