"""Operations under JAX's transforms, on refs, on explicit meshes, exported, and with any index."""

import dataclasses
import functools
import re
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    Model,
    assert_close,
    assert_same_bits,
    backends,
    cache_for,
    every_backend,
    every_decode_backend,
    ints,
    lower_for_cuda,
    memory_of,
    needs_mosaic,
    offsets,
)
from jax import P
from test_in_place import CASES, NUM_SLOTS, aliased_buffers, arguments, size_of

import jaxgdn
from jaxgdn._core import backends as core
from jaxgdn._core import from_jax
from jaxgdn.sharding import Specs
from pallas_kernels.spec import Device

MODEL = Model(H=2, HV=4)
SLOTS, CU = ints(2, 0), offsets(2, 1)


@dataclasses.dataclass(frozen=True)
class Call:
    """`function(*args, **options)`. `state` holds the places of the arguments that have slots."""

    function: object
    args: tuple
    state: tuple[int, ...] = ()
    options: dict = dataclasses.field(default_factory=dict)

    def on(self, backend):
        return functools.partial(self.function, **self.options, backend=backend)

    def with_state(self, change):
        return [change(x) if i in self.state else x for i, x in enumerate(self.args)]


@functools.cache
def calls():
    m = MODEL.fresh()
    wide = Model(H=2, HV=4, K=128, V=128, dtype="bfloat16")
    step, drafts, pool = m.tokens(2), m.tokens(3), m.pool(3)
    cache = jax.tree.map(np.array, cache_for(m, 3, 4, fill=-0.1))
    cache.cursors[:] = 1, 2, 1
    x, z, weight = drafts[0], m.normal(2, m.HV, m.V), m.normal(m.width, 4)
    conv, kept, gain = m.normal(3, m.width, 3), m.normal(3, 2, m.width), m.normal(m.V)
    fused = step[0], z, *step[1:3], weight, *step[3:], gain, conv, cache, SLOTS
    logits, ids, chain = m.normal(3, 8), ints([0, 2], [1, 2], [3, 0]), ints([-1, 0], [-1, 0])
    listed = [
        Call(jaxgdn.decode, (*step, pool, SLOTS), (5,)),
        Call(jaxgdn.replay_decode, (*step, cache, SLOTS, ints(1, 0)), (5,)),
        Call(jaxgdn.fused_decode, fused, (8, 9)),
        Call(jaxgdn.flush, (cache, SLOTS), (0,)),
        Call(jaxgdn.verify, (*drafts, cache, SLOTS, CU), (5,), {"max_draft": 2}),
        Call(jaxgdn.commit, (cache, SLOTS, ints(2, 1)), (0,)),
        Call(jaxgdn.prefill, (*wide.tokens(3), wide.pool(3), SLOTS, CU, ints(0, 1)), (5,)),
        Call(jaxgdn.reset, (cache, SLOTS), (0,)),
        Call(jaxgdn.copy_slots, (cache, SLOTS, ints(1, 2)), (0,)),
        Call(jaxgdn.conv_decode, (step[0], weight, conv, SLOTS), (2,)),
        Call(jaxgdn.conv_prefill, (x, weight, conv, SLOTS, CU), (2,)),
        Call(jaxgdn.conv_verify, (x, weight, conv, kept, SLOTS, CU), (2, 3), {"parents": chain}),
        Call(jaxgdn.conv_commit, (conv, kept, cache, SLOTS, ints(2, 1)), (0, 1, 2)),
        Call(jaxgdn.gated_rms_norm, (z, -z, gain)),
        Call(jaxgdn.topk_gating, (logits,), (), {"top_k": 2}),
        Call(jaxgdn.route, (logits,), (), {"top_k": 2}),
        Call(jaxgdn.moe_permute_prepare, (ids,), (), {"num_experts": 4}),
        Call(jaxgdn.moe_permute, (x, ids), (), {"num_experts": 4}),
        Call(jaxgdn.moe_unpermute, (m.normal(6, 64), ints(*range(6)), ids, logits[:, :2])),
    ]
    return {call.function.__name__: call for call in listed}


STATEFUL = [name for name, call in calls().items() if call.state]
KERNELS = [name for name in calls() if name not in ("reset", "copy_slots")]


@functools.cache
def expected(name):
    return calls()[name].on("xla")(*calls()[name].args)


