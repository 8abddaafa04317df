"""What a cohort's policies are worth: exactly, by rollouts, or not at all."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxpomdp import exact, schedules
from jaxpomdp.exact.chain import chain_of
from jaxpomdp.exact.evaluation import rates
from jaxpomdp.models.model import Model
from jaxpomdp.results.reference import Reference
from jaxpomdp.rollouts import assessment
from jaxpomdp.sweeps.task import Task
from jaxpomdp.sweeps.tiles import Tiles

CURVE_SECONDS, LEAST_TRACKED = 0.5, 16  # Exact scoring at one point of the curve, and the fewest seeds it covers.
LEADERS = 8  # The learners whose policies the search for the best one starts from too.
SEARCH_EFFORT = 3.0
Pause = Callable[[], None]


class Scores(NamedTuple):
    value: np.ndarray
    return_per_episode: np.ndarray
    standard_error: np.ndarray


class Scorer(Protocol):
    def scores(self, tiles: Tiles, tables: list, pause: Pause, *, final: bool) -> Scores:
        """One for each learner, with NaN for those that failed or are left out."""

    def reference(self, policies: np.ndarray, values: np.ndarray) -> Reference | None:
        """What the final values are measured against."""


def scorer_for(task: Task) -> Scorer:
    return RolloutScorer() if task.model is None else ExactScorer(task.model)


class ExactScorer:
    def __init__(self, model: Model) -> None:
        self.model, self.cost = model, chain_of(model).cost

    def scores(self, tiles: Tiles, tables: list, pause: Pause, *, final: bool) -> Scores:
        policies, scores = tiles.by_learner(tables), np.full((3, tiles.count), np.nan)
        seed = (tiles.first + np.arange(tiles.count)) % tiles.plan.grid.seeds
        wanted = final | (seed < max(LEAST_TRACKED, int(CURVE_SECONDS / self.cost)))
        chosen, size = np.flatnonzero(wanted & ~np.isnan(policies[:, 0, 0])), math.ceil(0.1 / self.cost)
        chunks = [chosen[begin : begin + size] for begin in range(0, len(chosen), size)]
        found = tiles.pool.map(lambda chunk: rates(self.model, policies[chunk]), chunks)
        for chunk, scored in zip(chunks, found, strict=True):
            scores[:2, chunk], scores[2, chunk] = scored, 0
            pause()
        return Scores(*scores)

    def reference(self, policies: np.ndarray, values: np.ndarray) -> Reference:
        count = min(LEADERS if self.cost < 0.01 else 1, np.count_nonzero(~np.isnan(values)))
        leaders = policies[np.argsort(-values, kind="stable")[:count]]
        found = exact.solve(self.model, effort=SEARCH_EFFORT, starts=leaders if count else None)
        pure = found.deterministic
        return Reference(
            found.uniform, pure.value, pure.exhaustive, found.best.value, found.upper_bound, found.obstacle
        )


class RolloutScorer:
    def scores(self, tiles: Tiles, tables: list, pause: Pause, *, final: bool) -> Scores:
        test, failed = assessed(tiles, tables, 0), np.isnan(tiles.joined(tables)[0, 0])
        return Scores(*np.where(failed, np.nan, [test.mean_reward, test.return_per_episode, test.mean_reward_error]))

    def reference(self, policies: np.ndarray, values: np.ndarray) -> None:
        return None


class NoScorer:
    """Gives every learner 0. It is for timing, where scoring would take longer than what is timed."""

    def scores(self, tiles: Tiles, tables: list, pause: Pause, *, final: bool) -> Scores:
        return Scores(*np.zeros((3, tiles.count)))

    def reference(self, policies: np.ndarray, values: np.ndarray) -> None:
        return None


def test_arguments(tiles: Tiles, blocks: int, explore: float) -> tuple[Any, ...]:
    # Twice the schedule's horizon: with less, the discount's bias shows as an advantage even at the best policy.
    discount = np.float32((1 + schedules.discount(max(tiles.plan.steps, 10**4))) / 2)
    return tiles.environment, tiles.plan.seed, np.int32(blocks), discount, np.float32(explore)


def assessed(tiles: Tiles, tables: list, explore: float) -> assessment.Assessment:
    """Follow each policy afresh, with a share `explore` of random actions."""

    def test(shared: tuple, table: jax.Array, index: jax.Array) -> assessment.Assessment:
        return assessment.assess(tiles.programs.follow(shared, table, index), table)

    shared = test_arguments(tiles, tiles.plan.test_blocks, explore)
    return tiles.by_learner(tiles.each(test, shared, tables, tiles.indices))
