import jax
import numpy as np
import pytest
from helpers import Model, assert_same_bits, backends, cache_for, ints, needs_mosaic, offsets, qwen

import jaxgdn
from jaxgdn._core.backends import TRITON
from pallas_kernels.spec import Device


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
    backend, reason = jaxgdn.Dispatcher().explain("prefill", *long_prompt(qwen(kda=True)))
    assert backend == "xla" and "KDA" in reason


@needs_mosaic
def test_the_choice_follows_the_devices_own_sizes(on_gpu):
    prompt, model = long_prompt(qwen(H=4, HV=12)), Model(K=256, V=256)
    step = *model.tokens(1), cache_for(model, 1, 16), ints(0)
    for sizes, split, replay in [((132, 227 * 1024), True, "mosaic"), ((78, 99 * 1024), False, "")]:
        on_gpu((9, 0), *sizes)
        assert (jaxgdn.Dispatcher().explain("prefill", *prompt).backend == "mosaic-split") == split
        choice = jaxgdn.Dispatcher().explain("replay_decode", *step)
        assert choice.backend == replay or (not replay and "shared memory" in choice.reason)


def test_auto_on_other_gpus(on_gpu):
    on_gpu((8, 9))
    dispatcher = jaxgdn.Dispatcher()
    portable = "xla" if TRITON.software_obstacle() else "triton"
    assert [dispatcher.explain(m).backend for m in ("decode", "replay_decode", "verify")] == [
        portable,
        portable,
        "xla",
    ]
    assert "Hopper" in dispatcher.explain("verify").reason


def test_falling_back_on_a_gpu_warns_once(on_gpu, recwarn):
    on_gpu((7, 5))
    model = Model(K=3, V=5)
    for batch in (1, 2):
        jaxgdn.decode(*model.tokens(batch), model.pool(2), ints(*range(batch)))
    [warning] = [w for w in recwarn if w.category is jaxgdn.FallbackWarning]
    assert "Hopper" in str(warning.message)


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


def test_naming_triton_says_what_is_missing(on_gpu, monkeypatch):
    on_gpu(None)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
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
                state = dispatcher.commit(state, slots, 0 * slots + 2)
            outputs.append(out[cu[row] : cu[row + 1]])
        pool = dispatcher.flush(state, slots).pool if hasattr(state, "pool") else state
        return outputs, pool[0]

    alone = serve(1)
    for batch in (1, 7, 40 if method == "prefill" else 256):
        assert_same_bits(serve(batch), alone)
