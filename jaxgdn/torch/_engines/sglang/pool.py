"""Takes over speculation in SGLang's pool: rings by request in place of a state for each draft.

A running request's slot then holds only a checkpoint. The hooks settle a slot before SGLang's
pool methods or a prefill touch it. Where other code has access to the pool's memory, SGLang keeps
its own buffers and its own commit.
"""

import dataclasses
import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.configs import hybrid_arch
from sglang.srt.speculative.ragged_verify import read_ragged_verify_mode
from torch import Tensor

from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.sglang.rings import RequestRings
from jaxgdn_plugins.sglang import Hook, stand_ins
from pallas_kernels.spec import Rule, Saves, Tokens

GIB = 2**30
#: The flags under which code that we cannot hook reads, writes or moves the states, or a round
#: of verify and commit is not one batch on one stream. Each has its harmless values.
CONFLICTS = {
    "disaggregation_mode": ("null",),
    "pp_size": (1,),
    **dict.fromkeys(
        (
            "enable_deterministic_inference",
            "enable_flexkv",
            "enable_hierarchical_cache",
            "enable_int8_mamba_checkpoint",
            "enable_linear_replayssm",
            "enable_lmcache",
            "enable_nvidia_megakernel",
            "enable_page_major_kv_layout",
            "enable_pd_role_switch",
            "enable_pdmux",
            "enable_two_batch_overlap",
            "enable_unified_cache_external_linker",
            "enable_unified_memory",
            "paged_experts_enable_disk",
        ),
        (False,),
    ),
}


class Records:
    """The rings, and what the last verify left for its commit."""

    def __init__(self, pool: Tensor, params: Any, requests: int, tree: bool) -> None:
        self.drafts = context.max_speculative_num_draft_tokens()
        heads = {"H": params.shape.num_k_heads_per_tp, "kda": params.is_kda}
        length = 16 if self.drafts <= 8 else 32
        self.rings = RequestRings(
            pool, requests, **heads, ring_length=length, backend=serving.backend()
        )
        self.requests = pool.new_zeros(requests, dtype=torch.int32)
        self.parents = self.requests.new_zeros(requests, self.drafts) if tree else None

    def settle(self, *slots: Tensor | None) -> None:
        for x in slots:
            if x is not None:
                self.rings.settle(x.to(self.requests.device, torch.int32).flatten())

    def commit(self, slots: Tensor, last_drafts: Tensor, saves: Saves | None) -> None:
        rows = min(last_drafts.shape[0], self.requests.shape[0])
        slots, last_drafts, *saved = (x[:rows].int() for x in (slots, last_drafts, *(saves or ())))
        parents = None if self.parents is None else self.parents[:rows]
        operands = slots, self.requests[:rows], last_drafts, parents
        self.rings.accept(*operands, saves and Saves(*saved))


def obstacle(configurator: Any) -> str | None:
    """Why SGLang's own buffers must stay."""
    config = configurator.model_config
    kda_config = getattr(hybrid_arch, "hybrid_kda_config", hybrid_arch.kimi_linear_config)
    if not (hybrid_arch.hybrid_gdn_config(config) or kda_config(config)):
        return "this is neither a GDN nor a KDA model"
    if configurator.is_draft_worker or not getattr(configurator, "allocate_intermediate_ssm", True):
        return "the model keeps its drafts' states itself"
    for name, harmless in CONFLICTS.items():
        if any(value not in (None, *harmless) for value in _flag(name)):
            return f"of --{name.replace('_', '-')}"
    if read_ragged_verify_mode().value == "compact":
        return "of SGLANG_RAGGED_VERIFY_MODE=compact"
    device = torch.empty(0, device=configurator.device).device
    return serving.obstacle(device, functools.partial(_rehearse, configurator))


def _flag(name: str) -> list[Any]:
    """As the user gave it, and as SGLang has resolved it."""
    run = context.get_exec()
    sections = context.get_memory(), context.get_disagg(), run.mamba, run.overlap, run.deterministic
    return [getattr(x, name, None) for x in (context.get_server_args(), *sections)]


def _blank_records(params: Any, requests: int) -> Records:
    pool = serving.blank(1, 1, *params.shape.temporal, dtype=params.dtype.temporal)
    return Records(pool, params, requests, tree=False)


