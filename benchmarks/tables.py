"""Rewrites the tables of docs/performance.md from benchmarks/results/kernels.json.

    python -m benchmarks.tables

A table follows a comment that names its rows: `<!-- SUITE [VARIANT ...] -->`, with `-` for the
usual case.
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


def table(rows: Sequence[Row], suite: str, variants: Sequence[str]) -> str:
    cases: dict[str, dict[str, Row]] = {}
    for variant, row in itertools.product(variants, rows):
        if (row["suite"], row["variant"] or "-", row["timer"]) == (suite, variant, "kernel"):
            case = cases.setdefault(label(row), {})
            case[column(row)] = min(case.get(column(row), row), row, key=lambda r: r["us"])
    found = dict.fromkeys(name for case in cases.values() for name in case)
    others = [name for name in found if name.startswith("jaxgdn ")]
    peers = [name for name in LIBRARIES.values() if name in found]
    lines = [["Case", "jaxgdn", "Of limit", *peers, *["Ratio"] * bool(peers), *others]]
    lines[0] = [name.removeprefix("jaxgdn ") for name in lines[0]]
    lines.append(["---", *["---:"] * (len(lines[0]) - 1)])
    for name, case in cases.items():
        ours, times = case["jaxgdn"], {k: f"{row['us']:,.1f}" for k, row in case.items()}
        cells = [name, times["jaxgdn"], f"{ours['share']:.0%}", *(times.get(p, "") for p in peers)]
        if peers:
            ratio = min(case[p]["us"] for p in peers if p in case) / ours["us"]
            cells.append(f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**")
        lines.append([*cells, *(times.get(other, "") for other in others)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def updated_page() -> str:
    rows = json.loads(RESULTS.read_text())["rows"]
    return re.sub(
        r"(<!-- (\w+) (.*) -->\n)(?:\|.*\n)*",
        lambda match: match[1] + table(rows, match[2], match[3].split()),
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(updated_page())
