"""Reads SGLang's metadata of a batch into what our kernels take. This runs once for all layers."""

from typing import Any

import torch
from torch import Tensor

from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn.torch._engines.sglang.pool import Records
from jaxgdn.torch._engines.sglang.steps import Drafts
from pallas_kernels.spec import Saves


def prompts(backend: Any, batch: Any) -> Prompts:
    if (tables := getattr(backend, "prefill_graph_metadata", None)) is not None:
        return _captured_prompts(tables, backend.conv_states_shape[-1])
    metadata, saves = backend.forward_metadata, Saves(None, None)
    if metadata.has_mamba_track_mask:
        from sglang.srt.runtime_context import mamba_cache_chunk_size

        # The scheduler names a length just past the boundary at which it wants the state.
        new, chunk = batch.mamba_track_seqlens - batch.extend_prefix_lens, mamba_cache_chunk_size()
        saves = _saves(new - new % chunk, batch.mamba_track_indices, batch.mamba_track_mask)
    rows = metadata.mamba_cache_indices.int(), metadata.query_start_loc.int()
    return _prompts(*rows, batch.extend_prefix_lens > 0, saves)


def _captured_prompts(tables: Any, conv_length: int) -> Prompts:
    """From the buffers that SGLang refills before it replays a prefill graph."""
    cu_seqlens, saves = tables.cu_seqlens.to(torch.int32, copy=True), Saves(None, None)
    if tables.track:
        positions = tables.track_conv_start + conv_length - cu_seqlens[:-1]
        saves = _saves(positions, tables.track_dst, tables.track_mode != 0)
    return _prompts(tables.cache_indices.int(), cu_seqlens, tables.has_initial_state, saves)


def _prompts(slots: Tensor, cu_seqlens: Tensor, resumes: Tensor, saves: Saves) -> Prompts:
    return Prompts(slots, cu_seqlens, (~resumes).int(), saves)


def _saves(positions: Tensor, slots: Tensor, wanted: Tensor) -> Saves:
    return Saves(positions.int(), torch.where(wanted, slots, -1).int())


def drafts(backend: Any, batch: Any, tokens: int, records: Records) -> Drafts:
    """It also claims the rings. The parents stay in `records`, where the commit finds them."""
    metadata, count = backend.forward_metadata, batch.spec_info.draft_token_num
    slots, cu_seqlens = metadata.mamba_cache_indices, metadata.query_start_loc
    # Rows past the number of requests can only be padding.
    rows = min(tokens // count, slots.shape[0], cu_seqlens.shape[0] - 1, records.requests)
    slots = slots[:rows].int()
    requests = records.rings.claim(slots, batch.req_pool_indices[:rows])
    tree: tuple[Any, Any, Any] = None, None, None
    if metadata.retrieve_next_token is not None and records.parents is not None:
        links = (
            metadata.retrieve_next_token[:rows].int(),
            metadata.retrieve_next_sibling[:rows].int(),
        )
        tree = *links, records.parents[:rows]
    scratch_rows = backend.verify_intermediate_state_indices[:rows].int()
    return Drafts(slots, requests, cu_seqlens[: rows + 1], scratch_rows, count, tree)
