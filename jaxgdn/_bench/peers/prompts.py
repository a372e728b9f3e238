"""Prefill through other libraries.

Each is given its inputs in the form that it takes, and making that form is not timed. Unless a
builder is `prepared`, the library must still normalise q and k, as jaxgdn does.
"""

import functools
from typing import Any

from jaxgdn._bench.arrays import Arrays
from jaxgdn._bench.cases import Case
from jaxgdn._bench.peers.libraries import Finder
from jaxgdn._bench.peers.steps import each_layer, split_heads
from jaxgdn._bench.workloads import Workload, prompt_conv


class Prompt:
    """Dense q, k, v and raw gates a and b, each [1, tokens, ...], with what a call needs beside."""

    def __init__(self, case: Case, arrays: Arrays, prepared: bool = False) -> None:
        self.case, self.arrays = case, arrays
        qkv, a, b, self.A_log, self.dt_bias = arrays.tokens(case, sum(case.lengths))
        q, k, v = (x.contiguous() for x in split_heads(case, qkv, 1))
        if prepared:
            q, k = (arrays.torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        self.qkv, self.a, self.b = (q, k, v), a[None], b[None]
        self.cu_seqlens = arrays.of(case.offsets)
        self.pool, self.slots = arrays.pool(case)
        self.initial, self.scale = self.pool[: case.batch], case.heads.K**-0.5

    @property
    def g(self) -> Any:
        """The log decay, in float32."""
        x, bound = self.a.float() + self.dt_bias, self.case.lower_bound
        rate = self.A_log.exp()[:, None] if self.case.heads.kda else self.A_log.exp()
        if bound is None:
            return -rate * self.arrays.torch.nn.functional.softplus(x)
        return bound * (rate * x).sigmoid()

    @property
    def beta(self) -> Any:
        return self.b.float().sigmoid()

    @property
    def raw_gate(self) -> dict[str, Any]:
        return {"A_log": self.A_log, "dt_bias": self.dt_bias.flatten()}

    @property
    def long_offsets(self) -> dict[str, Any]:
        offsets = self.cu_seqlens.long()
        return {"cu_seqlens": offsets, "cu_seqlens_cpu": offsets.cpu()}

    def call(self, function: Any, *args: Any, **options: Any) -> Workload:
        """For a library that takes no slots."""
        return each_layer(self.arrays, self.slots, lambda _: function(*args, **options))


def sglang_conv(case: Case, arrays: Arrays, find: Finder) -> Workload:
    return prompt_conv(case, arrays, find("causal_conv1d_fn"))


def sglang(case: Case, arrays: Arrays, find: Finder) -> Workload:
    function = find("chunk_kda" if case.heads.kda else "chunk_gated_delta_rule")
    x = Prompt(case, arrays)
    if case.heads.kda:
        gate = x.raw_gate | {"lower_bound": case.lower_bound, "beta_is_raw": True}
        function = functools.partial(function, *x.qkv, x.a, x.b, **gate)
    else:
        function = functools.partial(function, *x.qkv, x.g, x.beta)
    held = {"initial_state": x.pool, "cu_seqlens": x.cu_seqlens, "use_qk_l2norm_in_kernel": True}
    return each_layer(arrays, x.slots, lambda slots: function(initial_state_indices=slots, **held))


def fla(case: Case, arrays: Arrays, find: Finder) -> Workload:
    x = Prompt(case, arrays)
    options = x.long_offsets | {
        "initial_state": x.initial,
        "output_final_state": True,
        "state_v_first": True,
        "use_qk_l2norm_in_kernel": True,
    }
    if not case.heads.kda:
        return x.call(find("chunk_gated_delta_rule"), *x.qkv, x.g, x.beta, **options)
    options |= x.raw_gate | {
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "safe_gate": case.lower_bound is not None,
        "lower_bound": case.lower_bound,
    }
    return x.call(find("chunk_kda"), *x.qkv, x.a, x.b, **options)


def flashinfer(case: Case, arrays: Arrays, find: Finder, split: bool = False) -> Workload:
    x = Prompt(case, arrays)
    q, k, v, decay, beta = (y[0] for y in (*x.qkv, x.g.exp(), x.beta))
    options = {
        "initial_state": x.initial,
        "output_final_state": True,
        "output_state": x.initial.clone(),
        "output": v.clone(),
        "cu_seqlens": x.cu_seqlens.long(),
        "max_seqlen": max(case.lengths),
        "use_qk_l2norm_in_kernel": True,
        "use_cp": split,
    }
    return x.call(find("chunk_gated_delta_rule"), q, k, v, decay, beta, **options)


def flashqla(
    case: Case, arrays: Arrays, find: Finder, split: bool = False, prepared: bool = False
) -> Workload:
    x = Prompt(case, arrays, prepared)
    options = {
        "scale": x.scale,
        "initial_state": x.initial,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": not prepared,
        "cu_seqlens": x.cu_seqlens,
        "state_v_first": True,
        "force_intra_cp": split,
    }
    return x.call(find("chunk_gated_delta_rule"), *x.qkv, x.g, x.beta, **options)


def tileops(case: Case, arrays: Arrays, find: Finder, prepared: bool = False) -> Workload:
    """Its KDA takes beta ready-made, and a state of [K, V]."""
    x, raw = Prompt(case, arrays, prepared), not prepared
    options = {"scale": x.scale, "use_qk_l2norm_in_kernel": raw, "use_gate_in_kernel": raw}
    if case.heads.kda:
        op = find("KDAFwdOp")(lower_bound=case.lower_bound, **options)
        rest = x.a, x.beta.bfloat16(), x.initial.mT.contiguous()
    else:
        op = find("GDNFwdOp")(use_beta_sigmoid_in_kernel=raw, state_v_first=True, **options)
        rest = (x.a, x.b, x.initial) if raw else (x.g.bfloat16(), x.beta.bfloat16(), x.initial)
    gate = x.raw_gate.values() if raw else ()
    return x.call(op, *x.qkv, *rest, *x.long_offsets.values(), *gate)


def cudnn(case: Case, arrays: Arrays, find: Finder, prepared: bool = False) -> Workload:
    """It reads gates as float32, and wants a key head for each value head."""
    function = find("kimi_delta_attention" if case.heads.kda else "gated_delta_net")
    x = Prompt(case, arrays, prepared)
    q, k = (y.repeat_interleave(case.heads.group, dim=2) for y in x.qkv[:2])
    gates = (x.g, x.beta) if prepared else (x.a.float(), x.b.float())
    options = {"scale": x.scale, "initial_state": x.initial, "output_final_state": True}
    if not prepared:
        options |= {
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "safe_gate": True,
            "gate_lower_bound": case.lower_bound,
            "a_log": x.A_log,
            "dt_bias": x.dt_bias,
        }
    return x.call(function, *(y[0] for y in (q, k, x.qkv[2], *gates)), x.cu_seqlens, **options)


def flashkda(case: Case, arrays: Arrays, find: Finder, packed: bool = True) -> Workload:
    """Sequences of one length may also be given as a batch, which is faster."""
    function, x = find("fwd"), Prompt(case, arrays)
    rows = 1 if packed else case.batch
    inputs = [y.view(rows, -1, *y.shape[2:]) for y in (*x.qkv, x.a, x.b)]
    gate = x.A_log, x.dt_bias, case.lower_bound
    states = x.initial, x.initial.clone(), x.cu_seqlens.long() if packed else None
    return x.call(function, *inputs, x.scale, inputs[2].clone(), *gate, *states)
