"""Settling what is to be maximised, in the same way for `sweep`, `train`, `solve` and `evaluate`."""

import dataclasses
import functools

import numpy as np

from jaxpomdp.exact import diagnosis
from jaxpomdp.exact.evaluation import has_episodes, objective_of, outcome, uniform_policy
from jaxpomdp.models.derived import rewrapped
from jaxpomdp.models.first_message import rule_matters, with_first_message
from jaxpomdp.models.model import Model, require_model
from jaxpomdp.models.restarts import Restart, with_episodes, with_restarts
from jaxpomdp.objectives import AVERAGE, EPISODE, Choice, Objective, chosen


@dataclasses.dataclass(frozen=True)
class Problem:
    model: Model  # With its first message and time limit, and under "average" with its restarts.
    objective: Objective
    notes: tuple[str, ...]  # What was done to the model that changes the meaning of its values.

    @functools.cached_property
    def restarted(self) -> Model:
        return with_restarts(self.model)

    @property
    def first_message(self) -> str | None:
        """The rule for it, if values depend on that."""
        return self.model.first_message if rule_matters(self.model) else None


def pose(
    model: Model,
    objective: Choice = None,
    discount: float | None = None,
    restart: Restart = True,
    first_message: str | None = None,
) -> Problem:
    require_model(model)
    model = with_first_message(model, first_message)
    written = with_episodes(model, restart)
    goal = chosen(objective, discount, model.discount) or default_objective(written, restart)
    goal = model.objective if model.objective and goal == model.objective else goal  # It may have terms of its own.
    if goal.episodic:
        return Problem(written, objective_of(written, goal, None), ())
    return Problem(with_restarts(model, restart), goal, () if restart is False else restart_notes(written))


def default_objective(model: Model, restart: Restart = True) -> Objective:
    if model.objective or restart is False:
        return model.objective or AVERAGE
    discounts, endless = model.discount is not None and model.discount < 1, model.time_limit is None
    if discounts and diagnosis.can_trap(model):
        return Objective("discounted", model.discount or 0.0)
    # Where even a random policy can end up being paid for ever, the task is that pay, and not its episodes.
    if not has_episodes(model) or (endless and outcome(model, uniform_policy(model), EPISODE).value == np.inf):
        return AVERAGE
    return EPISODE


def restart_notes(written: Model) -> tuple[str, ...]:
    notes = []
    if count := int(written.terminal.sum()):
        names = ", ".join(written.states[state] for state in np.flatnonzero(written.terminal)[:3])
        which = f"State {names} is" if count == 1 else f"{count:,} states ({names}{', ...' * (count > 3)}) are"
        notes.append(f"{which} terminal: a step from there restarts the model, and values are for the restarted model.")
    if written.time_limit:
        notes.append(f"An episode is cut, and the model restarts, after {written.time_limit:,} steps.")
    return tuple(notes)


def as_in_format_1(model: Model) -> Model:
    """As a run of format 1 had it: every absorbing state is terminal, and the first message is the mean."""

    def change(inner: Model) -> Model:
        rule = "mean" if inner.first_override is None else inner.first_message
        return dataclasses.replace(inner, first_message=rule, terminal_override=inner.absorbing)

    return rewrapped(model, change)
