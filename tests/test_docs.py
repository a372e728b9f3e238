"""The manual's code runs, and what it names exists."""

import pathlib
import re

import jax
import pytest

import jaxgdn
from benchmarks import tables

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.stem)
def test_examples_run(page):
    code = code_of(page)
    for module in {"torch", "transformers", "flax"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(module)
    if page.stem == "sharding" and len(jax.devices()) < 4:
        pytest.skip("the example needs four devices")
    exec(compile(code, page, "exec"), {"__name__": page.stem})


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
        for package in ("jaxgdn", "interop")
        for file in ROOT.glob(f"{package}/**/*.py")
    )
    cells = re.findall(r"^\| (`[^`].*?) \|", (ROOT / "docs/errors.md").read_text(), re.M)
    phrases = [p for cell in cells for p in re.findall(r"`(.*?)`", re.sub(r"\(.*?\)", "", cell))]
    assert len(phrases) > 30 and [phrase for phrase in phrases if phrase not in source] == []


def test_the_timings_are_those_of_the_committed_results():
    assert tables.PAGE.read_text() == tables.updated_page()