def assert_agree(got, want, name=""):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == y.dtype
        assert_close(x, y, 1e-2 if name == "prefill" else 1e-4)


def assert_decodes(got, *args):
    for x, y in zip(got, decoded(*args), strict=True):
        assert_close(x, y)


def decoded(*args):
    *tokens, pool, slots = args
    truth = oracle.Oracle(pool)
    return truth.decode(tokens, slots), truth.pool


@pytest.fixture
def unwarned():
    """Forgets the warnings given, and the traces and choices that gave them."""
    core.warn_once.cache_clear()
    from_jax._program.cache_clear()
    from_jax.stage.clear_cache()


@pytest.fixture
def hopper_host(monkeypatch):
    """A host whose default device is an H100, on which the test computes with the CPU."""
    monkeypatch.setattr(core, "device_of", lambda array=None: Device("an H100", (9, 0)))
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def cpu_host():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_for(backend):
    devices = jax.devices("gpu" if backend == "mosaic" else "cpu")[:2]
    if backend == "interpret":  # The interpreter simulates one device.
        devices = devices[:1]
    return jax.make_mesh(
        (len(devices),), ("tp",), (jax.sharding.AxisType.Explicit,), devices=devices
    )


# "auto" on a host with a GPU


@needs_mosaic
@pytest.mark.parametrize("name", KERNELS)
def test_auto_runs_on_the_cpu_of_a_gpu_host(name, hopper_host):
    call = calls()[name]
    assert_agree(jax.jit(call.on("auto"))(*call.args), expected(name), name)


@needs_mosaic
def test_auto_runs_under_shard_map_on_the_cpus_of_a_gpu_host(hopper_host):
    mesh, args = jax.sharding.Mesh(jax.devices("cpu")[:2], "dp"), calls()["decode"].args
    specs = *[P("dp")] * 3, P(), P(), P("dp"), P("dp")
    step = jax.shard_map(jaxgdn.decode, mesh=mesh, in_specs=specs, out_specs=P("dp"))
    pool = MODEL.pool(4)
    assert_decodes(jax.jit(step)(*args[:5], pool, ints(1, 0)), *args[:5], pool, ints(1, 2))


@pytest.mark.gpu
def test_auto_follows_the_arrays_to_the_cpu():
    args, cpu = calls()["decode"].args, jax.devices("cpu")[0]
    for function in (jaxgdn.decode, jax.jit(jaxgdn.decode)):
        got = function(jax.device_put(args[0], cpu), *args[1:])
        assert got[1].devices() == {cpu}
        assert_decodes(got, *args)


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("name", ["decode", "layer_decode-cache", "layer_verify_and_commit-tree"])
def test_auto_lowers_for_cuda_to_the_kernels_alone(name, hopper_host):
    state, call = arguments(NUM_SLOTS, CASES[name].ring, "bfloat16")
    auto, named = (
        lower_for_cuda(functools.partial(CASES[name].step, backend=backend), state, call)
        for backend in ("auto", "mosaic")
    )
    assert sorted(aliased_buffers(auto, state)) == sorted(aliased_buffers(named, state)) != []
    assert re.findall(r"stablehlo\.\w+", auto) == re.findall(r"stablehlo\.\w+", named)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].writes])
def test_auto_compiles_to_the_kernels_in_place(name):
    state, call = arguments(NUM_SLOTS, CASES[name].ring, "bfloat16")
    step = jax.jit(functools.partial(CASES[name].step, backend="auto"), donate_argnums=0)
    compiled = step.lower(state, call).compile()
    assert "mosaic_gpu" in compiled.as_text() and " conditional(" not in compiled.as_text()
    memory, size = compiled.memory_analysis(), sum(map(size_of, jax.tree.leaves(state)))
    assert memory.alias_size_in_bytes >= size > 8 * memory.temp_size_in_bytes


# vmap


