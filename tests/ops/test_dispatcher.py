import importlib.util
import sys

import jax
import numpy as np
import pytest
from helpers import (
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    ints,
    needs_mosaic,
    offsets,
    qwen,
)
from oracle import Oracle

import jaxgdn
from jaxgdn._core import packages
from jaxgdn._core.backends import TRITON, emulated, warn_once
from jaxgdn._ops.recurrent.decode import DECODE
from pallas_kernels.spec import Device

AMPERE = Device("an A100", (8, 0))


@pytest.fixture
def on_gpu(monkeypatch):
    """Makes the choice of backend see a GPU of some compute capability."""
    return lambda capability, *sizes: monkeypatch.setattr(
        "jaxgdn._core.backends.device_of", lambda array=None: Device("a GPU", capability, *sizes)
    )


def long_prompt(model):
    tokens = [jax.ShapeDtypeStruct((32768, *x.shape[1:]), x.dtype) for x in model.tokens(1)[:3]]
    return *tokens, model.A_log, model.dt_bias, model.pool(1), ints(0), offsets(32768)


@needs_mosaic
def test_auto_splits_only_when_allowed_and_useful(on_gpu):
    on_gpu((9, 0))
    few, many = long_prompt(qwen()), long_prompt(qwen(H=16, HV=64))
    assert jaxgdn.Dispatcher().explain("prefill", *few).backend == "mosaic-split"
    assert jaxgdn.Dispatcher().explain("prefill", *many).backend == "mosaic"
    backend, reason = jaxgdn.Dispatcher(deterministic=True).explain("prefill", *few)
    assert backend == "mosaic" and "deterministic" in reason
    for model, expected in [(qwen(kda=True), "mosaic-split"), (qwen(K=256), "mosaic")]:
        assert jaxgdn.Dispatcher().explain("prefill", *long_prompt(model)).backend == expected
    backend, reason = jaxgdn.Dispatcher().explain("prefill", *long_prompt(qwen(K=80)))
    assert backend == "xla" and "K = 80" in reason


@needs_mosaic
def test_the_choice_follows_the_devices_own_sizes(on_gpu):
    prompt, model = long_prompt(qwen(H=4, HV=8)), Model(K=256, V=256)
    step = *model.tokens(1), cache_for(model, 1, 16), ints(0)
    for sizes, split, replay in [((132, 227 * 1024), True, "mosaic"), ((78, 99 * 1024), False, "")]:
        on_gpu((9, 0), *sizes)
        assert (jaxgdn.Dispatcher().explain("prefill", *prompt).backend == "mosaic-split") == split
        choice = jaxgdn.Dispatcher().explain("replay_decode", *step)
        assert choice.backend == replay or (not replay and "shared memory" in choice.reason)


@needs_mosaic
@pytest.mark.parametrize(
    ("capability", "decode", "lacks"),
    [
        ((8, 0), "mosaic-portable", "wgmma and TMA and dependent launch and clusters"),
        ((8, 9), "mosaic-portable", "wgmma and TMA and dependent launch and clusters"),
        ((10, 0), "mosaic", "wgmma"),
        ((12, 0), "mosaic", "wgmma"),
    ],
)
def test_auto_on_other_gpus(on_gpu, capability, decode, lacks):
    on_gpu(capability)
    explain = jaxgdn.Dispatcher().explain
    assert explain("decode").backend == explain("commit").backend == decode
    for method in ("replay_decode", "fused_decode", "flush", "verify", "prefill"):
        assert explain(method) == (
            "mosaic-portable",
            f"the mosaic kernel needs {lacks}, which a GPU lacks",
        )


@needs_mosaic
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (qwen(H=16, HV=32), {}),
        (qwen(H=30, HV=30, K=96, V=192), {"beta_scale": 2.0}),
        (qwen(H=32, HV=32, kda=True), {}),
        (qwen(H=64, HV=64, kda=True), {"lower_bound": -5.0}),
    ],
    ids=["qwen", "olmo", "kimi", "glm"],
)
def test_the_smallest_gpu_serves_every_family(on_gpu, model, options):
    on_gpu((8, 9), 58, 99 * 1024)
    explain, rows = jaxgdn.Dispatcher().explain, (cache_for(model, 1, 16), ints(0))
    choices = (
        explain("prefill", *long_prompt(model), **options),
        explain("replay_decode", *model.tokens(1), *rows, **options),
        explain("verify", *model.tokens(8), *rows, offsets(8), max_draft=8, **options),
    )
    assert {choice.backend for choice in choices} == {"mosaic-portable"}


