"""A stack of vLLM's own linear-attention layers with random weights, and a runner for it.

The layers, their pools, the metadata builder and the forward context are vLLM's. The runner
stands in for its scheduler and model runner.
"""

import dataclasses
import importlib
import math
import os
from types import SimpleNamespace
from typing import NamedTuple

import torch
import vllm_engine
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker import replayssm_utils, workspace

DEVICE, ON_GPU = vllm_engine.DEVICE, vllm_engine.ON_GPU
#: Tokens in a block of the prefix cache.
BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Setup:
    #: "qwen3.5", "qwen3-next", "qwen4", "olmo" or "kimi".
    model: str = "qwen3.5"
    #: On each of `shards` ranks, of which this is the last.
    key_heads: int = 1
    value_heads: int = 2
    K: int = 128
    V: int = 128
    shards: int = 1
    layers: int = 2
    drafts: int = 0
    ring: int = 0
    prefix_caching: bool = True
    conv_layout: str = "SD"
    state_dtype: str = "float32"
    lower_bound: float | None = None
    prefill_backend: str = "triton"
    slots: int = 40
    max_requests: int = 8
    max_tokens: int = 256
    hidden: int = 32


class Row(NamedTuple):
    """A request's part in a batch."""

    blocks: list[int]
    done: int
    count: int
    prefilling: bool = False
    #: For drafts: how many of the last batch's tokens were accepted.
    accepted: int | None = None


def configure(setup):
    """vLLM's default configuration, but for what a checkpoint and the command line would set."""
    H, HV = setup.key_heads * setup.shards, setup.value_heads * setup.shards
    kda = {"head_dim": setup.K, "num_heads": HV, "short_conv_kernel_size": 4}
    text = SimpleNamespace(
        hidden_size=setup.hidden,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        output_gate_type="sigmoid" if setup.model == "qwen4" else "silu",
        linear_num_key_heads=H,
        linear_num_value_heads=HV,
        linear_key_head_dim=setup.K,
        linear_value_head_dim=setup.V,
        linear_conv_kernel_dim=4,
        linear_allow_neg_eigval=setup.model == "olmo",
        linear_attn_config=kda | {"gate_lower_bound": setup.lower_bound},
    )
    config = VllmConfig()
    config.model_config = SimpleNamespace(dtype=torch.bfloat16, hf_text_config=text)
    config.additional_config = {"gdn_prefill_backend": setup.prefill_backend}
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    config.compilation_config.max_cudagraph_capture_size = None
    config.compilation_config.custom_ops = ["all"]
    config.scheduler_config.max_num_seqs = setup.max_requests
    config.scheduler_config.max_num_batched_tokens = setup.max_tokens
    cache = config.cache_config
    cache.enable_prefix_caching = setup.prefix_caching
    cache.mamba_block_size = cache.hash_block_size = cache.cache_hit_alignment_tokens = BLOCK
    cache.mamba_ssm_cache_dtype = setup.state_dtype
    cache.use_replayssm, cache.replayssm_buffer_len = bool(setup.ring), setup.ring or 16
    if setup.drafts:
        config.speculative_config = Drafting(setup.drafts)
    return config


@dataclasses.dataclass
class Drafting:
    """The speculative configuration, with all of its options off."""

    num_speculative_tokens: int
    max_num_new_slots_for_drafting: int = 0

    def __getattr__(self, name):
        return (lambda: False) if name.startswith(("use_", "uses_")) else None


def build(setup, config, prefix):
    family = setup.model[:4]
    module = importlib.import_module(f"{mamba_utils.__package__}.gdn.{family}_gdn_linear_attn")
    arguments = config.model_config.hf_text_config, config, prefix
    if setup.model == "kimi":
        return module.KimiGatedDeltaNetAttention(*arguments)
    if setup.model == "olmo":
        return module.OlmoHybridGatedDeltaNetAttention(*arguments)
    if setup.model == "qwen3-next":
        return module.QwenGatedDeltaNetAttention(*arguments, gqa_interleaved_layout=True)
    if setup.model == "qwen4":
        return module.QwenGatedDeltaNetAttention(*arguments, gqa_interleaved_layout=False)
    from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

    def norm(*, out, out_proj, **arguments):
        fused_gdn_gated_rms_norm(out=out, **arguments)
        return out

    return module.QwenGatedDeltaNetAttention(*arguments, fused_gdn_gated_rms_norm=norm)


