"""The packages depend on one another only as docs/architecture.md says."""

import ast
import dataclasses
import inspect
import os
import pathlib
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jaxgdn
from jaxgdn._ops.recurrent.decode import DECODE

ROOT = pathlib.Path(__file__).parent.parent


def imports(place):
    files = [*(ROOT / place).rglob("*.py")] or [ROOT / place]
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("place", "forbidden", "allowed"),
    [
        ("pallas_kernels", ("jaxgdn", "interop", "torch"), ()),
        ("pallas_kernels/spec", ("jax.experimental", "pallas_kernels"), ("pallas_kernels.spec",)),
        ("jaxgdn/_core", ("jaxgdn",), ("jaxgdn._core",)),
        ("jaxgdn/_state", ("jaxgdn",), ("jaxgdn._core", "jaxgdn._state")),
        ("jaxgdn/_ops", ("jaxgdn",), ("jaxgdn._core", "jaxgdn._state", "jaxgdn._ops")),
        ("jaxgdn/_models", ("jaxgdn._generation", "jaxgdn._cli", "torch", "transformers"), ()),
        ("interop", ("jaxgdn", "pallas_kernels"), ()),
        (
            "jaxgdn_plugins",
            ("jax", "torch", "interop", "pallas_kernels"),
            ("jaxgdn_plugins", "jaxgdn.torch._engines."),
        ),
    ],
)
def test_what_each_layer_imports(place, forbidden, allowed):
    names = set(imports(place))
    assert names and not {x for x in names if x.startswith(forbidden) and not x.startswith(allowed)}


def test_references_know_no_kernel():
    names = {name for file in ROOT.glob("jaxgdn/_ops/*/*reference.py") for name in imports(file)}
    of_kernels = {name for name in names if name.startswith("pallas_kernels")}
    assert of_kernels and all(".spec." in name for name in of_kernels)


def test_decode_reaches_its_implementation_in_few_frames(monkeypatch):
    reference, files = DECODE.backends["xla"], []

    def spy(*operands, **options):
        files.extend(x.filename for x in inspect.stack() if x.filename.startswith(ours))
        return reference.implementation(*operands, **options)

    ours = str(ROOT / "jaxgdn")
    monkeypatch.setitem(DECODE.backends, "xla", dataclasses.replace(reference, implementation=spy))
    gate, pool = jnp.zeros((1, 1)), jnp.zeros((1, 1, 7, 11))  # No other test has these sizes.
    jaxgdn.decode(jnp.ones((1, 29)), gate, gate, gate[0], gate[0], pool, [0], backend="xla")
    assert 0 < len(files) <= 4 and files == sorted(files, key=files.index)


def test_private_names_of_jax_are_in_one_file():
    packages = "jaxgdn", "jaxgdn_plugins", "pallas_kernels", "interop"
    files = [x for name in packages for x in (ROOT / name).rglob("*.py")]
    assert [x.name for x in files if "jax._src" in x.read_text()] == ["jax_private.py"]


def test_xla_does_without_them():
    code = """
import jax, jax.numpy as jnp
from interop import jax_private
jax_private._find = lambda module, path: None
import jaxgdn
one, pool = jnp.ones((1, 1)), jnp.zeros((1, 1, 1, 1))
out, _ = jax.jit(jaxgdn.decode)(jnp.ones((1, 3)), one, one, one[0], one[0], pool, [0])
print(f"{out.item():.3f}")
"""
    on_a_cpu = {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | on_a_cpu
    )
    assert printed == b"0.731\n"  # The sigmoid of 1.
