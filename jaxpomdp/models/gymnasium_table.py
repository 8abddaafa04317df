"""Reading the table `P` of a Gymnasium task, through the wrappers whose effect on it is known."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.checks.extras import optional
from jaxpomdp.models.rows import MAX_SIZE, merged_outcomes, numbered

# Gymnasium's wrappers that change no step.
HARMLESS = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RenderCollection", "HumanRendering")
CHECKED_STEPS = 3000
RUN_IT = "Use jaxpomdp.from_gymnasium to run it."


def maker(environment: Any) -> Callable[[], Any]:
    """A function that makes a new copy of a Gymnasium environment, from its id, itself or such a function."""
    gymnasium = optional("gymnasium", "gymnasium")
    if isinstance(environment, gymnasium.Env):
        return functools.partial(copy.deepcopy, environment)
    if not (isinstance(environment, str) or callable(environment)):
        raise TypeError(f"Give a Gymnasium environment, its id or a function that makes one, not {environment!r}.")
    return functools.partial(_made, environment) if isinstance(environment, str) else environment


def _made(name: str) -> Any:
    gymnasium = optional("gymnasium", "gymnasium")
    try:
        return gymnasium.make(name)
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {name}: {error} A task of a package is named PACKAGE:ID.") from None


def name_of(environment: Any) -> str:
    return environment.spec.id if environment.spec else type(environment.unwrapped).__name__


def checked_message(message: Any, num_messages: int | None = None) -> int:
    """What a user's mask gave. True and False are the messages 1 and 0."""
    value = np.asarray(message)
    return whole_number(
        "The mask's message", value + 0 if value.dtype == bool else value, least=0, most=(num_messages or MAX_SIZE) - 1
    )


class Wrapping(NamedTuple):
    """What a task's wrappers do, from the innermost out."""

    observations: list[Callable[[Any], Any]]
    rewards: list[Callable[[Any], Any]]
    time_limits: list[int]
    unknown: list[str]  # The names of those that do something else.

    @staticmethod
    def of(task: Any) -> "Wrapping":
        gymnasium = optional("gymnasium", "gymnasium")
        if not isinstance(task, gymnasium.Wrapper):
            return Wrapping([], [], [], [])
        wrapping, kind = Wrapping.of(task.env), type(task)

        def steps_as(*bases: type) -> bool:
            return any(kind.step is base.step and kind.reset is base.reset for base in bases)  # type: ignore[attr-defined]

        if steps_as(gymnasium.ObservationWrapper):
            wrapping.observations.append(task.observation)
        elif steps_as(gymnasium.RewardWrapper):
            wrapping.rewards.append(task.reward)
        elif steps_as(gymnasium.wrappers.TimeLimit):
            wrapping.time_limits.append(task._max_episode_steps)
        elif not steps_as(gymnasium.Wrapper, *(getattr(gymnasium.wrappers, name) for name in HARMLESS)):
            wrapping.unknown.append(kind.__name__)
        return wrapping

    def observation(self, state: int) -> Any:
        return functools.reduce(lambda seen, change: change(seen), self.observations, state)

    def reward(self, paid: float) -> float:
        return float(functools.reduce(lambda value, change: change(value), self.rewards, paid))


def offers(task: Any, mask: Callable[[Any], Any], num_messages: int) -> np.ndarray | None:
    """The actions that each message offers, for a task that has a method `action_mask` of the state, as Taxi does.

    Where the states behind a message differ, it offers all that any of them does.
    """
    inner, wrapping = task.unwrapped, Wrapping.of(task)
    if not (callable(getattr(inner, "action_mask", None)) and hasattr(inner.observation_space, "n")):
        return None
    if wrapping.unknown:
        raise ValueError(
            f"The action mask of {name_of(task)} is for its own states, which the wrapper {wrapping.unknown[0]} hides. "
            "Pass action_mask=False."
        )
    table = np.zeros((num_messages, task.action_space.n), bool)
    for state in range(inner.observation_space.start, inner.observation_space.start + inner.observation_space.n):
        table[checked_message(mask(wrapping.observation(state)), num_messages)] |= np.asarray(
            inner.action_mask(state), bool
        )
    return table | ~table.any(axis=1, keepdims=True)


