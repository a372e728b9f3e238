"""The `forward` of a patched transformers layer. Options are the layer's, not its config's.

The projections are always called as modules. The kernels do the work of the norm and of KDA's
forget gate, unless a hook or a replacement may have changed what that module gives.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from interop import gradients
from jaxgdn._core.backends import BackendName
from jaxgdn._models.families import Family
from jaxgdn._ops.layer import api as composites
from jaxgdn._ops.layer import training
from jaxgdn._ops.layer.api import Steps
from jaxgdn._ops.layer.training import ConvInput, Gates
from jaxgdn._ops.recurrent.prefill import Prompts
from jaxgdn.torch._compat.transformers_cache import Entry
from jaxgdn.torch._compat.transformers_packing import segment_ids
from jaxgdn.torch._ops.functions import TORCH
from pallas_kernels.spec import ConvAndNorm, GatedNorm, Rule, Tokens

#: A module with one of accelerate's hooks keeps its own `forward` under this name.
HOOKED_FORWARD = "_old_forward"


class Plan(NamedTuple):
    family: Family
    #: The `forward` functions of submodules that compute what the kernels do.
    plain_forwards: tuple[Any, ...]
    backend: BackendName


class Operands(NamedTuple):
    """What lies between a layer's projections. Activations start with the axes [B, T]."""

    #: q, k and v, apart or in one tensor.
    qkv: list[Tensor]
    #: Without `A_log`, `a` is the log decay, but `b` is still raw.
    gates: Gates
    z: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    #: None if the norm is to be called as a module.
    norm_weight: Tensor | None
    key_size: int


def is_plain(module: Any, plan: Plan) -> bool:
    """Whether a call of the module would run transformers' code for it, and nothing else."""
    hooks = [module._forward_hooks, module._forward_pre_hooks]
    hooks += module._backward_hooks, module._backward_pre_hooks
    if any((*hooks, torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)):
        return False
    is_placed = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    runs = getattr(module, HOOKED_FORWARD if is_placed else "forward")
    return getattr(runs, "__func__", None) in plan.plain_forwards


def forward(
    layer: Any,
    plan: Plan,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,
    **kwargs: Any,
) -> Tensor:
    cache, family = cache_params if cache is None else cache, plan.family
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    parts = [name for name in (family.norm, family.gates) if name]
    skipped = ["conv1d", *(name for name in parts if is_plain(getattr(layer, name), plan))]
    # accelerate brings in offloaded weights when their module is called, which these never are.
    placed = [m for m in (getattr(layer, name) for name in skipped) if hasattr(m, "_hf_hook")]
    for module in placed:
        module._hf_hook.pre_forward(module)
    try:
        out = _mix(layer, plan, hidden_states, cache, skipped, kwargs)
    finally:
        for module in placed:
            module._hf_hook.post_forward(module, ())
    return getattr(layer, family.out)(out.reshape(*hidden_states.shape[:2], -1))


def _mix(
    layer: Any, plan: Plan, x: Tensor, cache: Any, skipped: list[str], kwargs: dict[str, Any]
) -> Tensor:
    """All but the output projection."""
    entry, norm = Entry(cache, layer.layer_idx, x.shape[1]), getattr(layer, plan.family.norm)
    ids, given = segment_ids(kwargs, x, entry.may_pack), _operands(layer, plan.family, x, skipped)
    rule = _rule(layer, plan.family, given.gates)
    options: dict[str, Any] = {"rule": rule, "norm": None, "backend": plan.backend}
    if given.norm_weight is not None:
        options["norm"] = GatedNorm(norm.variance_epsilon, getattr(norm, "activation", "silu"))
    sources = gradients.tracked([*given.qkv, *given.gates, *given[2:], *entry.states])
    # Reentrant checkpointing runs a layer without gradients first, and that must give the same.
    trains = sources or (layer.training and cache is None)
    if ids is not None or (trains and not entry.steps):
        out, *pools = _train(given, entry, ids, options)
    else:
        out, *pools = _serve(given, entry, options)
        gradients.mark([out, *pools], sources)
    entry.store(pools)
    if options["norm"]:
        return out
    shape = given.z.shape if plan.family.kda else (-1, given.z.shape[-1])  # As its hooks expect.
    return norm(out.reshape(shape), given.z.reshape(shape))


