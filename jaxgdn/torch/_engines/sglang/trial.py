"""Compares a scratch prefill and decode with SGLang's own, on a release that is not tested.

It runs before any request, in the first slots of the pool, and puts back what it found there.
"""

import functools
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from torch import Tensor

from jaxgdn.torch._engines import serving
from jaxgdn_plugins import SGLANG

#: One sequence resumes from a prefix and saves a state after one chunk. The other is fresh.
ROWS, SAVED, PREFIXES, TOKENS = [1, 2], [3, 4], [64, 0], [70, 5]


def keep_what_agrees(owner: Any, dtype: torch.dtype) -> None:
    served, layer = owner.served, owner.layers[-1]
    for name, flag in (("prefill", "prompts"), ("decode", "steps")):
        forms = _inputs(owner, layer, dtype, name) if getattr(served, flag) else []
        runs = (functools.partial(_run, owner, layer, name, inputs) for inputs in forms)
        if reason := next(filter(None, map(serving.disagreement, runs)), None):
            serving.decline(SGLANG, f"{served.name} {name}", reason)
            setattr(served, flag, False)


def _inputs(owner: Any, layer: Any, dtype: torch.dtype, name: str) -> list[tuple[Any, ...]]:
    """qkv, a and b, in each form that SGLang's models give them."""
    tokens, HV = sum(TOKENS) if name == "prefill" else len(ROWS), layer.num_v_heads
    width, generator = layer.q_dim + layer.k_dim + layer.v_dim, torch.Generator().manual_seed(0)

    def normal(size: int) -> Tensor:
        return torch.randn(tokens, size, generator=generator).to(owner.served.device, dtype)

    qkv, a, b = normal(width), normal(HV * layer.head_k_dim if owner.kda else HV), normal(HV)
    if not owner.kda:
        whole = normal(width + layer.v_dim), normal(2 * HV)
        return [(qkv, a, b), *[(whole, whole[1], whole[1])] * (name == "decode")]
    if name == "decode":
        return [(qkv, a, b[None])]
    gates = a[None], a.unflatten(1, (HV, -1))[None]
    return [
        (qkv, x, b[None] if owner.has_raw_beta(x) else b[None].float().sigmoid()) for x in gates
    ]


def _run(owner: Any, layer: Any, name: str, inputs: tuple[Any, ...], ours: bool) -> list[Tensor]:
    """The outputs, and the states that it leaves."""
    backend, cache = owner.backend, owner.cache_of(layer.layer_id)
    table = backend.req_to_token_pool.req_index_to_mamba_index_mapping
    touched = [x[: max(SAVED) + 1] for x in (cache.conv[0], cache.temporal, table)]
    before, generator = [x.clone() for x in touched], torch.Generator().manual_seed(1)
    try:
        for x in touched[:2]:
            x.zero_()[ROWS[0]].copy_(torch.randn(x.shape[1:], generator=generator))
        table[ROWS] = table.new_tensor(ROWS)
        batch = _batch(name, table.device)
        backend.init_forward_metadata(batch)
        method = "forward_extend" if name == "prefill" else "forward_decode"
        qkv, a, b = torch.utils._pytree.tree_map(torch.clone, inputs)
        call = functools.partial(getattr(owner, method), None) if ours else getattr(backend, method)
        out = call(layer=layer, forward_batch=batch, mixed_qkv=qkv, a=a, b=b)
        states = [x[slot].clone() + 1e-3 for x in touched[:2] for slot in (*ROWS, *SAVED)]
        return [*(out if isinstance(out, tuple) else [out]), *states]
    finally:
        for x, old in zip(touched, before, strict=True):
            x.copy_(old)


def _batch(name: str, device: torch.device) -> Any:
    ints = functools.partial(torch.tensor, device=device)
    counts = TOKENS if name == "prefill" else [1] * len(ROWS)
    lengths = [prefix + count for prefix, count in zip(PREFIXES, counts, strict=True)]
    tokens = ints([0] * sum(counts))
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND if name == "prefill" else ForwardMode.DECODE,
        batch_size=len(ROWS),
        req_pool_indices=ints(ROWS),
        seq_lens=ints(lengths),
        seq_lens_cpu=torch.tensor(lengths),
        seq_lens_sum=sum(lengths),
        input_ids=tokens,
        positions=tokens,
        out_cache_loc=tokens,
    )
    if name == "decode":
        return batch
    batch.extend_num_tokens, batch.extend_start_loc = len(tokens), ints([0, counts[0]]).int()
    batch.extend_seq_lens_cpu, batch.extend_seq_lens = counts, ints(counts).int()
    batch.extend_prefix_lens_cpu, batch.extend_prefix_lens = PREFIXES, ints(PREFIXES).int()
    if "extra_buffer" in context.get_exec().mamba.mamba_radix_cache_strategy:
        batch.mamba_track_indices, batch.mamba_track_mask = ints(SAVED), ints([True, False])
        batch.mamba_track_seqlens = ints([lengths[0], -1])
    return batch