def parts(
    environment: Any, mask: Callable[[Any], int] | None, time_limit: int | bool, action_mask: bool
) -> dict[str, Any]:
    """The arguments of `checked_model`. A step that terminates leads to a terminal twin of its state."""
    with contextlib.closing(maker(environment)()) as task:
        inner, name, wrapping = task.unwrapped, name_of(task), Wrapping.of(task)
        if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
            raise ValueError(f"{name} has no table P and initial_state_distrib. {RUN_IT}")
        if wrapping.unknown:
            raise ValueError(f"The table of {name} does not show what its wrapper {wrapping.unknown[0]} does. {RUN_IT}")
        if getattr(inner, "fickle_passenger", False):  # It acts too rarely to show in a few random steps.
            raise ValueError(f"The table of {name} leaves out fickle_passenger. {RUN_IT}")
        count, actions = len(inner.P), int(task.action_space.n)
        mask = mask or _numbering(task.observation_space)
        seen = [checked_message(mask(wrapping.observation(state))) for state in range(count)]
        rows = [
            (action, state, chance, after, wrapping.reward(reward), ended)
            for state in range(count)
            for action in range(actions)
            for chance, after, reward, ended in inner.P[state][action]
        ]
        _check_steps(task, rows, seen, mask)
        offered = offers(task, mask, max(seen) + 1) if action_mask else None

    action, state, chance, after, reward, ended = (np.array(column) for column in zip(*rows, strict=True))
    ends = np.unique(after[ended > 0])
    after, states = np.where(ended, count + np.searchsorted(ends, after), after), count + len(ends)
    moves, paid = merged_outcomes((action * states + state, after), chance, reward, (actions * states, states))
    staying = sparse.vstack([sparse.diags_array(1.0 * (np.arange(states) >= count))] * actions)
    shown = sparse.eye_array(max(seen) + 1, format="csr")[np.tile([*seen, *(seen[end] for end in ends)], actions)]
    return {
        "name": name,
        "states": (*numbered(count), *(f"end-{end}" for end in ends)),
        "actions": numbered(actions),
        "messages": numbered(max(seen) + 1),
        "start": np.pad(np.asarray(inner.initial_state_distrib, float), (0, len(ends))),
        "transitions": moves + staying,
        "emissions": shown,
        "reward": paid,
        "terminal_override": np.arange(states) >= count,
        "offered": offered,
        "time_limit": min(wrapping.time_limits, default=None) if time_limit is True else time_limit or None,
    }


def _numbering(space: Any) -> Callable[[Any], int]:
    """A whole number is its own message. Other observations are numbered as they first occur."""
    numbers: dict[str, int] = {}

    def message(observation: Any) -> int:
        if isinstance(observation, int | np.integer):
            return int(observation) - int(getattr(space, "start", 0))
        flat = optional("gymnasium", "gymnasium").spaces.flatten(space, observation)
        return numbers.setdefault(repr(flat.tolist()), len(numbers))

    return message


def _check_steps(task: Any, rows: list[tuple], seen: list[int], mask: Callable[[Any], int]) -> None:
    """Every step of a random run must be in the table. That catches wrappers that draw or remember."""
    possible: dict[tuple[int, int], set[tuple]] = {}
    for action, state, chance, after, reward, ended in rows:
        if chance > 0:
            possible.setdefault((state, action), set()).add((after, seen[after], reward, bool(ended)))
    first = set(np.flatnonzero(task.unwrapped.initial_state_distrib).tolist())
    fault = f"{name_of(task)} takes steps that its table does not show, as a wrapper that draws or remembers does."
    states, over = first, True  # Those that it can be in, by all that it has shown.
    for step, action in enumerate(np.random.default_rng(0).integers(task.action_space.n, size=CHECKED_STEPS).tolist()):
        if over:
            message = mask(task.reset(seed=None if step else 0)[0])
            states = {state for state in first if seen[state] == message}
        observation, reward, terminated, truncated, _ = task.step(action)
        shown = (mask(observation), float(reward), bool(terminated))
        states = {outcome[0] for state in states for outcome in possible[state, action] if outcome[1:] == shown}
        if not states:
            raise ValueError(f"{fault} {RUN_IT}")
        over = terminated or truncated
