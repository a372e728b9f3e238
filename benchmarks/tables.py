"""The manual's tables of figures.

A comment such as `<!-- kernels replay - kda -->` names a function here and its arguments. The lines
from there to the next blank one are that function's result. `-` is the variant of the usual case.
"""

import pathlib
import re
from collections.abc import Callable, Sequence

from benchmarks import measured
from benchmarks.measured import ALIGN, PEERS, SORT, gpu, label, load
from jaxgdn._bench.runner import Row

TABLES: dict[str, Callable[..., str]] = {}
#: Starts the name of a figure of the plug-ins that is no time.
MEMORY = "KiB a request, "
PORTABLE = "jaxgdn portable"


def updated(page: pathlib.Path) -> str:
    def made(match: re.Match[str]) -> str:
        name, *arguments = match[2].split()
        return match[1] + TABLES[name](*arguments)

    return re.sub(r"^(<!-- (.*) -->\n)(?:.+\n)*", made, page.read_text(), flags=re.M)


def table(function: Callable[..., str]) -> Callable[..., str]:
    return TABLES.setdefault(function.__name__, function)


def markdown(device: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    header, rule = [f"{header[0]} ({device})", *header[1:]], ["---", *["---:"] * len(header[1:])]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def time(row: Row | None) -> str:
    return f"{row['us']:,.1f}" if row else ""


def ratio(theirs: Row | None, ours: Row) -> str:
    return speed_up(theirs["us"] / ours["us"]) if theirs else ""


def speed_up(value: float) -> str:
    return f"{value:.2f}" if value >= 1 else f"**{value:.2f}**"


def error(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


@table
def headline() -> str:
    x = dict(measured.live())["Decode, batch 256"]
    best = x["on"] / measured.strongest_server(x)
    return (
        f"With one variable set, a live SGLang server decodes **{x['on'] / x['off']:.2f} times** "
        f"as fast as by default, and {best:.2f} times\nas fast as with its best flags for float32 "
        f"states. 8-bit states make that {x['int8'] / x['off']:.2f} times the default. This is\n"
        f"at batch 256, for Qwen3.5-4B's sizes, on one {gpu('live_speed')}.\n"
    )


@table
def live_speed(engine: str = "SGLang", part: str = "live_speed") -> str:
    def cell(rates: dict[str, int], side: str) -> str:
        if side not in rates:
            return ""
        gain = "" if side == "off" else f" ({speed_up(rates[side] / rates['off'])})"
        return f"{rates[side]:,}{gain}"

    names = {
        "off": f"{engine}'s defaults, float32",
        "off-replay": f"{engine}'s own replay, float32",
        "on": "**The plug-in**, float32",
        "off-bfloat16": f"{engine}, bfloat16",
        "off-bfloat16-replay": f"{engine}'s own replay, bfloat16",
        "on-bfloat16": "**The plug-in**, bfloat16",
        "int8": "**The plug-in**, `int8`",
    }
    cases = dict(measured.live(part))
    lines = [[name, *(cell(x, side) for x in cases.values())] for side, name in names.items()]
    return markdown(gpu(part), ["Tokens a second", *cases], [x for x in lines if any(x[1:])])


@table
def live_start() -> str:
    gdn, kda = (f"{x['off']:.1f} to {x['on']:.1f}" for x in load("live_start")["rows"])
    return (
        f"On warm caches and an {gpu('live_start')}, the plug-in takes a start from {gdn} seconds "
        f"for that GDN model, and\nfrom {kda} for a small KDA model.\n"
    )


@table
def live_check(part: str = "live_check") -> str:
    rows = load(part)["rows"]
    lines = [
        ["Mean", *(f"{x['mean']:.3f}" for x in rows)],
        ["Mean of second turns", *(f"{x['means']['second turn']:.3f}" for x in rows)],
        ["Largest", *(f"{x['max']:.2f}" for x in rows)],
    ]
    return markdown(gpu(part), ["Error", *(f"`{x['case']}`" for x in rows)], lines)


@table
def kernels(suite: str, *variants: str, prepared: bool = False) -> str:
    cases, lines = measured.kernels(suite, variants, prepared), []
    found = dict.fromkeys(name for case in cases.values() for name in case)
    ours = [name for name in found if name.startswith("jaxgdn ") and name != PORTABLE]
    peers = [name for name in PEERS.values() if name in found]
    groups = [[name] for name in (ALIGN, SORT) if name in found] + [peers] * bool(peers)
    for name, case in cases.items():
        cells = [name, time(case["jaxgdn"]), f"{case['jaxgdn']['share']:.0%}"]
        for group in groups:
            fastest = measured.strongest({x: case[x] for x in group if x in case})
            cells += [*(time(case.get(x)) for x in group), ratio(fastest, case["jaxgdn"])]
        lines.append([*cells, *(time(case.get(x)) for x in ours)])
    header = ["Case", "jaxgdn", "Of limit", *(x for group in groups for x in (*group, "Ratio"))]
    return markdown(gpu(suite), [*header, *(x.removeprefix("jaxgdn ") for x in ours)], lines)


@table
def prepared(*variants: str) -> str:
    return kernels("prefill", *variants, prepared=True)


@table
def portable(*suites: str) -> str:
    lines = []
    for suite in suites:
        for name, case in measured.kernels(suite, ["-", "kda"][: 1 + (suite == "prefill")]).items():
            if (
                (ours := case.get(PORTABLE))
                and ours["state"] == "float32"
                and ours["batch"] in (1, 256)
            ):
                others = case["jaxgdn"], case.get("jaxgdn triton"), measured.strongest(case)
                lines.append([f"{suite}, {name}", time(ours), *(ratio(x, ours) for x in others)])
    header = ["Case", "Portable", "Hopper's", "Our Triton", "Fastest peer"]
    return markdown(gpu(*suites), header, lines)


@table
def second_gpu(part: str, *selections: str) -> str:
    """Each selection is SUITE:VARIANT:BATCHES."""
    lines = []
    for suite, variant, batches in (selection.split(":") for selection in selections):
        for name, case in measured.kernels(suite, [variant], part=part).items():
            ours, peer = case["jaxgdn"], measured.strongest(case)
            if str(ours["batch"]) in batches.split(","):
                fastest = [measured.library(peer) if peer else "", time(peer), ratio(peer, ours)]
                lines.append([f"{suite}, {name}", time(ours), f"{ours['share']:.0%}", *fastest])
    return markdown(
        gpu(part), ["Case", "jaxgdn", "Of limit", "Fastest peer", "Time", "Ratio"], lines
    )


def _from_jax(suite: str) -> dict[str, dict[tuple[str, str], Row]]:
    """By case, and then by timer and subject."""
    cases: dict[str, dict[tuple[str, str], Row]] = {}
    for row in load(suite)["rows"]:
        if row["timer"] in ("call", "loop"):
            cases.setdefault(label(row), {})[row["timer"], row["subject"]] = row
    return cases


@table
def jitted(*suites: str) -> str:
    def cells(case: dict[tuple[str, str], Row], timer: str) -> list[str]:
        ours, xla = case.get((timer, "jaxgdn")), case.get((timer, "jaxgdn xla"))
        return [time(ours), time(xla), ratio(xla, ours) if ours else ""]

    lines = [
        [f"{suite}, {name}", *cells(case, "call"), *cells(case, "loop")]
        for suite in suites
        for name, case in _from_jax(suite).items()
    ]
    header = ["Case", "Call", "XLA", "Ratio", "In a program", "XLA", "Ratio"]
    return markdown(gpu(*suites), header, lines)


@table
def training(library: str) -> str:
    """Forward and backward, from "torch" or from "JAX". MiB are the temporaries."""
    timer, cases = {"torch": "kernel", "JAX": "call"}[library], dict[str, dict[str, Row]]()
    for row in load("training")["rows"]:
        if row["timer"] == timer:
            case, name = cases.setdefault(label(row), {}), measured.library(row)
            case[name] = min(case.get(name, row), row, key=lambda x: x["us"])
    peers = [name for name in PEERS.values() if any(name in case for case in cases.values())]
    xla = ["jaxgdn xla"] * any("jaxgdn xla" in case for case in cases.values())

    def cells(row: Row | None) -> list[str]:
        return [time(row), f"{row['temporary_mib']:,.0f}" if row else ""]

    lines = [
        [
            name,
            *(x for subject in ("jaxgdn", *peers) for x in cells(case.get(subject))),
            ratio(measured.strongest(case), case["jaxgdn"]),
            *(time(case.get(x)) for x in xla),
        ]
        for name, case in cases.items()
    ]
    header = [x for subject in ("jaxgdn", *peers) for x in (subject, "MiB")]
    return markdown(gpu("training"), ["Case", *header, "Ratio", *["XLA"] * len(xla)], lines)


@table
def transformers_training() -> str:
    names = {"torch": "Unpatched", "fla": "With FLA", "fla-whole": "With FLA's conv and norm too"}
    names["jaxgdn"] = "`patch_transformers`"
    rows = {row["library"]: row for row in load("transformers_training")["rows"]}
    lines = [
        [x, f"{rows[key]['ms']:.1f}", f"{rows[key]['peak_mib']:,}"] for key, x in names.items()
    ]
    return markdown(gpu("transformers_training"), ["Model", "A step, ms", "Peak MiB"], lines)


@table
def losses() -> str:
    """Means over 20 steps."""
    names = {"patched": "Patched", "unpatched": "Unpatched", "float32": "Unpatched, in float32"}
    results, ends = load("transformers_training"), (20, 50, 100, 200)
    gaps = results["largest_gaps_to_unpatched"]
    lines = [
        [
            name,
            *(f"{sum(results['losses'][key][end - 20 : end]) / 20:.3f}" for end in ends),
            f"{gaps[key]:.3f}" if key in gaps else "",
        ]
        for key, name in names.items()
    ]
    header = ["Loss", *(f"To step {end}" for end in ends), "Largest gap in a step"]
    return markdown(gpu("transformers_training"), header, lines)


@table
def model() -> str:
    lines = []
    for name, case in _from_jax("model").items():
        ours, xla = case["loop", "jaxgdn"], case["loop", "jaxgdn xla"]
        share = ours.get("share")
        floor = [f"{share * ours['us']:,.1f}", f"{share:.0%}"] if share else ["", ""]
        call = time(case["call", "jaxgdn"])
        lines.append([name, time(ours), *floor, time(xla), ratio(xla, ours), call])
    header = ["Case", "jaxgdn", "Floor", "Of floor", "XLA", "Ratio", "Call"]
    return markdown(gpu("model"), header, lines)


@table
def host() -> str:
    rows = [row for row in load("decode")["rows"] if row["timer"] == "host"]
    return markdown(
        gpu("decode"), ["Library", "Host time"], [[x["subject"], time(x)] for x in rows]
    )


@table
def generate() -> str:
    def line(case: Row) -> list[str]:
        name = [case["model"], f"batch {case['batch']}", case["checkpoint_dtype"]]
        name += ["MTP"] * bool(case["drafts"])
        share = f"{case['decode'] / case['floor']:.0%}" if case["floor"] else ""
        rates = f"{case['decode']:,.0f}", share, f"{case['overall']:,.0f}"
        return [", ".join(filter(None, name)), f"{case['prompt_tokens']:,}", *rates]

    header = ["Case", "Prompt", "Decode", "Of limit", "Overall"]
    return markdown(gpu("generate"), header, [*map(line, load("generate")["cases"])])


@table
def generate_start() -> str:
    lines = [
        [f"`--drafts {row['drafts']}`", f"{row['cold']:.0f}", f"{row['cached']:.0f}"]
        for row in load("generate_start")["rows"]
    ]
    return markdown(gpu("generate_start"), ["Seconds", "Empty cache", "Next process"], lines)


@table
def transformers() -> str:
    names = {"torch": "Unpatched", "fla": "With FLA", "jaxgdn": "`patch_transformers`"}
    rows = {(x["library"], x["batch"]): x for x in load("transformers")["rows"]}
    columns = [(rate, batch) for rate in ("prefill", "decode") for batch in (1, 16)]
    lines = [
        [name, *(f"{rows[key, batch][rate]:,}" for rate, batch in columns)]
        for key, name in names.items()
    ]
    header = ["Model", *(f"{rate.title()}, batch {batch}" for rate, batch in columns)]
    return markdown(gpu("transformers"), header, lines)


@table
def compiling() -> str:
    found, suites = load("resources"), ["decode", "layer", "replay", "verify", "moe", "prefill"]
    lines = [
        [name, *(f"{found[f'first_calls_{key}'][x]:.1f}" for x in suites), f"{warm_up:.1f}"]
        for key, name in (("cold", "With an empty cache"), ("cached", "In the next process"))
        for warm_up in [found[f"warm_up_{key}"]["seconds"]]
    ]
    device = f"{gpu('resources')}, {found['cores']} cores"
    return markdown(device, ["Seconds", *suites, "`warm_up`"], lines)


@table
def temporaries() -> str:
    found = load("temporaries")
    names = {"prefill_mib": "GDN prefill", "kda_prefill_mib": "KDA prefill", "moe_mib": "MoE prep"}
    lines = [[name, *(f"{x:,.1f}" for x in found[key].values())] for key, name in names.items()]
    header = ["MiB", *(f"{int(n):,} tokens" for n in found["moe_mib"])]
    return markdown(gpu("temporaries"), header, lines)


def _plugin_runs(engine: str) -> dict[str, tuple[Row, Row]]:
    """By release and model, the figures with the plug-in off and on."""
    runs: dict[str, tuple[Row, Row]] = {}
    for row in load(engine)["rows"]:
        name = f"{row['release'].partition('-')[2]} {row['model']}"
        runs.setdefault(name, ({}, {}))[row["plugin"]].update(row["figures"])
    return runs


@table
def plugin(engine: str, *kinds: str) -> str:
    runs = _plugin_runs(engine)
    times = {name for off, _ in runs.values() for name, x in off.items() if type(x) is float}
    names = [x for x in next(iter(runs.values()))[0] if x in times and x.startswith(kinds)]

    def cells(off: Row, on: Row, name: str) -> list[str]:
        return [f"{on[name]:,.1f}", speed_up(off[name] / on[name])] if name in off else ["", ""]

    lines = [
        [name, *(x for run in runs.values() for x in cells(*run, name))]
        for name in names
        if not name.endswith("batch 8")
    ]
    return markdown(gpu(engine), ["Case", *(x for key in runs for x in (key, "Ratio"))], lines)


@table
def memory(engine: str) -> str:
    runs = _plugin_runs(engine)
    columns = [figures for run in runs.values() for figures in run]
    names = [name for name in columns[0] if name.startswith(MEMORY)]
    lines = [[name.removeprefix(MEMORY), *(f"{x[name]:,.0f}" for x in columns)] for name in names]
    header = ["Case", *(title for key in runs for title in (f"{key}: off", "on"))]
    return markdown(gpu(engine), header, lines)


@table
def dtypes() -> str:
    cases: dict[tuple[str, ...], list[str]] = {}
    for row in load("accuracy")["rows"]:
        key = tuple(row[x].removeprefix("torch.").lower() for x in ("state", "ring"))
        cases.setdefault(key, []).append(error(row["error"]))
    lines = [[*key, *errors] for key, errors in cases.items()]
    return markdown(gpu("accuracy"), ["State", "Ring", "jaxgdn", "SGLang"], lines)


@table
def reflections() -> str:
    found, lines = load("prefill_accuracy"), []
    for backend in ("mosaic", "xla"):
        for kind in ("GDN", "KDA"):
            rows = [
                x for x in found["rows"] if (x["backend"], x["kda"]) == (backend, kind == "KDA")
            ]
            worst = map(max, *(row["errors"] for row in rows))
            lines.append([f"`{backend}`, {kind}", *(f"{x:.2%}" for x in worst)])
    return markdown(gpu("prefill_accuracy"), ["beta", *map(str, found["betas"])], lines)


@table
def int8() -> str:
    """GDN's errors in each format, and then those of int8 as a share of those of bfloat16."""
    runs: dict[tuple[bool, int], Row] = {}
    for row in load("checkpoint_accuracy")["rows"]:
        runs.setdefault((row["kda"], row["steps"]), {})[row["format"]] = row["errors"]
    gdn, lines = runs[False, 4096], []
    for name in gdn["int8"]:
        shares = (
            x["int8"][name] / x["bfloat16"][name]
            for x in (gdn, runs[True, 4096], runs[False, 32768])
        )
        errors = (error(errors[name]) for errors in gdn.values())
        lines.append([name, *errors, *map(_share, shares)])
    header = ["Input", *gdn, "Share", "In KDA", "After 32,768"]
    return markdown(gpu("checkpoint_accuracy"), header, lines)


@table
def pieces() -> str:
    found, header = load("pieces_accuracy"), ["Input"]
    lines = {name: [name] for name in found["rows"][0]["int8"]}
    for row in found["rows"]:
        header += [f"bfloat16, {row['tokens']:,} a call", "int8", "Share"]
        for name, line in lines.items():
            half, eight = row["bfloat16"][name], row["int8"][name]
            line += [error(half), error(eight), _share(eight / half)]
    return markdown(gpu("pieces_accuracy"), header, list(lines.values()))


def _share(x: float) -> str:
    return f"**{x:.2f}**" if x > 1 else f"{x:.2f}"


@table
def trained() -> str:
    lines = [
        [name, f"{x['loss']:.4f}", f"{x['last_loss']:.4f}", f"{x['same_token']:.1%}"]
        for name, x in load("trained_accuracy")["formats"].items()
    ]
    header = ["States", "Loss", "Of the last 1,024", "Same likeliest token"]
    return markdown(gpu("trained_accuracy"), header, lines)


@table
def acceptance() -> str:
    lines = [
        [name, *(f"{x:.2f} ({(x - 1) / 3:.0%})" for x in rates)]
        for name, rates in load("trained_accuracy")["drafts"].items()
    ]
    return markdown(gpu("trained_accuracy"), ["Drafter", "Greedy", "Temperature 0.7"], lines)
