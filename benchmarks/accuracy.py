"""The error of the state after 4,096 steps of weak decay, by dtype, for jaxgdn and for SGLang."""

import itertools
import json
from typing import Any

import torch
from torch import Tensor

from jaxgdn._bench.peers import NotInstalled, finder

STEPS, RING, H, HV, SIZE = 4096, 16, 2, 4, 128


def exact_state(
    qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, state: Tensor
) -> Tensor:
    qkv, a, b, A_log, dt_bias, state = (x.double() for x in (qkv, a, b, A_log, dt_bias, state))
    _, k, v = qkv.view(STEPS, -1, SIZE).split([H, H, HV], dim=1)
    k = (k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(HV // H, dim=1)
    decay, beta = (-A_log.exp() * torch.nn.functional.softplus(a + dt_bias)).exp(), b.sigmoid()
    for t in range(STEPS):
        state = state * decay[t, ..., None, None]
        delta = beta[t, 0, :, None] * (v[t] - (state * k[t, :, None]).sum(-1))
        state = state + delta[..., None] * k[t, :, None]
    return state


def served_state(
    find: Any, inputs: list[Tensor], start: Tensor, state: torch.dtype, ring: torch.dtype | None
) -> Tensor:
    """By plain decode if `ring` is None. The steps are whole cycles, so the last one flushes."""
    qkv, a, b, *gates = inputs
    a, b = ([row.clone() for row in x] for x in (a, b))  # Aligned, so one kernel serves all steps.
    pool, slots = start.to(state, copy=True), torch.zeros(1, dtype=torch.int32, device="cuda")
    out, cursors = qkv.new_empty(1, 1, HV, SIZE), [slots + i for i in range(RING)]
    rings = [pool.new_zeros(1, heads, RING, SIZE, dtype=ring) for heads in (HV, H)]
    rings.append(start.new_zeros(1, HV, RING))
    step = find(
        "fused_recurrent_linear_replayssm_decode"
        if ring
        else "fused_recurrent_gated_delta_rule_packed_decode"
    )
    for t in range(STEPS):
        held = (*rings, out, slots, cursors[t % RING]) if ring else (out, slots)
        step(qkv[t], a[t], b[t], *gates, SIZE**-0.5, pool, *held, use_qk_l2norm_in_kernel=True)
    return pool


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        tokens = [torch.randn(STEPS, 1, n).bfloat16() for n in ((2 * H + HV) * SIZE, HV, HV)]
        inputs = [*tokens, torch.full((HV,), -9.0), torch.zeros(HV)]
        start = torch.randn(1, HV, SIZE, SIZE)
    want, rows = exact_state(*inputs, start), []
    wide, narrow = torch.float32, (torch.float16, torch.bfloat16)
    dtypes = [(wide, None), (wide, wide), *((wide, d) for d in narrow)]
    dtypes += [(d, ring) for d in narrow for ring in (None, d)]
    for library, (state, ring) in itertools.product(("jaxgdn", "sglang"), dtypes):
        try:
            got = served_state(finder(library), inputs, start, state, ring)
        except NotInstalled:
            continue
        error = ((got - want).norm() / want.norm()).item()
        rows.append({"library": library, "state": str(state), "ring": str(ring), "error": error})
    print(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
