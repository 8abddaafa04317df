"""Reading the table `P` of a Gymnasium task."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.checks.extras import optional
from jaxpomdp.models.rows import MAX_SIZE, canonical, numbered, sparse_reward

# Gymnasium's own tasks that change state in `step` in a way that their table does not show.
UNTABULATED = ("fickle_passenger",)


def maker(environment: Any) -> Callable[[], Any]:
    """A function that makes a new copy of a Gymnasium environment, from its id, itself or such a function."""
    gymnasium = optional("gymnasium", "gymnasium")
    if isinstance(environment, gymnasium.Env):
        return functools.partial(copy.deepcopy, environment)
    if not (isinstance(environment, str) or callable(environment)):
        raise TypeError(f"Give a Gymnasium environment, its id or a function that makes one, not {environment!r}.")
    return functools.partial(gymnasium.make, environment) if isinstance(environment, str) else environment


def name_of(environment: Any) -> str:
    return environment.spec.id if environment.spec else type(environment.unwrapped).__name__


def checked_message(message: Any, num_messages: int | None = None) -> int:
    """What a user's mask gave. True and False are the messages 1 and 0."""
    value = np.asarray(message)
    return whole_number(
        "The mask's message", value + 0 if value.dtype == bool else value, least=0, most=(num_messages or MAX_SIZE) - 1
    )


def offers(environment: Any, message_of: list[int], num_messages: int) -> np.ndarray | None:
    """The actions that each message offers, for a task that has a method `action_mask` of the state, as Taxi does.

    Where the states behind a message differ, it offers all that any of them does.
    """
    if not callable(getattr(environment.unwrapped, "action_mask", None)):
        return None
    table = np.zeros((num_messages, environment.action_space.n), bool)
    for state, message in enumerate(message_of):
        table[message] |= np.asarray(environment.unwrapped.action_mask(state), bool)
    return table | ~table.any(axis=1, keepdims=True)


def parts(
    environment: Any, mask: Callable[[int], int] | None, time_limit: int | bool, action_mask: bool
) -> dict[str, Any]:
    """The arguments of `checked_model`. A step that terminates leads to a terminal twin of its state."""
    with contextlib.closing(maker(environment)()) as task:
        inner, name = task.unwrapped, name_of(task)
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise ValueError(f"{name} has no table P and initial_state_distrib. Use jaxpomdp.from_gymnasium to run it.")
    for setting in UNTABULATED:
        if getattr(inner, setting, False):
            raise ValueError(f"The table of {name} leaves out {setting}. Use jaxpomdp.from_gymnasium to run it.")
    count, actions = len(inner.P), int(task.action_space.n)
    rows = [(a, s, *outcome) for s in range(count) for a in range(actions) for outcome in inner.P[s][a]]
    action, state, chance, after, reward, ended = (np.array(column) for column in zip(*rows, strict=True))
    ends = np.unique(after[ended > 0])
    after, states = np.where(ended, count + np.searchsorted(ends, after), after), count + len(ends)
    cells, shape = (action * states + state, after), (actions * states, states)
    moves = canonical(sparse.coo_array((chance, cells), shape=shape))
    # Outcomes that differ only in their reward become one, which pays their mean.
    paid = canonical(sparse.coo_array((chance * reward, cells), shape=shape)).multiply(moves.power(-1))
    staying = sparse.vstack([sparse.diags_array(1.0 * (np.arange(states) >= count))] * actions)

    seen = [checked_message(mask(s)) if mask else s for s in range(count)]
    shown = sparse.eye_array(max(seen) + 1, format="csr")[np.tile([*seen, *(seen[end] for end in ends)], actions)]
    return {
        "name": name,
        "states": (*numbered(count), *(f"end-{end}" for end in ends)),
        "actions": numbered(actions),
        "messages": numbered(max(seen) + 1),
        "start": np.pad(np.asarray(inner.initial_state_distrib, float), (0, len(ends))),
        "transitions": moves + staying,
        "emissions": shown,
        "reward": sparse_reward(sparse.csr_array(paid)),
        "terminal_override": np.arange(states) >= count,
        "offered": offers(task, seen, max(seen) + 1) if action_mask else None,
        "time_limit": (task.spec and task.spec.max_episode_steps) if time_limit is True else time_limit or None,
    }
