"""Rewrites the manual's tables of figures from benchmarks/results.

    python -m benchmarks.tables [RUN.json ...]

Each file of `jaxgdn bench` that is named is first merged into kernels.json: its rows replace the
ones of the same subject and case. Of a run under JAXGDN_EMULATE, only jaxgdn's own rows are kept.

A table follows a comment that names its rows: `<!-- SUITE [VARIANT ...] -->`, with `-` for the
usual case, or `<!-- jitted SUITE ... -->` for the calls from JAX. `<!-- prepared VARIANT ... -->`
is the prefill of peers that were given prepared inputs, `<!-- host -->` the host's time for an
eager call, `<!-- model -->` whole layers, and `<!-- limits -->` the memory limits.
`<!-- engine NAME [MODEL] -->` and `<!-- memory NAME -->` are a plug-in's, from NAME.json.
`<!-- serve -->` is the whole model of serve.json, and `<!-- portable SUITE [VARIANT ...] -->` the
portable kernels. `<!-- checkpoints STEPS -->` and `<!-- logits -->` are the errors of 8 bits.
"""

import itertools
import json
import pathlib
import re
import sys
from collections.abc import Sequence

from jaxgdn._bench import report
from jaxgdn._bench.runner import Row

ROOT = pathlib.Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs/performance.md", ROOT / "benchmarks/results/kernels.json"
PAGES = PAGE, *(ROOT / f"docs/{name}.md" for name in ("sglang", "vllm", "whole_model", "accuracy"))
#: The bfloat16 rate that an H100 sustains.
TENSOR_TFLOPS = 790
#: Starts the name of a figure of the plug-ins that is no time.
MEMORY = "KiB a request, "
LIBRARIES = {
    "sglang": "SGLang",
    "flashinfer": "FlashInfer",
    "fla": "FLA",
    "tileops": "TileOPs",
    "flashqla": "FlashQLA",
    "cudnn": "cuDNN",
    "flashkda": "FlashKDA",
}
#: SGLang's two ways to prepare MoE routing do different work, so each has a ratio of its own.
SORT, ALIGN = "SGLang sort", "SGLang align"
PORTABLE = "jaxgdn portable"
ABSENT = "| The results file has no such case |\n| --- |\n"


def column(row: Row) -> str:
    """A peer's releases and modes share one column, which shows the fastest."""
    subject: str = row["subject"]
    if row["suite"] == "moe" and subject.startswith("sglang"):
        return ALIGN if " align " in subject else SORT
    return LIBRARIES.get(re.split("[- ]", subject)[0], subject)


def label(row: Row) -> str:
    size = f"{row['batch']:,}" + (f" x {row['length']:,}" if row["length"] > 1 else "")
    state = "" if row["suite"] in ("prefill", "conv", "moe") else row["state"]
    return ", ".join(filter(None, (row["variant"], state, size)))


def time_of(row: Row) -> float:
    return row["us"]


def ratio(theirs: Row, ours: Row) -> str:
    return speed_up(theirs["us"] / ours["us"])


def speed_up(value: float) -> str:
    return f"{value:.2f}" if value >= 1 else f"**{value:.2f}**"


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    if not lines:
        return ABSENT
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def kernel_cases(
    rows: Sequence[Row], suite: str, variants: Sequence[str]
) -> dict[str, dict[str, Row]]:
    """By case, and then by column."""
    cases: dict[str, dict[str, Row]] = {}
    for variant, row in itertools.product(variants, rows):
        if (row["suite"], row["variant"] or "-", row["timer"]) == (suite, variant, "kernel"):
            case = cases.setdefault(label(row), {})
            case[column(row)] = min(case.get(column(row), row), row, key=time_of)
    return {name: case for name, case in cases.items() if "jaxgdn" in case}


def kernel_table(rows: Sequence[Row], suite: str, variants: Sequence[str]) -> str:
    cases = kernel_cases(rows, suite, variants)
    found = dict.fromkeys(name for case in cases.values() for name in case)
    others = [x for x in found if x.startswith("jaxgdn ") and not x.startswith(PORTABLE)]
    peers = [name for name in LIBRARIES.values() if name in found]
    groups = [[name] for name in (ALIGN, SORT) if name in found] + [peers] * bool(peers)
    compared = [name for group in groups for name in (*group, "Ratio")]
    header, lines = ["Case", "jaxgdn", "Of limit", *compared, *others], []
    for name, case in cases.items():
        ours, times = case["jaxgdn"], {k: f"{row['us']:,.1f}" for k, row in case.items()}
        cells = [name, times["jaxgdn"], f"{ours['share']:.0%}"]
        for group in groups:
            fastest = min((case[p] for p in group if p in case), key=time_of, default=None)
            cells += [*(times.get(p, "") for p in group), ratio(fastest, ours) if fastest else ""]
        lines.append([*cells, *(times.get(other, "") for other in others)])
    return markdown([name.removeprefix("jaxgdn ") for name in header], lines)


