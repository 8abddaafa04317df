"""`solve`: all that is known of a model's best policy. Every "best found" in the package comes from here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxpomdp.exact import bounds, diagnosis
from jaxpomdp.exact.bounds import Certificate
from jaxpomdp.exact.budget import Clock
from jaxpomdp.exact.chain import chain_of
from jaxpomdp.exact.evaluation import average_reward, discounted_value, uniform_policy
from jaxpomdp.exact.search import Found, best_deterministic_policy, best_policy
from jaxpomdp.models.model import Model

PROOF_SECONDS = 30.0


class Solution(NamedTuple):
    uniform: float
    best: Found
    deterministic: Found
    fully_observed_bound: float
    upper_bound: float  # The lowest that is known.
    certificate: Certificate | None
    obstacle: str | None  # Why learning would mean nothing, if so.
    cut_short: bool  # The time limit stopped the search or a bound, so another run may give another answer.


def solve(
    model: Model,
    discount: float | None = None,
    *,
    effort: float = 10.0,
    time_limit: float | None = None,
    seed: int = 0,
    starts: ArrayLike | None = None,
    gap: float | None = None,
) -> Solution:
    """Search for the best memoryless policies, stochastic and deterministic, and bound them.

    Args:
        effort: sizes the search, in seconds on a typical core. The same effort and seed give the same answer.
        time_limit: seconds by the clock, for everything. Only this can make the answer depend on the machine.
        starts: policies to improve on as well.
        gap: also `certify` to within this share of (best - uniform), for 30 s if there is no time limit.
    """
    clock, table = Clock(time_limit), uniform_policy(model)
    uniform = float(average_reward(model, table) if discount is None else discounted_value(model, table, discount))
    ascents = int(np.clip(effort * 128 / 3, 1, 512))
    best = best_policy(model, discount, ascents=ascents, seconds=0.7 * effort, seed=seed, starts=starts, clock=clock)
    pure = best_deterministic_policy(model, discount, seconds=0.15 * effort, seed=seed, near=best.policy, clock=clock)
    for value, policy in (pure.value, pure.policy), (uniform, table):
        if value > best.value:
            best = best_policy(model, discount, ascents=1, seconds=0.1 * effort, starts=policy, clock=clock)
    rounding = 1e-9 * np.abs(chain_of(model).reward).max() / (1 - (discount or 0))
    observed = bounds.fully_observed_bound(model, discount, seconds=0.15 * effort, clock=clock)
    bound, certificate = observed, None
    if gap is not None:
        seconds = PROOF_SECONDS if time_limit is None else max(clock.left, 0.01)
        certificate = bounds.certify(model, discount, gap=gap, seconds=seconds, best=best)
        best, bound = certificate.best, min(bound, certificate.upper_bound)
    observed, bound = (bounds.checked_bound(own, best.value, rounding) for own in (observed, bound))
    obstacle = None if discount is not None else diagnosis.obstacle(model) or diagnosis.tie(model, uniform, best.value)
    return Solution(uniform, best, pure, observed, bound, certificate, obstacle, clock.cut_short)
