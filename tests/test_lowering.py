"""Every GPU kernel is built for its GPU, on a host that need not have one."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import Model, cache_for, ints, lower_for_cuda, needs_mosaic, offsets
from test_conv_and_norm import conv_inputs
from test_prefill import qwen

import jaxgdn
from jaxgdn import _operation
from jaxgdn._ops.conv import CONV_DECODE
from jaxgdn._ops.fused import FUSED
from pallas_kernels.launch import Strided

SLOTS, CU = ints(0, 1), offsets(2, 1)


def recurrent(model):
    cache = cache_for(model, 2, 5, model.state)
    (qkv, a, b, *gates), (_, weight, _, _) = model.tokens(2), conv_inputs(0, model.width)
    fused = qkv, model.normal(2, model.HV, model.V), a, b, weight, *gates, model.normal(model.V)
    tree = {"max_draft": 3, "parents": np.zeros((2, 3), np.int32)}
    return {
        f"decode-{model}": (jaxgdn.decode, (*model.tokens(2), cache.pool, SLOTS), {}, 1),
        f"replay-{model}": (jaxgdn.replay_decode, (*model.tokens(2), cache, SLOTS), {}, 1),
        f"flush-{model}": (jaxgdn.flush, (cache, SLOTS), {}, 1),
        f"verify-{model}": (jaxgdn.verify, (*model.tokens(3), cache, SLOTS, CU), tree, 1),
        f"commit-{model}": (jaxgdn.commit, (cache, SLOTS, tree["parents"]), {}, 1),
        f"fused-{model}": (
            jaxgdn.fused_decode,
            (*fused, model.normal(2, model.width, 3), cache, SLOTS),
            {},
            1,
        ),
    }


def others():
    model, (x, weight, state, _) = qwen(), conv_inputs(3)
    prompt, half = (*model.tokens(3), model.pool(2), SLOTS, CU), qwen(dtype="float16").tokens(3)
    drafts, ids, logits = model.normal(4, 2, 130), np.zeros((3, 2), np.int32), model.normal(300, 70)
    return {
        "prefill": (jaxgdn.prefill, (*half, *prompt[5:]), {"chunk_states": True}, 2),
        "split": (jaxgdn.prefill, prompt, {"backend": "mosaic-split"}, 4),
        "route-few": (
            lambda x, **o: jaxgdn.route(x, 4, **o),
            (logits[:2],),
            {"scoring": "sigmoid"},
            1,
        ),
        "route-many": (lambda x, **o: jaxgdn.route(x, 8, **o), (logits,), {}, 3),
        "permute": (lambda *x, **o: jaxgdn.moe_permute(*x, 5, **o), (x, ids), {}, 2),
        "unpermute": (jaxgdn.moe_unpermute, (logits[:6], ids.ravel(), ids, x[:, :2]), {}, 1),
        "conv-decode": (jaxgdn.conv_decode, (x[:2], weight, state, SLOTS), {}, 1),
        "conv-prefill": (jaxgdn.conv_prefill, (x, weight, state, SLOTS, CU), {}, 1),
        "conv-verify": (jaxgdn.conv_verify, (x, weight, state, drafts, SLOTS, CU), {}, 1),
        "conv-commit": (
            jaxgdn.conv_commit,
            (state, drafts, cache_for(Model(), 4, 2), SLOTS, SLOTS),
            {},
            1,
        ),
        "norm": (jaxgdn.gated_rms_norm, (x, x, x[0]), {}, 1),
    }


CALLS = recurrent(qwen(state="bfloat16")) | recurrent(Model(HV=3, K=64, V=256, kda=True)) | others()


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("name", CALLS)
def test_mosaic_lowers_for_cuda(name):
    function, args, options, launches = CALLS[name]
    text = lower_for_cuda(functools.partial(function, **{"backend": "mosaic"} | options), *args)
    assert text.count("@mosaic_gpu") == launches


@needs_mosaic
@pytest.mark.parametrize(
    "name", [name for name in CALLS if "bfloat16" in name or name in ("split", "route-many")]
)
def test_mosaic_lowers_in_x64_mode(name):
    with jax.enable_x64():
        test_mosaic_lowers_for_cuda(name)


@pytest.fixture
def no_client_starts(monkeypatch):
    from jax._src import xla_bridge

    xla_bridge.get_backend.cache_clear()
    xla_bridge.local_devices.cache_clear()
    monkeypatch.setattr(xla_bridge, "backends", lambda: pytest.fail("JAX started its clients"))


@needs_mosaic
@pytest.mark.portability
def test_a_direct_launch_updates_a_strided_pool_where_it_lies(no_client_starts):
    pytest.importorskip("torch")
    from interop import direct
    from jaxgdn._ops.prefill import PREFILL
    from pallas_kernels.model import Rule

    model, names = qwen(), ("qkv", "a", "b", "A_log", "dt_bias", "slots", "cu_seqlens")
    types = dict(zip(names, (*model.tokens(3), SLOTS, CU), strict=True))
    stride = 2 * 128 * 128 + 4
    parent = jax.ShapeDtypeStruct((8 + 70_000 * stride,), "float32")
    types["pool"] = Strided(parent, 8, stride, (70_000, 2, 128, 128), (0, 1, 2, 3))
    plan = direct.schedule(
        lambda x: PREFILL.backends["mosaic"](**x, rule=Rule(), chunk_states=False), types
    )
    assert len(plan.kernels) == 2 and plan.results["pool"][0] == plan.inputs.index("pool")
    assert max(np.prod(shape) for shape, _ in plan.allocations) < 10**6


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("name", ["conv-decode", f"fused-{qwen(state='bfloat16')}"])
def test_a_conv_state_may_be_stored_taps_first(name, monkeypatch):
    seen = []

    def transposed(run):
        def with_view(*, conv_state, **x):
            seen.append(name)
            slots, channels, taps = conv_state.shape
            view = Strided(
                conv_state.ravel(), 0, channels * taps, (slots, taps, channels), (0, 2, 1)
            )
            return run(conv_state=view, **x) | {"conv_state": conv_state}

        return with_view

    backends = (FUSED if "fused" in name else CONV_DECODE).backends
    monkeypatch.setitem(backends, "mosaic", transposed(backends["mosaic"]))
    _operation.run.clear_cache()
    test_mosaic_lowers_for_cuda(name)
    _operation.run.clear_cache()
    assert seen


COMPILE_TRITON = """
import sys, jax, triton
from triton.backends.compiler import GPUTarget
from pallas_kernels.model import Rule
from pallas_kernels.portable import launch

