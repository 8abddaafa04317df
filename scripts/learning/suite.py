"""The tasks that the default learner is judged on, in two halves.

Its parts and constants are chosen on the design half alone. The held half is for measuring what was chosen: do not
tune on it, and do not move a task out of it without putting a fresh one in its place.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jaxpomdp
from jaxpomdp import Model
from jaxpomdp.models.catalog import BUILT_IN
from scripts.learning import families

AVERAGE, DISCOUNTED = {"objective": "average"}, {"discount": 0.95}
NAMED = "public and built-in"


class Task(NamedTuple):
    group: str
    model: Model
    options: dict[str, Any]  # For `sweep`.
    best: float | None = None  # If it is known in closed form.
    effort: float = 3.0  # Of the search, if it is not.


class Half(NamedTuple):
    named: list[tuple[str, dict[str, Any]]]  # Each with its options, and its memory if it has any.
    random_seeds: range
    family_seed: int


DESIGN = Half(
    [
        *((name, AVERAGE) for name in ("4x3", "1d", "cheese", "loadunload", "tiger", "shuttle.pomdp")),
        *((name, AVERAGE) for name in ("hallway.pomdp", "hallway2.pomdp", "query.s3.pomdp", "learning.c2.pomdp")),
        *((name, {"memory": 2}) for name in ("4x3", "tmaze:10", "tmaze:20")),
        *((name, DISCOUNTED) for name in ("4x3", "cheese", "shuttle.pomdp", "shuttle-terminating.pomdp")),
        *((name, {}) for name in ("cliff", "FrozenLake-v1 without a time limit", "Taxi-v4")),
    ],
    random_seeds=range(2000, 2003),
    family_seed=0,
)
HELD = Half(
    [
        (name, {})
        for name in (
            *("gridworld", "gridworld:ends=1", "FrozenLake8x8-v1", "CliffWalkingSlippery-v1"),
            *("bridge-repair.pomdp", "shopping3.pomdp", "rock_sample_5_4.pomdp", "tag_avoid.pomdp", "term3.mdp"),
            *("4x3-terminating.pomdp", "cheese-terminating.pomdp", "hallway-terminating.pomdp"),
        )
    ],
    random_seeds=range(5000, 5003),
    family_seed=2,
)
RANDOM_FAMILIES: dict[str, dict[str, Any]] = {
    "random": {},
    "random, stays put 9 times in 10": {"stay": 0.9},
    "random, short moves on a ring": {"states": 24, "messages": 6, "reach": 2, "stay": 0.5},
    "random, 16 actions": {"actions": 16},
    "random, certain moves": {"branching": 1, "noise": 0.02},
    "random, 50 states": {"states": 50, "actions": 5, "messages": 12},
}


def find(name: str, folders: Sequence[Path]) -> Model | None:
    """A built-in problem, a Gymnasium task, or a public file if it is in one of the folders."""
    if name.partition(":")[0] in BUILT_IN:
        return jaxpomdp.load(name)
    if "-v" in name:
        return Model.from_gymnasium(name.removesuffix(" without a time limit"), time_limit=" " not in name)
    return next((jaxpomdp.load(folder / name) for folder in folders if (folder / name).exists()), None)


def tasks(half: Half, folders: Sequence[Path] = ()) -> Iterator[Task]:
    for name, given in half.named:
        if (model := find(name, folders)) is not None:
            options = dict(given)
            yield Task(NAMED, jaxpomdp.with_memory(model, options.pop("memory", 1)), options, effort=20)
    for group, settings in RANDOM_FAMILIES.items():
        for seed in half.random_seeds:
            model = jaxpomdp.random_model(seed=seed, **settings)
            yield Task(group, dataclasses.replace(model, name=f"seed {seed}"), {})
    for group in families.FAMILIES:
        for model, objective, best in families.members(group, half.family_seed):
            yield Task(group, model, {"objective": objective}, best)
