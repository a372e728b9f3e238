"""vLLM's metadata of a forward pass, as our operations take it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.recurrent.prefill import Prompts
from pallas_kernels.spec import Saves


class Drafts(NamedTuple):
    #: [N, D]. A request has a slot for the state after each draft, and its conv uses the first.
    slots: Tensor
    conv_slots: Tensor
    cu_seqlens: Tensor
    accepted: Tensor


class Batch(NamedTuple):
    """There are never both steps and drafts."""

    #: These requests come first.
    decode: Steps | None = None
    prefill: Prompts | None = None
    verify: Drafts | None = None
    #: Where prompts and drafts lie among each other, the tokens of either.
    places: tuple[Tensor, Tensor] | None = None


def kinds(metadata: Any) -> set[str]:
    counts = metadata.num_decodes, metadata.num_prefills, metadata.num_spec_decodes
    return {kind for kind, count in zip(Batch._fields, counts, strict=False) if count}


def step_count(metadata: Any) -> int:
    """A graph's rows of padding count too, because a later replay may have requests there."""
    return metadata.num_decodes if metadata.num_prefills else metadata.num_actual_tokens


def shared(metadata: Any, layer: str) -> Batch:
    """Read once in a forward pass, for all the layers that share `metadata`.

    The first of them reads it anew each time. So if vLLM captures a graph with the metadata of an
    earlier pass, the reading is part of that graph.
    """
    reader, batch = getattr(metadata, "_jaxgdn", (layer, None))
    if reader == layer or batch is None:
        batch = read(metadata)
        metadata._jaxgdn = layer, batch
    return batch


def read(m: Any) -> Batch:
    mixed = m.num_prefills and m.num_spec_decodes
    return Batch(
        _steps(m) if m.num_decodes else None,
        _prompts(m) if m.num_prefills else None,
        _drafts(m) if m.num_spec_decodes else None,
        (m.non_spec_token_indx, m.spec_token_indx) if mixed else None,
    )


def _steps(m: Any) -> Steps:
    slots = _without_null(m.non_spec_state_indices_tensor[: step_count(m)])
    if m.write_pos_d is None:
        return Steps(slots)
    return Steps(slots, m.is_flush_d[: len(slots)].int(), m.write_pos_d[: len(slots)])


def _prompts(m: Any) -> Prompts:
    """Their offsets count the steps' tokens too, so that no input needs to be sliced."""
    first, saves = m.num_decodes, None
    if m.checkpoint is not None:
        save_slots = _without_null(m.checkpoint.state_indices[first:])
        saves = Saves(_rest(m.checkpoint.checkpoint_offsets, first), save_slots)
    slots, fresh = _without_null(m.prefill_state_indices), (~m.prefill_has_initial_state).int()
    return Prompts(slots, _rest(m.non_spec_query_start_loc, first), fresh, saves)


def _drafts(m: Any) -> Drafts:
    rows = m.num_spec_decodes
    slots = m.spec_state_indices_tensor[:rows]
    offsets, accepted = m.spec_query_start_loc[: rows + 1], m.num_accepted_tokens[:rows]
    return Drafts(_without_null(slots), _without_null(slots[:, 0]), offsets, accepted)


def _without_null(slots: Tensor) -> Tensor:
    """vLLM's padding names slot 0, and ours a slot outside the pool. This is one launch."""
    return torch.threshold(slots, 0, -1)


def _rest(indices: Tensor, first: int) -> Tensor:
    """Indices that start off a boundary would be copied by each layer."""
    return indices[first:].clone() if first else indices
