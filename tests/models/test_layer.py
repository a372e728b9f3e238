import dataclasses
import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits, backends, compiled_backends, ints, offsets

import jaxgdn
from jaxgdn._cli.reference import run_sequence
from jaxgdn._ops.layer.api import FUSED
from pallas_kernels.spec import Device

HIDDEN = 24


def small_layer(size=8, dtype=jnp.float32, **options):
    sizes = {"num_key_heads": 1, "num_value_heads": 2, "key_size": size, "value_size": size}
    return jaxgdn.Layer.random(jax.random.key(0), HIDDEN, dtype=dtype, **sizes, **options)


@compiled_backends
def test_a_sequence_served_in_pieces_is_the_whole_sequence(backend):
    layer = small_layer() if backend == "xla" else small_layer(128, jnp.bfloat16)
    layer = dataclasses.replace(layer, beta_scale=2)
    use = {"dispatcher": jaxgdn.Dispatcher(backend, backend, backend)}
    x, noise = np.random.default_rng(0).standard_normal((2, 75, HIDDEN), np.float32)
    state = layer.init_state(3, ring_length=4, max_draft=3)
    _, state = layer.decode(noise[:1], state, ints(1), **use)  # The slot is reused.

    prompt, state = layer.prefill(x[:70], state, ints(1), offsets(70), ints(1), **use)
    step, state = layer.decode(x[70:71], state, ints(1), **use)
    tree, parents = np.stack([x[71], noise[0], x[72]]), np.array([[-1, 0, 0]], np.int32)
    drafts, state = layer.verify(tree, state, ints(1), offsets(3), parents=parents, **use)
    state = layer.commit(state, ints(1), ints(0, 2)[None], **use)
    state = state.copy_slots(ints(1), ints(2)).reset(ints(1))
    rest, state = layer.prefill(x[73:], state, ints(2), offsets(2), **use)
    again, _ = layer.decode(x[:1], state, ints(1), **use)

    want, got = run_sequence([layer], x), jnp.concatenate([prompt, step, drafts[::2], rest, again])
    assert_close(got, np.concatenate([want, want[:1]]), 1e-4 if backend == "xla" else 2e-2)


@backends("xla", "mosaic", "mosaic-split")
@pytest.mark.parametrize("ring_length", [None, 4])
def test_a_sequence_resumed_from_a_save_is_the_whole_sequence(backend, ring_length):
    layer = small_layer() if backend == "xla" else small_layer(128, jnp.bfloat16)
    use = {"dispatcher": jaxgdn.Dispatcher(backend.removesuffix("-split"), backend)}
    x = np.random.default_rng(0).standard_normal((151, HIDDEN), np.float32)
    cuts = ints(0, 1, 2, 63, 64, 65, 100, 150)
    rows, state = np.arange(len(cuts)), layer.init_state(2 * len(cuts), ring_length=ring_length)
    saved = len(cuts) + rows
    _, state = layer.decode(x[rows], state, saved, **use)  # The save slots are reused.

    prompts = np.tile(x[:150], (len(cuts), 1)), state, rows, offsets(*[150] * len(cuts))
    _, state = layer.prefill(*prompts, save_at=cuts, save_slots=saved, **use)
    rest = np.concatenate([np.arange(cut, 150) for cut in cuts])
    out, state = layer.prefill(x[rest], state, saved, offsets(*(150 - cuts)), **use)
    step, _ = layer.decode(x[[150] * len(cuts)], state, saved, **use)

    want, tolerance = run_sequence([layer], x), 1e-4 if backend == "xla" else 2e-2
    assert_close(out, want[rest], tolerance)
    assert_close(step, want[[150] * len(cuts)], tolerance)


@compiled_backends
@pytest.mark.parametrize("ring_length", [None, 4])
def test_a_mixed_step_is_a_decode_and_a_prefill(backend, ring_length):
    layer = small_layer() if backend == "xla" else small_layer(128, jnp.bfloat16)
    use = {"dispatcher": jaxgdn.Dispatcher(backend, backend)}
    x = np.random.default_rng(0).standard_normal((12, HIDDEN), np.float32)
    want, tolerance = run_sequence([layer], x), 1e-4 if backend == "xla" else 2e-2
    step, state = (
        jax.jit(functools.partial(layer.step, **use)),
        layer.init_state(4, ring_length=ring_length),
    )

    def run(state, tokens, decode_slots, slots, cu_seqlens, save_slots=(-1, -1)):
        """A token of -1 is in no row."""
        saves = {"save_at": ints(2, 2), "save_slots": ints(*save_slots)}
        rows = ints(*decode_slots), ints(*slots), ints(*cu_seqlens)
        out, state = step(x[tokens], state, *rows, **saves)
        unused = np.array(tokens) < 0
        assert_close(out[~unused], want[tokens][~unused], tolerance)
        assert not out[unused].any()
        return state

    state = run(state, [-1, -1, 0, 1, 2, 0, -1], [-1, -1], [0, 1], [2, 5, 6], [3, -1])
    state = run(state, [3, -1, -1, 1, 2, 3, 0], [0, -1], [1, 2], [3, 6, 7])
    state = run(state, [4, 2, 4, 5, 6, 1, 2], [1, 3], [0, 2], [2, 5, 7])
    run(state, [7, 3, -1, -1, -1, -1, -1], [0, 2], [-1, -1], [2, 2, 2])


