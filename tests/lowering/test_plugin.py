"""`interop.plugin` on the real CUDA plugin and the mock driver, with kernels made for the test."""

import ctypes
import dataclasses
import functools
import importlib
import re
import struct
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import mock_driver
import pytest
from jax.experimental.mosaic.gpu import core, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from interop import jax_private, plugin

pytestmark = pytest.mark.portability

STREAM = 0x7F12_3456_7890
#: The index of the word that holds a run-time grid. The next one holds a scalar.
GRID_WORD = 32
PLACEHOLDER = 123_457


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Adds up its inputs and a constant."""

    inputs: int = 1
    tma: bool = False
    cluster: int = 1
    dependent: bool = False
    #: The grid and the constant come from the caller.
    run_time: bool = False

    def body(self, *refs, staged, barrier):
        *inputs, out = refs
        if self.dependent:
            plgpu.griddepcontrol_wait()
        total = PLACEHOLDER
        for ref in inputs:
            if self.tma:
                plgpu.copy_gmem_to_smem(ref, staged.at[0], barrier)
                plgpu.barrier_wait(barrier)
            total += (staged.at[0] if self.tma else ref)[1, 1]
        out[0] = total

    @functools.cache  # noqa: B019
    def module(self):
        staged = plgpu.SMEM((8, 32, 64), jnp.int32)  # More than a kernel gets without asking.
        function = plgpu.kernel(
            self.body,
            out_type=jax.ShapeDtypeStruct((4,), jnp.int32),
            scratch_types={"staged": staged, "barrier": plgpu.Barrier()},
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            kernel_name="total",
            grid=(3,),
            grid_names=("block",),
            **({"cluster": (self.cluster,), "cluster_names": ("c",)} if self.cluster > 1 else {}),
        )
        serialise = core._run_serde_pass

        def edited(module, **options):
            if self.run_time:
                read_from_caller(module)
            return serialise(module, **options)

        with mock.patch.object(core, "_run_serde_pass", edited):
            types = [jax.ShapeDtypeStruct((32, 64), jnp.int32)] * self.inputs
            program = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
        (call,) = find(program.compiler_ir(), "stablehlo.custom_call")
        return call.attributes["mhlo.backend_config"]["module"].value_bytes

    def addresses(self, seed):
        return [0x7E00_0000_0000 + (seed << 20) + (i << 12) for i in range(self.inputs + 1)]

    def words(self, seed, grid=5, scalar=-9):
        words = self.addresses(seed)
        words += [0] * (GRID_WORD - len(words)) + [grid, scalar]
        return struct.pack(f"{len(words)}q", *words)


def find(root, name):
    found = []

    def visit(op):
        found.extend([op] * (op.name == name))
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def read_from_caller(module):
    (launch,) = find(module, "gpu.launch")
    words = launch.parent.regions[0].blocks[0].arguments[1]
    with ir.InsertionPoint(launch), launch.location:
        i32, i64 = map(ir.IntegerType.get_signless, (32, 64))
        grid, scalar = (
            llvm.load(i64, utils.getelementptr(words, [GRID_WORD + i], i64)) for i in range(2)
        )
        launch.operands[1] = arith.index_cast(ir.IndexType.get(), grid)
        scalar = arith.trunci(i32, scalar)
    for constant in find(launch, "arith.constant"):
        if str(constant.attributes["value"]) == f"{PLACEHOLDER} : i32":
            constant.result.replace_all_uses_with(scalar)


# The plugin keeps up to 8 parameters and 256 bytes of values inline, and more on the heap.
PLAIN = Kernel()
SCALARS = Kernel(run_time=True)
EVERYTHING = Kernel(inputs=9, tma=True, cluster=2, dependent=True, run_time=True)
KERNELS = pytest.mark.parametrize(
    "kernel",
    [PLAIN, SCALARS, Kernel(inputs=9), Kernel(tma=True, dependent=True), EVERYTHING],
    ids=["plain", "scalars", "many", "tma", "everything"],
)


@pytest.fixture(scope="module")
def worker():
    if reason := mock_driver.missing():
        pytest.skip(reason)
    with mock_driver.Worker() as worker:
        yield worker


def launches(driver, kernel, calls):
    launch = plugin.load(kernel.module(), 0)
    for stream, words in calls:
        launch(stream, words)
    return driver.take()


def launches_by_the_plugin(driver, kernel, calls):
    """Through the entry point that JAX's own torch wrapper calls."""
    plugin.bind_thread(0)
    name, release = plugin._installed()
    compile_ = ctypes.CDLL(importlib.import_module(name)._get_library_path()).MosaicGpuCompile
    compile_.restype = ctypes.POINTER(pointer := ctypes.c_void_p)
    compiled = compile_(kernel.module(), len(kernel.module()))
    for stream, words in calls:
        if release == "0.11.2":
            ctypes.CFUNCTYPE(None, *[pointer] * 3)(compiled[1])(compiled[0], stream, words)
        else:
            entry = ctypes.CFUNCTYPE(None, *[pointer] * 4, ctypes.c_int)(compiled[1])
            entry(compiled[2], compiled[0], stream, words, 0)
    return driver.take()


@KERNELS
def test_a_launch_equals_the_plugins_own(worker, kernel):
    calls = [(STREAM * (i % 2), kernel.words(i, grid=2 + 2 * i, scalar=i - 1)) for i in range(3)]
    ours = worker.run(launches, kernel, calls)
    assert len(ours) == 3
    assert ours == worker.run(launches_by_the_plugin, kernel, calls)


