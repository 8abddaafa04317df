"""The default on models, where every policy has an exact value."""

import itertools

import numpy as np

import jaxpomdp
from jaxpomdp.learners import Default
from scripts.learning import suite
from scripts.learning.common import Sizes, median_and_worst
from scripts.learning.scoring import Scored, on_all_cores, scored
from scripts.learning.suite import NAMED, Task
from scripts.timing import Row, show


def _named(title: str, tasks: list[Task], sizes: Sizes) -> None:
    lengths = [sizes.steps(full) for full in (1e4, 1e6, 1e7)]
    rows = []
    for found in on_all_cores(lambda task: scored(task, Default(), sizes.seeds, lengths), sizes.some(tasks)):
        row: Row = {"model": found.task.model.name, "objective": found.objective, "uniform": f"{found.uniform:.4g}"}
        row |= {"best found": f"{found.best:.4g}", f"value at {lengths[1]:,}": median_and_worst(found.values[1])}
        scores = zip(lengths, found.scores, strict=True)
        rows.append(row | {f"score at {steps:,}": median_and_worst(at, ".3f") for steps, at in scores})
    show(f"{title}: median (worst) of {sizes.seeds} seeds", rows)


def _families(tasks: list[Task], sizes: Sizes) -> None:
    """There are several tasks to a family, so each gets half the seeds."""
    seeds, lengths = max(1, sizes.seeds // 2), [sizes.steps(full) for full in (1e6, 1e7)]
    everything, rows = on_all_cores(lambda task: scored(task, Default(), seeds, lengths), sizes.some(tasks)), []
    for group, grouped in itertools.groupby(everything, lambda found: found.task.group):
        members = list(grouped)
        row: Row = {"family": group, "tasks": "; ".join(found.task.model.name for found in members)}
        for point, steps in enumerate(lengths):
            row[f"{steps:,}"] = ", ".join(median_and_worst(found.scores[point], ".2f") for found in members)
        rows.append(row)
    show(f"Families: each task's median (worst) score over {seeds} seeds", rows)


def held(sizes: Sizes) -> None:
    tasks = list(suite.tasks(suite.HELD, sizes.folders))
    _named("The held half", [task for task in tasks if task.group == NAMED], sizes)
    _families([task for task in tasks if task.group != NAMED], sizes)


def design(sizes: Sizes) -> None:
    _named("The design half", [task for task in suite.tasks(suite.DESIGN, sizes.folders) if task.group == NAMED], sizes)


def copies(sizes: Sizes) -> None:
    def both_ways(task: Task) -> tuple[Scored, Scored]:
        with_copies = scored(task, Default(), min(sizes.seeds, 16), [sizes.steps(1e8)], copies=128)
        return with_copies, scored(task, Default(), min(sizes.seeds, 32), [sizes.steps(1e7)])

    named = [("4x3", 2), ("hallway.pomdp", 1), ("hallway2.pomdp", 1)]
    models = [(suite.find(name, sizes.folders), memory) for name, memory in sizes.some(named)]
    tasks = [Task(NAMED, jaxpomdp.with_memory(model, memory), suite.AVERAGE) for model, memory in models if model]
    rows = []
    for pair in on_all_cores(both_ways, tasks):
        best = np.max([found.best for found in pair])
        many, plain = (median_and_worst(found._replace(best=best).scores, ".3f") for found in pair)
        rows.append({"model": pair[0].task.model.name, "best found": f"{best:.4g}", "128 copies": many, "none": plain})
    show(f"Median (worst) score after {sizes.steps(1e8):,} steps with copies, and {sizes.steps(1e7):,} without", rows)
