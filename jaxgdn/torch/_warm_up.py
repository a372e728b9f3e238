"""Compiles a model's kernels before the first request."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jaxgdn._core import contracts
from jaxgdn._core.operation import Operation
from jaxgdn._ops.conv import api as conv
from jaxgdn._ops.engines.conv import CONV_RESUME
from jaxgdn._ops.layer.api import FUSED
from jaxgdn._ops.moe import api as moe
from jaxgdn._ops.norm.api import NORM
from jaxgdn._ops.recurrent.decode import DECODE
from jaxgdn._ops.recurrent.flush import FLUSH
from jaxgdn._ops.recurrent.prefill import PREFILL, READY_PREFILL
from jaxgdn._ops.recurrent.replay import REPLAY
from jaxgdn._ops.recurrent.states import READ, WRITE
from jaxgdn._ops.recurrent.verify import COMMIT, VERIFY
from jaxgdn.torch._ops.cache import ReplayCache, copy_slots, reset, split
from jaxgdn.torch._runtime.plan import BOUNDARY, Plan, describe, plan
from jaxgdn.torch._runtime.rehearsal import compile_all, ladder, prompt_sizes
from pallas_kernels.spec import (
    ConvAndNorm,
    GatedNorm,
    Gating,
    Heads,
    ReadyTokens,
    Rule,
    Saves,
    Sorting,
    Tokens,
)

Call = tuple[Operation, tuple[Any, ...], dict[str, Any]]


def warm_up(
    state: Tensor | ReplayCache,
    A_log: Tensor,
    dt_bias: Tensor,
    *,
    num_key_heads: int,
    dtype: torch.dtype = torch.bfloat16,
    max_batch: int = 512,
    max_tokens: int = 32768,
    max_draft: int | None = None,
    row_stride: int | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_state: Tensor | None = None,
    norm_weight: Tensor | None = None,
    num_experts: int | None = None,
    top_k: int | None = None,
    chunk_states: bool = False,
    saves: bool = False,
    sglang: bool = False,
    scale: float | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: str = "auto",
    deterministic: bool = False,
    progress: bool = True,
) -> int:
    """Compiles the kernels that a model's calls will need, and returns how many forms that was.

    The tensors are those of any one layer, and none of them changes. The options from `scale` on
    must be those of the later calls.

    Args:
      state: A pool, or a `ReplayCache` for replay decode too.
      dtype: That of the activations.
      max_batch, max_tokens: The most rows in a call, and the most tokens in a prefill.
      max_draft: Adds verify and commit, for chains and for trees with paths of this depth.
      row_stride: If `qkv`, `z`, `a` and `b` are slices of one projection, its elements a token.
      conv_weight, conv_state: Add the conv.
      norm_weight: Adds the gated norm, and with the conv also `fused_decode`.
      num_experts, top_k: Add softmax routing, from logits of `dtype`.
      chunk_states: As for `prefill`.
      saves: Adds prefill and its conv with `save_at` and `save_slots`.
      sglang: Whether prefill and replay decode will be called by SGLang's names.
    """
    pool, ring = split(state)
    contracts.pool(held := describe("state", pool))
    compressed = bool(ring) and pool.dtype == torch.int8
    contracts.require(not (sglang and compressed), "SGLang's names do not take an 8-bit cache")
    slot_count, HV, V, K = contracts.as_states(held, compressed).shape
    H = contracts.count("num_key_heads", num_key_heads)
    batches = ladder(contracts.count("max_batch", max_batch))
    lengths = ladder(contracts.count("max_tokens", max_tokens))
    for pair, values in (
        ("`conv_weight` and `conv_state`", (conv_weight, conv_state)),
        ("`num_experts` and `top_k`", (num_experts, top_k)),
    ):
        contracts.require(sum(x is None for x in values) != 1, f"{pair} must be given together")
    contracts.require(conv_bias is None or conv_weight is not None, "`conv_bias` needs a conv")
    contracts.require(max_draft is None or ring, "`max_draft` needs `state` to be a ReplayCache")
    C = Heads(H, HV, K, V).width
    gate = (HV, K) if describe("dt_bias", dt_bias).size > HV else (HV,)
    rule: dict[str, Any] = {"rule": Rule(scale, l2norm, lower_bound, beta_scale)}
    norm, filtered = GatedNorm(eps, activation), (conv_weight, conv_bias, conv_state)

    def blank(*shape: int, dtype: torch.dtype = dtype, stride: int | None = None) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device="meta")
        return x.as_strided(shape, (stride, *x.stride()[1:])) if stride else x

    def ints(*shape: int) -> Tensor:
        return blank(*shape, dtype=torch.int32)

    def tokens(count: int) -> Iterator[Tokens]:
        """A `qkv` that has been through the conv is dense."""
        a, b = (blank(count, *shape, stride=row_stride) for shape in (gate, (HV,)))
        for stride in dict.fromkeys([row_stride, row_stride if conv_weight is None else None]):
            yield Tokens(blank(count, C, stride=stride), a, b, A_log, dt_bias.view(gate))

    def steps(rows: int) -> Iterator[Call]:
        slots, (raw, *_), z = ints(rows), tokens(rows), blank(rows, HV, V, stride=row_stride)
        for x, flush in itertools.product(tokens(rows), (None, slots)):
            if not compressed:
                yield DECODE, (x, pool, slots), rule | {"out_dtype": None}
            if ring:
                own = ring._replace(cursors=None) if sglang else ring
                operands = x, pool, own, slots, flush, slots if sglang else None
                yield REPLAY, operands, rule | {"out_dtype": None}
                yield FLUSH, (pool, ring, slots), {"drop_drafts": flush is None}
        if conv_weight is not None:
            yield conv.CONV_DECODE, (raw.qkv, *filtered, slots), {"activation": "silu"}
        if norm_weight is not None:
            kind = {"norm": norm, "centered": False, "gate_first": False}
            yield NORM, (*[blank(rows * HV, 1, V)] * 2, norm_weight[None], None), kind
        if conv_weight is not None and norm_weight is not None:
            ends = ConvAndNorm(z, conv_weight, conv_bias, norm_weight, conv_state)
            for flush in (None, slots) if ring else (None,):
                yield FUSED, (raw, ends, pool, ring, slots, flush, None), rule | {"norm": norm}

    def drafts(rows: int, most: int) -> Iterator[Call]:
        (*_, x), packed = tokens(rows), (ints(rows), ints(rows + 1))
        for parents, accepted in ((None, ints(rows)), [ints(rows, most)] * 2):
            yield VERIFY, (x, pool, ring, *packed, parents), rule | {"max_draft": most}
            yield COMMIT, (ring, packed[0], accepted), {}
            if ring and conv_weight is not None:
                raw, held = next(tokens(rows)).qkv, blank(slot_count, most, C)
                yield (
                    conv.CONV_VERIFY,
                    (raw, *filtered, held, *packed, parents),
                    {"activation": "silu"},
                )
                yield conv.CONV_COMMIT, (conv_state, held, ring.cursors, packed[0], accepted), {}

    def prompts(rows: int, count: int) -> Iterator[Call]:
        (*_, x), packed = tokens(count), (ints(rows), ints(rows + 1))
        gates = (blank(count, *shape, dtype=torch.float32) for shape in (gate, (HV,)))
        ready = ReadyTokens(blank(count, H, K), blank(count, H, K), blank(count, HV, V), *gates)
        # SGLang's gates are ready-made, so its rule has no options for them.
        options = {"rule": Rule(scale, l2norm)} if sglang else rule
        options, in_place = options | {"chunk_states": chunk_states}, {"inplace_update": True}
        for saved in (None, Saves(ints(rows), ints(rows))) if saves else (None,):
            if sglang:
                yield READY_PREFILL, (ready, pool, *packed, None, saved, None), options | in_place
            elif compressed:
                copies = blank(rows * (2 if saved else 1), HV, V, K, dtype=torch.float32)
                yield READ, (pool, ring, ints(len(copies))), {}
                yield WRITE, (pool, ring and ring.cursors, ints(len(copies)), copies), {}
                for fresh in (None, ints(rows)):
                    yield PREFILL, (x, copies, *packed, fresh, saved), options
            else:
                for fresh in (None, ints(rows)):
                    yield PREFILL, (x, pool, *packed, fresh, saved), options
            if conv_weight is not None:
                for resumes in (None, blank(rows, dtype=torch.bool)):
                    operands = next(tokens(count)).qkv, *filtered, *packed, resumes, saved
                    yield CONV_RESUME, operands, {"activation": "silu", "split": None}

    def routing(count: int, experts: int, top_k: int) -> Iterator[Call]:
        gating = {"gating": Gating(top_k, "softmax", True, 1.0)}
        yield from ((x, (blank(count, experts), None), gating) for x in (moe.GATING, moe.ROUTE))
        yield moe.PREPARE, (ints(count * top_k),), {"sorting": Sorting(experts)}

    calls = [*steps(1), *steps(max_batch)]
    if max_draft is not None:
        calls += drafts(1, contracts.count("max_draft", max_draft))
    for rows, count in prompt_sizes(max_batch, max_tokens):
        calls += prompts(rows, count)
    if num_experts is not None and top_k is not None:
        for count in {*batches, *lengths}:
            calls += routing(count, contracts.count("num_experts", num_experts), top_k)
    forms = compile_all([_plan(call, pool, backend, deterministic) for call in calls], progress)
    if isinstance(state, ReplayCache):
        nowhere = torch.full((1,), -1, device=pool.device)
        copy_slots(reset(state, nowhere), nowhere, nowhere)
    return forms


def _plan(call: Call, pool: Tensor, backend: str, deterministic: bool) -> tuple[Plan, list[Any]]:
    operation, operands, options = call
    fields, flat = operation.signature.operands, operation.signature.flatten(operands, options)
    tensors, args = flat[: len(fields)], []
    for field, x in zip(fields, tensors, strict=True):
        arg = None if x is None else describe(field.name, x)
        if arg and x.is_meta:
            arg = dataclasses.replace(arg, device=pool.device)
        args.append(arg and dataclasses.replace(arg, offset=x.data_ptr() % BOUNDARY))
    # As under a `Dispatcher`, an operation that lacks the backend gets its family's or "auto".
    names = backend, (PREFILL if backend in PREFILL.backends else DECODE).family(backend), "auto"
    name = next(x for x in names if x in ("auto", *operation.backends))
    settings = operation.options(flat[len(fields) :])
    return plan(operation, args, None, settings, name, deterministic), tensors