def test_a_plain_launch(worker):
    (launch,) = worker.run(launches, PLAIN, [(STREAM, PLAIN.words(1))])
    assert launch.kernel.startswith("total")
    assert (launch.grid, launch.block, launch.cluster) == ((3, 1, 1), (128, 1, 1), (1, 1, 1))
    assert (launch.stream, launch.dependent, launch.descriptors) == (STREAM, False, [])
    assert launch.parameters == PLAIN.addresses(1)
    assert launch.shared_bytes >= 64 * 1024
    assert launch.cubin_bytes > 0 and launch.registers > 0 and launch.stack_bytes == 0


def test_clusters_dependent_launch_and_descriptors(worker):
    (launch,) = worker.run(launches, EVERYTHING, [(STREAM, EVERYTHING.words(1, grid=8))])
    assert (launch.grid, launch.cluster, launch.dependent) == ((8, 1, 1), (2, 1, 1), True)
    assert [d.address for d in launch.descriptors] == EVERYTHING.addresses(1)[:-1]
    assert {(d.sizes, d.strides) for d in launch.descriptors} == {((32, 64), (256,))}


def test_the_grid_and_a_scalar_may_change_with_each_launch(worker):
    given = [(1, -(2**31)), (70_000, 0), (2**31 - 1, 2**31 - 1)]
    made = worker.run(launches, SCALARS, [(0, SCALARS.words(1, *pair)) for pair in given])
    for launch, (grid, scalar) in zip(made, given, strict=True):
        assert launch.grid == (grid, 1, 1)
        assert sorted(launch.parameters) == [scalar, *SCALARS.addresses(1)]


def failing(driver, kernel, code):
    driver.fail_with(code)
    launches(driver, kernel, [(STREAM, kernel.words(1, grid=2))])


@KERNELS
def test_a_failed_launch_raises_and_the_next_one_works(worker, kernel):
    with pytest.raises(RuntimeError, match=r"launch.*CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES \(701\)"):
        worker.run(failing, kernel, 701)
    assert len(worker.run(launches, kernel, [(STREAM, kernel.words(1, grid=2))])) == 1


def test_an_error_that_the_driver_cannot_name_raises(worker):
    with pytest.raises(RuntimeError, match=r"CUDA error \(12345\)"):
        worker.run(failing, PLAIN, 12345)


def from_threads(driver, kernel, threads, repeats):
    launch = plugin.load(kernel.module(), 0)

    def run(seed):
        plugin.bind_thread(0)
        for _ in range(repeats):
            launch(seed, kernel.words(seed, grid=2 * seed, scalar=seed))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, range(1, threads + 1)))
    return driver.take()


def test_threads_share_a_launcher(worker):
    calls = [(i, EVERYTHING.words(i, grid=2 * i, scalar=i)) for i in range(1, 5)]
    alone = worker.run(launches, EVERYTHING, calls)
    together = worker.run(from_threads, EVERYTHING, 4, 200)
    assert len(together) == 800
    assert all(launch == alone[launch.stream - 1] for launch in together)


def loads(driver, devices):
    plugin.load(PLAIN.module(), 0)
    counts = []
    for device in devices:
        before = driver.modules_loaded
        launch = plugin.load(PLAIN.module(), device)
        plugin.bind_thread(device)
        launch(0, PLAIN.words(1))
        counts.append(driver.modules_loaded - before)
    return counts, [launch.device for launch in driver.take()]


def test_a_module_is_loaded_once_on_each_device(worker):
    assert worker.run(loads, [0, 1, 1, 0]) == ([0, 1, 0, 0], [0, 1, 1, 0])


def loads_at_once(driver, kernels):
    modules = [kernel.module() for kernel in kernels]
    with ThreadPoolExecutor(len(modules)) as pool:
        launchers = list(pool.map(plugin.load, modules, [0] * len(modules)))
    plugin.bind_thread(0)
    for kernel, launch in zip(kernels, launchers, strict=True):
        launch(0, kernel.words(1))
    return [launch.parameters for launch in driver.take()]


def test_threads_may_compile_at_once(worker):
    kernels = [Kernel(inputs=n) for n in range(2, 6)]
    assert worker.run(loads_at_once, kernels) == [kernel.addresses(1) for kernel in kernels]


def load_bytes(_, module):
    plugin.load(module, 0)


def test_a_damaged_module_raises(worker):
    with pytest.raises(RuntimeError, match="could not compile"):
        worker.run(load_bytes, b"not a module")


def ptxas_starts(_):
    from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext as extension

    assert jax_private.ptx_version() == extension._get_ptxas_isa_version() > 0
    return extension._get_ptxas_isa_version.cache_info().misses


def test_ptxas_is_asked_for_its_version_once(worker):
    assert worker.run(ptxas_starts) == 1


@pytest.mark.parametrize(
    ("installed", "reason"),
    [(None, "not installed"), (("jax_plugins.xla_cuda13", "0.99.0"), "0.11.2.*not for 0.99.0")],
)
def test_a_plugin_that_is_absent_or_unknown_is_refused(monkeypatch, installed, reason):
    monkeypatch.setattr(plugin, "_installed", lambda: installed)
    jax_private.ptx_version()
    with pytest.raises(RuntimeError, match=reason) as raised:
        plugin.load(b"", 0)
    assert str(raised.value) == plugin.obstacle()


def test_the_requirements_span_the_releases_that_are_served():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    limits = re.findall(r"jax(?:lib)?>=([\d.]+),<=([\d.]+);", " ".join(project["dependencies"]))
    oldest, *_, newest = plugin.ABIS
    assert limits == [(oldest, newest)] * 2
