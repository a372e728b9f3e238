"""SGLang's own backends, pools and layers live the same life with the plug-in on and off."""

import contextlib
import functools

import engines
import pytest
from engines import NEW_SGLANG, OLD_SGLANG
from sglang_scenarios import MODELS, ON_GPU, SCENARIOS, mismatches, reference, scenarios_of

pytest.importorskip("torch")
pytest.importorskip("triton")

#: A life takes many seconds on the CPU, so there the releases and models share out the flags,
#: and some get only the shortest life. A GPU runs them all in full.
ON_THE_CPU = {
    OLD_SGLANG: {"gdn-replay": "converse", "kda-tree": "serve", "gdn-rings": "greet"},
    "sglang-0.5.20": {"kda-decode": "greet"},
    "sglang-0.5.21": {"gdn-chain": "greet"},
    "sglang-0.5.22": {"kda-graphs": "greet"},
    "sglang-0.5.23": {"gdn-int8-tree": "greet"},
    NEW_SGLANG: {
        "gdn-chain": "serve",
        "gdn-int8": "serve",
        "kda-replay": "converse",
        "gdn-scoring": "score",
        "kda-graphs": "serve",
        "kda-rings": "greet",
        "gdn-pages": "greet",
    },
}
#: All that SGLang may still launch copies slots, conv windows or q, k and v, or makes indices.
BOOKKEEPING = "slot", "track", "scatter", "qkv_split", "indices"


@pytest.fixture(scope="module")
def process():
    """Starting one takes many seconds, so each serves all tests."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda release, **environ: stack.enter_context(engines.Process(release, **environ))
        )


def off_and_on(process, release, flags):
    off = process(release)("sglang_life.live", **reference(flags))
    return off, process(release, JAXGDN_PLUGIN="1")("sglang_life.live", **flags)


def lives():
    for release in engines.SGLANG:
        for name in scenarios_of(release):
            marks = () if name in ON_THE_CPU[release] and not ON_GPU else pytest.mark.gpu
            if release in (OLD_SGLANG, NEW_SGLANG) or name in ON_THE_CPU[release]:
                yield pytest.param(release, name, marks=marks)


@pytest.mark.parametrize(("release", "name"), list(lives()))
def test_a_life_is_the_same_on_our_kernels(process, release, name):
    flags = SCENARIOS[name] | ({} if ON_GPU else {"script": ON_THE_CPU[release][name]})
    off, on = off_and_on(process, release, flags)
    assert mismatches(on, off) == {}

    assert not (off.hooks or off.log or off.imported_jax)
    assert len(on.log) == 1 and on.log[0].startswith("INFO: took over")
    computing = {x for x in on.engine_kernels if not any(word in x for word in BOOKKEEPING)}
    assert computing <= ({"_recon_kernel"} if "pages" in name else set())  # SGLang commits there.
    assert on.operations
    assert on.late_compiles == 0 or flags.get("scoring")  # Its forms compile when first met.

    assert ("8-bit states" in on.log[0]) == ("int8" in name)
    if not (flags.get("drafts") or flags.get("scoring")):
        assert "decode_requests" in on.operations
        assert ("fused_decode" in on.operations) == ("int8" not in name and "replay" not in name)
    if not flags.get("page_major"):
        assert on.snapshot_bytes == 0
        assert 0.95 * on.budget < on.held < 1.001 * on.budget
    if flags.get("tree"):
        assert off.snapshot_bytes > 0
        assert on.held < off.held or not ON_GPU  # The CPU's states are no larger than rings.


@pytest.mark.parametrize("release", [OLD_SGLANG, NEW_SGLANG])
def test_a_head_size_that_we_do_not_serve_goes_to_sglang_with_one_warning(process, release):
    flags = MODELS["gdn"] | {"size": 32, "script": "greet", "cpu_backend": "interpret"}
    off, on = off_and_on(process, release, flags)
    assert not mismatches(on, off)
    assert on.engine_kernels == off.engine_kernels and not on.operations
    (warning,) = on.log
    assert warning.startswith("WARNING") and "stays on SGLang's own kernels" in warning


@pytest.mark.parametrize(
    ("model", "fault", "operations"),
    [
        ("kda", None, {"prefill", "fused_decode"}),
        ("gdn", "extend", {"fused_decode"}),
        ("gdn", "packed_decode", {"prefill"}),
    ],
)
def test_an_unknown_release_hands_over_only_what_agrees(process, model, fault, operations):
    flags = MODELS[model] | {"script": "greet", "states": "int8"}
    with engines.Process(NEW_SGLANG, JAXGDN_PLUGIN="1") as sglang:
        sglang("sglang_watch.pretend", "9.9.9", fault)
        on = sglang("sglang_life.live", **flags)
    assert on.operations - {"conv_prefill"} == operations
    assert not any("MambaPool" in hook for hook in on.hooks)
    *declined, taken, refused = on.log
    assert "There is no replay, because" in taken and "9.9.9" in taken
    assert "JAXGDN_STATES=int8 is refused" in refused
    assert ["from ours" in line for line in declined] == [True] * bool(fault)
    if not fault:
        assert not mismatches(on, process(NEW_SGLANG)("sglang_life.live", **flags))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("broken", "No module named 'its_dependency'"),
        ("absent", "it has no {}.GDNAttnBackend"),
    ],
    ids=["broken", "absent"],
)
def test_a_backend_that_cannot_be_imported_is_told_from_one_that_is_absent(fault, cause):
    module = "sglang.srt.layers.attention.linear.gdn_backend"
    with engines.Process(NEW_SGLANG, JAXGDN_PLUGIN="1") as sglang:
        [warning], hooks = sglang("sglang_watch.start_with", module, fault)
    assert "NOTHING IS HOOKED" in warning and cause.format(module) in warning
    assert not hooks


def test_a_broken_host_cache_is_not_taken_for_an_absent_one():
    faults = None, "absent", "broken"
    with engines.Process(NEW_SGLANG) as sglang:
        missing = [sglang("sglang_watch.wait_for_the_host_cache", x) for x in faults]
    assert missing == [None, None, "its_dependency"]