@backends("triton")
@pytest.mark.parametrize(
    ("family", "ring_length", "named", "deterministic"),
    [
        ("qwen3_5", None, "triton", False),
        ("glm5_next", 2, "auto", False),
        ("qwen3_5", 2, "triton", True),
    ],
)
@pytest.mark.filterwarnings("error::jaxgdn.FallbackWarning")
def test_decode_reaches_triton(backend, family, ring_length, named, deterministic, monkeypatch):
    """Heads of 8 are too small for Mosaic, so "auto" comes to Triton on Hopper too."""
    jax_triton, calls = importlib.import_module("jax_triton"), []
    launch = jax_triton.triton_call
    monkeypatch.setattr(
        jax_triton, "triton_call", lambda *x, **y: calls.append(y) or launch(*x, **y)
    )
    layer = small_layer(family=family)
    dispatcher = jaxgdn.Dispatcher(named, deterministic=deterministic)
    decode = jax.jit(functools.partial(layer.decode, dispatcher=dispatcher))
    x = np.random.default_rng(0).standard_normal((4, HIDDEN), np.float32)
    want, state = run_sequence([layer], x), layer.init_state(2, ring_length=ring_length)
    for t in range(len(x)):
        out, state = decode(x[[0, t]], state, ints(-1, 1))
        assert_close(out, [0 * want[t], want[t]], 1e-4)
    assert len(calls) == 1 and not state.conv[0].any()


def test_torch_callers_have_no_fused_triton_step():
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match="no conv or norm"):
        FUSED.choose("triton", Device("A100", (8, 0)), False, from_torch=True)


def test_either_part_of_a_step_may_be_empty():
    layer, none = small_layer(), np.zeros(0, np.int32)
    x = np.random.default_rng(0).standard_normal((4, HIDDEN), np.float32)
    prompt, state = layer.step(x[:3], layer.init_state(1), none, ints(0), ints(0, 3))
    last, _ = layer.step(x[3:], state, ints(0), none, ints(1))
    assert_close(jnp.concatenate([prompt, last]), run_sequence([layer], x), 1e-4)
    with pytest.raises(ValueError, match="`decode_slots` has 2 rows"):
        layer.step(x[3:], state, ints(0, -1), none, ints(1))


@pytest.mark.parametrize("as_given", [list, jnp.array], ids=["host", "device"])
def test_a_steps_offsets_may_count_from_the_end_of_the_decode_rows(as_given):
    layer, x = small_layer(), np.random.default_rng(0).standard_normal((6, HIDDEN), np.float32)
    want = [run_sequence([layer], own) for own in (x[:1], x[1:])]
    for cu in ([0, 5, 5], [0, 5, 0], [1, 6, 6]):
        out, _ = layer.step(x, layer.init_state(2), [0], [1, -1], as_given(cu))
        assert_close(out, np.concatenate(want), 1e-4)
    with pytest.raises(ValueError, match="`decode_slots` holds 1 in row 0, which a prompt uses"):
        layer.step(x, layer.init_state(2), [1], [1], as_given([0, 5]))


def test_a_negative_eps_is_refused():
    with pytest.raises(ValueError, match="`eps` must not be negative"):
        dataclasses.replace(small_layer(), eps=-1)


def test_refs_change_only_if_the_whole_call_is_valid():
    layer, x = small_layer(), np.ones((3, HIDDEN), np.float32)
    refs = jax.tree.map(jax.new_ref, layer.init_state(2, ring_length=2, max_draft=2))
    wrong = dataclasses.replace(layer, dt_bias=jnp.zeros(5))
    for call in (wrong.prefill, wrong.verify):
        with pytest.raises(ValueError, match="`dt_bias`"):
            call(x, refs, ints(0), offsets(2))
    with pytest.raises(TypeError, match="slots`"):
        layer.step(x, refs, np.ones(1, np.float32), ints(0), ints(1, 3))
    assert not any(ref[...].any() for ref in jax.tree.leaves(refs))
    _, same = layer.prefill(x, refs, ints(0), offsets(3))
    assert same.conv is refs.conv and refs.conv[0].any() and refs.recurrent.pool[0].any()


def test_errors():
    layer = small_layer()
    with pytest.raises(ValueError, match="`x` must have shape"):
        layer.decode(np.zeros((1, 5), np.float32), layer.init_state(1), ints(0))
    with pytest.raises(ValueError, match="no room for drafts"):
        layer.commit(layer.init_state(1), ints(0), ints(0))
    with pytest.raises(ValueError, match="`ring_length`"):
        layer.init_state(1, max_draft=2)
    with pytest.raises(ValueError, match="`family` is 'mamba', an unknown family"):
        small_layer(family="mamba")
    for option in ({"activation": "gelu"}, {"lower_bound": 5}):
        with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
            dataclasses.replace(layer, **option)


HEADS = {"num_key_heads": 1, "num_value_heads": 2, "key_size": 4, "value_size": 4}
SIZED = [
    (
        lambda **sizes: jaxgdn.Layer.random(jax.random.key(0), **sizes),
        HEADS | {"hidden_size": 4, "conv_width": 4},
    ),
    (
        lambda **sizes: small_layer().init_state(**sizes),
        {"num_slots": 1, "ring_length": 2, "max_draft": 2},
    ),
    (jaxgdn.sharding.channel_order, HEADS | {"shards": 1}),
]


@pytest.mark.parametrize(("function", "sizes"), SIZED, ids=["random", "init_state", "order"])
@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError)])
def test_a_bad_size_is_named(function, sizes, size, error):
    for name in sizes:
        with pytest.raises(error, match=f"`{name}` must be"):
            function(**sizes | {name: size})


def test_the_parameters_are_a_pytree():
    layer = small_layer()
    halved = jax.jit(lambda layer: dataclasses.replace(layer, out_proj=layer.out_proj / 2))(layer)
    x, state = np.ones((1, HIDDEN), np.float32), layer.init_state(1)
    assert_same_bits(2 * halved.decode(x, state, ints(0))[0], layer.decode(x, state, ints(0))[0])
