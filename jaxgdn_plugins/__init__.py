"""The entry points of jaxgdn's plug-ins for SGLang and vLLM.

An engine loads them in each of its processes, whether they are wanted or not, and may fork
afterwards. So this package imports nothing of jaxgdn or JAX until a model builds its layers.
"""

import functools
import importlib.metadata
import logging
import os
import sys
from typing import NamedTuple

SWITCH, STATES = "JAXGDN_PLUGIN", "JAXGDN_STATES"

# An engine configures its own loggers, and would drop or filter these lines.
log = logging.getLogger("jaxgdn")
log.addHandler(logging.StreamHandler(sys.stderr))
log.handlers[-1].setFormatter(logging.Formatter("jaxgdn %(levelname)s: %(message)s"))
log.setLevel(logging.INFO)
log.propagate = False
warn_once, say_once = functools.cache(log.warning), functools.cache(log.info)


class Engine(NamedTuple):
    name: str
    #: The releases whose code the plug-in was written for and tested against.
    releases: tuple[str, ...]
    takes_over: str

    def installed(self) -> str | None:
        """Its release, without the label of a local build."""
        try:
            return importlib.metadata.version(self.name.lower()).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            return None

    def is_tested(self) -> bool:
        """On any other release, the plug-in takes over only what agrees with the engine's own."""
        return self.installed() in self.releases

    def obstacle(self) -> str | None:
        """Why the plug-in leaves alone what it cannot compare with the engine's own."""
        if self.is_tested():
            return None
        return f"the plug-in has not been tested with {self.name} {self.installed()}"


SGLANG = Engine(
    "SGLang",
    ("0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1"),
    "conv, prefill, replay decode, verify with its commit, and the gated norm",
)
VLLM = Engine(
    "vLLM", ("0.35.0", "0.36.0"), "conv, prefill, decode, replay decode, verify, and the gated norm"
)


def is_on() -> bool:
    """Whether the user asked for the plug-ins."""
    switch, states = (os.environ.get(name, "") for name in (SWITCH, STATES))
    if switch not in ("", "0", "1"):
        warn_once(f"NOTHING IS HOOKED, because {SWITCH} must be 1 or 0, not {switch!r}")
    elif switch == "1" and states not in ("", "int8"):
        warn_once(f"NOTHING IS HOOKED, because {STATES} must be int8 or unset, not {states!r}")
        return False
    return switch == "1"


def wants_int8() -> bool:
    return os.environ.get(STATES) == "int8"


def refuse_int8(reason: str) -> None:
    if wants_int8():
        warn_once(f"{STATES}=int8 is refused, and the states stay floats, because {reason}")


def nothing_hooked(engine: Engine, reason: str) -> None:
    warn_once(f"NOTHING IS HOOKED, and {engine.name} runs on its own kernels, because {reason}")
