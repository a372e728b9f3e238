"""A jitted program that is given its state by donation never copies a buffer of that state.

Every case takes a whole `LayerState` and returns it, as a server's step does, so a copy of a
buffer that the operation only reads shows too. The states are abstract, and nothing is run.
"""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import pytest
from helpers import ints, lower_for_cuda, memory_of, needs_mosaic, offsets

import jaxgdn

H, HV, K, V, HIDDEN, RING, MAX_DRAFT = 1, 2, 128, 128, 32, 8, 4
C = 2 * H * K + HV * V
#: No other axis has this size, so a type that opens with it is that of a buffer of the state.
NUM_SLOTS = 401
ROWS, TOKENS = 2, 7

POOL = {"pool"}
RECORDS = {"deltas", "keys", "log_decays", "cursors"}
CACHE = POOL | RECORDS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """What a step is given besides the state."""

    layer: jaxgdn.Layer
    x: jax.Array
    qkv: jax.Array
    z: jax.Array
    a: jax.Array
    b: jax.Array
    slots: jax.Array
    others: jax.Array
    cu_seqlens: jax.Array
    counts: jax.Array
    parents: jax.Array
    paths: jax.Array

    def tokens(self, count=TOKENS):
        return self.qkv[:count], self.a[:count], self.b[:count], *self.gates

    @property
    def gates(self):
        return self.layer.A_log, self.layer.dt_bias


@dataclasses.dataclass(frozen=True)
class Case:
    #: From a state, a `Call` and a backend to the output and the new state.
    step: Callable
    #: The buffers that its Mosaic kernels have to write. Empty if it has no kernel.
    writes: set[str]
    ring: bool


CASES = {}


def case(writes, *, ring=True, suffix="", **options):
    def register(step):
        CASES[step.__name__ + suffix] = Case(functools.partial(step, **options), writes, ring)
        return step

    return register


def on_pool_and_cache(writes=frozenset(), *, to_cache=CACHE):
    def register(step):
        case(POOL | writes, ring=False, suffix="-pool")(step)
        return case(to_cache | writes, suffix="-cache")(step)

    return register


def on_chains_and_trees(writes):
    def register(step):
        case(writes, suffix="-chain", tree=False)(step)
        return case(writes, suffix="-tree", tree=True)(step)

    return register


def with_recurrent(state, out, recurrent):
    return out, dataclasses.replace(state, recurrent=recurrent)


def dispatcher(backend):
    return jaxgdn.Dispatcher(backend, backend, backend)


@case(POOL, ring=False)
def decode(s, c, backend):
    return with_recurrent(s, *jaxgdn.decode(*c.tokens(ROWS), s.recurrent, c.slots, backend=backend))


@case(CACHE)
def replay_decode(s, c, backend):
    args = *c.tokens(ROWS), s.recurrent, c.slots
    return with_recurrent(s, *jaxgdn.replay_decode(*args, backend=backend))


@on_pool_and_cache({"conv"})
def fused_decode(s, c, backend):
    tokens = (x[:ROWS] for x in (c.qkv, c.z, c.a, c.b))
    weights = c.layer.conv_weight, *c.gates, c.layer.norm_weight
    out, conv, recurrent = jaxgdn.fused_decode(
        *tokens, *weights, s.conv, s.recurrent, c.slots, backend=backend
    )
    return out, dataclasses.replace(s, conv=conv, recurrent=recurrent)


@on_chains_and_trees(CACHE)
def verify(s, c, backend, tree):
    args = *c.tokens(), s.recurrent, c.slots, c.cu_seqlens
    options = {"max_draft": MAX_DRAFT, "parents": c.parents if tree else None}
    return with_recurrent(s, *jaxgdn.verify(*args, **options, backend=backend))


@on_chains_and_trees(RECORDS)
def commit(s, c, backend, tree):
    accepted = c.paths if tree else c.counts
    return with_recurrent(s, None, jaxgdn.commit(s.recurrent, c.slots, accepted, backend=backend))


@case({"pool", "cursors"})
def flush(s, c, backend):
    return with_recurrent(s, None, jaxgdn.flush(s.recurrent, c.slots, backend=backend))


