"""What a cohort's policies are worth: exactly, or by rollouts."""

import contextlib
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np

from jaxpomdp import exact, schedules
from jaxpomdp.envs.base import Prepared
from jaxpomdp.envs.episodes import with_objective
from jaxpomdp.envs.making import environment_of
from jaxpomdp.exact import summary
from jaxpomdp.exact.members import small_chain
from jaxpomdp.numerics.jackknife import SEGMENTS
from jaxpomdp.objectives import AVERAGE, EPISODE
from jaxpomdp.rollouts import measuring, verdicts
from jaxpomdp.rollouts.measuring import Lengths, Measured
from jaxpomdp.sweeps.cohorts.tiles import Tiles
from jaxpomdp.sweeps.planning.grid import Setup
from jaxpomdp.sweeps.planning.layout import has_accelerator
from jaxpomdp.sweeps.planning.machine import cores
from jaxpomdp.sweeps.planning.plan import Plan
from jaxpomdp.sweeps.planning.programs import HandedIn

CURVE_SECONDS, LEAST_TRACKED = 0.1, 16  # Exact scoring at one point of the curve, and the fewest seeds it covers.
MOST_ON_HOST = 4096  # Learners. For more, it pays to compile the scoring for a GPU.
LEAST_BATCH = 32  # Policies that share the work of solving a large chain.
ASSESSED_ENTRIES = 2**15  # Of all learners' tables, in one batch on the host.
LONGEST_EPISODE = 20_000  # Steps that the final policies' episodes may take, even if the test is shorter.
CURVE_OF = {"value": "curve", "length": "length_curve", "terminated": "terminated_curve"}
Pause = Callable[[], None]
Scores = dict[str, np.ndarray]  # By the names of `Result`'s arrays, learners first. What is left out is NaN.


class Scorer(Protocol):
    def scores(self, tiles: Tiles, policies: list[HandedIn], pause: Pause, *, steps: int) -> Scores:
        """Of the policies after so many steps."""

    def uniform(self, tiles: Tiles) -> np.ndarray:
        """For each learner, a value that the uniform policy does not exceed."""


def scorer_for(plan: Plan) -> Scorer:
    return ExactScorer(plan) if plan.is_exact else RolloutScorer(plan)


