"""Figures. Each function draws on the matplotlib axes it is given, or on new ones, and returns them."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpomdp.checks.extras import optional
from jaxpomdp.policy import Policy
from jaxpomdp.report.intervals import Contender, best_point, labelled, measure, median_interval, quantile
from jaxpomdp.results.result import Result
from jaxpomdp.results.study import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_LINES = 8  # Past this, each learner is shown at its best grid point only.
MAX_TICKS = 60
MAX_NUMBERED_CELLS = 400


def _axes(ax: "Axes | None") -> "Axes":
    return optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1] if ax is None else ax


def _lines(results: Result | Study) -> list[tuple[str, Result]]:
    if isinstance(results, Study) and len(results.models) > 1:
        raise ValueError("This figure shows one model. Choose it with study.sel(model=...).")
    each = list(results.values()) if isinstance(results, Study) else [results]
    lines = [line for result in each for line in labelled(result)]
    lines = lines if len(lines) <= MAX_LINES else [best_point(result) for result in each]
    return [(label + f" ({part.failed.sum()} failed)" * bool(part.failed.any()), part) for label, part in lines]


def _legend(ax: "Axes", entries: list[tuple[Any, str]]) -> None:
    # Labels go in afterwards, since matplotlib drops one that starts with an underscore.
    handles = [handle for handle, _ in entries]
    legend = ax.legend(handles, ["-"] * len(entries), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, fontsize="small", **AS_TYPED)


def plot_curves(results: Result | Study, ax: "Axes | None" = None) -> "Axes":
    """Median average reward against steps. The dark band is its 95% interval; the light one holds 80% of the seeds."""
    lines, ax, entries = _lines(results), _axes(ax), []
    for label, part in lines:
        # On a large model only the first seeds are scored along the way.
        curve, failed = part.curve.reshape(-1, len(part.steps)), np.ravel(part.failed)
        columns = [column[~np.isnan(column) | failed] for column in curve.T]
        columns = [column if len(column) else np.full(1, np.nan) for column in columns]
        median, low, high = np.array([median_interval(column) for column in columns]).T
        [line] = ax.plot(part.steps, median, marker=".")
        spread = [[quantile(column, level) for column in columns] for level in (0.1, 0.9)]
        for band, alpha in ((low, high), 0.35), (spread, 0.12):
            ax.fill_between(part.steps, *band, color=line.get_color(), alpha=alpha, linewidth=0)
        entries.append((line, label))
    if reference := lines[0][1].reference:
        for value, label, style in (
            (reference.upper_bound, "upper bound (state seen)", "-."),
            (reference.best_found, "best found", "-"),
            (reference.best_deterministic, "best deterministic" + " found" * (not reference.exhaustive), "--"),
            (reference.uniform, "uniform", ":"),
        ):
            entries.append((ax.axhline(value, color="0.3", linestyle=style, linewidth=1, zorder=1), label))
    ax.set(xscale="log", xlabel="steps", ylabel="average reward")
    ax.set_title(lines[0][1].info["model"], **AS_TYPED)
    _legend(ax, entries)
    return ax


def plot_scores(results: Result | Study, ax: "Axes | None" = None) -> "Axes":
    """The distribution of final scores, as the share of seeds that reach each."""
    lines, ax, entries = _lines(results), _axes(ax), []
    for label, part in lines:
        name, values = measure(part)
        ordered = np.sort(np.ravel(values)[~np.ravel(part.failed)])
        share = np.arange(len(ordered), -1, -1) / np.size(values)
        if len(ordered):
            entries.append((ax.step(np.r_[ordered[0], ordered], share, where="post")[0], label))
    ax.set(xlabel=f"final {name}", ylabel="share of seeds at or above", ylim=(0, 1.02))
    ax.set_title(lines[0][1].info["model"], **AS_TYPED)
    _legend(ax, entries)
    return ax


def _heat_map(
    ax: "Axes", table: np.ndarray, rows: Sequence[str], columns: Sequence[str], label: str, **style: Any
) -> None:
    image = ax.imshow(table, aspect="auto", cmap="Blues", interpolation="nearest", **style)
    ax.figure.colorbar(image, ax=ax, label=label)
    slanted: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if sum(map(len, columns)) > 40 else {}
    )
    for axis, names, extra in (ax.xaxis, columns, slanted), (ax.yaxis, rows, {}):
        every = math.ceil(len(names) / MAX_TICKS)
        axis.set_ticks(range(0, len(names), every), names[::every], **AS_TYPED, **extra)
    if table.size <= MAX_NUMBERED_CELLS:
        for (row, column), value in np.ndenumerate(table):
            text = "failed" if not np.isfinite(value) else f"{value:.2f}" if style else f"{value:.3g}"
            colour = "white" if np.asarray(image.norm(value)) > 0.6 else "black"
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")


def plot_policy(policy: Policy, ax: "Axes | None" = None) -> "Axes":
    """π(a | m) as a heat map."""
    ax = _axes(ax)
    _heat_map(ax, policy.table, policy.messages, policy.actions, "probability", vmin=0, vmax=1)
    ax.set(xlabel="action", ylabel="message")
    return ax


def plot_grid(result: Result, ax: "Axes | None" = None) -> "Axes":
    """The median final score over a grid of two settings."""
    axes = {name: values for name, values in result.axes.items() if name != "seed"}
    if len(axes) != 2:
        raise ValueError(f"This figure needs a grid of two settings, not {len(axes)}. Fix others with result.sel().")
    ax, (name, values) = _axes(ax), measure(result)
    shape = tuple(map(len, axes.values()))
    medians = np.reshape([median_interval(values[cell]).value for cell in itertools.product(*map(range, shape))], shape)
    rows, columns = ([f"{value:g}" for value in axis] for axis in axes.values())
    _heat_map(ax, medians, rows, columns, f"median {name}")
    down, across = axes
    ax.set_ylabel(down, **AS_TYPED)
    ax.set_xlabel(across, **AS_TYPED)
    ax.set_title(f"{result.info['learner']} on {result.info['model']}", **AS_TYPED)
    return ax


def plot_comparison(contenders: Sequence[Contender], ax: "Axes | None" = None) -> "Axes":
    """What `compare` found: interquartile means with their 95% intervals."""
    ax = _axes(ax)
    if len(contenders) > MAX_LINES:
        best = {contender.learner: contender for contender in reversed(contenders)}
        contenders = [contender for contender in contenders if best[contender.learner] is contender]
    values, low, high = np.array([contender.value for contender in contenders]).T
    rows = np.arange(len(contenders))
    ax.hlines(rows, low, high, linewidth=8, alpha=0.5)
    ax.plot(values, rows, "|", color="black", markersize=14)
    ax.set_yticks(rows, [contender.label for contender in contenders], **AS_TYPED)
    ax.set(xlabel=f"interquartile mean {contenders[0].measure}, with 95% interval", ylim=(len(rows) - 0.5, -0.5))
    ax.grid(axis="x", alpha=0.3)
    return ax
