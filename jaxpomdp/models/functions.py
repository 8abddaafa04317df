"""Building the reachable states of a model that is given as Python functions."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from jaxpomdp.checks.arguments import SUM_TOLERANCE
from jaxpomdp.models.rows import MAX_ENTRIES, check_sizes, merged_outcomes

Step = Callable[[Any, Any], Iterable[tuple[float, Any, float]]]


def parts(
    start: Mapping[Any, float], actions: Iterable[Hashable], step: Step, observe: Callable[[Any], Any] | None
) -> dict[str, Any]:
    """The arguments of `checked_model`. States and messages are numbered as they are first met."""
    choices = list(actions)
    if not choices or len(set(choices)) < len(choices):
        raise ValueError("A model needs a list of actions, each of them once.")
    first = _distribution(start, lambda: "the start")
    states = list(first)
    number = {state: index for index, state in enumerate(states)}
    pairs, targets, chances, rewards = array("q"), array("q"), array("d"), array("d")
    for index, state in enumerate(states):  # The list grows as it is walked.
        for column, action in enumerate(choices):
            total = 0.0
            for count, outcome in enumerate(step(state, action) or ()):
                try:
                    chance, after, reward = outcome
                    if not (chance >= 0 and math.isfinite(reward) and count < MAX_ENTRIES):
                        raise ValueError
                    target = number.setdefault(after, len(states)) if chance else None
                except (TypeError, ValueError):
                    raise ValueError(
                        f"In state {state!r}, the action {action!r} gives {outcome!r}. Each outcome must be (chance, "
                        "next state, reward), with a chance of at least 0, a hashable state and a finite reward."
                    ) from None
                if target is None:
                    continue
                if target == len(states):
                    states.append(after)
                    if target % 1024 == 0:
                        check_sizes(len(states), len(choices), 1, len(pairs))
                pairs.append(index * len(choices) + column)
                targets.append(target)
                chances.append(chance)
                rewards.append(reward)
                total += chance
            if abs(total - 1) > SUM_TOLERANCE:
                raise ValueError(
                    f"In state {state!r}, the chances of the action {action!r} sum to {total:.6g}. Make them sum to 1. "
                    "A state that ends an episode leads to itself, and pays 0."
                )
    check_sizes(len(states), len(choices), 1, len(pairs))
    source, taken = np.divmod(np.asarray(pairs), len(choices))
    cells, shape = (taken * len(states) + source, np.asarray(targets)), (len(choices) * len(states), len(states))
    transitions, paid = merged_outcomes(cells, np.asarray(chances), np.asarray(rewards), shape)
    messages, shown = _observed(states, observe, len(choices))
    return {
        "states": _names(states),
        "actions": _names(choices),
        "messages": _names(messages),
        "start": np.pad(list(first.values()), (0, len(states) - len(first))).astype(float),
        "transitions": transitions,
        "emissions": sparse.vstack([shown] * len(choices)),
        "reward": paid,
    }


def _distribution(given: Any, what: Callable[[], str]) -> Mapping[Any, float]:
    """Anything but a mapping is one value that is certain."""
    if not isinstance(given, Mapping):
        if not isinstance(given, Hashable):
            raise ValueError(f"Give {what()} as a mapping to chances, or as one hashable value, not {given!r}.")
        return {given: 1.0}
    if abs((total := sum(given.values())) - 1) > SUM_TOLERANCE or not min(given.values()) >= 0 or total != total:
        raise ValueError(f"The chances of {what()} sum to {total:.6g}. Make them at least 0, with a sum of 1.")
    return {value: chance for value, chance in given.items() if chance}


def _observed(states: list, observe: Callable[[Any], Any] | None, actions: int) -> tuple[list, sparse.csr_array]:
    number: dict[Any, int] = {}
    ends, columns, chances = array("q", [0]), array("q"), array("d")
    for state in states:
        shown = _distribution(observe(state), lambda: f"the messages in state {state!r}") if observe else {state: 1.0}  # noqa: B023
        columns.extend(number.setdefault(message, len(number)) for message in shown)
        chances.extend(shown.values())
        ends.append(len(columns))
        if len(columns) * actions > MAX_ENTRIES:
            check_sizes(1, 1, 1, len(columns) * actions)
    return list(number), sparse.csr_array(tuple(map(np.asarray, (chances, columns, ends))), (len(states), len(number)))


def _names(values: list) -> tuple[str, ...]:
    for spelt in str, repr:
        if len(set(names := tuple(map(spelt, values)))) == len(values):
            return names
    return tuple(f"{name}#{index}" for index, name in enumerate(names))
