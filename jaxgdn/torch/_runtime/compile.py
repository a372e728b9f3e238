"""The second step of a direct launch: the kernels for a plan, compiled once for all sizes."""

import functools
import threading
from typing import Any, NamedTuple

import torch

from interop import plugin
from interop.schedule import Schedule, schedule
from jaxgdn._core.operation import Program


class Form(NamedTuple):
    """All that is compiled into a call's kernels."""

    program: Program
    types: tuple[Any, ...]
    #: See `target.fixed`.
    choices: tuple[Any, ...]


class Compiled:
    """Threads that want the same form wait for one compile, and hold up no others."""

    def __init__(self, form: Form, device: int) -> None:
        self._form, self._device, self._lock = form, device, threading.Lock()
        self._result: tuple[Schedule, list[plugin.Launcher]] | None = None

    def get(self) -> tuple[Schedule, list[plugin.Launcher]]:
        with self._lock:
            if self._result is None:
                program, types, choices = self._form
                lowered = schedule(lambda x: program.apply(x, iter(choices)), list(types))
                with torch.cuda.device(self._device):
                    launchers = [plugin.load(module, self._device) for module, _ in lowered.kernels]
                self._result = lowered, launchers
            return self._result


compiled = functools.lru_cache(maxsize=1024)(Compiled)
