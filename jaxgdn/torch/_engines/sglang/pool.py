"""Takes over SGLang's pool: a ring for each running request, which also replaces the snapshots.

A running request's slot then lags behind it. The hooks settle a slot before SGLang's pool methods
or a prefill read it. Where other code has access to the pool's memory, every slot keeps a true
state, and SGLang keeps its own buffers and its commit.
"""

import dataclasses
import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.configs import hybrid_arch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.speculative.ragged_verify import read_ragged_verify_mode
from torch import Tensor

from jaxgdn.torch._engines import serving
from jaxgdn.torch._engines.sglang.rings import RequestRings
from jaxgdn_plugins import SGLANG, refuse_int8, wants_int8
from jaxgdn_plugins.sglang import Hook, stand_ins
from pallas_kernels.spec import ConvAndNorm, Rule, Saves, Tokens

GIB = 2**30
#: Up to this many heads in a batch, plain decode is faster than replay.
FEW_HEADS = 64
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
    """The rings, and the parents of the drafts that await a commit."""

    def __init__(self, pool: Tensor, params: Any, requests: int, tree: bool, **more: Any) -> None:
        self.drafts = context.max_speculative_num_draft_tokens() or 0
        self.rings = RequestRings(
            pool,
            requests,
            H=params.shape.num_k_heads_per_tp,
            kda=params.is_kda,
            ring_length=16 if self.drafts <= 8 else 32,
            backend=serving.backend(),
            compressed=wants_int8() and not _mixes(),
            **more,
        )
        self.requests, self._device, self._heads = requests, pool.device, pool.shape[2]
        self.parents = pool.new_zeros(requests, self.drafts, dtype=torch.int32) if tree else None

    def replays(self, rows: int) -> bool:
        """An 8-bit state would be rounded again each time that the batch grew back."""
        return not self.drafts and (self.rings.compressed or rows * self._heads > FEW_HEADS)

    def before_access(self, read: Tensor | None, written: Tensor | None) -> None:
        for slots, prepare in ((read, self.rings.settle), (written, self.rings.forget)):
            if slots is not None:
                prepare(slots.to(self._device, torch.int32).flatten())

    def commit(self, slots: Tensor, last_drafts: Tensor, saves: Saves | None) -> None:
        rows = min(last_drafts.shape[0], self.requests)
        slots, last_drafts, *saved = (x[:rows].int() for x in (slots, last_drafts, *(saves or ())))
        parents = None if self.parents is None else self.parents[:rows]
        self.rings.accept(slots, last_drafts, parents, saves and Saves(*saved))


def _mixes() -> bool:
    """Whether decoding requests also pass through prefill, which works on floats."""
    return bool(context.get_schedule().enable_mixed_chunk)


def obstacle(configurator: Any) -> str | None:
    """Why SGLang's pool must stay as it is."""
    if reason := SGLANG.obstacle():
        return reason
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


def _blank_records(params: Any, requests: int, slots: int = 1) -> Records:
    pool = serving.blank(1, slots, *params.shape.temporal, dtype=params.dtype.temporal)
    return Records(pool, params, requests, tree=False)


def _rehearse(configurator: Any) -> None:
    params = configurator.mambaish_config.mamba2_cache_params
    records, (HV, _, K) = _blank_records(params, 1), params.shape.temporal
    gate, (taps, channels) = (HV, K) if params.is_kda else (HV,), sorted(params.shape.conv[0])
    blank, row = functools.partial(serving.blank, dtype=configurator.model_dtype), serving.blank(1)
    tokens = Tokens(*(blank(*x) for x in ((1, channels), (1, *gate), (1, HV), (HV,), gate)))
    if records.drafts:
        rows = row, row, serving.blank(2), None
        records.rings.verify(0, tokens, *rows, rule=Rule(), max_draft=records.drafts)
    else:
        around = ConvAndNorm(None, blank(channels, taps + 1), None, None, blank(1, channels, taps))
        records.rings.decode(0, tokens, around, row, row, rule=Rule(), norm=None)


class _WithoutSpeculation:
    """A configurator that will budget for no snapshots."""

    spec_algorithm = SimpleNamespace(is_none=lambda: True)

    def __init__(self, configurator: Any) -> None:
        self._configurator = configurator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._configurator, name)


def budget(original: Hook, configurator: Any, total_rest_memory: float) -> float:
    """The GiB that are left for the KV cache."""
    if context.get_exec().mamba.enable_linear_replayssm:
        # Its rings would give the prefix cache a conv window that is ahead of its state.
        context.get_context().override("jaxgdn", enable_linear_replayssm=False)
    if obstacle(configurator):
        return original(configurator, total_rest_memory)
    with context.get_exec().mamba.override(enable_linear_replayssm_spec=False):
        left = original(_WithoutSpeculation(configurator), total_rest_memory)
    schedule, params = context.get_schedule(), configurator.mambaish_config.mamba2_cache_params
    replicas = getattr(configurator, "ps", configurator).attn_dp_size
    fitting = schedule.max_mamba_cache_size // configurator._calculate_mamba_ratio()
    wanted = (schedule.max_running_requests or fitting * replicas) // replicas
    requests = max(min(wanted, fitting), 1) + 1
    records = _blank_records(params, requests, schedule.max_mamba_cache_size + 1)
    windows = sum(map(math.prod, params.shape.conv)) * params.dtype.conv.itemsize * records.drafts
    return left - len(params.layers) * (records.rings.nbytes + requests * windows) / GIB


def build(original: Hook, configurator: Any, **sizes: Any) -> Any:
    if reason := obstacle(configurator):
        requests = original(configurator, **sizes)
        requests.mamba_pool.jaxgdn_obstacle = reason
        return requests
    if _mixes():
        refuse_int8("--enable-mixed-chunk would round them again at every step")
    stand_ins.update(allocate=_allocate, commit=_commit)
    try:
        return original(configurator, **sizes)
    finally:
        del stand_ins["allocate"]


def _allocate(original: Hook, pool: Any, **options: Any) -> None:
    """SGLang allocates its drafts' buffers for one request, and ours replace them."""
    requests, tree = options["spec_state_size"] + 1, (options["speculative_eagle_topk"] or 1) > 1
    forms = {"enable_linear_replayssm_spec", "enable_linear_lossless_verify"} & set(options)
    original(pool, **options | dict.fromkeys(forms, False) | {"spec_state_size": 0})
    # The memory saver releases this region while the server sleeps.
    region = functools.partial(pool.memory_saver_adapter.region, GPU_MEMORY_TYPE_KV_CACHE)
    cache, params = pool.mamba_cache, options["cache_params"]
    pool.jaxgdn_records = records = Records(cache.temporal, params, requests, tree, region=region)
    held = [cache.temporal, *cache.conv]
    if records.drafts:
        with region():
            held += _replace_snapshots(pool, records)
    pool.mem_usage = (sum(x.nbytes for x in held) + records.rings.nbytes) / GIB


def _replace_snapshots(pool: Any, records: Records) -> list[Tensor]:
    """The drafts' conv windows stay, for every request. Returns the tensors that hold those."""
    cache, old = pool.mamba_cache, pool._intermediate_conv_window_phys
    stored = [x.new_zeros(len(x), records.requests, *x.shape[2:]) for x in old]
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
    return stored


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
