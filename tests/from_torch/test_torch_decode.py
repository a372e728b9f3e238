"""SGLang's decode functions on tensors. "xla" runs on CPU tensors, through DLPack."""

import concurrent.futures
import functools
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROUNDING, Model, assert_close, assert_same_bits, backends, here, ints
from oracle import Oracle

torch = pytest.importorskip("torch")

from torch_helpers import capture, on_backend, tensors, within  # noqa: E402

import jaxgdn.torch as gdn  # noqa: E402

GDN, KDA = gdn.fused_recurrent_gated_delta_rule_packed_decode, gdn.fused_recurrent_kda_packed_decode
REPLAY = gdn.fused_recurrent_linear_replayssm_decode
every_route = backends("xla", "mosaic", "triton", gpu_only=["triton"])
launched = backends("mosaic", "triton", gpu_only=["triton"])


def arguments(model, backend, slots=(2, -1, 0), ring=None):
    """Keyword arguments for packed decode, or with `ring` for replay; and the NumPy tokens."""
    rows, tokens = len(slots), model.tokens(len(slots))
    names = "mixed_qkv", "a", "b", "A_log", "dt_bias", "initial_state", "ssm_state_indices"
    x = dict(zip(names, tensors(backend, *tokens, model.pool(4), ints(*slots)), strict=True))
    x["out"] = x["mixed_qkv"].new_full((rows, 1, model.HV, model.V), np.nan)
    if ring is None:
        x |= {"a": x["a"].flatten(1), "dt_bias": x["dt_bias"].flatten()}
    else:
        nans = functools.partial(x["initial_state"].new_full, fill_value=np.nan)
        x |= {
            "d_cache": nans((4, model.HV, ring, model.V)),
            "k_cache": nans((4, model.H, ring, model.K)),
            "g_cache": nans((4, model.HV, ring, *model.gate_shape[1:])).float(),
            "write_pos": torch.zeros_like(x["ssm_state_indices"]),
            "is_kda": model.kda,
        }
    return x | {"scale": model.K**-0.5, "use_qk_l2norm_in_kernel": True, "backend": backend}, tokens


def check(function, x, tokens, **options):
    oracle = Oracle(x["initial_state"], **options)
    out, pool = function(**x, **options)
    assert out is x["out"] and pool is x["initial_state"]
    want = oracle.decode(tokens, x["ssm_state_indices"].tolist())
    assert_close(out, want, ROUNDING[str(out.dtype).removeprefix("torch.")])
    assert_close(pool, oracle.pool)


@every_route
@pytest.mark.parametrize("slots", [(2, -1, 0), ()])
def test_gdn_and_kda(slots, backend):
    check(GDN, *arguments(Model(H=2, HV=6, V=128, dtype="bfloat16"), backend, slots))
    check(KDA, *arguments(Model(kda=True), backend, slots), lower_bound=-5.0)


@every_route
def test_out_may_be_wider_than_the_inputs(backend):
    x, tokens = arguments(Model(dtype="bfloat16"), backend)
    check(GDN, x | {"out": x["out"].float()}, tokens)


@every_route
@pytest.mark.parametrize("replay", [False, True])
def test_views(replay, backend):
    model = Model(H=2, HV=6)
    x, tokens = arguments(model, backend, ring=1 if replay else None)
    x["a"], x["b"] = torch.cat([x["a"], x["b"]], dim=1).chunk(2, dim=1)
    x["mixed_qkv"], _ = within(x["mixed_qkv"], gap=8, lead=4)
    x["ssm_state_indices"], _ = within(x["ssm_state_indices"], gap=2, lead=1)
    x["initial_state"], buffer = within(x["initial_state"], gap=260, lead=12)
    if replay:
        x |= {name: within(x[name], gap=4, lead=4)[0] for name in ("d_cache", "k_cache", "g_cache")}
    check(REPLAY if replay else GDN, x, tokens)
    assert (buffer == 7).sum() == 4 * 260 + 12


@every_route
def test_oddities(backend):
    """Views one element into their storage, int64 slots, and weights that require grad."""
    x, tokens = arguments(Model(), backend, (2, 1, 0))
    x |= {name: within(x[name], gap=0, lead=1)[0] for name in ("mixed_qkv", "out", "dt_bias")}
    x["ssm_state_indices"] = x["ssm_state_indices"].long()
    x["ssm_state_indices"][1] += 2**32
    x["A_log"].requires_grad_()
    check(GDN, x, tokens)


@backends("mosaic")
def test_slices_at_many_offsets_share_a_kernel(backend):
    from jaxgdn.torch._runtime.compile import compiled

    before = compiled.cache_info().misses
    for lead in range(1, 9):
        x, tokens = arguments(Model(HV=5), backend)
        sliced = {n: within(x[n], gap=0, lead=lead)[0] for n in ("a", "b", "ssm_state_indices")}
        check(GDN, x | sliced, tokens)
    assert compiled.cache_info().misses - before == 1


