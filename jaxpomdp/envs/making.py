"""From a model or a user's environment, and an objective, to what a learner runs in."""

from typing import Any

from jaxpomdp.envs import tabular
from jaxpomdp.envs.episodes import with_objective
from jaxpomdp.exact.problem import settled
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import with_episodes, with_traps_priced
from jaxpomdp.objectives import AVERAGE, EPISODE, Choice, chosen
from jaxpomdp.protocols import BlockEnvironment
from jaxpomdp.rollouts.user_code import as_block_environment


def environment(
    model: Any, objective: Choice = None, discount: float | None = None, *, offset: float = 0.0
) -> BlockEnvironment:
    """The sampler of a model, or a user's environment made ready for many learners.

    Args:
        model: a `Model` or an `Environment`.
        objective, discount: by default the one that suits the task, as for `sweep`. Under an episodic one each episode
            is followed by the next. Under "average" a model is sampled as it stands, with no restarts added.
        offset: taken off a model's rewards, which are paid in float32.
    """
    if not isinstance(model, Model):
        inner = as_block_environment(model)
        if (goal := chosen(objective, discount)) is None and inner.outline.objective.episodic:
            return inner
        return with_objective(inner, goal or (EPISODE if inner.has_episodes else AVERAGE), None)
    model, goal = settled(model, objective, discount)
    if not goal.episodic:
        return tabular.sampler(model, AVERAGE, offset)
    model = with_episodes(model)
    if model.must_end and goal == "episode" and not model.time_limit:
        model = with_traps_priced(model)
    return with_objective(tabular.sampler(model, goal, offset), goal, model.time_limit)
