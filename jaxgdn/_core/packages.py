"""Whether the optional packages of the Triton backend are there, and work together."""

import functools
import importlib
import importlib.util

import jax


def triton_obstacle(from_torch: bool = False) -> str | None:
    """Torch callers use Triton's own launcher, so only JAX callers need jax-triton."""
    modules = ["triton"] if from_torch else ["triton", "jax_triton"]
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        fix = "triton" if from_torch else "jaxgdn's `triton` extra, on Python 3.12 or newer"
        return f"the triton backend needs {' and '.join(missing)}: install {fix}"
    if failure := next(filter(None, map(import_failure, modules)), None):
        fix = "reinstall triton" if from_torch else "install Triton 3.7 or newer for jax-triton"
        return f"the triton backend needs {failure}: {fix}"
    if from_torch:
        return None
    bridge = importlib.import_module("jax_triton")
    if bridge.__version_info__ <= (0, 4, 1) and jax.__version_info__ >= (0, 12):
        return (
            f"jax-triton {bridge.__version__} does not work with JAX {jax.__version__}: "
            "for the triton backend, install JAX 0.11.2"
        )
    return None


@functools.cache
def import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # Packages that do not match can fail in any way.
        return f"{module}, which fails to import ({type(error).__name__}: {error})"
    return None