@every_decode_backend
@pytest.mark.parametrize("pool_axis", [0, None])
def test_vmap_gives_each_element_its_own_pool(pool_axis, backend):
    model = Model()
    (qkv, *gates), pools = model.tokens(2), np.stack([model.pool(3), model.pool(3)])
    qkvs, slots = np.stack([qkv, -2 * qkv]), ints([2, 0], [-1, 2])
    step = functools.partial(jaxgdn.decode, backend=backend)
    mapped = jax.vmap(step, (0, None, None, None, None, pool_axis, 0))
    got = mapped(qkvs, *gates, pools[0] if pool_axis is None else pools, slots)
    for i in range(2):
        pool = pools[0 if pool_axis is None else i]
        assert_decodes([x[i] for x in got], qkvs[i], *gates, pool, slots[i])


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", calls())
def test_vmap_of_every_operation(name, backend):
    call = calls()[name]
    twice = jax.tree.map(lambda x: np.stack([x, x]), call.args)
    got = jax.jit(jax.vmap(call.on(backend)))(*twice)
    assert_agree(jax.tree.map(lambda x: x[1], got), expected(name), name)


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("backend_name", ["mosaic", "auto"])
@pytest.mark.parametrize("name", ["replay_decode", "route"])
def test_vmap_of_vmap_of_jit_lowers_to_one_kernel(name, backend_name, hopper_host):
    call = calls()[name]
    mapped = jax.vmap(jax.vmap(jax.jit(call.on(backend_name))))
    args = jax.tree.map(lambda x: np.broadcast_to(x, (2, 3, *x.shape)), call.args)
    assert lower_for_cuda(mapped, *args).count("@mosaic_gpu") == 1


@needs_mosaic
def test_vmap_runs_with_jit_disabled(hopper_host):
    call = calls()["gated_rms_norm"]
    with jax.disable_jit():
        got = jax.vmap(call.on("auto"))(*[x[None] for x in call.args])
    assert_close(got[0], oracle.gated_norm(*call.args))


@every_decode_backend
def test_a_scan_over_stacked_states(backend):
    model = Model()
    tokens, pools = model.tokens(2), np.stack([model.pool(3) for _ in range(3)])

    def layer(_, pool):
        return None, jaxgdn.decode(*tokens, pool, SLOTS, backend=backend)

    _, got = jax.jit(lambda pools: jax.lax.scan(layer, None, pools))(pools)
    for i, pool in enumerate(pools):
        assert_decodes([x[i] for x in got], *tokens, pool, SLOTS)


@backends("mosaic")
@pytest.mark.parametrize("lead", [4, 16, 32])
def test_operands_may_be_slices_of_one_buffer(lead, backend):
    """XLA may hand a kernel a slice where it lies, and kernels assume a 256-byte boundary."""
    args = calls()["decode"].args

    def step(*padded):
        inside = [x[lead:].reshape(y.shape) for x, y in zip(padded, args, strict=True)]
        return jaxgdn.decode(*inside, backend=backend)

    assert_decodes(jax.jit(step)(*(np.pad(x.ravel(), (lead, 0)) for x in args)), *args)


# Derivatives


def loss_of(name, backend, **options):
    """A smooth function of a call's first floats, and those floats."""
    call = calls()[name]
    (first, *rest), tree = jax.tree.flatten(call.args)

    def loss(x):
        args = tree.unflatten([x.astype(first.dtype), *rest])
        results = jax.tree.leaves(call.on(backend)(*args, **options))
        return sum(jnp.sin(y.astype(x.dtype)).sum() for y in results if y.dtype != jnp.int32)

    return loss, first.astype(np.float32)


@pytest.mark.parametrize("name", sorted(calls().keys() - {"moe_permute_prepare", "prefill"}))
def test_xla_differentiates_both_ways(name):
    loss, x = loss_of(name, "xla")
    gradient = jax.jit(jax.grad(loss))(x)
    _, slope = jax.jit(lambda x, t: jax.jvp(loss, (x,), (t,)))(x, gradient)
    assert slope > 0
    assert_close(slope, np.square(gradient).sum(), 1e-4)


def test_xla_prefill_has_the_forward_derivative_of_its_steps():
    qkv, *rest = calls()["decode"].args

    def slope(function, *more):
        step = functools.partial(function, backend="xla")
        return jax.jit(lambda x: jax.jvp(lambda x: step(x, *rest, *more)[1], (x,), (x,))[1])(qkv)

    assert_close(slope(jaxgdn.prefill, offsets(1, 1)), slope(jaxgdn.decode), 1e-4)


