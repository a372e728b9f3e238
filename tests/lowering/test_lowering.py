"""Every GPU kernel is built for its GPU, on a host that need not have one."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import Model, cache_for, conv_inputs, ints, lower_for_cuda, needs_mosaic, offsets, qwen

import jaxgdn
from jaxgdn._core import from_jax
from jaxgdn._ops.conv.documents import CONV
from jaxgdn._ops.engines.conv import CONV_ROLL, CONV_SPECULATE
from jaxgdn._ops.engines.gates import GDN_GATING
from jaxgdn._ops.engines.requests import ACCEPT, CLAIM, DECODE_REQUESTS, SAVE, SETTLE
from jaxgdn._ops.engines.verify import INTO_SLOTS, RECORD
from jaxgdn._ops.norm.api import GATED_NORM
from pallas_kernels.spec import GatedNorm, Rule

SLOTS, CU = ints(0, 1), offsets(2, 1)


def calling(operation):
    return functools.partial(from_jax.run, operation)


def eight_bits(model):
    options = {"num_key_heads": model.H, "kda": model.kda, "checkpoint_dtype": "int8"}
    cache = jax.eval_shape(lambda x: jaxgdn.ReplayCache.create(x, **options), model.pool(2))
    calls = recurrent(model, cache)
    calls[f"prefill-{model}"] = jaxgdn.prefill, (*model.tokens(3), cache, SLOTS, CU), {}, 5
    return {f"int8-{k}": x for k, x in calls.items() if not k.startswith(("decode", "commit"))}


def recurrent(model, cache=None):
    cache = cache or cache_for(model, 2, 5, model.state)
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
    wide, fused = qwen(K=96, V=192, kda=True), {"backend": "mosaic-fused", "beta_scale": 2.0}
    grouped = {"scoring": "sigmoid", "groups": 5, "top_groups": 2}
    z, silu = x[:, None], {"activation": "silu"}
    layer_norm = {"norm": GatedNorm(1e-6, "silu"), "centered": True, "keep_zeros": True}
    return {
        "prefill": (jaxgdn.prefill, (*half, *prompt[5:]), {"chunk_states": True}, 3),
        "kda": (jaxgdn.prefill, (*wide.tokens(3), wide.pool(2), SLOTS, CU), fused, 2),
        "split": (jaxgdn.prefill, prompt, {"backend": "mosaic-split"}, 3),
        "gdn-gating": (calling(GDN_GATING), prompt[1:5], {"beta": 1.0, "threshold": 20.0}, 1),
        "route-few": (
            lambda x, **o: jaxgdn.route(x, 4, **o),
            (logits[:2],),
            {"scoring": "sigmoid"},
            1,
        ),
        "route-groups": (lambda x, **o: jaxgdn.route(x, 4, **o), (logits[:2],), grouped, 1),
        "route-64": (lambda x, **o: jaxgdn.route(x, 8, **o), (logits[:64],), {}, 1),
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
        "conv": (calling(CONV.forward), (x, weight, None, CU), silu, 1),
        "conv-backward": (calling(CONV.backward), (x, weight, x[0], CU, x), silu, 1),
        "norm-backward": (calling(GATED_NORM.backward), (z, z, x[:1], x[:1], z), layer_norm, 1),
    }


def for_engines():
    model = qwen(kda=True)
    (qkv, *gates), cache, normal = model.tokens(3), cache_for(model, 2, 5), model.normal
    split, tree = (*[normal(3, 1, 128)] * 2, normal(3, 2, 128), *gates), np.zeros((2, 3), np.int32)
    scratch = normal(2, 3, 2, 128, 128), *[normal(2, 3, 2, 128)] * 3, SLOTS
    raw = cache.deltas, cache.keys, cache.log_decays, normal(2, 2, 5), SLOTS
    rule, writes = {"rule": Rule()}, {"update": True, "round_beta": True}
    x, weight, _, _ = conv_inputs(4)
    taps, chains = (weight, None, normal(2, 130, 4), SLOTS), x.reshape(2, 2, 130).swapaxes(1, 2)
    silu, links = {"activation": "silu"}, (tree[:, :2],) * 2
    return (
        {
            "roll": (calling(CONV_ROLL), (x, *taps, CU, SLOTS), silu | {"max_draft": 2}, 1),
            "speculate": (calling(CONV_SPECULATE), (chains, *taps, None, None, links), silu, 1),
            "record": (
                calling(RECORD),
                (split, cache.pool, SLOTS, CU, tree, scratch, raw),
                rule | writes,
                1,
            ),
            "into-slots": (
                calling(INTO_SLOTS),
                ((qkv, *gates), cache.pool, tree, CU, SLOTS),
                rule,
                1,
            ),
        }
        | by_request(model)
        | by_request(qwen(), "int8")
    )


def by_request(model, checkpoint_dtype=None):
    options = {"num_key_heads": model.H, "kda": model.kda, "checkpoint_dtype": checkpoint_dtype}
    cache = jax.eval_shape(lambda x: jaxgdn.ReplayCache.create(x, **options), model.pool(2))
    ring = cache.deltas, cache.keys, cache.log_decays, cache.cursors
    running = model.pool(2), cache.pool if checkpoint_dtype else None
    held, tree = (running, ring, [np.zeros((1, 1, 2), np.int32)] * 2), np.zeros((2, 3), np.int32)
    around = None, model.normal(model.width, 4), None, None, model.normal(3, model.width, 3)
    step = model.tokens(2), around, cache.pool, ring, SLOTS, SLOTS, SLOTS
    calls = {
        "decode": (calling(DECODE_REQUESTS), step, {"rule": Rule(), "norm": None}, 1),
        "claim": (calling(CLAIM), (*held, SLOTS, SLOTS), {}, 1),
        "settle": (calling(SETTLE), (*held, SLOTS), {"keep": True}, 1),
        "forget": (calling(SETTLE), (*held, SLOTS), {"keep": False}, 1),
        "save": (calling(SAVE), (*held, SLOTS, SLOTS), {}, 1),
        "accept": (calling(ACCEPT), (*held, SLOTS, SLOTS, tree, (SLOTS, SLOTS)), {}, 2),
    }
    return {f"requests-{name}-{checkpoint_dtype or 'floats'}": x for name, x in calls.items()}


CALLS = recurrent(qwen(state="bfloat16")) | recurrent(Model(HV=3, K=64, V=256, kda=True)) | others()
CALLS |= for_engines() | eight_bits(qwen(K=96, V=160, kda=True))


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("name", CALLS)
def test_mosaic_lowers_for_cuda(name):
    function, args, options, launches = CALLS[name]
    text = lower_for_cuda(functools.partial(function, **{"backend": "mosaic"} | options), *args)
    assert text.count("@mosaic_gpu") == launches


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize(
    "name",
    [name for name in CALLS if "bfloat16" in name or name in ("split", "route-64", "route-many")],
)
def test_mosaic_lowers_in_x64_mode(name):
    with jax.enable_x64():
        test_mosaic_lowers_for_cuda(name)


COMPILE_TRITON = """
import sys, jax, triton
from triton.backends.compiler import GPUTarget
from pallas_kernels.spec import Ring, Rule, Tokens
from pallas_kernels.triton import launch

def array(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")

for channel, replays in [((), False), ((), True), ((128,), False), ((128,), True)]:
    tokens = Tokens(array(2, 512), array(2, 2, *channel), array(2, 2), array(2), array(2, *channel))
    ring = Ring(array(4, 2, 4, 128), array(), array(), array())
    rest = (ring, array(2), None, None) if replays else (array(2),)
    plan = launch.call(lambda x: 2**16, tokens, array(4, 2, 128, 128), *rest, rule=Rule())
    types = {"qkv": "*bf16", "out": "*bf16", "slot_count": "i32"}
    types |= dict.fromkeys(plan.constants, "constexpr")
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