for channel, ring in [((), False), ((), True), ((128,), False), ((128,), True)]:
    shapes = {"qkv": (2, 512), "a": (2, 2, *channel), "b": (2, 2), "pool": (4, 2, 128, 128)}
    if ring:
        shapes |= {"deltas": (4, 2, 4, 128), "keys": (), "log_decays": (), "cursors": ()}
    x = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    plan = launch.plan(x, dict.fromkeys(x, 2**16), Rule())
    types = {"qkv": "*bf16", "out": "*bf16"} | dict.fromkeys(plan.constants, "constexpr")
    types |= dict.fromkeys(("slots", "write_pos", "force_flush", "cursors"), "*i32")
    warps = plan.constants.pop("num_warps")
    signature = {name: types.get(name, "*fp32") for name in plan.kernel.arg_names}
    source = triton.compiler.ASTSource(plan.kernel, signature, plan.constants)
    compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), {"num_warps": warps})
    assert compiled.asm["cubin"] and f".target sm_{sys.argv[1]}" in compiled.asm["ptx"]
"""


@pytest.mark.parametrize("architecture", ["80", "89"])
def test_triton_compiles_for_ampere_and_ada(architecture):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run(
        [sys.executable, "-c", COMPILE_TRITON, architecture], env=environment, check=True
    )