def _train(given: Operands, entry: Entry, ids: Tensor | None, options: Any) -> Sequence[Tensor]:
    """The output and the final states, by the composite that has gradients and takes documents."""
    parts, states, (C, width) = given.qkv, None, given.conv_weight.shape
    if entry.cache is not None:
        qkv = _joined(parts)
        if ids is not None:  # A row goes on from its last sequence.
            qkv = qkv.masked_fill((ids < ids.amax(1, keepdim=True))[..., None], 0)
        if before := entry.exchange(qkv, width):
            # The cache will overwrite its states, which the backward pass needs.
            parts, states = [torch.cat([before[0].mT, qkv], dim=1)], before[1].clone()
    *_, HV, V = given.z.shape
    sizes, heads = [*[(C - HV * V) // 2] * 2, HV * V], (given.key_size, given.key_size, V)
    inputs = [
        ConvInput(x.unflatten(2, (-1, size)), weight, bias)
        for x, size, weight, bias in zip(
            parts if len(parts) > 1 else parts[0].split(sizes, dim=2),
            heads,
            given.conv_weight.split(sizes),
            [None] * 3 if given.conv_bias is None else given.conv_bias.split(sizes),
            strict=True,
        )
    ]
    gates, rule = given.gates, options["rule"]
    if gates.A_log is None:
        gates, rule = gates._replace(b=rule.beta_scale * gates.b.float().sigmoid()), Rule()
    options = options | {"rule": rule, "initial_state": states}
    return training.documents(TORCH, inputs, gates, given.z, given.norm_weight, ids, **options)


def _serve(given: Operands, entry: Entry, options: Any) -> Sequence[Tensor]:
    """The output and the states that the cache wants, by the composites that have no gradients."""
    qkv, (a, b, *parameters) = _joined(given.qkv), given.gates
    (B, T, HV, V), (C, width) = given.z.shape, given.conv_weight.shape
    if given.gates.A_log is None:
        a, parameters = _raw(a), [a.new_zeros(HV), a.new_zeros(a.shape[2:])]
    tokens = Tokens(qkv.flatten(0, 1), a.flatten(0, 1), b.flatten(0, 1), *parameters)
    conv_state, pool = entry.exchange(qkv, width) or (
        qkv.new_zeros(B, C, width - 1),
        qkv.new_zeros(B, HV, V, given.key_size, dtype=torch.float32),
    )
    z = given.z.flatten(0, 1) if options["norm"] else None
    weights = given.conv_weight, given.conv_bias, given.norm_weight
    around = ConvAndNorm(z, *weights, conv_state.detach())  # The kernels write to it.
    steps = entry.steps or int(entry.continues and T == 1)
    slots, pools = torch.arange(B, dtype=torch.int32, device=qkv.device), [pool.detach()]
    with torch.no_grad():
        if steps == T == 1:
            out = composites.step(TORCH, tokens, around, pools[0], Steps(slots), **options)[0]
        elif steps:
            out, pools = _in_steps(tokens, around, pools[0], slots, steps, options)
        else:
            prompts = Prompts(slots, _equal_rows(slots, T), None, None)
            out = composites.prefill(TORCH, tokens, around, pools[0], prompts, **options)[0]
    return out.detach(), *pools  # Autograd refuses to mark a view that was made under `no_grad`.


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), dim=-1) if len(parts) > 1 else parts[0]


def _equal_rows(slots: Tensor, length: int) -> Tensor:
    return torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device) * length


def _in_steps(
    tokens: Tokens, around: ConvAndNorm, pool: Tensor, slots: Tensor, steps: int, options: Any
) -> tuple[Tensor, list[Tensor]]:
    """Prefills each row up to its last `steps` tokens, and decodes those. Keeps every state."""
    rows, length = len(slots), len(tokens.qkv) // len(slots)

    def between(start: int, end: int) -> tuple[Tokens, ConvAndNorm]:
        def cut(x: Any) -> Any:
            """A copy, so that one kernel serves every place in every length."""
            if x is None:
                return None
            own = x.unflatten(0, (rows, length))[:, start:end]
            return own.clone(memory_format=torch.contiguous_format).flatten(0, 1)

        return tokens.with_rows(cut), around._replace(z=cut(around.z))

    outputs, states = [], []
    if first := length - steps:
        prompts = Prompts(slots, _equal_rows(slots, first), None, None)
        out, *_ = composites.prefill(TORCH, *between(0, first), pool, prompts, **options)
        outputs, states = [out.unflatten(0, (rows, first))], [pool]
    for t in range(first, length):
        pool = pool.clone() if states else pool
        outputs.append(composites.step(TORCH, *between(t, t + 1), pool, Steps(slots), **options)[0])
        states.append(pool)
    return torch.cat(outputs, dim=1).flatten(0, 1), states


def _operands(layer: Any, family: Family, x: Tensor, skipped: list[str]) -> Operands:
    def through(owner: Any, stages: tuple[str, ...]) -> Tensor:
        return functools.reduce(lambda y, name: getattr(owner, name)(y), stages, x)

    holder = getattr(layer, family.gates, layer)
    is_raw = not family.gates or family.gates in skipped
    parts, b = [getattr(layer, name)(x) for name in family.qkv], getattr(layer, family.b)(x)
    if family.interleaved:
        *parts, z, b, a = layer.fix_query_key_value_ordering(*parts, b)
    else:
        z, a = through(layer, family.z), through(holder, family.a) if is_raw else holder(x)
    a = a.reshape(*b.shape, -1) if family.kda else a
    parameters = (holder.A_log.flatten(), holder.dt_bias.view(a.shape[2:])) if is_raw else ()
    return Operands(
        [part.flatten(2) for part in parts],
        Gates(a, b, *parameters),
        z.reshape(*b.shape, -1),
        layer.conv1d.weight[:, 0],
        layer.conv1d.bias,
        getattr(layer, family.norm).weight if family.norm in skipped else None,
        layer.head_dim if family.kda else layer.head_k_dim,
    )


def _rule(layer: Any, family: Family, gates: Gates) -> Rule:
    bound = None if gates.A_log is None else _lower_bound(getattr(layer, family.gates, layer))
    return Rule(
        lower_bound=bound, beta_scale=2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0
    )


def _lower_bound(holder: Any) -> float | None:
    """Ling's forget gate has a flag and a bound, and GLM's a bound that may be None."""
    if getattr(holder, "safe_gate", False):
        return holder.lower_bound
    return getattr(holder, "safe_gate_lower_bound", None)


def _raw(log_decay: Tensor) -> Tensor:
    """The `a` with -softplus(a) = `log_decay`. Past 100 either way, the decay is 1 or 0."""
    rate = -log_decay.float()
    return (rate + torch.log(-torch.expm1(-rate))).clamp(-100, 100)
