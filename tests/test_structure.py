"""The packages depend on one another only as docs/architecture.md says."""

import ast
import pathlib

import pytest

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