def portable_table(rows: Sequence[Row], suite: str, *variants: str) -> str:
    """The other tables have the rivals' times, so this one has only their ratios."""
    cases = {k: x for k, x in kernel_cases(rows, suite, variants).items() if PORTABLE in x}
    found = dict.fromkeys(name for case in cases.values() for name in case)
    peer = "FLA" if suite == "prefill" else "SGLang"
    rivals = {"jaxgdn": "Hopper's", "jaxgdn triton": "Our Triton", peer: peer}
    columns = [(PORTABLE, rival, title) for rival, title in rivals.items() if rival in found]
    columns.insert(0, (PORTABLE, "", "Portable"))
    for form in (name for name in found if name.startswith(f"{PORTABLE} as ")):
        columns += [(form, "", form.replace(f"{PORTABLE} as", "As")), (form, peer, peer)]

    def cell(case: dict[str, Row], ours: str, rival: str) -> str:
        if ours not in case or (rival and rival not in case):
            return ""
        return ratio(case[rival], case[ours]) if rival else f"{case[ours]['us']:,.1f}"

    lines = [[name, *(cell(case, *x[:2]) for x in columns)] for name, case in cases.items()]
    return markdown(["Case", *(title for *_, title in columns)], lines)


def jitted_table(rows: Sequence[Row], suites: Sequence[str]) -> str:
    cases: dict[str, dict[tuple[str, str], Row]] = {}
    for suite, row in itertools.product(suites, rows):
        if row["suite"] == suite and row["timer"] in ("call", "loop"):
            cases.setdefault(f"{suite}, {label(row)}", {})[row["timer"], row["subject"]] = row

    def cells(case: dict[tuple[str, str], Row], timer: str) -> list[str]:
        if (timer, "jaxgdn") not in case or (timer, "jaxgdn xla") not in case:
            return [""] * 3
        ours, xla = case[timer, "jaxgdn"], case[timer, "jaxgdn xla"]
        return [f"{ours['us']:,.1f}", f"{xla['us']:,.1f}", ratio(xla, ours)]

    header = ["Case", "Call", "XLA", "Ratio", "In a program", "XLA", "Ratio"]
    lines = [[name, *cells(case, "call"), *cells(case, "loop")] for name, case in cases.items()]
    return markdown(header, lines)


def model_table(rows: Sequence[Row]) -> str:
    found = {(label(x), x["subject"], x["timer"]): x for x in rows if x["suite"] == "model"}
    lines = []
    for name in dict.fromkeys(name for name, *_ in found):
        ours, xla = found[name, "jaxgdn", "loop"], found[name, "jaxgdn xla", "loop"]
        call = f"{found[name, 'jaxgdn', 'call']['us']:,.1f}"
        share = ours.get("share") or ours["tflops"] / TENSOR_TFLOPS
        times = (f"{x:,.1f}" for x in (share * ours["us"], ours["us"]))
        lines.append([name, *times, f"{share:.0%}", f"{xla['us']:,.1f}", ratio(xla, ours), call])
    return markdown(["Case", "Floor", "jaxgdn", "Of floor", "XLA", "Ratio", "Call"], lines)


def serve_table() -> str:
    cases, lines = json.loads(RESULTS.with_name("serve.json").read_text())["cases"], []
    for ours in (case for case in cases if case["backend"] == "mosaic"):
        rivals = [x for x in cases if (x["backend"], x["batch"]) == ("xla", ours["batch"])]
        cells = [f"{ours.get('checkpoint_dtype', 'float32')}, {ours['batch']}"]
        for rate in ("decode", "overall"):
            best = max(rival[rate] for rival in rivals)
            cells += [f"{ours[rate]:,.0f}", f"{best:,.0f}", speed_up(ours[rate] / best)]
        lines.append(cells)
    return markdown(["States, batch", "Decode", "XLA", "Ratio", "Overall", "XLA", "Ratio"], lines)


def checkpoints_table(steps: int) -> str:
    """GDN's errors in each format, and then int8's as a share of bfloat16's, in GDN and KDA."""
    rows = json.loads(RESULTS.with_name("checkpoint_accuracy.json").read_text())["rows"]
    gdn, kda = (
        {row["format"]: row["errors"] for row in rows if (row["kda"], row["steps"]) == (x, steps)}
        for x in (False, True)
    )
    lines = []
    for name in gdn["int8"]:
        shares = (x["int8"][name] / x["bfloat16"][name] for x in (gdn, kda))
        errors = (
            f"{errors[name]:.1e}".replace("e-0", "e-").replace("e+0", "e")
            for errors in gdn.values()
        )
        lines.append([name, *errors, *(f"**{x:.2f}**" if x > 1 else f"{x:.2f}" for x in shares)])
    return markdown(["Input", *gdn, "Share", "Share in KDA"], lines)


