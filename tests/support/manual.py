"""Runs the Python examples of a Markdown page, and holds them to what they claim.

An example makes a claim with `assert`, with a function of `np.testing`, or by printing. What it
prints must be the `text` block that follows it, in which `...` stands for any part of a line.
"""

import ast
import contextlib
import dataclasses
import io
import re

import jax
import pytest

EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)


@dataclasses.dataclass(frozen=True)
class Example:
    #: Its line numbers are those of the page.
    tree: ast.Module
    output: str

    @property
    def claims(self):
        return [node for node in ast.walk(self.tree) if is_claim(node)]


def is_claim(node):
    calls_numpy = isinstance(node, ast.Expr) and ast.unparse(node).startswith("np.testing.assert")
    return calls_numpy or isinstance(node, ast.Assert)


def examples_of(page):
    text = page.read_text()
    return [
        Example(ast.parse("\n" * text.count("\n", 0, found.start(1)) + found[1]), found[2] or "")
        for found in EXAMPLE.finditer(text)
    ]


class RecordClaims(ast.NodeTransformer):
    """Follows each claim with a statement that notes its line."""

    def visit(self, node):
        if is_claim(node):
            return [node, *ast.parse(f"__checked__.add({node.lineno})").body]
        return self.generic_visit(node)


def skip_unless_runnable(page):
    code = "\n".join(ast.unparse(example.tree) for example in examples_of(page))
    for module in {"torch", "transformers", "flax"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(module)
    if "shard_map" in code and len(jax.devices()) < 4:
        pytest.skip("the example needs four devices")


def run_examples(page):
    """Runs a page's examples in order. Returns their variables and the claims never reached."""
    skip_unless_runnable(page)
    variables, claims = {"__name__": page.stem, "__checked__": set()}, set()
    for example in examples_of(page):
        claims |= {claim.lineno for claim in example.claims}
        code = compile(RecordClaims().visit(example.tree), page, "exec", optimize=0)
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(code, variables)
        pattern = ".*".join(map(re.escape, example.output.split("...")))
        assert re.fullmatch(pattern, stdout.getvalue()), (
            f"{page.name}:{example.tree.body[0].lineno} printed {stdout.getvalue()!r}, "
            f"but the page shows {example.output!r}"
        )
    return variables, sorted(claims - variables["__checked__"])
