"""`solve`: all that is known of a model's best policy. Every "best found" in the package comes from here."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxpomdp.exact import diagnosis
from jaxpomdp.exact.bounds import checked_bound, fully_observed_bound
from jaxpomdp.exact.budget import Clock
from jaxpomdp.exact.certificates import Certificate, certify
from jaxpomdp.exact.chain import chain_of
from jaxpomdp.exact.evaluation import outcome, uniform_policy
from jaxpomdp.exact.problem import Problem, pose
from jaxpomdp.exact.search import Found, best_deterministic_policy, best_policy
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import Restart
from jaxpomdp.objectives import Choice

PROOF_SECONDS = 30.0


class Solution(NamedTuple):
    problem: Problem  # The model and the objective that the values are for.
    uniform: float
    best: Found
    deterministic: Found
    fully_observed_bound: float
    upper_bound: float  # The lowest that is known.
    certificate: Certificate | None
    obstacle: str | None  # Why learning would mean nothing, if so.
    cut_short: bool  # The time limit stopped the search or a bound, so another run may give another answer.

    def rounding(self, found: Found) -> float:
        """A difference from this policy's value that is too small to mean anything."""
        model, objective = self.problem.model, self.problem.objective
        chain = chain_of(model, objective)
        usual = np.median(
            np.abs(np.where(chain.possible, chain.reward, -np.inf).max(axis=1)[int(objective.episodic) :])
        )
        return float(1e-11 * (outcome(model, found.policy, objective).magnitude + usual))

    def proves(self, found: Found) -> bool:
        """Whether no memoryless policy does better than this one."""
        return found.value + self.rounding(found) >= self.upper_bound

    def improved(self, starts: ArrayLike, effort: float) -> "Solution":
        """The solution once these policies have been polished and considered too."""
        model, objective = self.problem.model, self.problem.objective
        found = best_policy(model, objective=objective, ascents=0, seconds=effort, starts=starts)
        return self._with_best(found) if found.value > self.best.value else self

    def _with_best(self, best: Found) -> "Solution":
        model, objective = self.problem.model, self.problem.objective
        rounding = self.rounding(best)
        # The solvers of large chains promise 10⁻⁸.
        bounds = (self.fully_observed_bound, self.upper_bound)
        observed, bound = (
            checked_bound(own if abs(own) > rounding else 0.0, best.value, 1e4 * rounding) for own in bounds
        )
        obstacle = diagnosis.verdict(objective, self.uniform, best.value, rounding)
        if best.value < np.inf:
            obstacle = diagnosis.obstacle(model, objective) or obstacle
        return self._replace(best=best, fully_observed_bound=observed, upper_bound=bound, obstacle=obstacle)


def solve(
    model: Model | Problem,
    objective: Choice = None,
    discount: float | None = None,
    *,
    restart: Restart = True,
    first_message: str | None = None,
    effort: float = 10.0,
    time_limit: float | None = None,
    seed: int = 0,
    gap: float | None = None,
) -> Solution:
    """Search for the best memoryless policies, stochastic and deterministic, and bound them.

    Args:
        objective, discount, restart, first_message: as for `sweep`, with the same defaults.
        effort: sizes the search, in seconds on a typical core. The same effort and seed give the same answer.
        time_limit: seconds by the clock, for everything. Only this can make the answer depend on the machine.
        gap: also `certify` to within this share of (best - uniform), for 30 s if there is no time limit.
    """
    clock = Clock(time_limit)
    problem = model if isinstance(model, Problem) else pose(model, objective, discount, restart, first_message)
    model, table = problem.model, uniform_policy(problem.model)
    shared: dict[str, Any] = {"objective": problem.objective, "clock": clock}
    observed = bound = fully_observed_bound(model, seconds=0.15 * effort, **shared)
    best = best_policy(model, ascents=int(np.clip(effort * 43, 1, 512)), seconds=0.7 * effort, seed=seed, **shared)
    pure = best_deterministic_policy(model, seconds=0.15 * effort, seed=seed, near=best.policy, **shared)
    if pure.value >= best.value:
        best = best_policy(model, ascents=0, seconds=0.1 * effort, starts=pure.policy, **shared)
    certificate = None
    if gap is not None:
        seconds = PROOF_SECONDS if time_limit is None else max(clock.left, 0.01)
        certificate = certify(model, objective=problem.objective, gap=gap, seconds=seconds, best=best)
        best, bound = certificate.best, min(bound, certificate.upper_bound)
    uniform = float(outcome(model, table, problem.objective).value)
    return Solution(problem, uniform, best, pure, observed, bound, certificate, None, clock.cut_short)._with_best(best)
