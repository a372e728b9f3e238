import atexit
import contextlib
import functools
import gc
import os
import pathlib
import shutil
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "JAXGDN_CACHE_DIR" not in os.environ:  # The user's own cache is neither read nor filled.
    os.environ["JAXGDN_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxgdn-schedules-")
    atexit.register(shutil.rmtree, os.environ["JAXGDN_CACHE_DIR"], ignore_errors=True)
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # The suite's time goes to compiling small programs that each run a few times. XLA's older
    # emitters take half as long for that; the demos and the notebooks run on the usual ones.
    os.environ.setdefault("JAX_OPTIMIZATION_LEVEL", "O0")
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    )
    # The first process makes a compile cache, and xdist's workers inherit it.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxgdn-compiled-")
        atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

import hypothesis
import jax
import pytest
from helpers import USUAL_EMITTERS, here, is_portable_gpu

from jaxgdn._cli.info import versions
from jaxgdn._core import backends
from jaxgdn._core.operation import Operation
from pallas_kernels.spec import Device

FORMS = "mosaic-split", "mosaic-fused"

jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


with contextlib.suppress(ImportError):
    # jax-triton 0.4.1 imports this constant, which Triton has only from 3.7 on.
    import triton.backends.nvidia.driver as driver

    driver.TMA_TF32 = getattr(driver, "TMA_TF32", 11)


def pytest_configure(config):
    """With a worker for every core, threads only get in each other's way, so each keeps to one."""
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity") and not shutil.which("nvidia-smi"):
        cores = sorted(os.sched_getaffinity(0))
        if worker["workercount"] == len(cores):
            os.sched_setaffinity(0, {cores[int(worker["workerid"][2:]) % len(cores)]})


def pytest_collection_finish():
    """JAX's caches hold millions of objects, and the usual pace of full collections is slow."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_unconfigure():
    gc.unfreeze()


def pytest_report_header():
    return ", ".join(f"{name} {version}" for name, version in versions().items())


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 maps."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimised(monkeypatch):
    """For a test whose programs run for longer than they take to compile."""
    from jax._src import compiler

    usual = compiler.get_compile_options

    def options(*args, **kwargs):
        chosen = usual(*args, **kwargs)
        changes = USUAL_EMITTERS | {"xla_backend_optimization_level": 1}
        chosen.env_option_overrides = [*chosen.env_option_overrides, *changes.items()]
        return chosen

    if USUAL_EMITTERS:
        monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture(autouse=True)
def portable_for_mosaic(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and is_portable_gpu():
        choose, family = Operation.choose, Operation.family
        names = {name: here(name) for name in ("mosaic", *FORMS)}  # torch.compile can follow this.
        monkeypatch.setattr(
            Operation, "family", lambda self, name: family(self, names.get(name, name))
        )
        monkeypatch.setattr(
            Operation,
            "choose",
            lambda self, name, *a, **k: choose(self, names.get(name, name), *a, **k),
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ValueError as error:
        if "fit in shared memory" in str(error) and is_portable_gpu():
            pytest.skip(str(error))
        raise


def backend_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("backend")


def pytest_runtest_setup(item):
    family = backends.FAMILIES.get((backend_of(item) or "").partition("-")[0], backends.XLA)
    if reason := family.software_obstacle():
        pytest.skip(reason)
    if item.get_closest_marker("gpu"):
        if is_portable_gpu() and (item.get_closest_marker("hopper") or backend_of(item) in FORMS):
            pytest.skip("it tests what only Hopper has")
        needs = family if family is backends.TRITON else backends.MOSAIC
        if reason := needs.hardware_obstacle(backends.device_of()) or needs.software_obstacle():
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def triton_interpreter(request, monkeypatch):
    """With no GPU, hands the triton backend's launches to Triton's interpreter."""
    if backend_of(request.node) == "triton" and not backends.device_of().capability:
        pytest.importorskip("torch", reason="Triton's interpreter works on torch tensors")
        from torch_helpers import allow_scalar_masks, interpret_triton_call

        monkeypatch.setattr("jax_triton.triton_call", interpret_triton_call)
        allow_scalar_masks(monkeypatch)
        device = Device("Triton's interpreter", (8, 0))
        monkeypatch.setattr(backends, "device_of", lambda array=None: device)
        monkeypatch.setattr(backends, "warn_if_untried", lambda device: None)


@pytest.fixture(autouse=True)
def interpreter(request):
    """Runs interpreted kernels on the CPU, and fails the test if one of them had a race."""
    if not (backend_of(request.node) or "").startswith("interpret"):
        yield []
        return
    from jax._src import source_info_util
    from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
    from jax.experimental.pallas import mosaic_gpu as plgpu

    races = []

    def watched(check):
        def run(self, thread, clock, buffer, region, source_info=None):
            # The twins of these intrinsics access a whole buffer or stand for an atomic operation.
            where = source_info_util.summarize(source_info) if source_info else ""
            exempt = "gather", "scatter", "tally", "take_ticket", "add_one", "await_count"
            # The detector knows no counters, so the twin of `await_count` checks them.
            counted = where.endswith("(receive)") and "handover" in where
            if not counted and not where.endswith(tuple(f"({name})" for name in exempt)):
                try:
                    check(self, thread, clock, buffer, region, source_info)
                except RuntimeError as error:  # JAX 0.11 prints a race, and 0.12 raises it.
                    if "RACE DETECTED" not in str(error):
                        raise
                    print(error)
                    races.append(where)
                races.extend([where] * self.races_found)

        return run

    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        detecting = functools.partial(plgpu.InterpretGPUParams, detect_races=True)
        patch.setattr(plgpu, "InterpretGPUParams", detecting)
        for name in ("check_read", "check_write"):
            patch.setattr(
                GPURaceDetectionState, name, watched(getattr(GPURaceDetectionState, name))
            )
        yield races
        jax.effects_barrier()
    assert not races, "the interpreter found a race; see the captured output"