def _rehearse(configurator: Any) -> None:
    params = configurator.mambaish_config.mamba2_cache_params
    records, (HV, _, K) = _blank_records(params, 1), params.shape.temporal
    gate, channels = (HV, K) if params.is_kda else (HV,), max(params.shape.conv[0])
    shapes = (1, channels), (1, *gate), (1, HV), (HV,), gate
    tokens = Tokens(*(serving.blank(*x, dtype=configurator.model_dtype) for x in shapes))
    rows = serving.blank(1), serving.blank(1), serving.blank(2), None
    records.rings.verify(0, tokens, *rows, rule=Rule(), max_draft=records.drafts)


class _WithoutSpeculation:
    """A configurator that will budget for no snapshots."""

    spec_algorithm = SimpleNamespace(is_none=lambda: True)

    def __init__(self, configurator: Any) -> None:
        self._configurator = configurator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._configurator, name)


def budget(original: Hook, configurator: Any, total_rest_memory: float) -> float:
    """The GiB that are left for the KV cache."""
    if obstacle(configurator):
        return original(configurator, total_rest_memory)
    with context.get_exec().mamba.override(enable_linear_replayssm_spec=False):
        left = original(_WithoutSpeculation(configurator), total_rest_memory)
    schedule, params = context.get_schedule(), configurator.mambaish_config.mamba2_cache_params
    replicas = getattr(configurator, "ps", configurator).attn_dp_size
    fitting = schedule.max_mamba_cache_size // configurator._calculate_mamba_ratio()
    requests = max(min(schedule.max_running_requests // replicas, fitting), 1) + 1
    records = _blank_records(params, requests)
    windows = sum(map(math.prod, params.shape.conv)) * params.dtype.conv.itemsize * records.drafts
    return left - len(params.layers) * (records.rings.nbytes + requests * windows) / GIB


def build(original: Hook, configurator: Any, **sizes: Any) -> Any:
    if reason := obstacle(configurator):
        requests = original(configurator, **sizes)
        requests.mamba_pool.jaxgdn_obstacle = reason
        return requests
    stand_ins.update(allocate=_allocate, commit=_commit)
    try:
        return original(configurator, **sizes)
    finally:
        del stand_ins["allocate"]


def _allocate(original: Hook, pool: Any, **options: Any) -> None:
    """SGLang allocates its buffers for one request. Ours replace them, with its conv windows."""
    requests = options["spec_state_size"] + 1
    forms = {"enable_linear_replayssm_spec", "enable_linear_lossless_verify"} & set(options)
    original(pool, **options | dict.fromkeys(forms, False) | {"spec_state_size": 0})
    cache, tree = pool.mamba_cache, (options["speculative_eagle_topk"] or 1) > 1
    pool.jaxgdn_records = records = Records(cache.temporal, options["cache_params"], requests, tree)

    stored = [
        x.new_zeros(len(x), requests, *x.shape[2:]) for x in pool._intermediate_conv_window_phys
    ]
    windows = [
        x.as_strided((*x.shape[:2], *view.shape[2:]), (*x.stride()[:2], *view.stride()[2:]))
        for x, view in zip(stored, cache.intermediate_conv_window, strict=True)
    ]
    no_snapshots = cache.intermediate_ssm[:, :0].clone()
    no_snapshots.jaxgdn_records = records  # The commit is given the cache, and not the pool.
    pool.mamba_cache = dataclasses.replace(
        cache, intermediate_ssm=no_snapshots, intermediate_conv_window=windows
    )
    pool._intermediate_conv_window_phys = stored
    held = sum(x.nbytes for x in (cache.temporal, *cache.conv, *stored))
    pool.mem_usage = (held + records.rings.nbytes) / GIB


def _commit(
    original: Hook,
    cache: Any,
    slots: Tensor,
    last_drafts: Tensor,
    save_slots: Tensor | None,
    save_at: Tensor | None,
    **more: Any,
) -> None:
    if records := getattr(cache.intermediate_ssm, "jaxgdn_records", None):
        records.commit(
            slots, last_drafts, None if save_slots is None else Saves(save_at, save_slots)
        )
        cache = dataclasses.replace(
            cache, temporal=cache.intermediate_ssm
        )  # Only the conv is left.
    original(cache, slots, last_drafts, save_slots, save_at, **more)