@case(set())
def reset(s, c, backend):
    return with_recurrent(s, None, jaxgdn.reset(s.recurrent, c.slots, backend=backend))


@case(set())
def copy_slots(s, c, backend):
    cache = jaxgdn.copy_slots(s.recurrent, c.slots, c.others, backend=backend)
    return with_recurrent(s, None, cache)


@on_pool_and_cache(to_cache={"pool", "cursors"})
def prefill(s, c, backend):
    args = *c.tokens(), s.recurrent, c.slots, c.cu_seqlens
    return with_recurrent(s, *jaxgdn.prefill(*args, backend=backend))


@case({"conv"})
def conv_decode(s, c, backend):
    args = c.qkv[:ROWS], c.layer.conv_weight, s.conv, c.slots
    out, conv = jaxgdn.conv_decode(*args, backend=backend)
    return out, dataclasses.replace(s, conv=conv)


@case({"conv"})
def conv_prefill(s, c, backend):
    args = c.qkv, c.layer.conv_weight, s.conv, c.slots, c.cu_seqlens
    out, conv = jaxgdn.conv_prefill(*args, backend=backend)
    return out, dataclasses.replace(s, conv=conv)


@on_chains_and_trees({"conv_drafts"})
def conv_verify(s, c, backend, tree):
    args = c.qkv, c.layer.conv_weight, s.conv, s.conv_drafts, c.slots, c.cu_seqlens
    out, drafts = jaxgdn.conv_verify(*args, parents=c.parents if tree else None, backend=backend)
    return out, dataclasses.replace(s, conv_drafts=drafts)


@on_chains_and_trees({"conv"})
def conv_commit(s, c, backend, tree):
    args = s.conv, s.conv_drafts, s.recurrent, c.slots, c.paths if tree else c.counts
    return None, dataclasses.replace(s, conv=jaxgdn.conv_commit(*args, backend=backend))


@on_pool_and_cache({"conv"}, to_cache={"pool", "cursors"})
def layer_prefill(s, c, backend):
    return c.layer.prefill(c.x, s, c.slots, c.cu_seqlens, dispatcher=dispatcher(backend))


@on_pool_and_cache({"conv"})
def layer_decode(s, c, backend):
    return c.layer.decode(c.x[:ROWS], s, c.slots, dispatcher=dispatcher(backend))


@on_chains_and_trees(CACHE | {"conv", "conv_drafts"})
def layer_verify_and_commit(s, c, backend, tree):
    run = dispatcher(backend)
    parents, accepted = (c.parents, c.paths) if tree else (None, c.counts)
    out, s = c.layer.verify(c.x, s, c.slots, c.cu_seqlens, parents=parents, dispatcher=run)
    return out, c.layer.commit(s, c.slots, accepted, dispatcher=run)


@case(set())
def layer_state_reset(s, c, backend):
    return None, s.reset(c.slots)


@case(set())
def layer_state_copy_slots(s, c, backend):
    return None, s.copy_slots(c.slots, c.others)


@functools.cache
def arguments(num_slots, ring, dtype):
    """The types of a state with float32 recurrent states, and of a `Call`."""

    def build():
        heads = {"num_key_heads": H, "num_value_heads": HV, "key_size": K, "value_size": V}
        layer = jaxgdn.Layer.random(jax.random.key(0), HIDDEN, **heads, dtype=dtype)
        room = {"ring_length": RING, "max_draft": MAX_DRAFT} if ring else {}
        shapes = (HIDDEN,), (C,), (HV, V), (HV,), (HV,)
        floats = (jnp.zeros((TOKENS, *shape), dtype) for shape in shapes)
        tree = jnp.zeros((ROWS, MAX_DRAFT), jnp.int32)
        indices = ints(5, 9), ints(1, 2), offsets(4, 3), ints(2, 1), tree, tree
        return layer.init_state(num_slots, **room), Call(layer, *floats, *indices)

    return jax.eval_shape(build)