class ExactScorer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.problems = plan, plan.task.problems
        self.cost = summary.cost(self.problems[0])
        self.with_others = summary.others_are_cheap(self.problems[0], plan.grid.size)

    def uniform(self, tiles: Tiles) -> np.ndarray:
        first = self.problems[0]
        if not self.plan.task.is_stack:
            return np.full(tiles.count, exact.value(first.model, exact.uniform_policy(first.model), first.objective))
        policies = np.broadcast_to(exact.uniform_policy(first.model), (tiles.count, *self.plan.table))
        return self._by_member(tiles.members, policies, average=False, others=False)["value"]

    def _by_member(self, members: np.ndarray, policies: np.ndarray, **which: bool) -> Scores:
        """In JAX, on whatever device there is."""
        own, firsts, counts = np.unique(members, return_index=True, return_counts=True)
        row, place = np.searchsorted(own, members), np.arange(len(members)) - firsts.repeat(counts)
        tables = np.full((len(own), counts.max(), *self.plan.table), np.nan)
        tables[row, place] = policies
        found = summary.all_values_of([self.problems[member] for member in own], tables, **which)
        return {name: values[row, place] for name, values in found.items()}

    def _on_host(self, tiles: Tiles, policies: np.ndarray, pause: Pause, final: bool) -> Scores:
        """Of one model, a batch at a time on all cores. A point of the curve covers only as many seeds as is cheap."""
        wanted = final | (tiles.seeds < max(LEAST_TRACKED, int(CURVE_SECONDS / self.cost)))
        chosen, size = (
            np.flatnonzero(wanted & ~np.isnan(policies[:, 0, 0])),
            max(LEAST_BATCH, math.ceil(0.1 / self.cost)),
        )
        batches, scores = [chosen[begin : begin + size] for begin in range(0, len(chosen), size)], {}
        solved = functools.partial(
            summary.all_values, self.problems[0], average=final, others=self.with_others, strict=False
        )
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(cores())
            stack.callback(pool.shutdown, cancel_futures=True)
            for batch, found in zip(
                batches, pool.map(lambda learners: solved(policies[learners]), batches), strict=True
            ):
                for name, values in found.items():
                    if name not in scores:
                        scores[name] = np.full((tiles.count, *values.shape[1:]), np.nan)
                    scores[name][batch] = values
                pause()
        return scores

    @functools.cached_property
    def _is_for_device(self) -> bool:
        first = self.problems[0]
        is_large = has_accelerator(self.plan.layout) and self.plan.grid.size > MOST_ON_HOST
        return self.plan.task.is_stack or is_large and small_chain(first.model, first.objective) is not None

    def scores(self, tiles: Tiles, policies: list[HandedIn], pause: Pause, *, steps: int) -> Scores:
        tables, final = tiles.by_learner([own.table for own in policies]), steps == self.plan.steps
        if self._is_for_device:
            found = self._by_member(tiles.members, tables, average=final, others=self.with_others)
        else:
            found = self._on_host(tiles, tables, pause, final)
        # A value that could not be solved has an infinite error, which tells it from a failed learner's.
        found["standard_error"] = np.where(
            np.isnan(tables[:, 0, 0]), np.nan, np.where(np.isnan(found.get("value", np.nan)), np.inf, 0)
        )
        return {CURVE_OF.get(name, name): values for name, values in found.items() if final or name in CURVE_OF}


class RolloutScorer:
    def __init__(self, plan: Plan) -> None:
        self.plan, task = plan, plan.task
        self.uncut: Prepared | None = None  # A discount's cuts are no ends of the task's own episodes.
        if task.objective == "discounted" and task.problems:
            models = [problem.model for problem in task.problems]
            self.uncut = environment_of(models, [EPISODE] * len(models), task.offsets)
        elif task.objective == "discounted" and task.bare is not None and task.bare is not task.environment:
            self.uncut = with_objective(task.bare, AVERAGE, task.time_limit)

    def lengths(self, steps: int, *, episodes: bool) -> Lengths:
        """Without episodes, half of the steps only leave the start behind."""
        blocks, task = 2 * self.plan.test_units_at(steps), self.plan.task
        discount = max(own.objective.discount for own in task.problems or [task])
        longest = max(
            blocks * measuring.BLOCK * measuring.STARTS,
            LONGEST_EPISODE * (steps == self.plan.steps),
            25 / (1 - discount) if discount < 1 else 0,
        )
        counts = (0, blocks, math.ceil(longest / measuring.BLOCK)) if episodes else (blocks, blocks, 0)
        return Lengths(*(np.int32(min(count, 2**22)) for count in counts))  # type: ignore[arg-type]

    def measured(self, tiles: Tiles, policies: list, environment: Prepared, steps: int, *, episodes: bool) -> Measured:
        def measure(shared: tuple, setup: Setup, policy: Any) -> Measured:
            tally, is_open = jax.device_get(tiles.programs.tallies(shared, setup.environment, setup.index, policy))
            return measuring.measured(tally, is_open, episodes=episodes)

        shared = environment, self.plan.seed, self.lengths(steps, episodes=episodes)
        return tiles.joined(tiles.each(measure, shared, tiles.setups, policies))

    def of_uniform(self, tiles: Tiles) -> Measured:
        uniform = self.plan.task.environment.outline.uniform(*self.plan.table)
        tables = tiles.split(uniform[..., None].repeat(tiles.count, -1))
        return self.measured(
            tiles, tables, tiles.environment, self.plan.steps, episodes=self.plan.task.objective.episodic
        )

    def uniform(self, tiles: Tiles) -> np.ndarray:
        found = self.of_uniform(tiles)
        # Luck alone is no gain. Any policy that ends its episodes has gained on one that does not.
        return np.where(np.isnan(found.value), -np.inf, found.value + 3 * found.standard_error)

    def scores(self, tiles: Tiles, policies: list[HandedIn], pause: Pause, *, steps: int) -> Scores:
        task, final, followed = self.plan.task, steps == self.plan.steps, [own.followed for own in policies]
        whole = tiles.environment if self.uncut is None else tiles.place(self.uncut, shared=True)
        measure, offsets = (
            functools.partial(self.measured, tiles, followed, steps=steps),
            np.array(task.offsets)[tiles.members],
        )
        main = measure(tiles.environment, episodes=task.objective.episodic)
        found = {"curve": main.value + offsets, "standard_error": main.standard_error}
        if task.objective == EPISODE or whole.has_episodes and final:
            episodes = main if task.objective == EPISODE else measure(whole, episodes=True)
            found |= {"length_curve": episodes.length, "terminated_curve": episodes.terminated}
            found["return_per_episode"] = episodes.value + offsets * episodes.length
        if final:
            per_episode = found.get("return_per_episode", np.nan) / found.get("length_curve", np.nan)
            found["average_reward"] = (
                found["curve"]
                if task.objective == AVERAGE
                else per_episode
                if whole.has_episodes
                else measure(whole, episodes=False).value
            )
        failed = tiles.joined([own.failed for own in policies])
        return {name: np.where(failed, np.nan, values) for name, values in found.items()}


