"""The README's chart: jaxgdn against the fastest peer of each case, wins and losses alike."""

import pathlib

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from benchmarks import measured

SERVERS = {"SGLang": "live_speed", "vLLM": "live_vllm_speed"}
#: For each other bar: its title, and the suite, variant and label of its case.
BARS = [
    ("A layer's decode step with projections, batch 1", "projected", "-", "float32, 1"),
    ("A layer's decode step with projections, batch 64", "projected", "-", "float32, 64"),
    ("Decode, batch 256", "decode", "-", "float32, 256"),
    ("Replay decode, batch 256", "replay", "staggered", "float32, 256"),
    ("Replay decode, 8 bits against 16, batch 256", "replay", "staggered", "int8, 256"),
    ("KDA replay decode, batch 256", "replay", "kda", "float32, 256"),
    ("Verify and commit, batch 64", "verify", "-", "float32, 64"),
    ("Verify and commit, bfloat16 states, batch 64", "verify", "-", "bfloat16, 64"),
    ("Prefill, 1 x 8,192 tokens", "prefill", "-", "1 x 8,192"),
    ("Prefill, 8 x 1,024", "prefill", "-", "8 x 1,024"),
    ("Prefill, 64 x 130", "prefill", "-", "64 x 130"),
    ("KDA prefill, 1 x 8,192", "prefill", "kda", "1 x 8,192"),
    ("KDA prefill, 1 x 8,192, strong decay", "prefill", "kda-strong", "1 x 8,192"),
    ("KDA prefill, 8 x 1,024", "prefill", "kda", "8 x 1,024"),
    ("KDA prefill, 64 x 130", "prefill", "kda", "64 x 130"),
    ("MoE routing prep, 1 token", "moe", "-", "1"),
    ("MoE routing prep, 1,024 tokens", "moe", "-", "1,024"),
]


def bars() -> list[tuple[str, float, str]]:
    """Each one's title, its speed-up, and its caption."""
    found = [
        (f"Live {engine}: {name}", ratio, f"{ratio:.2f}x {engine}")
        for engine, part in SERVERS.items()
        for name, rates in measured.live(part)
        for ratio in [rates["on"] / measured.strongest_server(rates)]
    ]
    for title, suite, variant, name in BARS:
        case = measured.kernels(suite, [variant])[f"{variant}, {name}".removeprefix("-, ")]
        peer = measured.strongest(case)
        assert peer, f"the results of {suite} have no peer for {title!r}"
        ratio = peer["us"] / case["jaxgdn"]["us"]
        found.append((title, ratio, f"{ratio:.2f}x {measured.library(peer).split()[0]}"))
    return found


def draw() -> Figure:
    titles, ratios, captions = zip(*bars(), strict=True)
    figure, axes = plt.subplots(figsize=(9, 7.5), layout="constrained")
    colors = ["#2b6cb0" if x >= 1 else "#c05621" for x in ratios]
    drawn = axes.barh(titles, [x - 1 for x in ratios], left=1, height=0.7, color=colors)
    axes.bar_label(drawn, captions, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2], ["half as fast", "level", "twice as fast"])
    axes.set(xlim=(min(*ratios, 0.7) / 1.6, max(*ratios, 2) * 1.6), ylim=(len(titles) - 0.4, -0.6))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    device = measured.gpu(*SERVERS.values(), *{suite for _, suite, *_ in BARS})
    figure.suptitle(f"jaxgdn against the fastest peer in each case ({device})")
    return figure


def save(path: pathlib.Path) -> None:
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxgdn"}):
        draw().savefig(path, metadata={"Date": None, "Creator": None})
    plt.close()
