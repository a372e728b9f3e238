"""Calls of jaxgdn.torch on CPU tensors that go down the direct route. For a mock `Worker` only."""

import contextlib
import functools
import math

STREAM = 7
H, HV, SIZE, SLOTS, RING, DRAFTS, EXPERTS, TOP_K = 2, 4, 128, 5, 8, 2, 40, 10
C = (2 * H + HV) * SIZE


@functools.cache
def api():
    """`jaxgdn.torch`, with the CPU taken for an H100."""
    import torch

    import jaxgdn.torch
    from jaxgdn.torch._runtime import plan
    from pallas_kernels.spec import Device

    plan.device_of = lambda device: Device("a mock H100", (9, 0))
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: 0, lambda index: STREAM
    torch.cuda.device = contextlib.nullcontext
    return jaxgdn.torch


def empty(*shape, dtype="bfloat16"):
    """On a 256-byte boundary, as CUDA's allocator gives it."""
    import torch

    dtype = getattr(torch, dtype)
    size = math.prod(shape) * dtype.itemsize
    raw = torch.empty(size + 256, dtype=torch.uint8)
    return raw[-raw.data_ptr() % 256 :][:size].view(dtype).view(shape)


def tensors(rows, tokens):
    """By the names that jaxgdn's functions know them by."""
    floats, ints = (functools.partial(empty, dtype=dtype) for dtype in ("float32", "int32"))
    return {
        "qkv": empty(tokens, C),
        "a": empty(tokens, HV),
        "b": empty(tokens, HV),
        "z": empty(tokens, HV, SIZE),
        "A_log": floats(HV),
        "dt_bias": floats(HV),
        "pool": floats(SLOTS, HV, SIZE, SIZE),
        "deltas": floats(SLOTS, HV, RING, SIZE),
        "keys": floats(SLOTS, H, RING, SIZE),
        "log_decays": floats(SLOTS, HV, RING),
        "cursors": ints(SLOTS, HV, 3),
        "conv_weight": empty(C, 4),
        "conv_state": empty(SLOTS, C, 3),
        "conv_drafts": empty(SLOTS, DRAFTS, C),
        "norm_weight": empty(SIZE),
        "slots": ints(rows),
        "cu_seqlens": ints(rows + 1),
        "accepted": ints(rows),
        "parents": ints(rows, DRAFTS),
        "logits": floats(tokens, EXPERTS),
        "topk_ids": ints(tokens, TOP_K),
        "topk_weights": floats(tokens, TOP_K),
        "routed": empty(tokens * TOP_K, 16),
        "src2dst": ints(tokens * TOP_K),
    }


def call(name, x, backend="mosaic"):
    """Makes the call `name` on the tensors `x`."""
    gdn = api()

    def of(names):
        return [x[name] for name in names.split()]

    cache = gdn.ReplayCache(*of("pool deltas keys log_decays cursors"))
    tokens, packed = of("qkv a b A_log dt_bias"), of("slots cu_seqlens")
    fused = of("qkv z a b conv_weight A_log dt_bias norm_weight conv_state")
    conv, partial = of("qkv conv_weight conv_state conv_drafts"), functools.partial
    return {
        "decode": partial(gdn.decode, *tokens, *of("pool slots")),
        "replay": partial(gdn.replay_decode, *tokens, cache, x["slots"]),
        "fused": partial(gdn.fused_decode, *fused, *of("pool slots")),
        "fused-replay": partial(gdn.fused_decode, *fused, cache, x["slots"]),
        "flush": partial(gdn.flush, cache, x["slots"]),
        "verify": partial(
            gdn.verify, *tokens, cache, *packed, max_draft=DRAFTS, parents=x["parents"]
        ),
        "commit": partial(gdn.commit, cache, *of("slots accepted")),
        "prefill": partial(gdn.prefill, *tokens, x["pool"], *packed),
        "prefill-states": partial(gdn.prefill, *tokens, x["pool"], *packed, chunk_states=True),
        "conv-decode": partial(
            gdn.causal_conv1d_update,
            *of("qkv conv_state conv_weight"),
            conv_state_indices=packed[0],
        ),
        "conv-prefill": partial(
            gdn.causal_conv1d_fn, conv[0].T, conv[1], None, conv[2], packed[1], None, packed[0]
        ),
        "conv-verify": partial(gdn.conv_verify, *conv, *packed, parents=x["parents"]),
        "conv-commit": partial(gdn.conv_commit, *conv[2:], cache, *of("slots accepted")),
        "norm": partial(gdn.rms_norm_gated, x=x["z"], z=x["z"], weight=x["norm_weight"], bias=None),
        "gating": partial(gdn.topk_gating, x["logits"], TOP_K),
        "route": partial(gdn.route, x["logits"], TOP_K),
        "sort": partial(gdn.moe_permute_prepare, x["topk_ids"], EXPERTS),
        "permute": partial(gdn.moe_permute, *of("qkv topk_ids"), EXPERTS),
        "unpermute": partial(gdn.moe_unpermute, *of("routed src2dst topk_ids topk_weights")),
    }[name](backend=backend)