def rollout_arguments(tiles: Tiles, explore: float, *, far: bool = False) -> tuple[Any, ...]:
    plan, episodic = tiles.plan, tiles.plan.task.objective.episodic
    # Twice the schedule's horizon: with less, the discount's bias shows as an advantage even at the best policy.
    discount = 1 if episodic else (1 + schedules.discount(max(plan.steps, 10**4))) / 2
    if far:  # The longest horizon that the jackknife's segments allow.
        discount = max(discount, 1 - 4 * SEGMENTS / max(plan.test_units * measuring.UNIT, 1))
    counts = (0 if episodic else math.ceil(plan.test_units / 4), 2 * plan.test_units, 0)
    return tiles.environment, plan.seed, Lengths(*map(np.int32, counts)), np.float32(discount), np.float32(explore)  # type: ignore[arg-type]


def verdicts_of(tiles: Tiles, tables: list, gained: np.ndarray) -> verdicts.Verdict:
    """Whether each learner is done. The host takes a batch of learners at a time, so that it needs little memory."""
    size, episodic = max(1, ASSESSED_ENTRIES // math.prod(tiles.plan.table)), tiles.plan.task.objective.episodic

    def test(kinds: tuple, setup: Setup, table: jax.Array, gained: jax.Array) -> Any:
        rollouts = [tiles.programs.rollout(shared, setup.environment, setup.index, table) for shared in kinds]
        given = jax.device_get((*rollouts[:2], rollouts[2] if len(rollouts) > 2 else None, table, gained))

        def of_batch(begin: int) -> verdicts.Verdict:
            plain, exploring, far, policy, lead = jax.tree.map(lambda leaf: leaf[..., begin : begin + size], given)
            return verdicts.verdict(plain, exploring, far, policy, lead, episodic)

        batches = map(of_batch, range(0, table.shape[-1], size))
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis=-1), *batches)

    kinds = tuple(rollout_arguments(tiles, explore) for explore in (0, verdicts.EXPLORATION))
    # In episodes the horizon is the whole episode already, and a short test has no room for a much longer one.
    if not episodic and tiles.plan.test_units >= 4:
        kinds += (rollout_arguments(tiles, verdicts.EXPLORATION, far=True),)
    return tiles.by_learner(tiles.each(test, kinds, tiles.setups, tables, tiles.split(gained.astype(np.float32))))