@backends("mosaic")
def test_a_misaligned_pool_is_refused_not_copied(backend):
    x, _ = arguments(Model(), backend)
    x["initial_state"], _ = within(x["initial_state"], gap=0, lead=1)
    with pytest.raises(ValueError, match=r"`initial_state`.*16 bytes"):
        GDN(**x)


@every_route
@pytest.mark.parametrize("kda", [False, True])
def test_replay_with_the_callers_cursors(kda, backend):
    model, slots, L = Model(kda=kda), (2, -1, 0), 3
    x, _ = arguments(model, backend, slots, L)
    oracle, position = Oracle(x["initial_state"]), ints(0, 0, 0)
    for step in range(8):
        tokens, force = model.tokens(3), ints(step in (1, 7), 0, step == 7)
        names = "mixed_qkv", "a", "b", "write_pos", "force_flush"
        x |= zip(names, tensors(backend, *tokens[:3], position, force), strict=True)
        out, pool = gdn.fused_recurrent_gdn_replayssm_decode(**x, block_v=32, num_warps=4, nk=7)
        assert_close(out, oracle.decode(tokens, slots))
        assert x["write_pos"].tolist() == position.tolist()
        position = np.where((position == L - 1) | (force != 0), 0, position + 1).astype(np.int32)
    assert_close(pool, oracle.pool)


@every_route
def test_a_write_pos_out_of_range_writes_nothing(backend):
    x, _ = arguments(Model(), backend, (1, 2), ring=4)
    x["write_pos"] = tensors(backend, ints(4, -1))[0]
    held = [x[name] for name in ("initial_state", "d_cache", "k_cache", "g_cache")]
    before = [tensor.clone() for tensor in held]
    if x["write_pos"].is_cuda:
        assert REPLAY(**x)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match="`write_pos` is out of range: 4 in row 0"):
            REPLAY(**x)
    assert_same_bits(held, before)


def strided_last(x):
    return torch.stack([x, x], dim=-1)[..., 0]


PACKED_ERRORS = [
    ("mixed_qkv", lambda x: x[None], "`mixed_qkv` must be a 2D tensor"),
    ("mixed_qkv", strided_last, "`mixed_qkv` must be contiguous in the last dim"),
    ("a", lambda x: x[None], "must be 2D tensors"),
    ("b", strided_last, "`b` must be contiguous in the last dim"),
    ("A_log", lambda x: x[None], "must be 1D tensors"),
    ("dt_bias", strided_last, "`dt_bias` must be contiguous"),
    ("ssm_state_indices", lambda x: x[None], "must be 1D for packed decode"),
    ("out", strided_last, "`out` must be contiguous"),
    ("b", lambda x: x.to("meta"), "same device"),
    ("a", lambda x: x[:2], "Mismatched batch sizes"),
    ("ssm_state_indices", lambda x: x[:2], "must have shape [B]"),
    ("initial_state", lambda x: x[0], "must be a 4D tensor"),
    ("initial_state", lambda x: x.mT, "`initial_state` must be contiguous in the last dim"),
    ("initial_state", lambda x: x.repeat(1, 2, 1, 1)[:, ::2], "contiguous within each slot"),
    ("a", lambda x: x[:, :1], "must have shape [B, HV]"),
    ("A_log", lambda x: x[:1], "`A_log` must have 2 elements"),
    ("out", lambda x: x[:, 0], "`out` must have shape (3, 1, 2, 64)"),
    ("mixed_qkv", lambda x: x[:, 1:], "Invalid packed `mixed_qkv` last dim"),
    ("mixed_qkv", lambda x: x[:, 2:], "Invalid packed Q size"),
    ("mixed_qkv", lambda x: x.repeat(1, 2), "Invalid head config"),
]
REPLAY_ERRORS = [
    ("mixed_qkv", lambda x: x[None], "`mixed_qkv` must be 2D"),
    ("b", lambda x: x[None], "`b` must be 2D"),
    ("A_log", lambda x: x[None], "must be a 1D tensor"),
    ("initial_state", lambda x: x[0], "must be 4D"),
    ("out", strided_last, "`out` must be contiguous"),
    ("write_pos", lambda x: x.long(), "`write_pos` must be a 1D int32 tensor"),
    ("mixed_qkv", lambda x: x[:, 2:], "Invalid packed `mixed_qkv` last dim"),
    ("mixed_qkv", lambda x: x.repeat(1, 2), "Invalid head config"),
    ("a", lambda x: x[:2], "GDN `a` must have shape"),
    ("is_kda", lambda _: True, "KDA `a` must have shape"),
    ("k_cache", lambda x: x[:, :, :2], "`k_cache` per-slot shape must be"),
    ("d_cache", lambda x: x[:2], "`d_cache` must have the pool's 4 slots"),
    ("g_cache", lambda x: x.half(), "`g_cache` must be float32"),
    ("out", lambda x: x[:, 0], "`out` must have shape (3, 1, 2, 64)"),
    ("write_pos", lambda x: x[:2], "must both have length B"),
]


