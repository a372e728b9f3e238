"""Compares a scratch prefill or decode with vLLM's own, on a release that is not tested."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: One sequence resumes and the other is fresh. Their slots follow vLLM's null slot.
SLOTS, PREFIXES, TOKENS = [1, 2], [3, 0], [9, 5]


class Entry(NamedTuple):
    """The hooked method that vLLM has called. Its last argument receives the output."""

    method: Callable[..., None]
    arguments: tuple[Tensor, ...]
    token_axes: tuple[int, ...]


def run(layer: Any, gated: bool, entry: Entry, kind: str, ours: bool) -> list[Tensor]:
    """The output, and the states that it leaves in pools of its own."""
    from vllm.forward_context import set_forward_context

    counts = TOKENS if kind == "prefill" else [1] * len(SLOTS)
    prefixes = [max(x, kind == "decode") for x in PREFIXES]
    generator = torch.Generator().manual_seed(0)

    def random(like: Tensor, axis: int, size: int) -> Tensor:
        shape = *like.shape[:axis], size, *like.shape[axis + 1 :]
        return torch.randn(shape, generator=generator).to(like)

    arguments = [random(*pair, sum(counts)) for pair in zip(*entry[1:], strict=True)]
    pools = tuple(random(x, 0, max(SLOTS) + 1) for x in layer.kv_cache)
    metadata = {layer.prefix: _metadata(layer, prefixes, counts, pools[0].device)}
    before = layer.kv_cache, layer._reserved, layer._served
    try:
        layer.kv_cache, layer._reserved = pools, ()
        layer._served = dict.fromkeys((gated, False), frozenset([kind] * ours))
        with set_forward_context(metadata, layer._vllm_config):
            entry.method(*arguments)
    finally:
        layer.kv_cache, layer._reserved, layer._served = before
    return [arguments[-1], *(x[slot] for x in pools for slot in SLOTS)]


def _metadata(layer: Any, prefixes: list[int], counts: list[int], device: torch.device) -> Any:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
    from vllm.v1.kv_cache_interface import MambaSpec

    ints = functools.partial(torch.tensor, dtype=torch.int32)
    starts, lengths = ints([0, *counts]).cumsum(0).int(), ints(prefixes) + ints(counts)
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(SLOTS),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=int(lengths.max()),
        block_table_tensor=ints([[slot] * 16 for slot in SLOTS], device=device),
        slot_mapping=None,
        is_prefilling=ints(counts) > 1,
    )
    shapes, dtypes = tuple(layer.get_state_shape()), layer.get_state_dtype()
    spec = MambaSpec(shapes=shapes, dtypes=dtypes, block_size=64)
    builder = GDNAttentionMetadataBuilder(spec, [layer.prefix], layer._vllm_config, device)
    return builder.build(0, common)
