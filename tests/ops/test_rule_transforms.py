"""The differentiable operations under JAX's transforms, and on every kind of mesh.

The transforms see only the outside of a kernel. So most tests name "mosaic" and put the reference
in its place, which the CPU can run on several devices, and which records the shapes that it gets.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_oracle import (
    HEAD_AXES,
    assert_close_by_head,
    expected,
    random_cotangents,
    random_inputs,
    through,
)
from helpers import assert_close
from jax import P
from jax.sharding import AxisType

import jaxgdn
from jaxgdn._core import backends as core
from jaxgdn._core import from_jax
from jaxgdn._ops.conv.documents import CONV
from jaxgdn._ops.functions import JAX
from jaxgdn._ops.norm.api import GATED_NORM
from jaxgdn._ops.recurrent.rule_operations import RULE
from pallas_kernels.spec import GatedNorm

INPUTS = random_inputs(4, 6, H=2, HV=4, K=16, raw=True)
IDS = np.array([[1, 1, 2, 2, 2, 0], [1] * 6, [0, 0, 1, 2, 2, 2], [1, 2, 3, 3, 0, 0]], np.int32)
COTANGENTS = random_cotangents(INPUTS)
WANT = expected(INPUTS, *COTANGENTS, segment_ids=IDS)
ROWS = "q", "k", "v", "g", "beta", "initial_state"
LAUNCHES = []
both_ways = pytest.mark.parametrize("way", ["xla", "mosaic"])


@pytest.fixture(scope="module", autouse=True)
def opaque_kernels():
    family = core.Family("mosaic")

    def opaque(operation):
        def kernel(*operands, **options):
            LAUNCHES.append((operation.name, jax.tree.leaves(operands)[0].shape))
            reference = operation.backends["xla"].implementation
            return jax.lax.optimization_barrier(reference(*operands, **options))

        return {"mosaic": core.Backend("mosaic", family, kernel), "xla": operation.backends["xla"]}

    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        for pair in (RULE, CONV, GATED_NORM):
            for operation in (pair.forward, pair.backward):
                patch.setattr(operation, "backends", opaque(operation))
        from_jax._program.cache_clear()
        yield
    from_jax._program.cache_clear()
    jax.clear_caches()


@pytest.fixture
def launches():
    """The operation and the first operand's shape, for each kernel that is traced."""
    from_jax.stage.clear_cache()
    LAUNCHES.clear()
    return LAUNCHES


def rule(way):
    return functools.partial(jaxgdn.gated_delta_rule, backend=way)


def results_of(function, inputs, ids, *cotangents):
    (out, final), pull_back = jax.vjp(lambda x: function(**x, segment_ids=ids), inputs)
    return {"out": out, "final_state": final} | pull_back(cotangents)[0]


def loss_of(way):
    return lambda x: jnp.sin(rule(way)(**INPUTS | x, segment_ids=IDS)[0]).sum()