def logits_table() -> str:
    formats = json.loads(RESULTS.with_name("serve_accuracy.json").read_text())["formats"]
    lines = [[name, f"{x['error']:.2%}", f"{x['same_token']:.1%}"] for name, x in formats.items()]
    return markdown(["States", "Error of the logits", "Same likeliest token"], lines)


def engine_runs(engine: str, model: str = "") -> dict[str, Row]:
    """By release, and by model too unless one is named. Each has the figures "off" and "on"."""
    runs = json.loads(RESULTS.with_name(f"{engine}.json").read_text())
    chosen = {key: run for key, run in runs.items() if key.endswith(model)}
    return {key.partition("-")[2].removesuffix(model).strip(): run for key, run in chosen.items()}


def engine_table(runs: dict[str, Row]) -> str:
    def cells(run: Row, name: str) -> list[str]:
        off, on = run["off"].get(name), run["on"].get(name)
        return [f"{off:,.1f}", f"{on:,.1f}", speed_up(off / on)] if off else [""] * 3

    figures = {k: x for run in runs.values() for k, x in run["off"].items() if type(x) is float}
    names = [name for name in figures if not name.startswith(MEMORY)]
    names.sort(key=lambda name: name.startswith("host time"))
    header = [title for key in runs for title in (f"{key}: off", "on", "Ratio")]
    lines = [[name, *(x for run in runs.values() for x in cells(run, name))] for name in names]
    return markdown(["Case", *header], lines)


def memory_table(runs: dict[str, Row]) -> str:
    columns = [run[switch] for run in runs.values() for switch in ("off", "on")]
    names = [name for name in columns[0] if name.startswith(MEMORY)]
    header = [title for key in runs for title in (f"{key}: off", "on")]
    lines = [[name.removeprefix(MEMORY), *(f"{x[name]:,.0f}" for x in columns)] for name in names]
    return markdown(["Case", *header], lines)


def host_table(rows: Sequence[Row]) -> str:
    timed = [row for row in rows if row["timer"] == "host"]
    lines = [[row["subject"], f"{row['us']:.1f}"] for row in timed]
    return markdown(["Library", "Host time"], lines)


def limits_table(limits: dict[str, float]) -> str:
    names = {"read": "Reading", "update": "Updating in place"}
    return markdown(["Limit", "GB/s"], [[names[k], f"{rate:,.0f}"] for k, rate in limits.items()])


def merge(run: pathlib.Path) -> None:
    """The results keep their header, so their memory limits stay those of the full run."""
    header, new = (json.loads(file.read_text()) for file in (RESULTS, run))
    device, _, emulated = new["device"].partition(" as ")
    if device != header["device"]:
        raise ValueError(f"{run} is of {device}, and the results of {header['device']}")
    if emulated:
        subject = {"subject": f"{PORTABLE} as {emulated}"}
        new["rows"] = [row | subject for row in new["rows"] if row["subject"] == "jaxgdn"]
    limits = header["memory_limit_gbps"]
    rows = [*header.pop("rows"), *(report.with_rates(row, limits) for row in new["rows"])]
    latest = {(row["subject"], row["timer"], report.case_of(row)): row for row in rows}
    report.write(RESULTS, header, list(latest.values()))


def updated_page(page: pathlib.Path = PAGE) -> str:
    results = json.loads(RESULTS.read_text())
    rows = results["rows"]
    if failed := [row for row in rows if "error" in row]:  # Leaving a peer out would flatter us.
        raise ValueError(f"{RESULTS.name} has {len(failed)} failed cases, such as {failed[0]}")
    prepared = [row for row in rows if row["subject"].endswith(" prepared")]
    rows = [row for row in rows if row not in prepared]

    def table(kind: str, *names: str) -> str:
        if kind == "prepared":
            ours = [row for row in rows if row["subject"] == "jaxgdn"]
            return kernel_table([*ours, *prepared], "prefill", names)
        if kind == "engine":
            return engine_table(engine_runs(*names))
        if kind == "memory":
            return memory_table(engine_runs(*names))
        if kind == "model":
            return model_table(rows)
        if kind == "serve":
            return serve_table()
        if kind == "portable":
            return portable_table(rows, *names)
        if kind == "checkpoints":
            return checkpoints_table(int(*names))
        if kind == "logits":
            return logits_table()
        if kind == "host":
            return host_table(rows)
        if kind == "limits":
            return limits_table(results["memory_limit_gbps"])
        return jitted_table(rows, names) if kind == "jitted" else kernel_table(rows, kind, names)

    pattern = r"(<!-- (.*) -->\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: match[1] + table(*match[2].split()), page.read_text())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        merge(pathlib.Path(name))
    for page in PAGES:
        page.write_text(updated_page(page))
