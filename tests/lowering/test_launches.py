"""Real calls of jaxgdn.torch, compiled to cubins and launched on the mock driver.

No kernel runs, so no value is checked here.
"""

import contextlib
import functools
import struct
import threading
import types
from unittest import mock

import mock_driver
import pytest
from mock_gpu import HV, SIZE, SLOTS, STREAM, C, H, api, call, empty, tensors

CONV_BLOCKS = C // 512


@pytest.fixture(scope="module")
def worker():
    pytest.importorskip("torch")
    if reason := mock_driver.missing():
        pytest.skip(reason)
    with mock_driver.Worker() as worker:
        yield worker


def launches(driver, name, rows, tokens, backend="mosaic"):
    x = tensors(rows, tokens)
    call(name, x, backend)
    return driver.take(), {key: tensor.data_ptr() for key, tensor in x.items()}


TOKENS, RING = "qkv a b A_log dt_bias slots", "pool deltas keys log_decays cursors"
ENDS = "z conv_weight conv_state norm_weight"
#: A call's rows and tokens, its kernels with their blocks, and the tensors that they are given.
CALLS = {
    "decode": (3, 3, {"decode": 3 * HV * 8}, f"{TOKENS} pool"),
    "replay": (3, 3, {"replay_decode": 3 * HV}, f"{TOKENS} {RING}"),
    "fused": (3, 3, {"fused_decode": 3 * HV}, f"{TOKENS} {ENDS} pool"),
    "fused-replay": (3, 3, {"fused_replay_decode": 3 * HV}, f"{TOKENS} {ENDS} {RING}"),
    "flush": (3, 3, {"flush": 3 * HV}, f"slots {RING}"),
    "verify": (3, 5, {"verify": 3 * HV}, f"{TOKENS} {RING} cu_seqlens parents"),
    "commit": (3, 3, {"commit": 3}, "deltas keys log_decays cursors slots accepted"),
    "prefill": (
        3,
        200,
        {"prefill_queue": 1, "prefill": 3 * HV * 8},
        f"{TOKENS} pool cu_seqlens",
    ),
    "prefill-states": (
        20,
        200,
        {"prefill_count": 1, "prefill_queue": 1, "prefill": 132},
        f"{TOKENS} pool cu_seqlens",
    ),
    "conv-decode": (3, 3, {"conv_decode": 3 * CONV_BLOCKS}, "qkv conv_weight conv_state slots"),
    "conv-prefill": (
        3,
        200,
        {"conv_prefill": 9 * C // 512},
        "qkv conv_weight conv_state slots cu_seqlens",
    ),
    "conv-verify": (
        3,
        5,
        {"conv_verify": 3 * CONV_BLOCKS},
        "qkv conv_weight conv_state conv_drafts slots cu_seqlens parents",
    ),
    "conv-commit": (
        3,
        3,
        {"conv_commit": 3 * CONV_BLOCKS},
        "conv_state conv_drafts cursors slots accepted",
    ),
    "norm": (1, 9, {"gated_norm": 3}, "z norm_weight"),
    "gating": (1, 9, {"moe_gating": 3}, "logits"),
    "route": (1, 3, {"moe_route": 1}, "logits"),
    "sort": (1, 300, {"moe_count": 6, "moe_place": 6}, "topk_ids"),
    "permute": (1, 3, {"moe_place": 1, "moe_permute": 3}, "qkv topk_ids"),
    "unpermute": (1, 3, {"moe_unpermute": 3}, "routed src2dst topk_weights"),
}


def grids(made):
    return {x.kernel.partition("jaxgdn_")[2].partition("_mosaic")[0]: x.grid[0] for x in made}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.portability] * (name in ("fused-replay", "prefill")))
        for name in CALLS
    ],
)
def test_every_kernel_compiles_and_gets_its_grid_and_tensors(worker, name):
    rows, tokens, blocks, given = CALLS[name]
    made, addresses = worker.run(launches, name, rows, tokens)
    assert grids(made) == blocks
    for x in made:
        assert x.grid[1:] == (1, 1) and x.stream == STREAM and x.dependent and x.cubin_bytes
        assert x.cluster[0] == (HV // H if name in ("fused", "fused-replay", "verify") else 1)
    seen = {p for x in made for p in (*x.parameters, *(d.address for d in x.descriptors))}
    assert {key for key, address in addresses.items() if address in seen} == set(given.split())


def test_a_split_prefill(worker):
    made, _ = worker.run(launches, "prefill", 1, 3100, "auto")
    assert list(grids(made).items()) == [
        ("prefill_summarize", 12 * HV * 2),
        ("prefill_chain", HV * 2),
        ("prefill_resume", 13 * HV * 2),
    ]


def normed_launches(driver):
    """Its gates are columns of a wider projection."""
    api()
    from jaxgdn._ops.layer import api as composites
    from jaxgdn._ops.recurrent.prefill import Prompts
    from jaxgdn.torch._ops.functions import TORCH
    from pallas_kernels.spec import ConvAndNorm, GatedNorm, Rule, Tokens

    x, projection = tensors(3, 200), empty(200, C + HV * SIZE)
    x |= {"z": projection[:, C:].view(-1, HV, SIZE), "conv_bias": None}
    tokens, around = (kind(*map(x.get, kind._fields)) for kind in (Tokens, ConvAndNorm))
    options = {"rule": Rule(), "norm": GatedNorm(1e-6, "silu"), "backend": "mosaic"}
    composites.prefill(
        TORCH, tokens, around, x["pool"], Prompts(*map(x.get, Prompts._fields)), **options
    )
    return driver.take(), projection.data_ptr() + 2 * C


def test_a_layers_prefill_copies_nothing(worker):
    made, gates = worker.run(normed_launches)
    assert list(grids(made)) == ["conv_prefill", "prefill_queue", "prefill", "gated_norm"]
    assert gates in made[-1].parameters


def buffers_by_type(driver):
    """For each buffer of a fused replay step: the caller's tensor there, and the kernel's type."""
    import re

    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir

    from interop import plugin
    from jaxgdn.torch._runtime.compile import compiled

    x, load, seen = tensors(3, 3), plugin.load, []
    x["b"], x["dt_bias"] = empty(3, HV, dtype="float16"), empty(HV, dtype="float16")
    plugin.load = lambda module, device: lambda stream, words: seen.append((module, words))
    try:
        x["out"], *_ = call("fused-replay", x)
    finally:
        plugin.load = load
        compiled.cache_clear()
    [(module, words)] = seen
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        host = str(ir.Module.parse(module)).partition("gpu.launch")[0]
    types = re.findall(r"unrealized_conversion_cast.*-> memref<(\w+)>", host)
    at = {y.data_ptr(): (str(y.dtype), tuple(y.shape[1:])) for y in x.values()}
    return [(at[a], t) for (a,), t in zip(struct.iter_unpack("Q", words), types, strict=False)]


def test_buffers_come_in_the_order_of_the_kernels_types(worker):
    pairs = worker.run(buffers_by_type)
    names = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i32": "int32"}
    assert len(pairs) >= 16
    for (dtype, row), memref in pairs:
        _, *sizes, element = memref.split("x")
        assert dtype == f"torch.{names[element]}"
        assert not sizes or tuple(map(int, sizes))[-len(row) :] == row


def with_views(driver, name):
    x, stride = tensors(3, 3), HV * SIZE * SIZE + 260
    merged, pages = empty(3, C + 2 * HV + 8), empty(12 + SLOTS * stride, dtype="float32")
    x["qkv"], x["a"], x["b"] = merged[:, 8:].split([C, HV, HV], dim=1)
    x["pool"] = pages[12:].view(SLOTS, stride)[:, :-260].view(x["pool"].shape)
    x["conv_state"] = empty(SLOTS, 3, C).mT
    slots, loaded = empty(80, dtype="int32"), []
    for start in (0, 1, 7, 70):
        call(name, x | {"slots": slots[start : start + 3]})
        loaded.append(driver.modules_loaded)
    starts = {"merged": merged, "pages": pages, "conv": x["conv_state"]}
    return driver.take()[-1], {key: y.data_ptr() for key, y in starts.items()}, loaded


@pytest.mark.portability
def test_views_are_launched_where_they_lie(worker):
    launch, start, loaded = worker.run(with_views, "fused-replay")
    pools = {(x.address, x.sizes[0], x.strides[0]) for x in launch.descriptors}
    assert pools == {(start["pages"] + 4 * 12, 2**24, 4 * (HV * SIZE * SIZE + 260))}
    # A kernel gets the 256-byte boundary below a tensor, and the elements from there.
    boundaries = {start["merged"], start["merged"] + 2 * C, start["conv"]}
    assert boundaries | {8, 8 + HV, SLOTS} <= set(launch.parameters)
    assert len(set(loaded)) == 1


def forms_for_pools(driver, name):
    from jaxgdn.torch._runtime import direct

    forms, route = set(), direct.route

    def without_compiling(plan):
        import torch

        forms.add(direct.sketch(plan)[0])
        return lambda *_: plan.allocate(torch.empty)

    direct.route = without_compiling
    try:
        for size in (1, 2, 3, 16, 40):
            x = tensors(4, 4)
            for key in f"{RING} conv_state conv_drafts".split():
                x[key] = empty(size, *x[key].shape[1:], dtype=str(x[key].dtype)[len("torch.") :])
            call(name, x)
    finally:
        direct.route = route
    return len(forms)


@pytest.mark.parametrize("name", [name for name, (*_, given) in CALLS.items() if "slots" in given])
def test_one_compile_serves_a_pool_of_any_size(worker, name):
    assert worker.run(forms_for_pools, name) == 1


def interrupted_warm_up(driver):
    """How many forms are lowered if Ctrl-C comes during the second."""
    from jaxgdn.torch._runtime import rehearsal

    lowered, usual, x = [], rehearsal.compiled, tensors(1, 1)

    def lower():
        lowered.append(threading.current_thread() is threading.main_thread())
        if len(lowered) == 2:
            raise KeyboardInterrupt
        return types.SimpleNamespace(kernels=[])

    rehearsal.compiled = functools.cache(lambda form, device: mock.Mock(lower=lower))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            api().warm_up(x["pool"], x["A_log"], x["dt_bias"], num_key_heads=H)
    finally:
        rehearsal.compiled = usual
    return lowered


def test_ctrl_c_stops_a_warm_up_at_once(worker):
    assert worker.run(interrupted_warm_up) == [True, True]


def engines_conv(driver, name):
    """The launches, the addresses that they should get, and whether torch ran a kernel too."""
    import torch

    gdn, x = api(), tensors(3, 6)
    qkv, weight, slots, cu = (x[key] for key in ("qkv", "conv_weight", "slots", "cu_seqlens"))
    state, trails = empty(SLOTS, 6, 3 * C)[..., C : 2 * C].mT, empty(4, C, 6)[..., :4]
    more = {
        "chain": [trails.unfold(2, 3, 1).transpose(1, 2), empty(9, dtype="int32")],
        "tree": [empty(4, 2, 3, C).mT, slots, *(empty(3, 2, dtype="int32") for _ in range(3))],
        "roll": [cu, x["accepted"]],
        "split": [empty(3, dtype="bool")],
    }[name]
    held = state, weight, None, "silu", None, slots
    with torch.profiler.profile() as profile:
        if name == "split":
            given = qkv.T, weight, None, state, cu, None, slots, *more
            gdn.causal_conv1d_fn(*given, output_split_size=C // 2)
        elif name == "roll":
            rolling = {"query_start_loc": cu, "num_accepted_tokens": more[1], "max_query_len": 2}
            gdn.causal_conv1d_update(qkv, *held, **rolling, out=qkv)
        else:
            gdn.causal_conv1d_update(qkv.view(3, 2, C).mT, *held, None, *more)
    copies = any(event.name == "aten::copy_" for event in profile.events())
    return driver.take(), {y.data_ptr() for y in (qkv, state, slots, *more)}, copies


@pytest.mark.parametrize("name", ["chain", "tree", "roll", "split"])
def test_the_engines_conv_is_one_launch_on_their_own_memory(worker, name):
    [launch], addresses, copies = worker.run(engines_conv, name)
    assert addresses <= set(launch.parameters) and not copies and not launch.stack_bytes


def ring_step(driver, name, dtype):
    gdn, x = api(), tensors(3, 3 if name != "verify" else 6)
    options = {"checkpoint_dtype": dtype} if dtype == "int8" else {}
    states = empty(SLOTS, HV, SIZE, SIZE, dtype="float32" if options else dtype)
    like = gdn.ReplayCache.create(states.to("meta"), num_key_heads=H, **options)
    for key in RING.split():
        part = getattr(like, key)
        x[key] = empty(*part.shape, dtype=str(part.dtype).removeprefix("torch."))
    driver.take()
    call(name, x)
    return driver.take()


@pytest.mark.parametrize("name", ["replay", "fused-replay", "verify"])
@pytest.mark.parametrize(("dtype", "blocks"), [("float32", 2), ("bfloat16", 4), ("int8", 5)])
def test_the_ring_blocks_that_fit_an_sm(worker, name, dtype, blocks):
    """Hopper's has 2^16 registers, 64 barriers, and 228 KiB, of which a block reserves one."""
    [launch] = worker.run(ring_step, name, dtype)
    assert blocks * (launch.shared_bytes + 1024) <= 228 * 1024
    assert blocks * 128 * -(-launch.registers // 8) * 8 <= 2**16 and not launch.stack_bytes
    assert 0 < blocks * launch.barriers <= 64


def compiles(driver, name, sizes):
    """How many kernels these sizes need between them, and each size's launches."""
    made = []
    for rows, tokens in sizes:
        call(name, tensors(rows, tokens))
        made.append(driver.take())
    return (
        len({(x.kernel, x.cubin_bytes) for call in made for x in call}),
        made,
        driver.modules_loaded,
    )


@pytest.mark.parametrize("name", ["decode", "replay", "fused", "verify", "conv-decode", "norm"])
def test_one_compile_serves_every_batch(worker, name):
    *_, before = worker.run(compiles, name, [(1, 1)])
    batches = 2, 3, 17, 100, 512
    _, made, after = worker.run(compiles, name, [(n, n) for n in batches])
    assert after == before
    if name != "norm":
        assert len({launch.grid[0] / n for n, [launch] in zip(batches, made, strict=True)}) == 1


def test_one_compile_serves_prefill_of_any_tokens_and_requests(worker):
    *_, before = worker.run(compiles, "prefill", [(1, 1)])
    sizes = [(rows, tokens) for rows in (1, 2, 7, 300) for tokens in (300, 311, 5000)]
    kernels, made, after = worker.run(compiles, "prefill", sizes)
    assert after == before and kernels == 2
    for (rows, tokens), (*_, last) in zip(sizes, made, strict=True):
        assert last.grid[0] == min(rows * HV * 8, 132)
        assert {rows, tokens} <= set(last.parameters)


def test_routing_takes_one_launch_of_one_cluster_up_to_64_tokens(worker):
    for tokens in 5, 33, 64:
        [made], _ = worker.run(launches, "route", 1, tokens)
        assert made.grid[0] == made.cluster[0] == 8 and tokens in made.parameters
        assert made.grid[0] * made.block[0] >= 32 * tokens  # A warp for each.


def test_routing_has_at_most_ten_forms_up_to_batch_512(worker):
    def form(made):
        return tuple((x.kernel, x.cubin_bytes) for x in made)

    _, made, _ = worker.run(
        compiles, "route", [(1, n) for n in (*range(1, 40), *range(40, 513, 8))]
    )
    assert len(set(map(form, made))) <= 10


def failing(driver):
    driver.fail_with(701)
    call("decode", tensors(1, 1))


@pytest.mark.portability
def test_a_failed_launch_raises(worker):
    with pytest.raises(RuntimeError, match=r"could not launch.*701"):
        worker.run(failing)


def clients_started(driver):
    from jax._src import xla_bridge

    for name in ("verify", "prefill-states", "conv-prefill"):
        call(name, tensors(2, 0))  # Sequences without tokens.
    assert len(driver.take()) == 5
    outputs = [call(name, tensors(0, 0)) for name in CALLS]
    api().moe_permute_prepare(empty(0, dtype="int32"), 4)
    return xla_bridge.backends_are_initialized(), driver.take(), outputs[0][0].shape


@pytest.mark.portability
def test_no_call_starts_a_jax_client_and_empty_ones_launch_nothing(worker):
    assert worker.run(clients_started) == (False, [], (0, 1, HV, SIZE))


def after_warm_up(driver):
    from jaxgdn.torch._runtime.compile import compiled

    x, gdn = tensors(1, 1), api()
    cache = gdn.ReplayCache(*(x[name] for name in RING.split()))
    weights = {name: x[name] for name in ("conv_weight", "conv_state", "norm_weight")}
    sizes = {"num_key_heads": H, "max_draft": 2, "max_tokens": 12000}
    forms = gdn.warm_up(cache, x["A_log"], x["dt_bias"], **weights, **sizes)
    launched, before = driver.take(), compiled.cache_info().misses
    for name in ("decode", "replay", "fused-replay", "flush", "verify", "commit", "conv-verify"):
        for rows in (1, 33, 512):
            call(name, tensors(rows, rows), "auto")
    for rows in (1, 2, 3, 16, 17, 512):
        for tokens in (1, 700, 2600, 5200, 8200, 12000):
            call("prefill", tensors(rows, tokens), "auto")
    return forms, launched, compiled.cache_info().misses - before


def test_after_warm_up_no_call_compiles(worker):
    forms, launched, compiles = worker.run(after_warm_up)
    assert forms > 10 and not launched and not compiles


def after_warm_up_for_sglang(driver):
    from jaxgdn.torch._runtime.compile import compiled

    x, gdn, stride = tensors(9, 9), api(), C + 2 * HV
    cache, gates = gdn.ReplayCache(*(x[name] for name in RING.split())), (x["A_log"], x["dt_bias"])
    sizes = {"num_key_heads": H, "max_batch": 9, "max_tokens": 9, "num_experts": 40, "top_k": 10}
    options = {"row_stride": stride, "chunk_states": True, "scale": 0.1, "l2norm": False}
    gdn.warm_up(cache, *gates, sglang=True, **sizes, **options)
    before = compiled.cache_info().misses
    step = *empty(9, stride).split([C, HV, HV], dim=1), *gates, 0.1, x["pool"]
    out, rings = empty(9, 1, HV, SIZE), [x[name] for name in RING.split()[1:4]]
    gdn.fused_recurrent_gated_delta_rule_packed_decode(*step, out, x["slots"])
    gdn.fused_recurrent_linear_replayssm_decode(*step, *rings, out, x["slots"], x["accepted"])
    qkv = (empty(1, 9, heads, SIZE) for heads in (H, H, HV))
    g, beta = (empty(1, 9, HV, dtype="float32") for _ in range(2))
    gdn.chunk_gated_delta_rule(*qkv, g, beta, 0.1, x["pool"], x["slots"], x["cu_seqlens"])
    for count in (1, 4, 5, 9):
        gdn.route(empty(count, 40), 10)
    return len(driver.take()), compiled.cache_info().misses - before


def test_warm_up_covers_sglangs_names_sliced_inputs_and_routing(worker):
    assert worker.run(after_warm_up_for_sglang) == (9, 0)


def from_disk(driver):
    from jaxgdn.torch._runtime import compile

    x, lower = tensors(2, 2), compile.schedule
    call("replay", x)
    compile.compiled.cache_clear()
    compile.schedule = None  # Calling it fails.
    try:
        call("replay", x | {"slots": x["slots"].long()})
    finally:
        compile.schedule = lower
    return [(y.kernel, y.grid, y.cubin_bytes) for y in driver.take()]


@pytest.mark.portability
def test_a_schedule_comes_back_from_the_disk(worker):
    first, second = worker.run(from_disk)
    assert first == second


def four_starts(driver):
    """For each start, the kernels that it loads ahead of its calls, and those that they load."""
    from interop import cache, plugin
    from jaxgdn.torch._runtime import bridge, compile
    from jaxgdn.torch._runtime.recall import Recall

    counts, gdn = [], api()
    for name, calls in [("a", ["decode", "flush"]), ("a", ["decode"]), ("a", []), ("b", [])]:
        compile.compiled.cache_clear()
        plugin.load.cache_clear()
        for x in gdn._ops.bridges._RETURNING.values():
            x._plans = Recall(functools.partial(bridge.Bridge._build, x))
        with mock.patch.object(cache, "_journals", []):
            before = driver.modules_loaded
            for job in compile.head_start(name, 0):
                job.result()
            ahead = driver.modules_loaded
            for operation in calls:
                call(operation, tensors(2, 2))
        counts.append((ahead - before, driver.modules_loaded - ahead))
    return counts


def test_a_start_compiles_ahead_what_the_last_one_of_its_name_used(worker):
    with mock_driver.Worker() as fresh:
        assert fresh.run(four_starts) == [(0, 2), (2, 0), (1, 0), (0, 0)]


def beside_a_compile(driver):
    """Whether calls, of a known size and of a new one, end while another thread is lowering."""
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from interop.jax_private import no_clients
    from jaxgdn.torch._runtime import compile

    call("decode", tensors(1, 1))
    lower, begun, release = compile.schedule, threading.Event(), threading.Event()

    def slow(*args):
        with no_clients():
            begun.set()
            release.wait(60)
        return lower(*args)

    compile.schedule = slow
    with ThreadPoolExecutor(2) as threads:
        try:
            other = threads.submit(
                call, "decode", tensors(1, 1) | {"b": empty(1, HV, dtype="float32")}
            )
            assert begun.wait(60)
            for rows in (1, 77):
                threads.submit(call, "decode", tensors(rows, rows)).result(30)
            return other.done()
        finally:
            release.set()
            compile.schedule = lower


def test_one_threads_compile_holds_up_no_other_call(worker):
    assert worker.run(beside_a_compile) is False
