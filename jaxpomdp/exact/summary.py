"""All that is reported of policies on a problem: their value, and what the other objectives make of them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxpomdp.exact.evaluation import has_episodes, outcome
from jaxpomdp.exact.problem import Problem
from jaxpomdp.objectives import AVERAGE, EPISODE


def all_values(
    problem: Problem, policy: ArrayLike, *, average: bool = True, solver: Callable = outcome
) -> dict[str, np.ndarray]:
    """Without `average`, the average reward is left out where it would take a solve of its own."""
    model, objective = problem.model, problem.objective
    own = solver(model, policy, objective)
    found = {"value": own.value, "share": own.share}
    if objective == "discounted":
        found["discounted_value"] = own.value
    if has_episodes(model):
        episodes = own if objective == EPISODE else solver(model, policy, EPISODE)
        found |= {"return_per_episode": episodes.value, "length": episodes.length, "terminated": episodes.terminated}
    if not objective.episodic:
        found["average_reward"] = own.value
    elif model.time_limit:  # Restarts would need a copy of the model for each step.
        found["average_reward"] = episodes.value / episodes.length
    elif average:
        found["average_reward"] = solver(problem.restarted, policy, AVERAGE).value
    return found
