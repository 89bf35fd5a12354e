"""Draws time and memory of forward plus backward at one shape."""

from pathlib import Path
from typing import Any

OURS = {"fast": "linear_logp, fast", "lean": "linear_logp, lean", "fused loss": "linear_grpo_loss"}
OURS |= {"with main_grad": "linear_grpo_loss, with main_grad"}
BLUE, GREY, INK = "#2563c9", "#a3a9b3", "#1f2328"


def draw(result: dict[str, Any], gpu: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = {name: row for name, row in result["both"].items() if "ms" in row and name != "cuBLAS"}
    names = sorted(rows, key=lambda name: -rows[name]["ms"])
    floor = result["both"]["cuBLAS"]["ms"]
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    panels = [
        (time, "ms", 4.5 * floor, "milliseconds (dashed: three bare cuBLAS products)"),
        (memory, "mib", max(row["mib"] for row in rows.values()), "MiB above inputs and gradients"),
    ]
    for axes, key, longest, label in panels:
        values = [rows[name][key] for name in names]
        bars = axes.barh(
            [OURS.get(name, name) for name in names],
            [min(value, longest) for value in values],
            color=[BLUE if name in OURS else GREY for name in names],
            height=0.65,
        )
        labels = [f"{v:,.{int(key == 'ms' and v < 100)}f}{' (cut)' if v > longest else ''}" for v in values]
        axes.bar_label(bars, labels, padding=5, color=INK, fontsize=9)
        axes.set(xlabel=label, xlim=(0, longest * 1.28), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    time.axvline(floor, color=INK, linestyle="--", linewidth=0.8)
    shape = "{tokens:,} tokens, hidden {hidden:,}, vocabulary {vocab:,}".format(**result["shape"])
    figure.suptitle(f"Forward and backward in bf16: {shape}, {gpu}", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "linear_logp"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
