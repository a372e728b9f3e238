"""Notes whose kernels run in SGLang's process, and what the plug-in says and compiles there."""

import contextlib
import functools
import logging
import os
import sys
from types import SimpleNamespace

import sglang_engine
import torch
import triton_cpu

LINES, ENGINE_KERNELS, OPERATIONS = [], set(), set()


class Report(SimpleNamespace):
    def started(self):
        """Nothing before this counts as serving, and nothing after it may compile."""
        self.compiled_at_start = compiled_forms()
        OPERATIONS.clear()

    def result(self):
        return SimpleNamespace(
            **vars(self),
            log=list(LINES),
            engine_kernels=set(ENGINE_KERNELS),
            operations=set(OPERATIONS),
            late_compiles=compiled_forms() - self.compiled_at_start,
            imported_jax="jax" in sys.modules,
            hooks=set(sglang_engine.srt("plugins.hook_registry.HookRegistry")._patched),
        )


def compiled_forms():
    module = sys.modules.get("jaxgdn.torch._runtime.compile")
    return module.compiled.cache_info().misses if module else 0


def held_bytes(pool):
    """Of all the tensors that can be reached from SGLang's pool, which includes ours."""
    storages, visited, waiting = {}, set(), [pool]
    while waiting:
        if id(x := waiting.pop()) in visited:
            continue
        visited.add(id(x))
        if isinstance(x, torch.Tensor):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        elif isinstance(x, list | tuple):
            waiting += x
        elif type(x).__module__.startswith(("sglang", "jaxgdn")):
            waiting += getattr(x, "__dict__", {}).values()
    return sum(storages.values())


def spy(owner, method, note):
    original = getattr(owner, method)

    def noting(self, *args, **kwargs):
        note(self)
        return original(self, *args, **kwargs)

    setattr(owner, method, noting)


def keep_the_log():
    handler = logging.Handler()
    handler.emit = lambda record: LINES.append(f"{record.levelname}: {record.getMessage()}")
    logging.getLogger("jaxgdn").addHandler(handler)


@functools.cache
def listen():
    """Call it before SGLang loads its plug-ins."""
    keep_the_log()
    sglang_engine.start()

    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    triton_cpu.skip_autotuning()
    for kind in (InterpretedFunction, JITFunction):
        spy(kind, "run", lambda kernel: ENGINE_KERNELS.add(kernel.fn.__name__))
    if os.environ.get("JAXGDN_PLUGIN") == "1":
        from jaxgdn.torch._engines.sglang import pool, warm_up
        from jaxgdn.torch._runtime import bridge, rehearsal

        def note(call):
            if not rehearsal.CURRENT.get():
                OPERATIONS.add(call.operation.name)

        spy(bridge.Bridge, "_run", note)
        pool.FEW_HEADS = 16 if sglang_engine.ON_GPU else 4  # Two rows of the scenarios' models.
        if not sglang_engine.ON_GPU:  # There is nothing to compile, and rehearsing takes seconds.
            warm_up.TOKENS = 256


@contextlib.contextmanager
def watch(cpu_backend="xla", states=""):
    """A server has one model, so the plug-in first forgets the last one."""
    listen()
    os.environ["JAXGDN_STATES"] = states
    for notes in (LINES, ENGINE_KERNELS, OPERATIONS):
        notes.clear()
    if os.environ.get("JAXGDN_PLUGIN") == "1":
        import jaxgdn_plugins.sglang
        from jaxgdn.torch._engines import serving

        if not sglang_engine.ON_GPU:
            serving.backend = lambda: cpu_backend
        jaxgdn_plugins.sglang.stand_ins.clear()
        jaxgdn_plugins.warn_once.cache_clear()
        jaxgdn_plugins.say_once.cache_clear()
    yield Report()


def spoil(module, fault):
    """Makes one of SGLang's modules "broken" or "absent"."""

    def find_spec(name, path=None, target=None):
        if name == module:
            missing = "its_dependency" if fault == "broken" else name
            raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)

    if sys.modules.pop(module, None):
        package, _, member = module.rpartition(".")
        delattr(sys.modules[package], member)
    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def wait_for_the_host_cache(fault):
    """The name of the module that it then misses, if it raises."""
    sglang_engine.load_plugins()
    from jaxgdn.torch._engines.sglang import backend

    if fault:
        spoil("sglang.srt.model_executor.runner_backend_utils.hicache_graph_events", fault)
    try:
        return backend._wait_for_the_host_cache(0)
    except ModuleNotFoundError as error:
        return error.name


def start_with(module, fault):
    """The log and the hooks of a start with a module that is spoilt."""
    spoil(module, fault)
    keep_the_log()
    sglang_engine.load_plugins()
    return LINES, set(sglang_engine.srt("plugins.hook_registry.HookRegistry")._patched)


def pretend(release, fault=None):
    """Before anything else, makes this another release. `fault` names a method to get wrong."""
    import jaxgdn_plugins

    jaxgdn_plugins.Engine.installed = lambda self: release
    listen()
    if fault:
        kernels = sglang_engine.srt("layers.attention.linear.gdn_backend.GDNKernelDispatcher")
        original = getattr(kernels, fault)

        def with_another_decay(self, *args, **kwargs):
            name = "g" if "g" in kwargs else "A_log"
            return original(self, *args, **kwargs | {name: kwargs[name] - 3})

        setattr(kernels, fault, with_another_decay)
