"""From a model or a user's environment, and an objective, to what a learner runs in."""

from typing import Any

from jaxpomdp.envs import tabular
from jaxpomdp.envs.episodes import with_objective
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import with_episodes, with_traps_priced
from jaxpomdp.objectives import AVERAGE, Choice, chosen
from jaxpomdp.protocols import BlockEnvironment
from jaxpomdp.rollouts.user_code import as_block_environment


def environment(
    model: Any, objective: Choice = None, discount: float | None = None, *, offset: float = 0.0
) -> BlockEnvironment:
    """The sampler of a model, or a user's environment made ready for many learners.

    Without an objective a model is sampled as it stands, with no restarts added. With an episodic one, each episode
    is followed by the next. A model's rewards are paid less `offset`, in float32.
    """
    goal = chosen(objective, discount, getattr(model, "discount", None))
    if not isinstance(model, Model):
        inner = as_block_environment(model)
        return inner if goal is None else with_objective(inner, goal, None)
    if goal is None or not goal.episodic:
        return tabular.sampler(model, AVERAGE, offset)
    model = with_episodes(model)
    if model.must_end and goal == "episode" and not model.time_limit:
        model = with_traps_priced(model)
    return with_objective(tabular.sampler(model, goal, offset), goal, model.time_limit)
