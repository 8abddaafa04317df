"""Training on the suite's tasks, with a setting for each learner if need be, and their exact scores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

import jaxpomdp
from jaxpomdp import exact
from jaxpomdp.exact.problem import Problem, pose
from jaxpomdp.rollouts.loop import in_tiles
from jaxpomdp.rollouts.settings import parts_of, replaced, settings_of
from jaxpomdp.rollouts.user_code import as_block_learner
from jaxpomdp.sweeps.grid import Setup
from jaxpomdp.sweeps.layout import choose_layout
from jaxpomdp.sweeps.machine import cores
from jaxpomdp.sweeps.programs import programs
from scripts.learning.suite import Task

Found = TypeVar("Found")


class Scored(NamedTuple):
    task: Task
    objective: str
    uniform: float
    best: float
    values: np.ndarray  # [length, learner]

    @property
    def scores(self) -> np.ndarray:
        """Where the uniform policy never finishes, twice the best cost stands for it."""
        zero = self.uniform if np.isfinite(self.uniform) else 2 * self.best
        return (self.values - zero) / (self.best - zero)


def _policies(problem: Problem, learner: Any, seeds: np.ndarray, lengths: Sequence[int], copies: int) -> np.ndarray:
    """By a sweep's own programs, on one device. `sweep` itself takes only whole grids of settings."""
    environment, learners = jaxpomdp.environment(problem.model, problem.objective), len(seeds)
    learner = as_block_learner(learner, environment, copies)
    layout = choose_layout(None, environment, learner)
    compiled = programs(
        tuple(map(type, (learner, *parts_of(learner).values()))), layout._replace(devices=layout.devices[:1])
    )
    block = copies * learner.block_size(environment.num_messages, environment.num_actions)
    settings = {
        name: np.broadcast_to(np.float32(setting.value), learners) for name, setting in settings_of(learner).items()
    }
    tiles = in_tiles(learners, min(learners, layout.tile or learners)).astype(np.uint32)

    def of_tile(lanes: np.ndarray) -> Iterator[np.ndarray]:
        setup = Setup(replaced(learner, {name: values[lanes] for name, values in settings.items()}), {}, seeds[lanes])
        run = compiled.begin((environment, (np.uint32(0), np.uint32(0))), setup)
        for blocks in np.diff(-(-np.array(lengths) // block), prepend=0):
            run = compiled.advance((environment, np.int32(blocks)), setup, run)
            yield np.moveaxis(np.array(compiled.policy(None, setup, run), float), -1, 0)

    return np.concatenate([list(of_tile(lanes)) for lanes in tiles], axis=1)[:, :learners]


def scored(task: Task, learner: Any, seeds: int | np.ndarray, lengths: Sequence[int], copies: int = 1) -> Scored:
    """`seeds` counts the learners, or has each one's seed.

    Without a closed form, the best is what the search or any learner has found.
    """
    problem = pose(task.model, **task.options)
    policies = _policies(
        problem, learner, (np.arange(seeds) if isinstance(seeds, int) else seeds).astype(np.uint32), lengths, copies
    )
    values = exact.value(problem.model, policies, problem.objective)
    uniform = float(exact.value(problem.model, exact.uniform_policy(problem.model), problem.objective))
    best = task.best
    if best is None:
        leader = policies[-1, [values[-1].argmax()]]
        best = max(
            exact.solve(problem, effort=task.effort * min(1, lengths[-1] / 1e6)).improved(leader, 1).best.value,
            values.max(),
        )
    return Scored(task, problem.objective.label, uniform, best, values)


def on_all_cores(function: Callable[[Task], Found], tasks: Sequence[Task]) -> list[Found]:
    with ThreadPoolExecutor(cores()) as pool:
        return list(tqdm(pool.map(function, tasks), total=len(tasks), unit=" tasks", leave=False))
