"""Intervals, tables and figures. The figures need matplotlib."""

from jaxpomdp.report.intervals import Contender, Interval, compare, interquartile_mean, median_interval
from jaxpomdp.report.plots import (
    plot_comparison,
    plot_controller,
    plot_curves,
    plot_grid,
    plot_policy,
    plot_scores,
    plot_tasks,
    plot_value_by_memory,
)
from jaxpomdp.report.tables import Table, comparison_table, summary_table, task_table
from jaxpomdp.report.writing import write_report

__all__ = [
    "Contender",
    "Interval",
    "Table",
    "compare",
    "comparison_table",
    "interquartile_mean",
    "median_interval",
    "plot_comparison",
    "plot_controller",
    "plot_curves",
    "plot_grid",
    "plot_policy",
    "plot_scores",
    "plot_tasks",
    "plot_value_by_memory",
    "summary_table",
    "task_table",
    "write_report",
]
