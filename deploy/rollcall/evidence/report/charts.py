"""Draws the report's charts as SVG, with Matplotlib. Their size does not grow with the number of jobs or steps."""

from __future__ import annotations

import functools
import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rollcall.evidence import run as metric
from rollcall.evidence.columns import Column
from rollcall.evidence.report.content import MOST_ARMS, Content
from rollcall.evidence.report.jobs import Job, steady
from rollcall.evidence.rescoring import samples_per_step
from rollcall.evidence.run import Run
from rollcall.fit.symptoms import LogprobGapGrowing, NoUpdates, RepliesCut, RewardCollapsed, RewardsFailing, Symptom
from rollcall.wording import printable

Legend = list[tuple[str, str]]  # colours and what they stand for
Arms = dict[str, list[Job]]

_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a3d9a",
    "#8c564b",
    "#222222",
    "#a5a800",
)
_PHASE_COLOURS = ("#4c78a8", "#9ecae9", "#f58518", "#54a24b", "#bab0ac")
_GREY = "#c8ccd0"
_MOST_POINTS = 200
_MOST_PARTS = 24
_LONGEST_TICK = 26
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "rollcall",
    "text.parse_math": False,  # a setting may hold a dollar sign
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef0",
}


class Chart(NamedTuple):
    title: str
    svg: bytes
    legend: Legend


def draw_charts(content: Content) -> list[Chart]:
    """Draws the report's charts, but for those for which no job has data."""
    arms = content.arms
    drawings: dict[str, Callable[[Axes], Legend]] = {
        "Reward": lambda axes: _curves(axes, arms, metric.REWARD, RewardCollapsed),
        **{
            f"Reward part: {printable(name.removeprefix('reward/'))}": functools.partial(_curves, arms=arms, name=name)
            for name in _reward_parts(arms)
        },
        "Held-out reward": lambda axes: _evaluations(axes, arms, metric.EVAL_BEFORE, metric.EVAL),
        "Held-out loss": lambda axes: _evaluations(axes, arms, metric.EVAL_LOSS_BEFORE, metric.EVAL_LOSS),
        "Loss": lambda axes: _curves(axes, arms, metric.LOSS),
        "Log-prob gap between trainer and engine": lambda axes: _curves(axes, arms, metric.GAP, LogprobGapGrowing),
        "Gradient norm": lambda axes: _curves(axes, arms, metric.GRAD_NORM, NoUpdates),
        **{title: functools.partial(_curves, arms=arms, name=name) for title, name in metric.OF_UPDATES.items()},
        "Response length in tokens": lambda axes: _curves(axes, arms, metric.LENGTH),
        "Replies that were cut": lambda axes: _shares(axes, arms, lambda run: run.column(metric.TRUNCATED), RepliesCut),
        "Prompts whose rewards all tied": lambda axes: _shares(axes, arms, _tied_share),
        "Samples that failed": lambda axes: _shares(axes, arms, _failed_share, RewardsFailing),
        "Where a step's time goes": lambda axes: _phases(axes, arms),
        "Log-prob device time": lambda axes: _curves(axes, arms, metric.LOGPROB_S, is_time=True),
        "Peak memory against the estimate": lambda axes: _memory(axes, arms),
        "Latency": lambda axes: _latencies(axes, arms),
        "Throughput per GPU against speed per user": lambda axes: _serving(axes, content.jobs),
    }
    charts = []
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a user's own matplotlibrc may ask for TeX
        matplotlib.rcParams.update(_STYLE)
        warnings.simplefilter("ignore")  # of means over nothing but NaN, and of glyphs that only the browser needs
        for title, draw in drawings.items():
            figure = Figure(figsize=(5.2, 3.0), layout="constrained")
            try:
                if legend := draw(figure.add_subplot()):
                    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
                    charts.append(Chart(title, svg.getvalue(), legend))
            except (ValueError, OverflowError) as error:  # a number too large for an axis must not cost the report
                charts.append(Chart(title, b"", [(_GREY, f"It cannot be drawn: {error}")]))
    return charts


def _reward_parts(arms: Arms) -> list[str]:
    """Picks the reward parts to draw, which are those that most of the coloured arms' jobs have."""
    names = Counter(name for _, _, jobs in _coloured(arms) for job in jobs if job.run for name in job.run.reward_parts)
    return sorted(name for name, _ in names.most_common(_MOST_PARTS))


def _coloured(arms: Arms) -> Iterator[tuple[str, str, list[Job]]]:
    return ((colour, name, jobs) for colour, (name, jobs) in zip(_COLOURS[:MOST_ARMS], arms.items(), strict=False))