def checkpoints(rows):
    """From 0.36 on, the scheduler says where a prompt saves its last whole block."""
    ends = {i: (row.done + row.count - 1) // BLOCK for i, row in enumerate(rows) if row.prefilling}
    offsets = {i: end * BLOCK - rows[i].done for i, end in ends.items()}
    return {
        i: (x, rows[i].blocks[ends[i] - 1]) for i, x in offsets.items() if x > 0 and x % BLOCK == 0
    }


class Unprojected(torch.nn.Module):
    """In place of the last projection, so that each head's output is seen."""

    def forward(self, x):
        return x, None


class Model:
    def __init__(self, setup):
        self.setup, self.config = setup, configure(setup)
        if ON_GPU:
            torch.cuda.set_device(DEVICE)
        rank = SimpleNamespace(world_size=setup.shards, rank_in_group=setup.shards - 1)
        parallel_state._TP = rank
        os.environ["VLLM_SSM_CONV_STATE_LAYOUT"] = setup.conv_layout
        mamba_utils.get_conv_state_layout.cache_clear()
        workspace.reset_workspace_manager()
        workspace.init_workspace_manager(DEVICE)
        names = [f"model.layers.{i}.linear_attn" for i in range(setup.layers)]
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16), DEVICE:
            self.layers = {name: build(setup, self.config, name) for name in names}
        self.random = torch.Generator(DEVICE).manual_seed(0)
        for layer in self.layers.values():
            setattr(layer, "o_proj" if setup.model == "kimi" else "out_proj", Unprojected())
            # A smaller one would turn the rounding in a faint head into most of its output.
            norm = layer.o_norm if setup.model == "kimi" else layer.norm
            layer.layer_norm_epsilon = norm.eps = 1e-4
            for name, weight in layer.named_parameters():
                scale = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5
                mean = -2.0 if name == "A_log" else float("norm" in name)
                weight.data.normal_(mean, scale, generator=self.random)

    def allocate(self):
        """Pools in padded pages, as vLLM lays them out. They start full of stale values."""
        first = next(iter(self.layers.values()))
        shapes, dtypes = tuple(first.get_state_shape()), first.get_state_dtype()
        spec = MambaSpec(shapes=shapes, dtypes=dtypes, block_size=BLOCK)
        size = math.ceil(spec.page_size_bytes / 4096 + 1) * 4096
        shape = self.setup.layers, self.setup.slots, 1, 1, size
        self.pages = torch.full(shape, 7, dtype=torch.int8, device=DEVICE)
        self.bind(self.setup.slots)
        for layer in self.layers.values():
            for pool in layer.kv_cache:
                pool.normal_(generator=self.random) if pool.is_floating_point() else pool.zero_()
        with set_current_vllm_config(self.config):
            self.builder = GDNAttentionMetadataBuilder(spec, [*self.layers], self.config, DEVICE)

    def bind(self, slots):
        for layer, pages in zip(self.layers.values(), self.pages, strict=True):
            layer.bind_kv_cache(pages[:slots])
        groups = SimpleNamespace(kv_cache_groups=[SimpleNamespace(layer_names=[*self.layers])])
        old = getattr(replayssm_utils, "initialize_replayssm_ring_trackers", None)
        (old or replayssm_utils.assign_replayssm_decode_planners)(groups, self.layers)

    def metadata(self, rows, padded=0):
        """Rows of padding have no tokens, and name the null slot."""
        width = self.setup.drafts + 1 if any(row.accepted for row in rows) else 1
        tokens = padded * width if padded else sum(row.count for row in rows)
        rows = [*rows, *[Row([], 0, 0)] * (padded - len(rows))]
        columns = max(len(row.blocks) for row in rows) + self.setup.drafts + 1

        def column(values):
            return torch.tensor(list(values), dtype=torch.int32)

        starts = column([0, *(row.count for row in rows)]).cumsum(0, dtype=torch.int32)
        lengths = column(row.done + row.count for row in rows)
        table = column([*row.blocks, *[0] * columns][:columns] for row in rows)
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=self.keep("lengths", lengths),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(rows),
            num_actual_tokens=tokens,
            max_query_len=max(row.count for row in rows),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table.to(DEVICE),
            slot_mapping=None,
            is_prefilling=column(row.prefilling for row in rows).bool(),
        )
        if hasattr(common, "mamba_prefill_checkpoints"):
            common.mamba_prefill_checkpoints = checkpoints(rows)
        accepted = column(row.accepted or 1 for row in rows).to(DEVICE)
        drafted = column(row.count - 1 if row.accepted else -1 for row in rows)
        return self.builder.build(0, common, accepted, drafted)

    def keep(self, name, values):
        """A graph reads this where it was at the capture."""
        room = torch.zeros(self.setup.max_requests, dtype=values.dtype, device=DEVICE)
        return vars(self).setdefault(name, room)[: len(values)].copy_(values)

    def context(self, metadata):
        every = metadata and dict.fromkeys(self.layers, metadata)
        return set_forward_context(every, self.config)

    def run(self, hidden, metadata):
        """Each layer's output for the same input."""
        more = [None] * (self.setup.model == "kimi")
        # Olmo's own `forward` is an op round this one, and needs the last projection.
        method = "forward" if self.setup.model == "kimi" else "forward_cuda"
        with self.context(metadata):
            return [getattr(x, method)(hidden, *more) for x in self.layers.values()]

    def forward(self, hidden, metadata):
        return torch.stack(self.run(hidden, metadata))