def launched(function, *args):
    """The passes that remain in a function's program."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    live, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return re.findall(r"jaxgdn_launch\[\s*call=(.*?)\s+tree", str(live))


def test_a_kernel_is_differentiated_without_jit():
    assert_close_by_head(results_of(rule("mosaic"), INPUTS, IDS, *COTANGENTS), WANT, 1e-4)


def test_an_output_that_is_not_used_has_a_gradient_of_zero():
    def loss(k):
        return jnp.vdot(rule("mosaic")(**INPUTS | {"k": k})[1], COTANGENTS[1])

    want = expected(INPUTS, 0 * COTANGENTS[0], COTANGENTS[1])["k"]
    assert_close(jax.jit(jax.grad(loss))(INPUTS["k"]), want, 1e-4)


def by_example(way):
    """The rule with each row as an element of a vmap."""

    def one(rows, weights, ids):
        given = jax.tree.map(lambda x: x[None], rows)
        return [x[0] for x in rule(way)(**given, **weights, segment_ids=ids[None])]

    def mapped(segment_ids, **inputs):
        rows = {name: inputs.pop(name) for name in ROWS}
        return tuple(jax.vmap(one, (0, None, 0))(rows, inputs, segment_ids))

    return mapped


def test_vmap_makes_one_call_of_all_rows(launches):
    got = through(by_example("mosaic"), INPUTS, *COTANGENTS, segment_ids=IDS)
    assert_close_by_head(got, WANT, 1e-4)
    passes = [(name, (24, 2, 16)) for name in ("gated_delta_rule", "gated_delta_rule_backward")]
    assert launches == passes


def test_vmap_of_grad_gives_each_element_its_own_gradients():
    def one(rows, *rest):
        return results_of(rule("mosaic"), INPUTS | rows, *rest)

    halves = jax.tree.map(
        lambda x: x.reshape(2, 2, *x.shape[1:]), ({x: INPUTS[x] for x in ROWS}, IDS, *COTANGENTS)
    )
    got = jax.jit(jax.vmap(one))(*halves)
    for i in range(2):
        rows, ids, *cotangents = jax.tree.map(lambda x, i=i: x[i], halves)
        want = expected(INPUTS | rows, *cotangents, segment_ids=ids)
        assert_close_by_head({name: x[i] for name, x in got.items()}, want, 1e-4)


def test_vmap_over_weights():
    A_log = INPUTS["A_log"] + np.float32([[0], [1]])
    got = jax.jit(jax.vmap(lambda x: rule("mosaic")(**INPUTS | {"A_log": x})[0]))(A_log)
    assert_close(got[1], expected(INPUTS | {"A_log": A_log[1]}, *COTANGENTS)["out"], 1e-4)


def stack(way, wrap):
    """The gradient of a scan over two layers, each of which is given to `wrap`."""

    def layer(v, A_log):
        return jnp.tanh(rule(way)(**INPUTS | {"v": v, "A_log": A_log})[0]), None

    def loss(A_log):
        return jnp.sin(jax.lax.scan(wrap(layer), INPUTS["v"], A_log)[0]).sum()

    return jax.value_and_grad(loss), INPUTS["A_log"] + np.float32([[0], [1]])


SAVING = functools.partial(
    jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("gated_delta_rule")
)


@functools.cache
def stacks_gradient():
    function, A_log = stack("xla", lambda layer: layer)
    return jax.jit(function)(A_log)[1]


@pytest.mark.portability
@pytest.mark.parametrize(
    ("wrap", "forward"),
    [
        (lambda layer: layer, ["gated_delta_rule that keeps"]),
        (jax.checkpoint, ["gated_delta_rule", "gated_delta_rule that keeps"]),
        (SAVING, ["gated_delta_rule that keeps"]),
    ],
    ids=["plain", "checkpoint", "named"],
)
def test_a_scan_over_layers_repeats_only_what_was_not_saved(wrap, forward):
    function, A_log = stack("mosaic", wrap)
    assert sorted(launched(function, A_log)) == [*forward, "gated_delta_rule_backward"]
    assert_close(jax.jit(function)(A_log)[1], stacks_gradient(), 1e-4)


def test_the_reference_has_the_same_named_residuals():
    def scans(wrap):
        function, A_log = stack("xla", wrap)
        return jax.jit(function).lower(A_log).as_text().count("stablehlo.while")

    assert scans(SAVING) < scans(jax.checkpoint)


def test_forward_mode_and_second_derivatives():
    x, step = {"k": INPUTS["k"]}, {"k": INPUTS["q"]}

    def derivatives(way):
        loss = loss_of(way)

        def slope(x, step):
            return jax.jvp(loss, (x,), (step,))[1]

        mapped = jax.vmap(slope, (None, 0))(x, {"k": step["k"][None]})
        curve = jax.jvp(jax.grad(loss), (x,), (step,))[1]["k"]
        return slope(x, step), mapped[0], curve, jax.grad(slope)(x, step)["k"]

    def gradient(size):
        inputs = INPUTS | {"k": x["k"] + size * step["k"].astype(float)}
        out = expected(inputs, *COTANGENTS, segment_ids=IDS)["out"]
        return expected(inputs, np.cos(out), segment_ids=IDS)["k"]

    slope, curve = np.vdot(gradient(0), step["k"]), (gradient(1e-6) - gradient(-1e-6)) / 2e-6
    core.warn_once.cache_clear()
    with pytest.warns(jaxgdn.FallbackWarning, match=r"gated_delta_rule.* falls back to XLA"):
        found = jax.jit(derivatives, static_argnums=0)("auto")
    for got, want in zip(found, (slope, slope, curve, curve), strict=True):
        assert_close(got, want, 1e-3)
    with pytest.raises(ValueError, match=r'cannot differentiate gated_delta_rule.*backend="xla"'):
        jax.jvp(loss_of("mosaic"), (x,), (step,))


# Meshes

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("dp", "tp"), MESHES[kind], devices=jax.devices("cpu"))


def spec_of(name):
    return {0: P("tp"), 1: P("dp", "tp"), 2: P("dp", None, "tp")}[HEAD_AXES.get(name, 2)]


SPECS = {x: spec_of(x) for x in INPUTS}, P("dp"), spec_of("out"), spec_of("final_state")


def placed(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs))


def run_sharded(function, *args):
    """The results, and the shapes of the collectives' results."""
    compiled = jax.jit(function).lower(*args).compile()
    moves = r"= (.*) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    found = re.findall(moves, compiled.as_text())
    shapes = {
        (kind, x.removeprefix("1,"))
        for types, kind in found
        for x in re.findall(r"\[(.*?)\]", types)
    }
    return compiled(*args), shapes


def assert_divided(function, mesh, way, launches):
    args = placed(mesh, (INPUTS, IDS, *COTANGENTS), SPECS)
    got, collectives = run_sharded(functools.partial(results_of, function), *args)
    assert_close_by_head(got, WANT, 1e-4)
    assert collectives == {("all-reduce", "2")}  # The gradients of A_log and dt_bias.
    for name, x in got.items():
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec_of(name)), x.ndim), name
    assert way == "xla" or launches[-1][1] == (12, 1, 16)


