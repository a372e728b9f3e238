"""A CUDA driver that runs nothing, under JAX's real CUDA plugin.

Kernels are compiled to cubins, loaded and launched as on a GPU, and a test reads what the driver
was asked to do. A process can have only one libcuda, so tests do this in a `Worker`.
"""

import collections
import ctypes
import dataclasses
import gc
import importlib.metadata
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

SONAME = "libcuda.so.1"


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor. Axes are in an array's order, the contiguous one last."""

    address: int
    sizes: tuple[int, ...]
    #: In bytes, for every axis but the last.
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    shared_bytes: int
    #: Whether it may start before the kernel ahead of it in the stream has ended.
    dependent: bool
    stream: int
    device: int
    #: Pointers and scalars as signed integers, and anything over eight bytes as bytes.
    parameters: list[int | bytes]
    descriptors: list[Descriptor]
    cubin_bytes: int
    registers: int
    #: The hardware's barriers that a block reserves.
    barriers: int
    #: Registers spill to the stack.
    stack_bytes: int


def _parameter(digits):
    raw = bytes.fromhex(digits)
    return raw if len(raw) > 8 else int.from_bytes(raw, "little", signed=True)


class Driver:
    """Builds the mock in `folder`, and makes it this process's libcuda for good."""

    def __init__(self, folder, capability=90):
        if "/libcuda.so" in Path("/proc/self/maps").read_text():
            raise RuntimeError(
                "a CUDA driver is already loaded; make the mock before importing torch"
            )
        source, built = Path(__file__).with_suffix(".c"), Path(folder) / SONAME
        options = ["-O1", "-Wall", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{SONAME}"]
        subprocess.run(["gcc", *options, "-o", built, source], check=True)
        self._library = ctypes.CDLL(str(built))
        self._library.mock_take.restype = ctypes.c_char_p
        self._variable("mock_capability").value = self.capability = capability
        self._encoded = collections.defaultdict(list)

    def _variable(self, name):
        return ctypes.c_int.in_dll(self._library, name)

    @property
    def modules_loaded(self):
        return self._variable("mock_modules_loaded").value

    def fail_with(self, code):
        """Later launches return this CUresult. 0 lets them succeed again."""
        self._variable("mock_launch_result").value = code

    def take(self):
        """The launches that have succeeded since the last call, in order."""
        launches = []
        for line in self._library.mock_take().splitlines():
            entry = json.loads(line)
            thread = entry.pop("thread")
            if "address" in entry:
                axes = {key: tuple(entry[key][::-1]) for key in ("sizes", "strides", "box")}
                self._encoded[thread].append(Descriptor(entry["address"], **axes))
                continue
            entry |= {key: tuple(entry[key]) for key in ("grid", "block", "cluster")}
            entry["dependent"] = bool(entry["dependent"])
            entry["parameters"] = [_parameter(digits) for digits in entry["parameters"]]
            entry["descriptors"] = self._encoded.pop(thread, [])
            if entry.pop("result") == 0:
                launches.append(Launch(**entry))
        return launches


def plugin_folder():
    """Where a machine without a GPU keeps the plugin, out of sight of JAX in other processes."""
    return os.environ.get("JAXGDN_TEST_PLUGIN") or str(Path(sys.prefix) / "cuda-plugin")


def missing():
    """Why a `Worker` cannot run here, or None if it can."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        return "the mock CUDA driver needs Linux and gcc"
    wanted, path = importlib.metadata.version("jaxlib"), [plugin_folder(), *sys.path]
    for name in ("jax-cuda13-pjrt", "jax-cuda12-pjrt"):
        for found in importlib.metadata.distributions(name=name, path=path):
            if found.version == wanted:
                return None
            return f"JAX's CUDA plugin is {found.version}, and jaxlib is {wanted}"
    return f"JAX's CUDA plugin is neither installed nor in {plugin_folder()}"


_driver = None


def _start(folder, capability):
    global _driver
    os.environ["JAX_PLATFORMS"] = "cpu"
    gc.set_threshold(50_000, 20, 100)  # As in the tests' own process.
    sys.path.insert(0, plugin_folder())
    _driver = Driver(folder, capability)


def _call(function, args):
    _driver.fail_with(0)
    _driver.take()
    return function(_driver, *args)


class Worker:
    """A process whose driver is the mock. Close it, or use it in a `with` statement.

    Loaded kernels and patches last from one `run` to the next; launches and `fail_with` do not.
    """

    def __init__(self, capability=90):
        self._capability = capability
        self._folder = tempfile.TemporaryDirectory(prefix="mock-driver-")
        self._spawn()

    def _spawn(self):
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _start, (self._folder.name, self._capability))

    def run(self, function, *args):
        """`function(driver, *args)` in the process. Everything is pickled, exceptions included."""
        try:
            return self._pool.submit(_call, function, args).result()
        except BrokenProcessPool:
            self._spawn()  # A crash fails one test, and not those after it.
            raise

    def close(self):
        self._pool.shutdown()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