@backends("xla", "auto", "mosaic")
def test_prefill_says_what_has_a_gradient(backend):
    loss, x = loss_of("prefill", backend)
    quietly = warnings.catch_warnings(action="ignore", category=jaxgdn.FallbackWarning)
    with quietly, pytest.raises(ValueError, match=r"differentiate prefill.*`gated_delta_rule`"):
        jax.eval_shape(jax.grad(loss), x)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradient_is_that_of_the_float64_loop(deterministic):
    loss, x = loss_of("decode", "xla", deterministic=deterministic)
    direction = oracle.f64(MODEL.fresh().normal(*x.shape))

    def exact(step):
        results = decoded(x + step * direction, *calls()["decode"].args[1:])
        return sum(np.sin(y).sum() for y in results)

    slope = (exact(1e-6) - exact(-1e-6)) / 2e-6
    assert_close(np.vdot(jax.jit(jax.grad(loss))(x), direction), slope, 1e-4)


@pytest.mark.parametrize("name", ["decode", "replay_decode", "verify"])
def test_padding_reaches_no_gradient(name):
    model = Model(K=8, V=8)
    tokens, cache = model.tokens(2), cache_for(model, 2, 2)
    for x in tokens[:3]:
        x[1] = np.nan
    state = cache.pool.at[1].set(np.nan)
    state = state if name == "decode" else dataclasses.replace(cache, pool=state)

    def gradient(count):
        rows = {"cu_seqlens": offsets(*[1] * count), "max_draft": 1} if name == "verify" else {}
        run = functools.partial(getattr(jaxgdn, name), **rows, backend="xla")
        given = *(x[:count] for x in tokens[:3]), *tokens[3:]
        return jax.grad(lambda x: jnp.sin(run(*x, state, [0, -1][:count])[0]).sum())(given)

    for got, want in zip(gradient(2), gradient(1), strict=True):
        assert_close(got[: len(want)], want)
        assert not got[len(want) :].any()


def test_an_8_bit_cache_refuses_a_gradient():
    model = Model(HV=1)
    qkv, *rest = model.tokens(1)
    cache = jaxgdn.ReplayCache.create(model.pool(1), num_key_heads=1, checkpoint_dtype="int8")
    with pytest.raises(ValueError, match="cannot differentiate through an 8-bit cache"):
        jax.grad(lambda x: jaxgdn.replay_decode(x, *rest, cache, [0], backend="xla")[0].sum())(qkv)


def test_the_gradient_of_a_shared_input_is_summed_over_shards():
    mesh, args = jax.sharding.Mesh(jax.devices("cpu")[:2], "dp"), calls()["decode"].args
    specs, pool = (*[P("dp")] * 3, P(), P(), P("dp"), P("dp")), MODEL.pool(4)
    step = functools.partial(jaxgdn.decode, backend="xla")

    def gradient(step, slots):
        return jax.jit(jax.grad(lambda A: step(*args[:3], A, args[4], pool, slots)[0].sum()))(
            args[3]
        )

    sharded = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P("dp"))
    assert_close(gradient(sharded, ints(1, 0)), gradient(step, ints(1, 2)))


@backends("interpret", "mosaic", "triton")
def test_a_named_kernel_says_how_to_differentiate(backend):
    loss, x = loss_of("decode", backend)
    for derive in (jax.grad(loss), jax.grad(jax.jit(loss)), lambda x: jax.jvp(loss, (x,), (x,))):
        with pytest.raises(ValueError, match=r'cannot differentiate decode.*backend="xla"'):
            derive(x)


@needs_mosaic
@pytest.mark.parametrize("name", ["replay_decode", "route"])
def test_auto_differentiates_through_xla_and_warns(name, hopper_host, unwarned):
    loss, x = loss_of(name, "auto")
    with pytest.warns(jaxgdn.FallbackWarning, match="differentiated"):
        gradient = jax.jit(jax.grad(loss))(x)
    assert_close(gradient, jax.jit(jax.grad(loss_of(name, "xla")[0]))(x))


def test_auto_on_a_cpu_transforms_without_a_warning(cpu_host, unwarned):
    loss, x = loss_of("decode", "auto")
    with warnings.catch_warnings(action="error", category=jaxgdn.FallbackWarning):
        gradient = jax.vmap(jax.grad(loss))(x[None])
    assert_close(gradient[0], jax.jit(jax.grad(loss_of("decode", "xla")[0]))(x))


# Explicit meshes


def by_heads(call, mesh):
    """The arguments, with each state sharded by heads or by channels, and the rest replicated."""

    def place(x):
        spec = P(None, None, "tp") if x.shape[-1] == MODEL.width else P(None, "tp")
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    args = call.with_state(lambda state: jax.tree.map(place, state))
    everywhere = jax.NamedSharding(mesh, P())
    return [x if i in call.state else jax.device_put(x, everywhere) for i, x in enumerate(args)]


