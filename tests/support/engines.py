"""Serving engines, imported from their released wheels without their dependencies.

`make test` unpacks each wheel into a folder of .venv/engines, and the few small packages that the
engines cannot do without into its folder `shared`. JAXGDN_TEST_ENGINES names another place.

Two releases of an engine cannot share a process, and a plug-in cannot be unloaded, so tests use a
`Process`. A script calls `enter` instead.
"""

import builtins
import dis
import functools
import gc
import importlib.metadata
import importlib.util
import os
import pickle
import subprocess
import sys
import tomllib
import traceback
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("JAXGDN_TEST_ENGINES", ROOT / ".venv/engines"))
SGLANG = [*(f"sglang-0.5.{n}" for n in range(19, 24)), "sglang-1.0.1"]
OLD_SGLANG, NEW_SGLANG = SGLANG[0], SGLANG[-1]
VLLM = OLD_VLLM, NEW_VLLM = "vllm-0.35.0", "vllm-0.36.0"
UNWANTED = []


def require(release):
    """Skips the test if the wheel is absent, or fails it under JAXGDN_TEST_ENGINES."""
    import pytest

    if not (HOME / release / f"{release}.dist-info").is_dir():
        give_up = pytest.fail if "JAXGDN_TEST_ENGINES" in os.environ else pytest.skip
        give_up(f"{release} is not in {HOME}; `make engines` fetches it")


class Stub(type):
    """A missing package, or anything in it. It can be subclassed, annotate and decorate."""

    def __getattr__(cls, name):
        if (name.startswith("_") and name.endswith("_")) or not cls.is_stub():
            raise AttributeError(name)
        setattr(cls, name, stub(f"{cls.__name__}.{name}"))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        if not cls.is_stub():
            return super().__call__(*args, **kwargs)
        if len(args) == 1 and isinstance(args[0], types.FunctionType | type):
            return args[0]
        # The engine may declare things with a stub, but a kernel must not be skipped in silence.
        if any(hasattr(type(x), "data_ptr") for x in (*args, *kwargs.values())):
            raise NotImplementedError(f"{cls.__name__} is not installed, and was given a tensor")
        return cls

    def __getitem__(cls, key):
        return cls

    def __setitem__(cls, key, value):
        pass

    def __iter__(cls):
        return iter(())

    def is_stub(cls):
        """False for the engine's own subclasses."""
        return cls.__module__ == __name__


def stub(name):
    """What an engine loads through `importlib` needs one of these in `sys.modules`."""
    members = {"__init_subclass__": lambda cls, **_: None, "__init__": lambda *_, **__: None}
    return Stub(name, (), {"__module__": __name__, "__version__": "0", **members})


def is_guarded(frame):
    """Whether the running statement is in a `try`, so that the engine can do without it."""
    entries = dis.Bytecode(frame.f_code).exception_entries
    return any(entry.start <= frame.f_lasti < entry.end for entry in entries)


def do_without(*modules):
    """Has the engine get a `Stub` for these modules too, its own or not, though they exist."""
    UNWANTED.extend(f"{module}." for module in modules)


def stub_missing_imports(package):
    """Gives `package`, and nobody else, a `Stub` for each package that it needs and lacks."""
    real, stand_in = builtins.__import__, functools.cache(stub)

    @functools.cache
    def exists(top):
        return top in sys.modules or importlib.util.find_spec(top) is not None

    def forgiving(name, globals=None, locals=None, fromlist=(), level=0):
        if not level and (globals or {}).get("__name__", "").partition(".")[0] == package:
            top, *path = name.split(".")
            unwanted = f"{name}.".startswith(tuple(UNWANTED))
            if unwanted or not (exists(top) or is_guarded(sys._getframe(1))):
                return functools.reduce(getattr, path if fromlist else [], stand_in(top))
        return real(name, globals, locals, fromlist, level)

    builtins.__import__ = forgiving


class Checkout(importlib.metadata.Distribution):
    """This checkout as if it were installed, with the entry points of its pyproject.toml."""

    def read_text(self, filename):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        lines = []
        for group, entries in project.get("entry-points", {}).items():
            lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
        files = {"METADATA": "Name: jaxgdn\nVersion: 0\n", "entry_points.txt": "\n".join(lines)}
        return files.get(filename)

    def locate_file(self, path):
        return ROOT / path

    @classmethod
    def find_distributions(cls, context):
        return [cls()] if context.name is None else []

    @staticmethod
    def find_spec(name, path=None, target=None):
        return None


def enter(release):
    """Makes the engine importable in this process, and our entry points visible to it."""
    sys.dont_write_bytecode = False
    sys.path[:0] = [str(HOME / release), str(ROOT)]
    sys.path.append(str(HOME / "shared"))
    sys.meta_path.insert(0, Checkout)
    stub_missing_imports(release.partition("-")[0])


class Process:
    """A process that has entered `release`, with JAXGDN_PLUGIN unset unless `environ` sets it.

    `process("module.function", *args)` calls a function of tests/support there. Arguments and
    results are pickled, and what the process prints goes to our stderr.
    """

    def __init__(self, release, **environ):
        require(release)
        inherited = {name: value for name, value in os.environ.items() if name != "JAXGDN_PLUGIN"}
        self.child = subprocess.Popen(
            [sys.executable, __file__, release],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | environ,
        )

    def __call__(self, function, /, *args, **kwargs):
        pickle.dump((function, args, kwargs), self.child.stdin)
        self.child.stdin.flush()
        try:
            result, error = pickle.load(self.child.stdout)
        except EOFError:
            raise RuntimeError(f"the engine's process ended with {self.child.wait()}") from None
        if error:
            raise RuntimeError(f"{function} failed in the engine's process:\n{error}")
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill()
        self.child.communicate()


def serve(release):
    """The other end of a `Process`."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.set_threshold(50_000, 20, 100)  # As in the tests' own process.
    enter(release)
    while sys.stdin.buffer.peek(1):
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        module, _, name = function.rpartition(".")
        try:
            result = getattr(importlib.import_module(module), name)(*args, **kwargs)
            reply = pickle.dumps((result, None))
        except Exception:
            reply = pickle.dumps((None, traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    importlib.import_module("engines").serve(sys.argv[1])  # So that `Stub` exists only once.
