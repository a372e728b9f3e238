"""Compiles a model's kernels before the first request."""

import itertools
from typing import Any

import torch
from torch import Tensor

from jaxgdn._core import contracts
from jaxgdn._core.backends import BackendName
from jaxgdn._ops.recurrent.decode import DECODE
from jaxgdn._ops.recurrent.prefill import PREFILL
from jaxgdn._ops.recurrent.replay import REPLAY
from jaxgdn._state.cache import split
from jaxgdn.torch._compat.conv import causal_conv1d_fn
from jaxgdn.torch._compat.prefill import chunk_gated_delta_rule
from jaxgdn.torch._ops.cache import ReplayCache, copy_slots, reset
from jaxgdn.torch._ops.functions import TORCH, Dispatcher
from jaxgdn.torch._ops.moe import moe_permute_prepare
from jaxgdn.torch._runtime.plan import describe
from jaxgdn.torch._runtime.rehearsal import blank, compile_all, ladder, prompt_sizes, rehearse
from pallas_kernels.spec import Heads, Rule, Tokens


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
    backend: BackendName = "auto",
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
    pool, ring = split(state, ReplayCache)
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
    if max_draft is not None:
        contracts.count("max_draft", max_draft)
    C, gate = Heads(H, HV, K, V).width, (HV, K) if describe("dt_bias", dt_bias).size > HV else (HV,)
    rule = Rule(scale, l2norm, lower_bound, beta_scale)
    options, norm = rule._asdict(), dict[str, Any](eps=eps, activation=activation)
    # As under any `Dispatcher`, an operation that lacks the backend gets its family's or "auto".
    family = (PREFILL if backend in PREFILL.backends else DECODE).family(backend)
    rest: BackendName = "auto" if family == "triton" else family
    run = Dispatcher(family, rest if family == "triton" else backend, rest, deterministic)

    def inputs(*shape: int, stride: int | None = row_stride) -> Tensor:
        x = blank(*shape, dtype=dtype)
        return x.as_strided(shape, (stride, *x.stride()[1:])) if stride else x

    def tokens(count: int, convolved: bool) -> Tokens:
        qkv = inputs(count, C, stride=None if convolved and conv_weight is not None else row_stride)
        return Tokens(qkv, inputs(count, *gate), inputs(count, HV), A_log, dt_bias.view(gate))

    def steps(rows: int) -> None:
        slots, raw, z = blank(rows), tokens(rows, False), inputs(rows, HV, V)
        for x, flush in itertools.product((raw, tokens(rows, True)), (None, slots)):
            if not compressed:
                run.decode(*x, pool, slots, **options)
            if ring and sglang:
                operands = x, pool, ring._replace(cursors=None), slots, flush, slots
                TORCH.run(REPLAY, *operands, rule=rule, backend=family)
            elif ring:
                run.replay_decode(*x, state, slots, flush, **options)
        if ring:
            run.flush(state, slots)
        if conv_weight is not None:
            TORCH.conv_decode(raw.qkv, conv_weight, conv_state, slots, conv_bias, backend=rest)
        if norm_weight is not None:
            out = inputs(rows, HV, V, stride=None)
            TORCH.gated_rms_norm(out, out, norm_weight, **norm, backend=rest)
        if conv_weight is not None and norm_weight is not None:
            held = conv_weight, *raw[3:], norm_weight, conv_state, state, slots, conv_bias
            for flush in (None, slots) if ring else (None,):
                run.fused_decode(raw.qkv, z, raw.a, raw.b, *held, flush, **norm, **options)

    def drafts(cache: ReplayCache, most: int) -> None:
        slots, offsets, kept = blank(1), blank(2), blank(slot_count, most, C, dtype=dtype)
        for tree, accepted in ((None, slots), [blank(1, most)] * 2):
            rows = cache, slots, offsets
            run.verify(*tokens(1, True), *rows, max_draft=most, parents=tree, **options)
            run.commit(cache, slots, accepted)
            if conv_weight is not None:
                conv = tokens(1, False).qkv, conv_weight, conv_state, kept, slots, offsets
                TORCH.conv_verify(*conv, conv_bias, parents=tree, backend=rest)
                TORCH.conv_commit(conv_state, kept, cache, slots, accepted, backend=rest)

    def prompts(rows: int, count: int, flags: Tensor | None, saved: Any) -> None:
        slots, offsets, more = blank(rows), blank(rows + 1), saved | {"chunk_states": chunk_states}
        if sglang:
            qkv = [inputs(1, count, *x, stride=None) for x in ((H, K), (H, K), (HV, V))]
            gates = [blank(1, count, *x, dtype=torch.float32) for x in (gate, (HV,))]
            more |= {"backend": run.backends["prefill"], "deterministic": deterministic}
            ready: Any = *qkv, *gates, scale, pool, slots, offsets, False, l2norm
            chunk_gated_delta_rule(*ready, **more)
        else:
            run.prefill(*tokens(count, True), state, slots, offsets, flags, **more, **options)
        if conv_weight is not None and conv_state is not None:
            x, more = tokens(count, False).qkv, saved | {"backend": rest}
            TORCH.conv_prefill(x, conv_weight, conv_state, slots, offsets, flags, conv_bias, **more)
            resumes = None if flags is None else flags.bool()
            causal_conv1d_fn(
                x.T, conv_weight, conv_bias, conv_state, offsets, None, slots, resumes, **more
            )

    with rehearse(pool.device) as calls:
        steps(1)
        steps(max_batch)
        if max_draft is not None and isinstance(state, ReplayCache):
            drafts(state, max_draft)
        for rows, count in prompt_sizes(max_batch, max_tokens):
            cuts = {"save_at": blank(rows), "save_slots": blank(rows)}
            for flags, saved in itertools.product((None, blank(rows)), [{}, cuts][: 1 + saves]):
                prompts(rows, count, flags, saved)
        if num_experts is not None and top_k is not None:
            for count in {*batches, *lengths}:
                logits = blank(count, contracts.count("num_experts", num_experts), dtype=dtype)
                TORCH.route(logits, top_k, backend=rest)
                ids = TORCH.topk_gating(logits, top_k, backend=rest)[1]
                moe_permute_prepare(ids, num_experts, backend=rest)
    forms = compile_all(calls, progress)
    if isinstance(state, ReplayCache):
        nowhere = torch.full((1,), -1, device=pool.device)
        copy_slots(reset(state, nowhere), nowhere, nowhere)
    return forms