def collectives(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)", text)


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", calls())
def test_every_operation_on_an_explicit_mesh(name, backend):
    call, mesh = calls()[name], mesh_for(backend)
    args, want = by_heads(call, mesh), expected(name)
    with jax.set_mesh(mesh):
        got = jax.jit(call.on(backend))(*args)
        # These two gather the conv state and the cursors.
        if name not in ("fused_decode", "conv_commit"):
            assert not collectives(call.on(backend), *args)
    assert_agree(got, want, name)


@every_backend
@pytest.mark.parametrize("pool_spec", [P(), P(None, "tp"), P("tp"), P(None, None, "tp")], ids=str)
def test_any_explicit_sharding_is_right_and_is_kept(pool_spec, backend):
    mesh, args = mesh_for(backend), (*MODEL.tokens(2), MODEL.pool(4), SLOTS)
    specs = *Specs(heads="tp").tokens, pool_spec, P("tp")
    placed = [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)
    ]
    got = jaxgdn.decode(*placed, backend=backend)
    assert got[1].sharding.is_equivalent_to(placed[5].sharding, 4)
    assert_decodes(got, *args)


def test_the_norm_takes_inputs_that_are_sharded_by_heads():
    x, z, weight = calls()["gated_rms_norm"].args
    sharded = jax.device_put((x, z), jax.NamedSharding(mesh_for("xla"), P(None, "tp")))
    got = jaxgdn.gated_rms_norm(*sharded, weight, backend="xla")
    assert_close(got, oracle.gated_norm(x, z, weight))


def test_devices_may_outnumber_the_key_heads():
    model, mesh = Model(H=1, HV=2), mesh_for("xla")
    call = Call(jaxgdn.decode, (*model.tokens(2), model.pool(3), SLOTS), (5,))
    assert_decodes(call.on("xla")(*by_heads(call, mesh)), *call.args)


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("backend_name", ["mosaic", "auto"])
def test_on_an_explicit_mesh_a_kernel_gets_its_own_heads(backend_name, hopper_host):
    call, mesh = calls()["replay_decode"], mesh_for("xla")
    with jax.set_mesh(mesh):
        text = lower_for_cuda(call.on(backend_name), *by_heads(call, mesh))
    [kernel] = re.findall(r"@mosaic_gpu.*", text)
    assert "tensor<3x2x64x64xf32>" in kernel


# Refs


def as_refs(state):
    return jax.tree.map(lambda x: jax.new_ref(jnp.array(x)), state)


def values(tree):
    return jax.tree.map(lambda x: x[...], tree)


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", STATEFUL)
def test_every_operation_updates_refs(name, backend):
    call = calls()[name]
    args = call.with_state(as_refs)
    with jaxgdn.debug():
        got = call.on(backend)(*args)
    given = {id(x) for x in jax.tree.leaves(args) if isinstance(x, jax.Ref)}
    assert all(id(x) in given for x in jax.tree.leaves(got)[isinstance(got, tuple) :])
    assert_agree(values(got), expected(name), name)


@every_decode_backend
@pytest.mark.parametrize("jitted", [False, True])
def test_a_ref_is_updated_in_its_own_buffer(jitted, backend):
    *tokens, pool, slots = calls()["decode"].args
    ref = as_refs(pool)
    address = ref.unsafe_buffer_pointer()

    def step(ref):
        out, returned = jaxgdn.decode(*tokens, ref, slots, backend=backend)
        assert returned is ref
        return out

    out = (jax.jit(step) if jitted else step)(ref)
    assert ref.unsafe_buffer_pointer() == address
    assert_decodes((out, ref[...]), *tokens, pool, slots)


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", ["layer_decode-cache", "layer_prefill-pool"])
def test_refs_need_no_room_for_a_copy(name, backend):
    dtype = "float32" if backend == "xla" else "bfloat16"
    state, call = arguments(NUM_SLOTS, CASES[name].ring, dtype)
    refs = jax.tree.map(lambda x: jax.new_ref(jnp.zeros(x.shape, x.dtype)), state)
    step = jax.jit(lambda *args: CASES[name].step(*args, backend=backend)[0])
    memory = memory_of(step.lower(refs, call))
    size = max(map(size_of, jax.tree.leaves(state)))
    assert memory.alias_size_in_bytes >= size > 8 * memory.temp_size_in_bytes


