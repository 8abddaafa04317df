"""Turning a model with an end into one that goes on."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.models.derived import derive, lettered
from jaxpomdp.models.model import Indices, Model, Reward, check_sizes

Restart = bool | int


def with_restarts(model: Model, restart: Restart = True) -> Model:
    """The model that `sweep`, `train` and `solve` work on.

    True: a step from a terminal state, one that no action leaves, goes to the start distribution.
    A number N: that, and an episode is also cut after N steps. False: the model as written.
    """
    if restart is False:
        return model
    if model.terminal.any():
        model = dataclasses.replace(
            model,
            transitions=_sent_to_start(model.transitions, model.terminal, model.start),
            ends=model.terminal,
            terminal_override=np.zeros(model.num_states, bool),
        )
    return model if restart is True else _with_time_limit(model, whole_number("The restart interval", restart))


def _sent_to_start(
    transitions: sparse.csr_array, leaving: Bool[np.ndarray, " states"], start: Float[np.ndarray, " states"]
) -> sparse.csr_array:
    rows = np.tile(leaving, transitions.shape[0] // len(start))[:, None]
    check_sizes(1, 1, 1, transitions.nnz + int(rows.sum() * np.count_nonzero(start)))
    table = sparse.csr_array(transitions.multiply(~rows) + sparse.csr_array(rows) @ sparse.csr_array(start[None]))
    table.sum_duplicates()
    table.eliminate_zeros()
    return table


def _with_time_limit(model: Model, limit: int) -> Model:
    """Count steps in the hidden state: state t * num_states + s is s after t steps of an episode."""
    states, actions = model.num_states, model.num_actions
    size = limit * states
    check_sizes(size, actions, model.num_messages, limit * max(model.transitions.nnz, model.emissions.nnz))
    time, state_of = np.divmod(np.arange(size), states)
    ends = np.zeros(size, bool) if model.ends is None else model.ends[state_of]
    cuts = (time == limit - 1) & ~ends
    moves = model.moves()
    now = np.arange(limit)[:, None]
    cells = (moves.action * size + now * states + moves.state, (now + 1) % limit * states + moves.next_state)
    onward = sparse.csr_array(
        (np.tile(moves.probability, limit), tuple(axis.ravel() for axis in cells)), shape=(actions * size, size)
    )
    start = np.pad(model.start, (0, size - states))
    names = lettered(model.states, "s")
    timed = derive(
        model,
        state_of=state_of,
        action_of=np.arange(actions),
        message_of=np.arange(model.num_messages),
        states=tuple(f"{names[s]}__t{t}" for t, s in zip(time, state_of, strict=True)),
        start=start,
        transitions=_sent_to_start(onward, ends | cuts, start),
        emissions=model.emissions[(np.arange(actions)[:, None] * states + state_of).ravel()],
        first_override=None if model.first_override is None else model.first_override[state_of],
        cuts=cuts,
        memory_size=model.memory_size,
    )
    paid = functools.partial(_paid_when_cut, timed.reward, model.mean_reward[:, state_of], cuts)
    return dataclasses.replace(timed, reward=Reward(paid, (True, True, *model.reward.depends_on[2:])))


def _paid_when_cut(
    reward: Reward, mean: np.ndarray, cuts: np.ndarray, action: Indices, state: Indices, *outcome: Indices
) -> Float[np.ndarray, " cells"]:
    """The step that is cut pays what its own move would have paid on average, not what the jump to the start would."""
    return np.where(cuts[state], mean[action, state], reward.at(action, state, *outcome))


def restart_notes(written: Model, restart: Restart) -> tuple[str, ...]:
    notes = []
    if restart is not False and (count := int(written.terminal.sum())):
        names = ", ".join(written.states[state] for state in np.flatnonzero(written.terminal)[:3])
        which = f"State {names} is" if count == 1 else f"{count:,} states ({names}{', ...' * (count > 3)}) are"
        notes.append(f"{which} terminal: a step from there restarts the model, and scores are for the restarted model.")
    if not isinstance(restart, bool):
        notes.append(f"An episode is cut, and the model restarts, after {restart:,} steps.")
    return tuple(notes)