@needs_mosaic
def test_what_outgrows_a_small_gpu_takes_the_next_backend(on_gpu):
    on_gpu((8, 9), 58, 99 * 1024)
    model, explain = qwen(K=256, V=256), jaxgdn.Dispatcher().explain
    backend, reason = explain("replay_decode", *model.tokens(1), cache_for(model, 1, 16), ints(0))
    assert backend == ("xla" if TRITON.software_obstacle() else "triton")
    assert "do not fit in shared memory" in reason
    assert explain("prefill", *long_prompt(model)).backend == "mosaic-portable"
    on_gpu((8, 9), 58, 48 * 1024)
    backend, reason = explain("prefill", *long_prompt(model))
    assert backend == "xla" and "does not fit in shared memory" in reason


@needs_mosaic
@pytest.mark.parametrize(("kib", "expected"), [(163, "xla"), (164, "mosaic-portable")])
def test_a_ring_kernel_cannot_have_all_the_shared_memory(kib, expected, on_gpu):
    on_gpu((8, 0), 108, kib * 1024)
    model = qwen(K=96, V=256, kda=True)
    call = *model.tokens(4), cache_for(model, 1, 32), ints(0), offsets(4)
    assert jaxgdn.Dispatcher().explain("verify", *call, max_draft=4).backend == expected


@needs_mosaic
@pytest.mark.parametrize(("capability", "count"), [((8, 6), 1), ((9, 0), 0)])
def test_a_gpu_that_was_only_compiled_for_warns_once(on_gpu, recwarn, capability, count):
    on_gpu(capability, 7)
    warn_once.cache_clear()
    for batch in (1, 2):
        jax.eval_shape(jaxgdn.decode, *Model().tokens(batch), Model().pool(2), ints(*range(batch)))
    assert sum("Run `jaxgdn check`" in str(w.message) for w in recwarn) == count


def test_a_hopper_can_stand_in_for_a_lesser_gpu(monkeypatch):
    hopper = Device("an H100", (9, 0), 114)
    monkeypatch.setenv("JAXGDN_EMULATE", "sm_120")
    assert emulated(hopper) == Device("an H100 as sm_120", (12, 0), 114, 99 * 1024)
    with pytest.raises(ValueError, match="JAXGDN_EMULATE is 'sm_120' on an A100"):
        emulated(AMPERE)
    monkeypatch.setenv("JAXGDN_EMULATE", "a100")
    with pytest.raises(ValueError, match=r"must be one of \['sm_80'"):
        emulated(hopper)


def test_falling_back_on_a_gpu_warns_once(on_gpu, recwarn):
    on_gpu((7, 5))
    model = Model(K=3, V=5)
    for batch in (1, 2):
        jaxgdn.decode(*model.tokens(batch), model.pool(2), ints(*range(batch)))
    [warning] = [w for w in recwarn if w.category is jaxgdn.FallbackWarning]
    assert "from Ampere on" in str(warning.message)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (
            {"prefill": "mosaic-split", "deterministic": True},
            "not supported with deterministic inference.*prefill='mosaic'",
        ),
        ({"decode": "cuda"}, "Unsupported `backend` 'cuda' for decode"),
        ({"verify": "triton"}, "Unsupported `backend` 'triton' for verify"),
    ],
)
def test_it_validates_when_constructed(options, phrase):
    with pytest.raises(ValueError, match=phrase):
        jaxgdn.Dispatcher(**options)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Stands in for Triton's packages with modules of the given source, or None for absent."""
    find_spec = importlib.util.find_spec

    def install(**sources):
        for name, source in sources.items():
            monkeypatch.setitem(sys.modules, name, None)  # The real one is put back afterwards.
            del sys.modules[name]
            (tmp_path / f"{name}.py").write_text(source or "")
        absent = [name for name, source in sources.items() if source is None]
        monkeypatch.setattr(
            "importlib.util.find_spec", lambda x: None if x in absent else find_spec(x)
        )
        monkeypatch.syspath_prepend(tmp_path)
        packages.import_failure.cache_clear()

    yield install
    packages.import_failure.cache_clear()