@pytest.mark.parametrize("form", ["refs", "sharded"])
def test_debug_mode_reads_refs_and_sharded_states_under_jit(form):
    call, mesh = calls()["verify"], mesh_for("xla")
    args = call.with_state(as_refs) if form == "refs" else by_heads(call, mesh)
    with jaxgdn.debug():
        assert_close(jax.jit(lambda *x: call.on("xla")(*x)[0])(*args), expected("verify")[0])
        with pytest.raises(ValueError, match="duplicate live slot"):
            call.on("xla")(*args[:6], ints(2, 2), CU)


# Export


def export(function, args, platform):
    exported = jax.export.export(jax.jit(function), platforms=[platform])(*args)
    return exported.mlir_module()


def test_exporting_auto_for_cuda_from_a_cpu_warns(cpu_host, unwarned):
    call = calls()["decode"]
    with warnings.catch_warnings(action="error", category=jaxgdn.FallbackWarning):
        export(call.on("auto"), call.args, "cpu")
        export(call.on("xla"), call.args, "cuda")
    with pytest.warns(jaxgdn.FallbackWarning, match='lowered for CUDA: name backend="mosaic"'):
        assert "mosaic_gpu" not in export(call.on("auto"), call.args, "cuda")


@needs_mosaic
@pytest.mark.portability
@pytest.mark.parametrize("backend_name", ["mosaic", "mosaic-portable", "auto"])
def test_the_kernels_export(backend_name, hopper_host):
    call = calls()["decode"]
    assert "mosaic_gpu" in export(call.on(backend_name), call.args, "cuda")


@backends("mosaic")
def test_an_exported_kernel_runs(backend):
    call = calls()["decode"]
    exported = jax.export.export(jax.jit(call.on(backend)), platforms=["cuda"])(*call.args)
    assert_decodes(exported.call(*call.args), *call.args)


# Indices


def with_indices(call, convert):
    return [convert(x) if getattr(x, "dtype", None) == np.int32 else x for x in call.args]


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", STATEFUL)
def test_indices_of_any_type(name, backend):
    call = calls()[name]
    want = call.on(backend)(*call.args)
    for dtype in ("int8", "uint16", "uint32", "int64", "uint64"):
        args = with_indices(call, functools.partial(np.array, dtype=dtype))
        assert_same_bits(call.on(backend)(*args), want)
    assert_same_bits(call.on(backend)(*with_indices(call, np.ndarray.tolist)), want)


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", calls())
def test_x64_changes_no_result(name, backend):
    call, want = calls()[name], expected(name)
    args = with_indices(call, lambda x: x.astype(np.int64)) if call.state else call.args
    with jax.enable_x64():
        assert_agree(jax.jit(call.on(backend))(*args), want, name)


@backends("xla", "mosaic")
@pytest.mark.parametrize("name", STATEFUL)
def test_a_slot_beyond_int32_is_padding(name, backend):
    call = calls()[name]

    def run(slots):
        return call.on(backend)(*[slots if x is SLOTS else x for x in call.args])

    want = run(ints(2, -1))
    for slots in ([2, 2**32], [2, -(2**70)], np.array([2, 2**32]), np.array([2, 2**63], np.uint64)):
        assert_same_bits(run(slots), want)
    with jax.enable_x64():
        assert_agree(jax.jit(run)(jnp.array([2, -(2**32)])), want)


def test_disabling_chex_keeps_the_checks():
    model = Model(K=5, V=7)
    tokens, pool, slots = model.tokens(2), model.pool(3), SLOTS
    chex.disable_asserts()
    try:
        with pytest.raises(ValueError, match="`slots` must have shape"):
            jaxgdn.decode(*tokens, pool, slots[:1])
        with pytest.raises(ValueError, match="Invalid packed"):
            jaxgdn.decode(tokens[0][:, 2:], *tokens[1:], pool, slots)
    finally:
        chex.enable_asserts()


@backends("interpret")
def test_an_interpreted_call_has_ended_when_it_returns(backend):
    call = calls()["decode"]
    got = call.on(backend)(*call.args)
    assert all(x.is_ready() for x in got)
    assert_decodes(got, *call.args)
