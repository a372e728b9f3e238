"""The entry point in `sglang.srt.plugins`.

SGLang calls each hook with the function that it replaces, and then with the call's arguments.
The hooks import jaxgdn only once a scheduler turns out to have GDN or KDA layers.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from jaxgdn_plugins import SGLANG, nothing_hooked, should_hook

Hook = Callable[..., Any]

_ATTENTION, _POOLS = "sglang.srt.layers.attention", "sglang.srt.mem_cache"
_OPS = "sglang.kernels.ops"
_BACKENDS = (
    f"{_ATTENTION}.linear.gdn_backend.GDNAttnBackend",
    f"{_ATTENTION}.linear.kda_backend.KDAAttnBackend",
)
#: Filled with ours, by name, when a backend is taken over.
stand_ins: dict[str, Hook] = {}


def register() -> None:
    if not should_hook(SGLANG):
        return
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        hooks = _hooks()
        for target in hooks:  # SGLang would skip one that is missing, and they need one another.
            owner, _, name = target.rpartition(".")
            getattr(pkgutil.resolve_name(owner), name)
        for target, hook in hooks.items():
            HookRegistry.register(target, hook, HookType.AROUND)
    except Exception as error:
        nothing_hooked(SGLANG, f"of {error!r}")


def is_old() -> bool:
    return SGLANG.installed() == "0.5.19"


def _hooks() -> dict[str, Hook]:
    linear = f"{_OPS}.attention.{'fla' if is_old() else 'linear'}"
    recurrent = f"{linear}.fused_sigmoid_gating_recurrent"
    functions = {
        f"{_OPS}.mamba.causal_conv1d_triton.causal_conv1d_fn": "conv_prefill",
        f"{_OPS}.mamba.causal_conv1d_triton.causal_conv1d_update": "conv_update",
        f"{linear}.fused_gdn_gating.fused_gdn_gating": "gating",
        f"{_OPS}.attention.fla.chunk.chunk_gated_delta_rule": "prefill",
        f"{recurrent}.fused_sigmoid_gating_delta_rule_update": "verify",
        f"{_OPS}.attention.fla.layernorm_gated.rms_norm_gated": "norm",
        f"{_OPS}.attention.fla.fused_norm_gate.rms_norm_gated": "fused_norm",
        f"{_OPS}.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify": "commit",
    }
    hooks: dict[str, Hook] = {at: functools.partial(_function, x) for at, x in functions.items()}
    for backend in _BACKENDS:
        hooks[f"{backend}.__init__"] = _attach
        hooks[f"{backend}.forward_decode"] = _decode
        hooks[f"{backend}.forward_extend"] = _extend
    configurator = f"{_POOLS}.kv_cache_configurator.KVCacheConfigurator"
    pool = f"{_POOLS}.memory_pool.MambaPool"
    hooks[f"{configurator}._handle_max_mamba_cache"] = functools.partial(_configure, "budget")
    hooks[f"{configurator}._build_hybrid_req_pool"] = functools.partial(_configure, "build")
    hooks[f"{pool}.__init__"] = functools.partial(_function, "allocate")
    for method in ("copy_from", "clear_slots", "get_cpu_copy", "load_cpu_copy"):
        hooks[f"{pool}.{method}"] = _access
    hooks[f"{_ATTENTION}.attention_registry.attn_backend_wrapper"] = _report
    return hooks


def linear_layers(model: Any) -> list[Any]:
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

    modules = model.modules() if hasattr(model, "modules") else ()
    return [x for x in modules if isinstance(x, RadixLinearAttention)]


def _ours(name: str) -> Any:
    """One of the plug-in's modules, or None if jaxgdn cannot be imported."""
    try:
        return importlib.import_module(f"jaxgdn.torch._engines.sglang.{name}")
    except Exception as error:
        nothing_hooked(SGLANG, f"of {error!r}")
        return None


def _attach(original: Hook, backend: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
    original(backend, model_runner, *args, **kwargs)
    layers = linear_layers(getattr(model_runner, "model", None))
    module = layers and _ours("backend")
    backend.jaxgdn = module.Backend(backend, model_runner, layers) if module else None


def _decode(original: Hook, backend: Any, *args: Any, **kwargs: Any) -> Any:
    if backend.jaxgdn is None:
        return original(backend, *args, **kwargs)
    return backend.jaxgdn.forward_decode(original, *args, **kwargs)


def _extend(original: Hook, backend: Any, *args: Any, **kwargs: Any) -> Any:
    if backend.jaxgdn is None:
        return original(backend, *args, **kwargs)
    return backend.jaxgdn.forward_extend(original, *args, **kwargs)


def _function(name: str, original: Hook, /, *args: Any, **kwargs: Any) -> Any:
    if name in stand_ins:
        return stand_ins[name](original, *args, **kwargs)
    return original(*args, **kwargs)


def _configure(name: str, original: Hook, configurator: Any, /, *args: Any, **kwargs: Any) -> Any:
    speculates = not configurator.spec_algorithm.is_none()
    if module := speculates and linear_layers(configurator.model) and _ours("pool"):
        return getattr(module, name)(original, configurator, *args, **kwargs)
    return original(configurator, *args, **kwargs)


def _access(original: Hook, pool: Any, *args: Any, **kwargs: Any) -> Any:
    """Each of these methods takes the slots that it reads or writes as tensors."""
    if records := getattr(pool, "jaxgdn_records", None):
        records.settle(*[x for x in (*args, *kwargs.values()) if hasattr(x, "data_ptr")])
    return original(pool, *args, **kwargs)


def _report(original: Hook, runner: Any, *args: Any, **kwargs: Any) -> Any:
    backend = original(runner, *args, **kwargs)
    attached = getattr(getattr(backend, "linear_attn_backend", None), "jaxgdn", None)
    if attached or runner.is_draft_worker:
        return backend
    if hasattr(getattr(runner.req_to_token_pool, "mamba_pool", None), "jaxgdn_records"):
        raise RuntimeError(
            "jaxgdn replaced SGLang's snapshots, but this model has a backend that jaxgdn does "
            "not know. Start the server without JAXGDN_PLUGIN."
        )
    nothing_hooked(SGLANG, "this model has no layer that runs on its GDN or KDA backend")
    return backend
