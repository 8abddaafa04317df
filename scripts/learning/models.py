"""The default on models, where every policy has an exact value."""

from typing import Any

import numpy as np

import jaxpomdp
from jaxpomdp import Model, Result, exact
from jaxpomdp.results.reference import Reference
from scripts.learning.common import Sizes, median_and_worst
from scripts.timing import Row, show

AVERAGE, DISCOUNTED = {"objective": "average"}, {"discount": 0.95}
Task = tuple[str, dict[str, Any]]
# These were set aside before the default was designed, and run under their own default objectives. Keep them so.
HELD_OUT: list[Task] = [
    (name, {})
    for name in (
        *("gridworld", "gridworld:ends=1", "FrozenLake8x8-v1", "CliffWalkingSlippery-v1"),
        *("bridge-repair.pomdp", "shopping3.pomdp", "rock_sample_5_4.pomdp", "tag_avoid.pomdp", "term3.mdp"),
        *("4x3-terminating.pomdp", "cheese-terminating.pomdp", "hallway-terminating.pomdp"),
    )
]
DESIGN: list[Task] = [
    *((name, AVERAGE) for name in ("4x3", "1d", "cheese", "loadunload", "tiger", "shuttle.pomdp", "hallway.pomdp")),
    *((name, AVERAGE) for name in ("hallway2.pomdp", "query.s3.pomdp", "learning.c2.pomdp")),
    ("4x3", {"memory": 2}),
    ("tmaze:20", {"memory": 2}),
    *((name, DISCOUNTED) for name in ("4x3", "cheese", "shuttle.pomdp", "shuttle-terminating.pomdp")),
    *((name, {}) for name in ("cliff", "FrozenLake-v1 without a time limit", "Taxi-v4")),
]
FAMILIES: dict[str, dict[str, Any]] = {
    "plain": {},
    "slow: stays put 9 times in 10": {"stay": 0.9},
    "slow: short moves on a ring": {"states": 24, "messages": 6, "reach": 2, "stay": 0.5},
    "16 actions": {"actions": 16},
    "many local maxima: certain moves": {"branching": 1, "noise": 0.02},
    "50 states, 12 messages": {"states": 50, "actions": 5, "messages": 12},
}
MEMBERS = range(4000, 4003)  # The design saw seeds below 3000.


def _trained(model: Model, seeds: int, lengths: list[int], **options: Any) -> tuple[Result, np.ndarray, Reference]:
    """The values of every seed at each length, which a curve has only on small models, and what to hold them to."""
    result = jaxpomdp.sweep(
        model, None, seeds, lengths[-1], record=["policy"], record_at=lengths, test_steps=0, **options
    )
    solution = exact.solve(model, result.objective, effort=5).improved(np.asarray(result.learned_policy(1)), 1)
    values = exact.value(solution.problem.model, result.recorded["policy"], result.objective)
    assert result.reference is not None
    best = max(solution.best.value, result.reference.best_found, values.max())
    return result, values.T, result.reference._replace(best_found=best)


def _table(title: str, tasks: list[Task], sizes: Sizes, lengths: list[int]) -> None:
    rows = []
    for name, options in sizes.some(tasks):
        if (model := sizes.model(name)) is not None:
            own = {key: value for key, value in options.items() if key != "memory"}
            model = jaxpomdp.with_memory(model, options.get("memory", 1))
            result, values, reference = _trained(model, sizes.seeds, lengths, **own)
            row: Row = {"model": model.name, "objective": result.objective.label}
            row |= {"uniform": f"{reference.uniform:.4g}", "best found": f"{reference.best_found:.4g}"}
            row |= {f"value at {steps:,}": median_and_worst(at) for steps, at in zip(lengths, values, strict=False)}
            scores = zip(lengths, reference.score(values), strict=False)
            rows.append(row | {f"score at {steps:,}": median_and_worst(at, ".3f") for steps, at in scores})
    show(f"{title}: median (worst) of {sizes.seeds} seeds", rows)


def held_out(sizes: Sizes) -> None:
    _table("Models that were set aside", HELD_OUT, sizes, [sizes.steps(1e6), sizes.steps(1e7)])


def design(sizes: Sizes) -> None:
    _table("Models that the design saw", DESIGN, sizes, [sizes.steps(1e6), sizes.steps(1e7)])


def families(sizes: Sizes) -> None:
    rows, lengths = [], [sizes.steps(full) for full in (1e5, 1e6, 1e7)]
    for name, settings in sizes.some(list(FAMILIES.items())):
        members = (jaxpomdp.random_model(seed=seed, **settings) for seed in sizes.some(MEMBERS))
        runs = (_trained(model, sizes.seeds, lengths) for model in members)
        medians = np.array([np.median(reference.score(values), axis=1) for _, values, reference in runs]).T
        row = {f"{steps:,}": " ".join(f"{own:.2f}" for own in at) for steps, at in zip(lengths, medians, strict=False)}
        rows.append({"family": name} | row | {"largest fall": f"{(-np.diff(medians, axis=0)).max(initial=0):.3f}"})
    show(f"Random models: each one's median score over {sizes.seeds} seeds", rows)


def copies(sizes: Sizes) -> None:
    rows = []
    for name, memory, full in sizes.some([("4x3", 1, 1e8), ("hallway.pomdp", 1, 1e8), ("heavenhell.pomdp", 3, 1e9)]):
        if (model := sizes.model(name)) is not None:
            model, steps = jaxpomdp.with_memory(model, memory), sizes.steps(full)
            result, [values], reference = _trained(model, min(sizes.seeds, 8), [steps], copies=128)
            row: Row = {"model": model.name, "steps": f"{steps:,}", "best found": f"{reference.best_found:.4g}"}
            scores = " ".join(f"{own:.3f}" for own in np.sort(reference.score(values)))
            rows.append(row | {result.objective.label: median_and_worst(values), "each seed's score": scores})
    show("One learner with 128 copies: median (worst)", rows)
