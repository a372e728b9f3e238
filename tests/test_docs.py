"""The manual's examples do what they claim, and what the manual names exists."""

import ast
import functools
import inspect
import pathlib
import re

import pytest
from manual import examples_of, run_examples

import jaxgdn

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def check_examples(page):
    """Every example but a page's set-up makes a claim, and every claim is reached and true."""
    examples = examples_of(page)
    for example in examples[1:] or examples:
        line = example.tree.body[0].lineno
        assert example.claims or example.output, f"the example at line {line} claims nothing"
    _, unchecked = run_examples(page)
    assert not unchecked, f"the claims at lines {unchecked} are never reached"


@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.stem)
def test_examples_do_what_they_claim(page):
    check_examples(page)


@pytest.mark.parametrize(
    ("code", "output", "complaint"),
    [
        ("assert 1 + 1 == 3, 'false'", None, "false"),
        ("import numpy as np\nnp.testing.assert_allclose(1.0, 1.1)", None, "Not equal"),
        ("print(1 + 1)", "3", "the page shows"),
        ("print('a\\nb')", "...", "the page shows"),
        ("x = 2", "2", "the page shows"),
        ("print(2)\nassert True", None, "the page shows"),
        ("x = 1 + 1  # 3", None, "claims nothing"),
        ("def never_called():\n    assert False", None, r"lines \[3\] are never reached"),
    ],
)
def test_a_false_or_empty_claim_fails(code, output, complaint, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{code}\n```\n" + (f"\n```text\n{output}\n```\n" if output else ""))
    with pytest.raises(AssertionError, match=complaint):
        check_examples(page)


def test_the_readme_fails_with_a_wrong_count(tmp_path):
    page = tmp_path / "README.md"
    page.write_text(PAGES[0].read_text().replace("[8, 8]", "[8, 9]"))
    with pytest.raises(AssertionError, match=r"printed 'new tokens: \[8, 8\]"):
        check_examples(page)


def test_the_listed_signatures_are_the_real_ones():
    """The API page may leave out options, but what it lists has the right order and defaults."""
    torch_api = pytest.importorskip("jaxgdn.torch")
    text = (ROOT / "docs/api.md").read_text().replace("*tokens", "qkv, a, b, A_log, dt_bias")
    calls = re.findall(r"`([\w.]+)\((.+?)\)`", text)
    assert len(calls) > 30
    for name, listed in calls:
        module = jaxgdn if hasattr(jaxgdn, name.split(".")[0]) else torch_api
        real = inspect.signature(functools.reduce(getattr, name.split("."), module)).parameters
        parts = [part.lstrip("*").partition("=") for part in listed.split(", ") if part != "..."]
        positional = [key for key, equals, _ in parts if not equals]
        assert [key for key in real if key != "self"][: len(positional)] == positional, name
        for key, _, default in parts:
            assert key in real, name
            assert not default or ast.literal_eval(default) == real[key].default, (name, key)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_documented():
    torch_api = pytest.importorskip("jaxgdn.torch")
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    assert {*jaxgdn.__all__, *jaxgdn.sharding.__all__, *torch_api.__all__} - words == set()


def test_the_listed_errors_exist():
    source = " ".join(
        file.read_text()
        for package in ("jaxgdn", "jaxgdn_plugins", "interop", "pallas_kernels")
        for file in ROOT.glob(f"{package}/**/*.py")
    )
    cells = re.findall(r"^\| (`[^`].*?) \|", (ROOT / "docs/errors.md").read_text(), re.M)
    phrases = [p for cell in cells for p in re.findall(r"`(.*?)`", re.sub(r"\(.*?\)", "", cell))]
    assert len(phrases) > 30 and [phrase for phrase in phrases if phrase not in source] == []