@pytest.mark.parametrize(
    ("ring", "name", "spoil", "phrase"),
    [(None, *row) for row in PACKED_ERRORS] + [(4, *row) for row in REPLAY_ERRORS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_sglangs_phrases_and_write_nothing(ring, name, spoil, phrase):
    x, _ = arguments(Model(), "xla", ring=ring)
    before = x["initial_state"].clone()
    with pytest.raises(ValueError, match=re.escape(phrase)):
        (REPLAY if ring else GDN)(**x | {name: spoil(x[name])})
    assert torch.equal(x["initial_state"], before) and x["out"].isnan().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial_state", torch.zeros(4, 2, 64, 64).double()),
        ("a", np.zeros((3, 2))),
        ("b", None),
        ("scale", "1"),
    ],
)
def test_wrong_types_are_named(name, value):
    with pytest.raises(TypeError, match=f"`{name}`"):
        GDN(**arguments(Model(), "xla")[0] | {name: value})


@every_route
@pytest.mark.parametrize("replay", [False, True])
def test_torch_compile(replay, backend):
    x, tokens = arguments(Model(), backend, ring=1 if replay else None)
    x["initial_state"], _ = within(x["initial_state"], gap=256)
    compiler = "aot_eager" if backend == "xla" else "inductor"
    check(torch.compile(REPLAY if replay else GDN, fullgraph=True, backend=compiler), x, tokens)


@every_route
def test_threads(backend):
    def serve(seed):
        for _ in range(5):
            check(GDN, *arguments(Model(seed=seed), backend, (1, 3)[: 1 + seed % 2]))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(8)))


@launched
@pytest.mark.parametrize("replay", [False, True])
def test_cuda_graph_replays_on_new_inputs(replay, backend):
    model, function = Model(), REPLAY if replay else GDN
    x, _ = arguments(model, backend, ring=1 if replay else None)
    graph, result = capture(lambda: function(**x))
    new, tokens = arguments(model, backend, (3, 1, -1))
    for name in ("mixed_qkv", "a", "b", "ssm_state_indices"):
        x[name].copy_(new[name])
    check(lambda **_: graph.replay() or result, x, tokens)


LONG_CAPTURE = """
import sys, time, torch
from jaxgdn._bench import arrays, cases, workloads

backend, on_gpu = sys.argv[1], arrays.Arrays(torch=True)
suites = ("decode", "replay") if backend == "triton" else workloads.BUILDERS.keys() - {"model"}
works = [workloads.BUILDERS[suite](cases.Case(suite, 2), on_gpu, backend) for suite in suites]

def run():
    for work in works:
        work.step(work.state, work.inputs, work.slots[0])
    on_gpu.api.moe_permute_prepare(torch.zeros(0, 2, dtype=torch.int32, device="cuda"), 4)

run()
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    run()
    time.sleep(6)  # JAX's GPU client, if it were running, would query its streams meanwhile.
"""


@launched
def test_a_long_capture_succeeds_in_torchs_default_mode(backend):
    assert subprocess.run([sys.executable, "-c", LONG_CAPTURE, here(backend)]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["mosaic", "triton", "xla"])
def test_calls_are_ordered_on_the_current_stream(route):
    x, tokens = arguments(Model(), "mosaic")
    x["backend"], tokens[0][:] = route, 3
    GDN(**x)

    def between_fills(**x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            x["mixed_qkv"].fill_(3)
            result = GDN(**x)
            x["mixed_qkv"].fill_(9)
        torch.cuda.synchronize()
        return result

    check(between_fills, x, tokens)


@launched
@pytest.mark.parametrize("replay", [False, True])
def test_offsets_past_int32(replay, backend):
    model = Model(H=16, HV=32, K=128, V=128, dtype="bfloat16", state="bfloat16")
    slots = ints(1, 4096, 4099)
    pool = torch.zeros(4100, 32, 128, 128, dtype=torch.bfloat16, device=on_backend(backend))
    tokens, oracle = model.tokens(3), Oracle(np.zeros((3, 32, 128, 128)))
    *inputs, indices = tensors(backend, *tokens, slots)
    if replay:
        cache = gdn.ReplayCache.create(pool, num_key_heads=16, ring_length=1)
        gdn.replay_decode(*inputs, cache, indices, backend=backend)
    else:
        gdn.decode(*inputs, pool, indices, backend=backend)
    oracle.decode(tokens, range(3))
    assert_close(pool[indices], oracle.pool, ROUNDING["bfloat16"])
    assert pool.flatten(1).any(dim=1).nonzero().flatten().tolist() == slots.tolist()


def test_debug_mode():
    x, _ = arguments(Model(), "xla", ring=4)
    x["write_pos"] += 4
    with gdn.debug(), pytest.raises(ValueError, match="`write_pos` is out of range"):
        REPLAY(**x)
    assert x["out"].isnan().all()
