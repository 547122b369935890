"""The plots of a study's report."""

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from sklearn.metrics import roc_curve

from slidelake.reports.html import inline
from slidelake.tasks.metrics import censored

_Data = ParamSpec("_Data")
Ranking = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For one fold's patients: who is positive, their scores, and their weights."""

_MOST_DRAWN_DOTS = 2000
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]  # Okabe and Ito's
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # users' names may hold dollar signs
}


def figure(
    title: str, subtitle: str, plot: Callable[Concatenate[Axes, _Data], None], *data: _Data.args, **labels: _Data.kwargs
) -> dict[str, str]:
    """Draw one of this module's plots as a block of the report. `subtitle` states the numbers that it shows."""
    with matplotlib.rc_context(_STYLE):
        drawn = Figure(figsize=(3.9, 3.7))
        drawn.suptitle(textwrap.fill(title, 44, max_lines=2), x=0.55, y=0.9, va="bottom", fontsize=10)
        axes = drawn.add_axes((0.18, 0.16, 0.78, 0.67))
        axes.set_title(subtitle, fontsize=8)
        plot(axes, *data, **labels)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        drawn.savefig(buffer := io.BytesIO(), format="svg", dpi=200)
    text = f"{title}: {subtitle}" if subtitle else title
    return {"kind": "figure", "text": text, "source": inline(buffer.getvalue(), "svg+xml")}


def roc(axes: Axes, curves: Sequence[tuple[str, Sequence[Ranking]]]) -> None:
    """Plot ROC curves. Each is the mean of its folds' true positive rates, so its area is the mean of theirs."""
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for label, rankings in curves:
        if len(curves) > len(_COLOURS):  # a legend could not tell them apart
            axes.plot(*_mean_curve(rankings), color=_COLOURS[0], alpha=0.4, linewidth=1)
        else:
            axes.plot(*_mean_curve(rankings), label=label.lstrip("_"))  # Matplotlib hides a label that starts so
    axes.set(xlabel="False positive rate", ylabel="True positive rate")


def _mean_curve(rankings: Sequence[Ranking]) -> tuple[np.ndarray, np.ndarray]:
    """Average the folds' curves, weighted by their patients. A fold that lacks a class has no curve."""
    curves = []
    sizes = []
    for positive, scores, importance in rankings:
        if importance[positive].any() and importance[~positive].any():
            curves.append(roc_curve(positive, scores, sample_weight=importance, drop_intermediate=False)[:2])
            sizes.append(len(scores))
    if not curves:
        return np.empty(0), np.empty(0)
    # A curve may rise straight up at any of its corners, so each is taken from just before it and from just after.
    corners = np.unique(np.concatenate([x for x, _ in curves]).round(9))
    steps = np.column_stack([corners - 1e-9, corners + 1e-9]).ravel()
    return steps.clip(0, 1), np.average([np.interp(steps, x, y) for x, y in curves], axis=0, weights=sizes)


def predicted_against_true(axes: Axes, rows: pa.Table) -> None:
    """Plot a dot for each row of `predictions`."""
    target = rows["target"].to_numpy()
    seeds = len(rows["seed"].unique())
    axes.plot(*[[target.min(), target.max()]] * 2, ":", color="grey")
    dots = {"markersize": 3, "alpha": max(0.1, 0.5 / seeds**0.5), "markeredgewidth": 0}
    axes.plot(target, rows["prediction"].to_numpy(), "o", rasterized=len(rows) > _MOST_DRAWN_DOTS, **dots)
    axes.set(xlabel="True", ylabel="Predicted" + (f", with each of {seeds} seeds" if seeds > 1 else ""))


def kaplan_meier(axes: Axes, rows: pa.Table) -> None:
    """Plot each risk group's survival. A patient's rows, one for each seed, count as one between them."""
    repeats = len(rows) / len(rows.group_by(["cohort", "patient"]).aggregate([]))
    for group in ("low risk", "high risk"):
        if (in_group := rows["predicted_class"].to_numpy() == group).any():
            event = rows["event"].to_numpy()[in_group]
            times, survival, greenwood = censored.kaplan_meier(rows["time"].to_numpy()[in_group], event)
            times = np.append(0, times)
            survival = np.append(1, survival)
            label = f"{group}: {in_group.sum() / repeats:,.0f}, with {event.sum() / repeats:,.0f} events"
            (line,) = axes.step(times, survival, where="post", label=label)
            band = censored.survival_interval(survival, np.append(0, greenwood) * repeats)
            axes.fill_between(times, *band, step="post", color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="Time", ylabel="Event-free share", ylim=(0, 1.02))


def bars(axes: Axes, groups: Sequence[str], series: Mapping[str, Sequence[float]], **labels: str) -> None:
    """Plot a bar for each series in each group."""
    width = 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        axes.bar(np.arange(len(groups)) + width * (number + 0.5) - 0.4, values, width, label=label)
    axes.set_xticks(range(len(groups)), groups, fontsize=7)
    axes.set(**labels)


def lines(axes: Axes, steps: Sequence[Any], series: Mapping[str, Sequence[float]], **labels: str) -> None:
    """Plot a line for each series, over evenly spaced steps."""
    for label, values in series.items():
        axes.plot(range(len(steps)), values, "o-", markersize=4, label=label)
    axes.set_xticks(range(len(steps)), map(str, steps), fontsize=7)
    axes.set(**labels)


def ranks(axes: Axes, by_extractor: dict[str, np.ndarray]) -> None:
    """Plot the mean and spread of each extractor's ranks, best first."""
    names = sorted(by_extractor, key=lambda name: by_extractor[name].mean())
    means, spreads = ([measure(by_extractor[name]) for name in names] for measure in (np.mean, np.std))
    axes.errorbar(means, range(len(names)), xerr=spreads, fmt="o", capsize=3)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Rank in each fit: mean ± SD, 1 is best", ylim=(len(names) - 0.5, -0.5))
    axes.set_position((0.34, 0.16, 0.62, 0.67))
