"""vLLM's own layers, with the plug-in and without. See tests/support/vllm_life.py."""

import concurrent.futures
import contextlib
import functools
import re

import engines
import pytest
from engines import NEW_VLLM, OLD_VLLM
from helpers import here

torch = pytest.importorskip("torch")

#: vLLM rounds to bfloat16 between its kernels.
TOLERANCES = {"worst token": 0.05, "all tokens": 0.02, "worst slot": 0.02}
TINY = {"K": 32, "V": 32, "layers": 1}
QWEN = {"key_heads": 16, "value_heads": 32}
QWEN_SHARD = {"key_heads": 2, "value_heads": 4, "shards": 8}
KIMI, KIMI_SHARD = ({"model": "kimi", "value_heads": 32 // n, "shards": n} for n in (1, 8))


@pytest.fixture(scope="module")
def processes():
    """For a release, a process with the plug-in and one without."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def both(release):
            on = stack.enter_context(engines.Process(release, JAXGDN_PLUGIN="1"))
            off = stack.enter_context(engines.Process(release))
            on.at_first = on("vllm_cases.started")
            on.other_models = on("vllm_cases.build_other_models")
            on.batch_invariant = on("vllm_cases.build_batch_invariant")
            return on, off

        yield both


@pytest.fixture
def on(processes):
    return processes(NEW_VLLM)[0]


@pytest.fixture
def off(processes):
    return processes(NEW_VLLM)[1]


def worst_row(got, want, floor=0):
    """The largest relative error of a row, whose size counts as at least `floor` of the mean."""
    got, want = (x.double().flatten(1) for x in (got, want))
    sizes = want.norm(dim=1)
    errors = (got - want).norm(dim=1) / sizes.clamp(min=sizes.mean() * floor)
    return max(errors.nan_to_num(1).tolist(), default=0)


def compare_lives(on, off, backend, setup):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        runs = [threads.submit(x, "vllm_life.live", backend=backend, **setup) for x in (on, off)]
    ours, theirs = (run.result() for run in runs)

    kinds = ["prefill", "replay decode" if setup.get("ring") else "decode"]
    parts = ", ".join(["conv", *kinds, *["verify"] * ("drafts" in setup), "norm"])
    assert [re.sub(r"vLLM's \w+", "it", line) for line in ours["log"]] == [f"took over it: {parts}"]
    operations = {"conv_prefill", "prefill", "fused_decode", "gated_rms_norm"}
    operations |= {"conv_roll", "verify_into_slots"} if setup.get("drafts") else set()
    assert ours["ours"] == {(name, backend) for name in operations}
    cursors = {"_plan_replayssm_decode_kernel"} if setup.get("ring") else set()
    assert ours["theirs"] - {"_mamba_align_block_table_kernel"} == cursors  # That makes metadata.
    assert not theirs["ours"] and "store_cache_checkpoints_kernel" in theirs["theirs"]
    assert ours["late compiles"] == 0

    errors, (_, _, first), *_ = {}, *ours["moments"]
    for (name, *got), (_, *want) in zip(ours["moments"], theirs["moments"], strict=True):
        errors["worst token", name] = worst_row(got[0].flatten(0, 1), want[0].flatten(0, 1), 1)
        errors["all tokens", name] = got[0].numel() and worst_row(got[0], want[0])
        for layer, (pools, expected) in enumerate(zip(got[1], want[1], strict=True)):
            assert torch.equal(pools[0], expected[0]), f"the conv's state after {name}"
            errors["worst slot", name, layer] = worst_row(pools[1], expected[1])
            for pool, before in zip(pools, first[layer], strict=True):
                assert torch.equal(pool[[0, -1]], before[[0, -1]]), f"an idle slot after {name}"
    print({kind: max(x for at, x in errors.items() if at[0] == kind) for kind in TOLERANCES})
    assert not {at: error for at, error in errors.items() if error > TOLERANCES[at[0]]}


@pytest.mark.parametrize(
    ("release", "setup"),
    [
        (NEW_VLLM, {"model": "qwen3.5", "drafts": 3, "shards": 2}),
        (NEW_VLLM, {"model": "qwen4", "ring": 2, "layers": 2}),
        (NEW_VLLM, KIMI | {"value_heads": 1, "drafts": 2, "conv_layout": "DS"}),
        (OLD_VLLM, {"model": "qwen3-next", "ring": 2, "layers": 2}),
    ],
    ids=["gdn-drafts", "qwen4-replay", "kda-drafts", "old-replay"],
)
def test_a_life_on_the_references(processes, release, setup):
    if torch.cuda.is_available():
        pytest.skip("the kernels themselves are tested here, under CUDA graphs")
    compare_lives(*processes(release), "xla", TINY | setup)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(QWEN | {"drafts": 3}, id="gdn-drafts"),
        pytest.param(QWEN_SHARD | {"ring": 16, "state_dtype": "bfloat16"}, id="gdn-replay"),
        pytest.param(
            QWEN_SHARD | {"model": "qwen3-next", "drafts": 2, "conv_layout": "DS"}, id="next-drafts"
        ),
        pytest.param(QWEN | {"model": "qwen4", "ring": 8}, id="qwen4-replay"),
        pytest.param(
            {"model": "olmo", "key_heads": 3, "value_heads": 3, "K": 96, "V": 192}, id="olmo"
        ),
        pytest.param(KIMI, id="kda"),
        pytest.param(
            KIMI_SHARD | {"drafts": 3, "conv_layout": "DS", "lower_bound": -5.0}, id="kda-drafts"
        ),
    ],
)
def test_a_life_on_the_kernels(on, off, setup):
    rounds = 4 if setup.get("drafts") else 20
    compare_lives(
        on, off, here("mosaic"), {"rounds": rounds, "stretch": 64, "max_tokens": 512} | setup
    )


def test_loading_starts_neither_jax_nor_cuda(on):
    assert on.at_first == {"jax": False, "cuda": False}


def test_it_says_when_nothing_is_hooked(on):
    unchanged, [plain, novel] = on.other_models
    assert all(unchanged)
    assert plain.startswith("NOTHING IS HOOKED") and "no GDN or KDA layer" in plain
    assert novel.startswith("NOTHING IS HOOKED") and "does not know the layer Novel" in novel
    hooked, [line] = on.batch_invariant
    assert not hooked and line.startswith("NOTHING IS HOOKED") and "VLLM_BATCH_INVARIANT" in line


def test_replay_is_the_default_where_the_cache_allows_it(processes):
    (on, off), call = processes(NEW_VLLM), "vllm_cases.chooses_replay"
    assert on(call) == (True, []) and off(call) == (False, [])
    assert on(call, text="no GDN model's") == (False, [])
    for process, setting, reason in (
        (on, {"argv": ["--no-use-replayssm"]}, "--no-use-replayssm"),
        (on, {"environ": {"VLLM_BATCH_INVARIANT": "1"}}, "VLLM_BATCH_INVARIANT"),
        (on, {"speculative_config": "some"}, "it speculates"),
        (on, {"kv_transfer_config": "some"}, "KV connector"),
        (processes(OLD_VLLM)[0], {}, "16 bits"),
    ):
        replays, [line] = process(call, **setting)
        assert not replays and reason in line


def test_drafts_on_its_own_rings_stay_with_vllm(on):
    setup = TINY | {"ring": 4, "drafts": 2, "backend": None if torch.cuda.is_available() else "xla"}
    *declined, taken = on("vllm_cases.warm_up", **setup | {"K": 64, "V": 64})
    assert ["rings of its own" in line for line in declined] == [True, True]
    assert taken.endswith(": conv, prefill, norm")


@pytest.mark.parametrize(
    ("model", "fault", "kinds"),
    [("kimi", False, "prefill, decode"), ("qwen3-next", True, "prefill")],
)
def test_an_unknown_release_hands_over_only_what_agrees(model, fault, kinds):
    setup = TINY | {"model": model, "value_heads": 1, "backend": "xla"}
    with engines.Process(NEW_VLLM, JAXGDN_PLUGIN="1", JAXGDN_STATES="int8") as process:
        process("vllm_cases.pretend", "9.9.9", fault)
        refused, *declined, taken = process("vllm_cases.warm_up", **setup)
    assert "JAXGDN_STATES=int8 is refused" in refused
    assert ["decode stays" in x and "from ours" in x for x in declined] == [True] * fault
    assert taken.removesuffix(", norm").endswith(f": conv, {kinds}")


def test_what_our_kernels_do_not_serve_stays_with_vllm(on, off):
    setup = KIMI | TINY | {"value_heads": 1, "layers": 2}
    (got, ours, lines), (want, _, quiet) = (
        x("vllm_cases.decode_twice", **setup) for x in (on, off)
    )
    assert torch.equal(got, want) and not ours and not quiet
    assert [line.partition(" stays on vLLM's own kernels")[0] for line in lines] == [
        f"KimiGatedDeltaNetAttention's {kind}" for kind in ("prefill", "decode")
    ]
    assert not off("vllm_cases.started")["jax"]


def test_the_compiler_traces_the_same_graph(on, off):
    """So a graph from vLLM's compile cache is right, whoever made it."""
    ours, theirs = (x("vllm_cases.traced", model="qwen3-next", **TINY) for x in (on, off))
    assert ours == theirs and "qwen_gdn_attention_core(" in ours[0]
