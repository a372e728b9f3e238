"""Notes whose kernels run in SGLang's process, and what the plug-in says and compiles there."""

import contextlib
import functools
import logging
import os
import sys
from types import SimpleNamespace

import sglang_engine
import triton_cpu

LINES, ENGINE_KERNELS, OPERATIONS = [], set(), set()


class Report(SimpleNamespace):
    def started(self):
        """Nothing before this counts as serving, and nothing after it may compile."""
        self.compiled_at_start = compiled_forms()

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


def spy(owner, method, note):
    original = getattr(owner, method)

    def noting(self, *args, **kwargs):
        note(self)
        return original(self, *args, **kwargs)

    setattr(owner, method, noting)


@functools.cache
def listen():
    """Call it before SGLang loads its plug-ins."""
    handler = logging.Handler()
    handler.emit = lambda record: LINES.append(f"{record.levelname}: {record.getMessage()}")
    logging.getLogger("jaxgdn").addHandler(handler)
    sglang_engine.start()

    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    triton_cpu.skip_autotuning()
    for kind in (InterpretedFunction, JITFunction):
        spy(kind, "run", lambda kernel: ENGINE_KERNELS.add(kernel.fn.__name__))
    if os.environ.get("JAXGDN_PLUGIN") == "1":
        from jaxgdn.torch._plugins import serving
        from jaxgdn.torch._runtime import bridge, rehearsal

        def note(call):
            if not rehearsal.CURRENT.get():
                OPERATIONS.add(call.operation.name)

        spy(bridge.Bridge, "_run", note)
        serving.BACKEND = "mosaic" if sglang_engine.ON_GPU else "xla"


@contextlib.contextmanager
def watch():
    listen()
    try:
        yield Report()
    finally:
        for notes in (LINES, ENGINE_KERNELS, OPERATIONS):
            notes.clear()
