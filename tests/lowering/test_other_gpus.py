"""Every kernel compiles for the GPUs that it has not run on, and keeps within their limits.

The limits are those of NVIDIA's CUDA Programming Guide, in its table of compute capabilities.
"""

import functools
import pathlib
import re
import struct
import warnings

import mock_driver
import numpy as np
import pytest

#: The KiB of shared memory that a block can have, and the most blocks in a cluster.
LIMITS = {80: (163, 1), 89: (99, 1), 100: (227, 8), 120: (99, 8)}
REGISTERS_A_THREAD, REGISTERS_A_BLOCK = 255, 65536
#: These have no portable form.
HOPPERS_OWN = {"project", "likeliest", "experts"}
HOPPERS_OWN |= {"prefill_prepare", "prefill_summarize", "prefill_chain", "prefill_resume"}

pytestmark = pytest.mark.skipif(bool(mock_driver.missing()), reason=str(mock_driver.missing()))


def as_the_mock(driver):
    from jaxgdn._core import backends

    warnings.simplefilter("error", backends.FallbackWarning)
    device = backends.OTHER_GPUS[f"sm_{driver.capability}"]
    backends.device_of = lambda array=None: device
    return device


def calls(device):
    """At Qwen3-Next's head sizes, and with float32 states, which take the most room."""
    import test_lowering as each
    from gradient_oracle import random_cotangents, random_inputs, through
    from helpers import offsets, qwen

    import jaxgdn
    from jaxgdn._ops.attention.api import paged_attention, prepare_heads
    from jaxgdn._ops.moe.grouped import grouped_product
    from jaxgdn._ops.recurrent.states import WRITE
    from pallas_kernels.spec import InputNorm, Pages, RawHeads

    gdn, kda, many = qwen(HV=8), qwen(kda=True), (offsets(*[1] * 39), offsets(*[9] * 40))
    chosen = each.recurrent(gdn) | each.for_engines() | each.others()
    del chosen["prefill"], chosen["split"]
    chosen["int8"] = each.eight_bits(gdn)[f"int8-verify-{gdn}"]
    cache = chosen["int8"][1][5]
    chosen["read"] = jaxgdn.read_states, (cache, each.SLOTS), {}
    chosen["write"] = each.calling(WRITE), (cache.pool, cache.cursors, each.SLOTS, gdn.pool(2)), {}
    fused = chosen[f"fused-{gdn}"][1]
    chosen["fused"] = jaxgdn.fused_decode, (*fused[:9], gdn.pool(2), each.SLOTS), {}
    chosen["kda-verify"] = each.recurrent(kda)[f"verify-{kda}"]
    prompts = *kda.tokens(360), kda.pool(2), *many
    chosen["kda"] = jaxgdn.prefill, prompts, {"chunk_states": True}
    chosen["gdn"] = jaxgdn.prefill, (*gdn.tokens(360), gdn.pool(2), *many), {}
    if device.smem_bytes == 99 * 1024:  # One more stage of this would leave not a byte.
        narrow = qwen(V=64)
        prompts = *narrow.tokens(360), narrow.pool(2), *many
        chosen["narrow"] = jaxgdn.prefill, prompts, {"chunk_states": True}

    def gradients(inputs, cotangents, **options):
        return through(jaxgdn.gated_delta_rule, inputs, *cotangents, **options)

    inputs = random_inputs(1, 70, K=128, V=128, dtype="bfloat16")
    chosen["gradients"] = gradients, (inputs, random_cotangents(inputs)), {}
    pool, ids = np.zeros((2, 1, 64, 256), "float16"), np.zeros(2, "int32")
    queries, pages = pool[:, :, None, :4], Pages(pool, pool, ids[:, None])
    chosen["attention"] = paged_attention, (queries, pages, ids, ids), {}
    chosen["grouped"] = grouped_product, (pool[0, 0, :, :64], ids, pool[0], pool[0]), {}
    keys, gains, turns = pool[:, :, 0], pool[0, 0, 0], np.zeros((2, 32), "float32")
    heads = RawHeads(queries.swapaxes(2, 3), keys, keys, gains, gains, turns, turns)
    chosen["heads"] = prepare_heads, (heads, pages, ids), {"norm": InputNorm(1e-6)}
    return chosen


def compile_all(driver):
    import jax
    from test_plugin import find

    from interop import plugin

    for function, args, options, *_ in calls(as_the_mock(driver)).values():
        call = functools.partial(function, **options | {"backend": "auto"})
        lowered = jax.jit(call).trace(*args).lower(lowering_platforms=("cuda",))
        for op in find(lowered.compiler_ir(), "stablehlo.custom_call"):
            if "mosaic_gpu" in str(op.attributes["call_target_name"]):
                module = op.attributes["mhlo.backend_config"]["module"].value_bytes
                plugin.load(module, 0)(0, struct.pack("64Q", *[4096] * 64))
    return driver.take()


def from_torch(driver):
    import mock_gpu

    mock_gpu.api()
    from jaxgdn.torch._runtime import plan

    device = as_the_mock(driver)
    plan.device_of = lambda _: device
    mock_gpu.call("fused-replay", mock_gpu.tensors(3, 3), "auto")
    return driver.take()


@pytest.mark.parametrize("capability", LIMITS)
def test_every_kernel_compiles_within_the_limits(capability):
    pytest.importorskip("torch")
    with mock_driver.Worker(capability) as worker:
        launches, [step] = worker.run(compile_all), worker.run(from_torch)
    kib, cluster = LIMITS[capability]
    for x in (*launches, step):
        # Mosaic declares a byte of shared memory beside those of the launch.
        assert x.cubin_bytes and x.shared_bytes < kib * 1024 and x.cluster[0] <= cluster, x.kernel
        assert x.registers <= min(REGISTERS_A_THREAD, REGISTERS_A_BLOCK // x.block[0]), x.kernel
        assert x.dependent == (capability >= 90) and not x.descriptors, x.kernel
    assert step.grid[0] * (1 if cluster > 1 else 2) == 3 * 4 and step.block[0] == 128

    source = pathlib.Path(__file__).parents[2] / "pallas_kernels"
    text = " ".join(file.read_text() for file in source.rglob("*.py"))
    written = set(re.findall(r'\bname ?= ?"(\w+)"', text)) - HOPPERS_OWN - {"warpgroup"}
    # With less shared memory than Hopper's, a prefill leaves the norm to the norm's own kernel.
    written -= {"prefill_norm"} if kib < 227 else set()
    assert written <= {re.search(r"jaxgdn_(\w+)_mosaic", x.kernel)[1] for x in launches}
