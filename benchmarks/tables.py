"""Rewrites the tables of docs/performance.md from benchmarks/results/kernels.json.

    python -m benchmarks.tables

A table follows a comment that names its rows: `<!-- SUITE [VARIANT ...] -->`, with `-` for the
usual case, or `<!-- jitted SUITE ... -->` for the calls from JAX.
"""

import itertools
import json
import pathlib
import re
from collections.abc import Sequence

from jaxgdn._bench.runner import Row

ROOT = pathlib.Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs/performance.md", ROOT / "benchmarks/results/kernels.json"
LIBRARIES = {"sglang": "SGLang", "flashinfer": "FlashInfer", "fla": "FLA"}


def column(row: Row) -> str:
    """A peer's releases and modes share one column, which shows the fastest."""
    return LIBRARIES.get(re.split("[- ]", row["subject"])[0], row["subject"])


def label(row: Row) -> str:
    size = f"{row['batch']:,}" + (f" x {row['length']:,}" if row["length"] > 1 else "")
    state = "" if row["suite"] in ("prefill", "moe") else row["state"]
    return ", ".join(filter(None, (row["variant"], state, size)))


def ratio(theirs: Row, ours: Row) -> str:
    value = theirs["us"] / ours["us"]
    return f"{value:.2f}" if value >= 1 else f"**{value:.2f}**"


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def kernel_table(rows: Sequence[Row], suite: str, variants: Sequence[str]) -> str:
    cases: dict[str, dict[str, Row]] = {}
    for variant, row in itertools.product(variants, rows):
        if (row["suite"], row["variant"] or "-", row["timer"]) == (suite, variant, "kernel"):
            case = cases.setdefault(label(row), {})
            case[column(row)] = min(case.get(column(row), row), row, key=lambda r: r["us"])
    found = dict.fromkeys(name for case in cases.values() for name in case)
    others = [name for name in found if name.startswith("jaxgdn ")]
    peers = [name for name in LIBRARIES.values() if name in found]
    header, lines = ["Case", "jaxgdn", "Of limit", *peers, *["Ratio"] * bool(peers), *others], []
    for name, case in cases.items():
        ours, times = case["jaxgdn"], {k: f"{row['us']:,.1f}" for k, row in case.items()}
        cells = [name, times["jaxgdn"], f"{ours['share']:.0%}", *(times.get(p, "") for p in peers)]
        if peers:
            fastest = min((case[p] for p in peers if p in case), key=lambda row: row["us"])
            cells.append(ratio(fastest, ours))
        lines.append([*cells, *(times.get(other, "") for other in others)])
    return markdown([name.removeprefix("jaxgdn ") for name in header], lines)


def jitted_table(rows: Sequence[Row], suites: Sequence[str]) -> str:
    cases: dict[str, dict[tuple[str, str], Row]] = {}
    for suite, row in itertools.product(suites, rows):
        if row["suite"] == suite and row["timer"] in ("call", "loop"):
            cases.setdefault(f"{suite}, {label(row)}", {})[row["timer"], row["subject"]] = row

    def cells(case: dict[tuple[str, str], Row], timer: str) -> list[str]:
        if (timer, "jaxgdn") not in case:
            return [""] * 3
        ours, xla = case[timer, "jaxgdn"], case[timer, "jaxgdn xla"]
        return [f"{ours['us']:,.1f}", f"{xla['us']:,.1f}", ratio(xla, ours)]

    header = ["Case", "Call", "XLA", "Ratio", "In a program", "XLA", "Ratio"]
    lines = [[name, *cells(case, "call"), *cells(case, "loop")] for name, case in cases.items()]
    return markdown(header, lines)


def updated_page() -> str:
    rows = json.loads(RESULTS.read_text())["rows"]

    def rewritten(match: re.Match[str]) -> str:
        kind, *names = match[2].split()
        table = jitted_table(rows, names) if kind == "jitted" else kernel_table(rows, kind, names)
        return match[1] + table

    return re.sub(r"(<!-- (.*) -->\n)(?:\|.*\n)*", rewritten, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(updated_page())
