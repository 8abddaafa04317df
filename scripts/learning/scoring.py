"""Training on the suite's tasks, with a setting for each learner if need be, and their exact scores."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

import jaxpomdp
from jaxpomdp import exact
from jaxpomdp.exact.problem import Problem, pose
from jaxpomdp.rollouts.user_code import as_block_learner
from jaxpomdp.sweeps.machine import cores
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


def _policies(problem: Problem, learner: Any, learners: int, lengths: Sequence[int], copies: int) -> np.ndarray:
    environment = jaxpomdp.environment(problem.model, problem.objective)

    @jax.jit
    def advanced(run: Any, blocks: int) -> tuple[Any, jax.Array]:
        run = jaxpomdp.advance(environment, learner, run, blocks)
        return run, jaxpomdp.policies(environment, learner, run)

    run, found = jax.jit(lambda: jaxpomdp.init(environment, learner, 0, learners, copies=copies))(), []
    outlined = as_block_learner(learner, environment, copies)
    block = copies * outlined.block_size(environment.num_messages, environment.num_actions)
    for blocks in np.diff(-(-np.array(lengths) // block), prepend=0):
        run, policies = advanced(run, int(blocks))
        found.append(policies)
    return np.array(found, float)


def scored(task: Task, learner: Any, learners: int, lengths: Sequence[int], copies: int = 1) -> Scored:
    """Without a closed form, the best is what the search or any learner has found."""
    problem = pose(task.model, **task.options)
    policies = _policies(problem, learner, learners, lengths, copies)
    values = exact.value(problem.model, policies, problem.objective)
    uniform = float(exact.value(problem.model, exact.uniform_policy(problem.model), problem.objective))
    best = task.best
    if best is None:
        leader = policies[-1, [values[-1].argmax()]]
        best = max(exact.solve(problem, effort=3).improved(leader, 1).best.value, values.max())
    return Scored(task, problem.objective.label, uniform, best, values)


def on_all_cores(function: Callable[[Task], Found], tasks: Iterable[Task]) -> list[Found]:
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(function, tasks))
