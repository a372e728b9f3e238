"""Every figure in the manual is that of the committed results, which only a whole run replaces."""

import json
import re
import shutil

import pytest

from benchmarks import figures, measured, tables


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.stem)
def test_the_tables_are_those_of_the_results(page):
    assert page.read_text() == tables.updated(page)


def test_the_chart_is_that_of_the_results():
    shown = re.findall(r">(\d\.\d\dx \w+)<", figures.CHART.read_text())
    assert shown == [caption for _, _, caption in figures.chart.bars()]


def test_every_result_has_a_part_that_makes_it():
    assert {file.stem for file in measured.FOLDER.iterdir()} == set(figures.PARTS)


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Runs the part `projected` in a copy, as if it gave `change` of its old rows."""
    monkeypatch.setattr(measured, "FOLDER", shutil.copytree(measured.FOLDER, tmp_path / "results"))
    monkeypatch.setattr(figures, "PAGES", [page := tmp_path / "page.md"])
    monkeypatch.setattr(figures, "CHART", tmp_path / "chart.svg")
    monkeypatch.setattr(figures, "has_a_gpu", lambda: True)
    page.write_text("Before.\n\n<!-- kernels projected - -->\n| Old |\n\nAfter.\n")

    def run(change):
        old = measured.load("projected")
        new = old | {"device": "NVIDIA B200", "rows": change(old["rows"])}
        monkeypatch.setattr(figures, "measure", lambda *_: [("projected", json.dumps(new))])
        return figures.main(["projected"]), page.read_text()

    return run


def test_a_part_rewrites_its_table_and_the_chart(rerun):
    status, page = rerun(
        lambda rows: [x | {"us": 2 + 2 * (x["subject"] == "jaxgdn")} for x in rows]
    )
    assert status == 0 and page.startswith("Before.") and page.endswith("|\n\nAfter.\n")
    assert "Old" not in page and "(B200)" in page and page.count("| 2.0 | **0.50** |") == 3
    assert figures.CHART.read_text().count("0.50x SGLang") == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda rows: [x for x in rows if x["subject"] == "jaxgdn"], "did not time sglang"),
        (lambda rows: [*rows, {"error": "a fault"}], "a fault"),
    ],
)
def test_a_run_without_a_peer_or_with_a_failure_replaces_nothing(rerun, change, reason, capsys):
    status, page = rerun(change)
    assert status == 1 and "B200" not in page and reason in capsys.readouterr().err


@pytest.mark.parametrize(("part", "reason"), [("attention", "unknown part"), ("moe", "NVIDIA GPU")])
def test_what_cannot_run_is_refused(part, reason, monkeypatch, capsys):
    monkeypatch.setattr(figures, "has_a_gpu", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        figures.main([part])
    assert reason in capsys.readouterr().err
