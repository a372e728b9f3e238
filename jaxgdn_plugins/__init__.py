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

SWITCH = "JAXGDN_PLUGIN"

# An engine configures its own loggers, and would drop or filter these lines.
log = logging.getLogger("jaxgdn")
log.addHandler(logging.StreamHandler(sys.stderr))
log.handlers[-1].setFormatter(logging.Formatter("jaxgdn %(levelname)s: %(message)s"))
log.setLevel(logging.INFO)
log.propagate = False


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

    def obstacle(self) -> str | None:
        if (release := self.installed()) in self.releases:
            return None
        known = f"the plug-in knows only {self.name} {' and '.join(self.releases)}"
        return f"{known}, and this is {release or 'a copy that is not installed'}"


SGLANG = Engine(
    "SGLang",
    ("0.5.19", "1.0.1"),
    "conv, prefill, decode, replay decode, verify with its commit, and the gated norm",
)
VLLM = Engine(
    "vLLM", ("0.35.0",), "conv, prefill, decode, replay decode, verify, and the gated norm"
)


def is_on() -> bool:
    """Whether the user asked for the plug-ins."""
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        warn_once(f"NOTHING IS HOOKED, because {SWITCH} must be 1 or 0, not {value!r}")
    return value == "1"


def should_hook(engine: Engine) -> bool:
    if not is_on():
        return False
    if obstacle := engine.obstacle():
        nothing_hooked(engine, obstacle)
    return not obstacle


def nothing_hooked(engine: Engine, reason: str) -> None:
    warn_once(f"NOTHING IS HOOKED, and {engine.name} runs on its own kernels, because {reason}")


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


@functools.cache
def say_once(message: str) -> None:
    log.info(message)