@pytest.fixture
def no_mosaic(monkeypatch):
    monkeypatch.setattr("jaxgdn._core.backends.version_obstacle", lambda: "JAX is too old")


def jax_triton(*version):
    return f"__version_info__, __version__ = {version}, '{'.'.join(map(str, version))}'"


def test_a_jax_triton_that_fails_to_import_is_an_obstacle(on_gpu, install):
    on_gpu((9, 0))
    install(triton="", jax_triton="from triton import TMA_TF32")
    model = Model(K=80, V=192)
    tokens, truth = model.tokens(1), Oracle(pool := model.pool(2))
    with pytest.warns(jaxgdn.FallbackWarning, match="TMA_TF32.*Triton 3.7 or newer"):
        out, _ = jaxgdn.decode(*tokens, pool, ints(1))
    assert_close(out, truth.decode(tokens, ints(1)))
    with pytest.raises(ValueError, match="jax_triton, which fails to import"):
        jaxgdn.Dispatcher(decode="triton")


@pytest.mark.parametrize(
    ("jax_version", "version", "backend_name"),
    [
        ((0, 11, 2), (0, 4, 1), "triton"),
        ((0, 12, 1), (0, 4, 1), "xla"),
        ((0, 12, 1), (0, 5), "triton"),
    ],
)
@pytest.mark.usefixtures("no_mosaic")
def test_jax_triton_must_match_jax(jax_version, version, backend_name, install, monkeypatch):
    install(triton="", jax_triton=jax_triton(*version))
    monkeypatch.setattr(jax, "__version_info__", jax_version)
    choice = DECODE.choose("auto", AMPERE, False)
    assert choice.backend == backend_name
    assert ("does not work with JAX" in choice.reason) == (backend_name == "xla")


@pytest.mark.parametrize("source", [None, "raise ImportError"])
def test_torch_callers_need_no_jax_triton(source, install, no_mosaic):
    install(triton="", jax_triton=source)
    assert DECODE.choose("auto", AMPERE, False).backend == "xla"
    for name in ("auto", "triton"):
        assert DECODE.choose(name, AMPERE, False, from_torch=True).backend == "triton"


def test_naming_triton_says_what_is_missing(on_gpu, install, monkeypatch):
    on_gpu(None)
    install(triton="", jax_triton=jax_triton(1, 0))
    with pytest.raises(ValueError, match="need an NVIDIA GPU"):
        jaxgdn.Dispatcher(decode="triton")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ValueError, match="`triton` extra"):
        jaxgdn.Dispatcher(decode="triton")


@backends("xla", "mosaic", "triton", gpu_only=["triton"])
@pytest.mark.parametrize("method", ["decode", "replay_decode", "verify", "prefill"])
def test_a_sequence_has_the_same_bits_in_any_batch(method, backend):
    other = "auto" if backend == "triton" else backend
    dispatcher = jaxgdn.Dispatcher(backend, other, other, deterministic=True)
    model = qwen(H=8, HV=16) if backend != "xla" else Model(K=32, V=16)
    length = {"verify": 3, "prefill": 150}.get(method, 1)
    start, rounds = cache_for(model, 256, 4), [model.tokens(length) for _ in range(5)]

    def serve(batch):
        """Slot 0's outputs and final state, as the middle row of a batch."""
        row, cache, outputs = batch // 2, start, []
        slots = np.roll(np.arange(batch, dtype=np.int32), row)
        lengths = model.rng.integers(1, length + 1, batch)
        lengths[row] = length
        cu = offsets(*lengths)
        state = cache if method in ("replay_decode", "verify") else cache.pool
        for own in rounds:
            tokens = model.tokens(cu[-1])
            for x, mine in zip(tokens[:3], own, strict=False):
                x[cu[row] : cu[row + 1]] = mine
            options = {"verify": {"cu_seqlens": cu, "max_draft": 3}, "prefill": {"cu_seqlens": cu}}
            out, state = getattr(dispatcher, method)(
                *tokens, state, slots, **options.get(method, {})
            )
            if method == "verify":
                state = dispatcher.commit(state, slots, lengths.clip(max=2))
            outputs.append(out[cu[row] : cu[row + 1]])
        pool = dispatcher.flush(state, slots).pool if hasattr(state, "pool") else state
        return outputs, pool[0]

    alone = serve(1)
    for batch in (1, 7, 40 if method == "prefill" else 256):
        assert_same_bits(serve(batch), alone)
