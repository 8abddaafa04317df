"""The tasks that the default learner is judged on, in two halves.

Its parts and constants are chosen on the design half alone. The held half is for measuring what was chosen: do not
tune on it, and do not move a task out of it without putting a fresh one in its place.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxpomdp
from jaxpomdp import Model, Objective, Stack, exact
from jaxpomdp.exact.problem import has_episodes, pose
from jaxpomdp.models.catalog import BUILT_IN
from jaxpomdp.objectives import Choice
from scripts.learning import families

NAMED = "public and built-in"
USUAL_DISCOUNT = 0.95  # For a model that states none.


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    group: str
    model: Model | Stack
    objective: Choice
    best: float | None = None  # If it is known in closed form.
    zero: float | None = None  # The value that scores 0, if that is not the uniform policy's.
    is_excused: bool = False  # It is a known exception: a learner may end below the uniform policy.

    @property
    def is_small(self) -> bool:
        """Whether hundreds of learners train on it in seconds."""
        model = self.model[0] if isinstance(self.model, Stack) else self.model
        return model.num_messages * model.num_actions <= 1000

    @property
    def label(self) -> str:
        return f"{self.model.name}, {self.objective}" if self.group == NAMED else f"{self.group}: {self.model.name}"


class Half(NamedTuple):
    named: list[str]  # Each runs under every objective that it allows.
    with_memory: list[tuple[str, int]]  # Each runs under its default objective.
    random_seeds: range
    family_seed: int


DESIGN = Half(
    [
        *("4x3", "1d", "cheese", "loadunload", "tiger", "tmaze:10", "cliff", "gridworld:ends=1"),
        *("shuttle.pomdp", "shuttle-terminating.pomdp", "hallway.pomdp", "hallway2.pomdp", "bridge-repair.pomdp"),
        *("query.s3.pomdp", "learning.c2.pomdp", "FrozenLake-v1 without a time limit", "Taxi-v4"),
    ],
    [("4x3", 2), ("tmaze:10", 2), ("tmaze:20", 2), ("hallway.pomdp", 4)],
    random_seeds=range(2000, 2016),
    family_seed=0,
)
HELD = Half(
    [
        *("network.pomdp", "tiger-alt-start.pomdp", "heavenhell.pomdp", "parr95.pomdp"),
        *("voicemail.pomdp", "tmaze5.pomdp", "corridor", "gridworld", "FrozenLake8x8-v1", "CliffWalkingSlippery-v1"),
        *("shopping3.pomdp", "rock_sample_5_4.pomdp", "tag_avoid.pomdp", "term3.mdp"),
        *("4x3-terminating.pomdp", "cheese-terminating.pomdp", "hallway-terminating.pomdp"),
    ],
    [("cheese", 2), ("loadunload", 2), ("shuttle.pomdp", 2)],
    random_seeds=range(9000, 9016),
    family_seed=4,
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


def _objectives(model: Model) -> list[Choice]:
    """All that the model allows. Where a policy can be paid for ever, episodes have no best return."""
    discounted = Objective("discounted", model.discount if model.discount and model.discount < 1 else USUAL_DISCOUNT)
    ends = has_episodes(model) and np.isfinite(exact.value(model, exact.uniform_policy(model), "episode"))
    ends = ends and np.isfinite(exact.fully_observed_bound(model, objective="episode"))
    return ["average", discounted, *(["episode"] if ends else [])]


def tasks(half: Half, folders: Sequence[Path] = ()) -> Iterator[Task]:
    for name in half.named:
        if (model := find(name, folders)) is not None:
            yield from (Task(NAMED, model, objective) for objective in _objectives(model))
    for name, memory in half.with_memory:
        if (model := find(name, folders)) is not None:
            yield Task(NAMED, jaxpomdp.with_memory(model, memory), pose(model).objective)
    for group, settings in RANDOM_FAMILIES.items():
        models = (jaxpomdp.random_model(seed=seed, **settings) for seed in half.random_seeds)
        yield Task(group, jaxpomdp.stack(models, name=f"{len(half.random_seeds)} models"), "average")
    for group in families.FAMILIES:
        for known in families.members(group, half.family_seed):
            yield Task(group, *known)