def buffers(state):
    """The arrays of a `LayerState`, by the last part of their names."""
    named = {path[-1].name: leaf for path, leaf in jax.tree.leaves_with_path(state)}
    return {"pool" if name == "recurrent" else name: leaf for name, leaf in named.items()}


def size_of(array):
    return array.size * array.dtype.itemsize


def assert_compiles_without_copies(step, ring, dtype):
    """The whole state is aliased, and ten times the slots need no more temporary memory."""
    temporary = []
    for num_slots in (NUM_SLOTS, 10 * NUM_SLOTS):
        state, call = arguments(num_slots, ring, dtype)
        memory = memory_of(jax.jit(step, donate_argnums=0).lower(state, call))
        assert memory.alias_size_in_bytes >= sum(map(size_of, jax.tree.leaves(state)))
        temporary.append(memory.temp_size_in_bytes)
    growth = (temporary[1] - temporary[0]) / (9 * NUM_SLOTS)
    per_slot = {name: size_of(x) // len(x) for name, x in buffers(state).items()}
    assert growth < min(per_slot.values()) / 2, (
        f"temporary memory grows by {growth:.0f} bytes a slot, and a slot holds {per_slot}"
    )


@pytest.mark.parametrize("name", CASES)
def test_xla_copies_no_state_on_a_cpu(name):
    step = functools.partial(CASES[name].step, backend="xla")
    with jax.default_device(jax.devices("cpu")[0]):
        assert_compiles_without_copies(step, CASES[name].ring, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_mosaic_copies_no_state_on_a_gpu(name):
    step = functools.partial(CASES[name].step, backend="mosaic")
    assert_compiles_without_copies(step, CASES[name].ring, "bfloat16")


def test_a_copy_is_noticed():
    def reverse_the_slots(state, call):
        return dataclasses.replace(state, conv=state.conv[::-1])

    with pytest.raises(AssertionError, match="temporary memory grows"):
        assert_compiles_without_copies(reverse_the_slots, False, "float32")


def mlir_type(array):
    dtype = {"float32": "f32", "bfloat16": "bf16", "int32": "i32"}[array.dtype.name]
    return "x".join([*map(str, array.shape), dtype])


def aliased_buffers(text, state):
    """Yields each buffer of `state` that a kernel aliases, and whether that result is used."""
    names = {mlir_type(array): name for name, array in buffers(state).items()}
    for function in re.split(r"^ *func\.func", text, flags=re.M)[1:]:
        for kernel in re.finditer(r"(%\w+)(:\d+)? = \S*custom_call @mosaic_gpu.*", function):
            line, value, several = kernel.group(0, 1, 2)
            results = re.findall(r"tensor<(\w+)>", line.rpartition(" -> ")[2])
            for index in re.findall(r"output_tuple_indices = \[(\d*)\]", line):
                result = results[int(index or 0)]
                if result.startswith(f"{NUM_SLOTS}x"):
                    use = rf"{value}#{index}\b" if several else rf"{value}\b"
                    yield names[result], bool(re.search(use, function[kernel.end() :]))


def changed_buffers(step, state, call):
    """The buffers that a step does not hand back as it got them."""
    jaxpr = jax.make_jaxpr(lambda *args: step(*args)[1])(state, call).jaxpr
    pairs = zip(buffers(state), jaxpr.invars, jaxpr.outvars, strict=False)
    return {name for name, given, returned in pairs if returned is not given}


@needs_mosaic
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].writes])
def test_mosaic_kernels_alias_exactly_what_they_change(name):
    """XLA must copy a buffer that a kernel aliases if the old value is the one that lives on."""
    step = functools.partial(CASES[name].step, backend="mosaic")
    state, call = arguments(NUM_SLOTS, CASES[name].ring, "bfloat16")
    aliased = list(aliased_buffers(lower_for_cuda(step, state, call, donate_argnums=0), state))
    discarded = [buffer for buffer, used in aliased if not used]
    assert not discarded, f"a kernel aliases {discarded}, and its result is then discarded"
    assert {buffer for buffer, _ in aliased} == changed_buffers(step, state, call)
    assert {buffer for buffer, _ in aliased} >= CASES[name].writes