@both_ways
@pytest.mark.parametrize("kind", MESHES)
def test_nothing_is_gathered(kind, way, launches):
    assert_divided(rule(way), mesh_of(kind), way, launches)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_flas_signature_stays_sharded(kind):
    def run(x):
        gates = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return jaxgdn.fla_chunk_gated_delta_rule(**x, **gates, **options, state_v_first=True)

    mesh = mesh_of(kind)
    (out, _), collectives = run_sharded(run, placed(mesh, INPUTS, SPECS[0]))
    assert not collectives and out.sharding.shard_shape(out.shape) == (2, 6, 2, 16)
    assert_close(out, expected(INPUTS, *COTANGENTS)["out"])


@pytest.mark.parametrize(("kind", "way"), [("explicit", "xla"), *((x, "mosaic") for x in MESHES)])
def test_nothing_is_gathered_under_vmap(kind, way, launches):
    with jax.set_mesh(mesh := mesh_of(kind)):
        assert_divided(by_example(way), mesh, way, launches)


def test_each_element_of_a_sharded_vmap_has_its_own_gradients():
    def one(k):
        return jax.grad(lambda x: loss_of("mosaic")({"k": k, "A_log": x}))(INPUTS["A_log"])

    keys = np.stack([INPUTS["k"], INPUTS["q"]])
    with jax.set_mesh(
        mesh := jax.make_mesh((2,), ("dp",), (EXPLICIT,), devices=jax.devices("cpu")[:2])
    ):
        got, collectives = run_sharded(jax.vmap(one), placed(mesh, keys, P("dp")))
    assert not collectives
    assert_close(np.asarray(got)[1], jax.jit(one)(keys[1]), 1e-4)


def in_shard_map(way, mesh, manual):
    specs = jax.tree.map(lambda spec: P(*(x if x in manual else None for x in spec)), SPECS)

    @jax.shard_map(mesh=mesh, in_specs=specs[:2], out_specs=specs[2:], axis_names=manual)
    def shard(inputs, ids):
        return rule(way)(**inputs, segment_ids=ids)

    return lambda segment_ids, **inputs: shard(inputs, segment_ids)


@both_ways
@pytest.mark.parametrize(("kind", "manual"), [("auto", {"dp", "tp"}), ("explicit", {"dp"})])
def test_nothing_is_gathered_in_shard_map(kind, manual, way, launches):
    mesh = mesh_of(kind)
    assert_divided(in_shard_map(way, mesh, manual), mesh, way, launches)


def test_auto_axes_in_a_shard_map_are_gathered_with_a_warning():
    mesh = mesh_of("auto")
    function = functools.partial(results_of, in_shard_map("mosaic", mesh, {"dp"}))
    with pytest.warns(UserWarning, match="gathers its operands over auto axes"):
        got = jax.jit(function)(*placed(mesh, (INPUTS, IDS, *COTANGENTS), SPECS))
    assert_close_by_head(got, WANT, 1e-4)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_any_other_sharding_is_right(kind):
    """The tokens of a row are divided, and value heads that share their one key head."""
    inputs = INPUTS | {x: INPUTS[x][:, :, :1] for x in "qk"}
    specs = {x: P() for x in inputs} | {"q": P(None, "dp"), "v": P(None, "dp", "tp")}
    function = functools.partial(rule("mosaic"), segment_ids=IDS)

    def loss(x):
        return (function(**x)[0] * COTANGENTS[0]).sum()

    with jax.set_mesh(mesh := mesh_of(kind)):
        got = jax.jit(jax.grad(loss))(placed(mesh, inputs, specs))
    want = expected(inputs, COTANGENTS[0], segment_ids=IDS)
    assert_close_by_head(got, {name: want[name] for name in inputs}, 1e-4)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("rows", [4, 1])
def test_the_conv_and_the_norm_are_divided_too(kind, rows):
    """A single row stays whole in the conv, which looks back along it."""
    rng, norm = np.random.default_rng(0), GatedNorm(1e-6, "silu")
    arrays = [rng.standard_normal(x, np.float32) for x in ((24, 32), (32, 4), (1, 8))]
    links = np.where(np.arange(24) % (24 // rows), 2, 1).astype(np.int32)

    def loss(arrays, way):
        x, taps, gain = arrays
        options = {"activation": "silu", "backend": way, "row_length": 24 // rows}
        [y] = JAX.differentiable(CONV, x, taps, None, links, **options)
        operands = y.reshape(24, 4, 8), x.reshape(24, 4, 8), gain, None
        return jnp.sin(JAX.differentiable(GATED_NORM, *operands, norm=norm, backend=way)[0]).sum()

    want = jax.jit(jax.grad(loss), static_argnums=1)(arrays, "xla")
    with jax.set_mesh(mesh := mesh_of(kind)):
        sharded = placed(mesh, arrays, [P("dp", "tp"), P("tp"), P()])
        got, collectives = run_sharded(jax.grad(lambda x: loss(x, "mosaic")), sharded)
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), got, want)
    assert rows == 1 or collectives == {("all-reduce", "16,4"), ("all-reduce", "8")}