def _tied_share(run: Run) -> Column:
    prompts = run.spec.rl.prompts_per_step
    return run.column(metric.TIED) / (prompts if isinstance(prompts, int) else 0)  # dividing by 0 masks every step


def _failed_share(run: Run) -> Column:
    """Returns the share of each step's samples that failed."""
    # Release 0.1 logged only the counts.
    counted = sum(run.column(name) for name in metric.FAILURES) / max(samples_per_step(run.settings), 1)
    return np.ma.where(np.ma.getmaskarray(logged := run.column(metric.FAILED)), counted, logged)


def _shares(axes: Axes, arms: Arms, read: Callable[[Run], Column], symptom: type[Symptom] | None = None) -> Legend:
    legend = _curves(axes, arms, read, symptom)
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return legend


def _curves(
    axes: Axes,
    arms: Arms,
    name: str | Callable[[Run], Column],
    symptom: type[Symptom] | None = None,
    is_time: bool = False,
) -> Legend:
    """Draws a metric, or what a function reads of a run, over steps that count from 1."""
    longest = max((job.run.steps_done for jobs in arms.values() for job in jobs if job.run), default=0)
    width = max(1, -(-longest // _MOST_POINTS))
    points = -(-longest // width)
    steps, legend = np.arange(points) * width + (width + 1) / 2, []

    def table(jobs: Sequence[Job]) -> np.ndarray:
        """Returns a row for each job, of means over `width` steps."""
        values = np.full((len(jobs), points * width), np.nan)
        for row, job in zip(values, jobs, strict=True):
            if (run := job.run) and run.steps_done:
                row[: run.steps_done] = (run.column(name) if isinstance(name, str) else name(run)).filled(np.nan)
        values[~np.isfinite(values)] = np.nan
        return np.asarray(np.nanmean(values.reshape(len(jobs), points, width), axis=2))

    for colour, arm, jobs in _coloured(arms):
        if np.isfinite(values := table(jobs)).any():
            axes.plot(steps, np.nanmean(values, 0), color=colour, linewidth=1.5, marker="." if points < 40 else "")
            for step in {job.run.foreign_steps for job in jobs if job.run} - {0}:
                axes.plot(
                    [step + 0.5] * 2,
                    [0, 1],
                    ":",
                    color=colour,
                    transform=axes.get_xaxis_transform(),
                )
            for job, its in zip(jobs, values, strict=True):
                for first in (each.first_step for each in job.symptoms if symptom and each.symptom == symptom.name):
                    height = its[min(max(first - 1, 0) // width, points - 1)]
                    axes.plot(first, height, "X", color=colour, markeredgecolor="white", markersize=11, zorder=3)
            if len(jobs) > 1:
                axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=colour, alpha=0.15, lw=0)
            legend.append((colour, arm + (f" (mean and range of {len(jobs)})" if len(jobs) > 1 else "")))
    rest = [job for jobs in list(arms.values())[MOST_ARMS:] for job in jobs]
    if rest and np.isfinite(values := table(rest)).any():
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=_GREY, alpha=0.6, lw=0, zorder=0.8)
        legend.append((_GREY, f"the range of the other {len(rest):,} jobs"))
    if is_time and legend:  # the first steps compile, and would flatten the rest
        axes.set(ylabel="seconds")
        axes.set_ylim(
            0, 1.5 * np.nanmax([np.nanpercentile(np.asarray(line.get_ydata()), 90) for line in axes.lines] + [1e-6])
        )
    axes.set_xlabel("step" if width == 1 else f"step (means of {width})")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return legend


def _evaluations(axes: Axes, arms: Arms, before: str, after: str) -> Legend:
    legend = []
    for colour, arm, jobs in _coloured(arms):
        by_steps: dict[int, list[float]] = {}
        for run in (job.run for job in jobs if job.run):
            for name, later in ((before, 0), (after, 1)):
                for step in np.flatnonzero(np.isfinite(run.column(name).filled(np.nan))):
                    by_steps.setdefault(int(step) + later, []).append(run.column(name)[step])
        if steps := sorted(by_steps):
            means = [np.mean(by_steps[each]) for each in steps]
            axes.plot(steps, means, color=colour, linewidth=1.5, marker="." if len(steps) < 40 else "")
            legend.append((colour, arm))
    axes.set_xlabel("step (0 is before training)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return legend


def _phases(axes: Axes, arms: Arms) -> Legend:
    def seconds(jobs: list[Job], name: str) -> float:
        values = np.concatenate([steady(job.run, name) for job in jobs if job.run])
        return float(np.nan_to_num(np.nanmean(values), posinf=0, neginf=0))

    rows = {arm: [seconds(jobs, name) for name in (*metric.PHASES, metric.STEP_S)] for _, arm, jobs in _coloured(arms)}
    rows = {arm: [*row[:-1], max(0, row[-1] - sum(row[:-1]))] for arm, row in rows.items() if any(row)}
    if not rows:
        return []
    parts = np.array(list(rows.values())).T
    for colour, part, left in zip(_PHASE_COLOURS, parts, parts.cumsum(0) - parts, strict=True):
        bars = axes.barh(range(len(rows)), part, 0.55, left, color=colour)
    axes.bar_label(bars, [f"{total:.3g}" for total in parts.sum(0)], padding=3)
    _name_rows(axes, list(rows), "seconds, after the warm-up", parts.sum(0).max())
    return list(zip(_PHASE_COLOURS, ("rollout", "reward", "training", "weight sync", "other"), strict=True))


def _memory(axes: Axes, arms: Arms) -> Legend:
    def gibibytes(jobs: list[Job], figure: str) -> float:
        return float(np.nan_to_num(max(job.figures[figure] or 0 for job in jobs), posinf=0)) / 2**30

    figures = {"peak_vram_bytes": ("#4c78a8", "measured, without vLLM"), "estimated_vram_bytes": (_GREY, "estimated")}
    rows = {arm: [gibibytes(jobs, figure) for figure in figures] for _, arm, jobs in _coloured(arms)}
    if not (rows := {arm: row for arm, row in rows.items() if row[0]}):
        return []
    columns, legend = np.array(list(rows.values())).T, []
    for offset, values, (colour, label) in zip((-0.19, 0.19), columns, figures.values(), strict=True):
        if values.any():
            bars = axes.barh(np.arange(len(rows)) + offset * columns[1].any(), values, 0.36, color=colour)
            axes.bar_label(bars, [f"{value:.1f}" if value else "" for value in values], padding=3, fontsize=8)
            legend.append((colour, label))
    _name_rows(axes, list(rows), "GiB on the fullest GPU", columns.max())
    return legend


def _name_rows(axes: Axes, names: list[str], unit: str, largest: float) -> None:
    """Labels the rows of a bar chart."""
    # Arms differ at the end of their names, and XML cannot hold control characters.
    shortened = (name if len(name) <= _LONGEST_TICK else f"…{name[1 - _LONGEST_TICK :]}" for name in names)
    axes.set_yticks(range(len(names)), list(map(printable, shortened)))
    axes.set(xlabel=unit, xlim=(0, 1.12 * largest), ylim=(len(names) - 0.4, -0.6))
    axes.grid(visible=False, axis="y")


def _latencies(axes: Axes, arms: Arms) -> Legend:
    legend = []
    serving = {arm: jobs for arm, jobs in arms.items() if any(job.latencies.size for job in jobs)}
    for colour, arm, jobs in _coloured(serving):
        latencies = np.concatenate([job.latencies for job in jobs])
        slower = np.geomspace(1, 1 / len(latencies), _MOST_POINTS)  # on a logarithmic scale, where the tail shows
        axes.plot(np.quantile(latencies, 1 - slower), slower, color=colour, linewidth=1.5)
        legend.append((colour, f"{arm} ({len(latencies):,} requests)"))
    if legend:
        axes.set(xlabel="seconds", ylabel="share of requests that took longer", yscale="log")
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axes.yaxis.set_minor_formatter("")
    return legend


def _serving(axes: Axes, jobs: Sequence[Job]) -> Legend:
    series: dict[str, list[tuple[int, float, float]]] = {}
    for job in jobs:
        gpus = max(job.run.spec.gpus, 1) if job.run else 1
        for each in job.serving:
            point = each.concurrency, each.user_tokens_per_s, each.output_tokens_per_s / gpus
            series.setdefault(job.series, []).append(point)
    ranked = sorted(series.items(), key=lambda item: -max(point[2] for point in item[1]))
    legend = []
    for colour, (name, points) in zip(_COLOURS, ranked, strict=False):
        axes.plot(*np.array(sorted(points)).T[1:], color=colour, marker="o", markersize=4, linewidth=1.5)
        legend.append((colour, name))
    if rest := [point for _, points in ranked[len(_COLOURS) :] for point in points]:
        axes.plot(*np.array(rest).T[1:], ".", color=_GREY, zorder=1, rasterized=True)
        legend.append((_GREY, f"{len(ranked) - len(_COLOURS):,} other configurations"))
    axes.set(xlabel="tokens a second for each user", ylabel="output tokens a second for each GPU")
    return legend
