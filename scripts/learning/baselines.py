"""The default beside the paper's algorithms and the usual ones, each of those tuned."""

import dataclasses
import functools
from typing import Any

import numpy as np

import jaxpomdp
from jaxpomdp import Model, exact
from jaxpomdp.learners import Batch, Default, Olpomdp, Online, QLearning, Sarsa
from jaxpomdp.report.intervals import ranked
from scripts.learning.common import Sizes
from scripts.timing import Row, show

MODELS = ["1d", "4x3", "cheese", "loadunload", "tiger"]
TUNING_SEEDS = 8
EXPLORATIONS = [0.02, 0.1, 0.3, 0.6]
GRIDS: dict[str, Any] = {
    "online": Online(step_size=[1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]),
    "batch": Batch(step_size=[0.02, 0.05, 0.15, 0.4], period=[1000, 5000, 20_000, 50_000]),
    "sarsa": Sarsa(step_size=[1e-3, 1e-2], trace_decay=[0.8, 0.97], exploration=EXPLORATIONS, greedy=[0, 1]),
    "q-learning": QLearning(step_size=[1e-3, 0.1], discount=[0.9, 0.99], exploration=EXPLORATIONS, greedy=[0, 1]),
    "olpomdp": Olpomdp(step_size=[3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1], trace_decay=[0.8, 0.9, 0.97, 0.99]),
}


@functools.cache
def _ends_of_scale(model: Model) -> tuple[float, float]:
    solution = exact.solve(model)
    return solution.uniform, solution.best.value


def _medians(model: Model, learner: Any, seeds: int, steps: int, seed: int) -> np.ndarray:
    """The median score at each point of the learner's grid."""
    uniform, best = _ends_of_scale(model)
    values = jaxpomdp.sweep(model, learner, seeds, steps, seed=seed, record_at=[], test_steps=0).value
    return (np.median(ranked(values), axis=-1) - uniform) / (best - uniform)


def _best_of(grid: Any, medians: np.ndarray) -> Any:
    axes = {name: values for name, values in vars(grid).items() if isinstance(values, list)}
    point = np.unravel_index(medians.argmax(), medians.shape)
    return dataclasses.replace(grid, **{name: axes[name][index] for name, index in zip(axes, point, strict=True)})


def tuned(sizes: Sizes) -> None:
    """Settings are chosen on a few seeds, and then measured on fresh ones."""
    models, steps = [jaxpomdp.load(name) for name in sizes.some(MODELS)], sizes.steps(1e6)
    measured = functools.cache(lambda model, learner: float(_medians(model, learner, sizes.seeds, steps, seed=0)))
    rows: list[Row] = [{"model": model.name, "default": f"{measured(model, Default()):.3f}"} for model in models]
    for name, grid in sizes.some(list(GRIDS.items())):
        tuning = np.array([_medians(model, grid, TUNING_SEEDS, steps, seed=1) for model in models])
        single = _best_of(grid, tuning.mean(axis=0))
        for row, model, tuned in zip(rows, models, tuning, strict=True):
            row[name] = f"{measured(model, single):.3f} / {measured(model, _best_of(grid, tuned)):.3f}"
    show(f"Median score after {steps:,} steps: at the best single setting / tuned for the model", rows)
