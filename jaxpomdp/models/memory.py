"""Models in which a memoryless policy sees more: a memory it writes, its last action, or its last messages."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.models.derived import derive, lettered, wrapped
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import with_episodes, with_restarts
from jaxpomdp.models.rows import check_sizes, row_indices
from jaxpomdp.policy import Memory

BLANK = -1


def with_memory(model: Model, size: int) -> Model:
    return _within_episodes(model, _memory, whole_number("The memory size", size))


def with_previous_action(model: Model) -> Model:
    return _within_episodes(model, _previous_action)


def with_history(model: Model, length: int) -> Model:
    return _within_episodes(model, _history, whole_number("The history length", length, most=64))


def _within_episodes(model: Model, wrap: Callable[..., Model], *arguments: int) -> Model:
    """Apply one of the wrappers below so that what it remembers is cleared by every restart."""
    if not model.has_episodes:
        return wrapped(model, wrap, *arguments)
    return with_restarts(wrapped(with_episodes(model), wrap, *arguments))


def _memory(model: Model, size: int) -> Model:
    if size == 1:
        return model
    states, actions, messages = model.num_states, model.num_actions, model.num_messages
    entries = size**2 * max(model.transitions.nnz, model.emissions.nnz)
    check_sizes(states * size, actions * size, messages * size, entries)

    def spread(table: sparse.csr_array, *, writes: bool) -> sparse.coo_array:
        action, state = np.divmod(row_indices(table)[:, None, None], states)
        written, held = np.indices((size, size))
        rows = (action * size + written) * states * size + state * size + held
        columns = table.indices[:, None, None] * size + (written if writes else held)
        shape = (table.shape[0] * size**2, table.shape[1] * size)
        return sparse.coo_array((table.data.repeat(size**2), (rows.ravel(), columns.ravel())), shape=shape)

    def named(names: tuple[str, ...], letter: str) -> tuple[str, ...]:
        return tuple(f"{name}__m{k}" for name in lettered(names, letter) for k in range(size))

    first = model.first_override
    return derive(
        model,
        state_of=np.arange(states).repeat(size),
        action_of=np.arange(actions).repeat(size),
        message_of=np.arange(messages).repeat(size),
        name=f"{model.name} with memory {size}",
        states=named(model.states, "s"),
        actions=named(model.actions, "a"),
        messages=named(model.messages, "o"),
        start=np.kron(model.start, np.arange(size) == 0),
        transitions=spread(model.transitions, writes=True),
        emissions=spread(model.emissions, writes=False),
        first_override=None if first is None else sparse.kron(first, sparse.eye_array(size)),
        memory=Memory(size, model.messages, model.actions),
    )


def _previous_action(model: Model) -> Model:
    states, actions, messages = model.num_states, model.num_actions, model.num_messages
    check_sizes(states, actions, messages * actions)
    rows = row_indices(model.emissions)
    cells = (rows, model.emissions.indices * actions + rows // states)
    first = model.first_override
    return derive(
        model,
        state_of=np.arange(states),
        action_of=np.arange(actions),
        message_of=np.arange(messages).repeat(actions),
        name=f"{model.name} with previous action",
        messages=tuple(f"{seen}__after_{action}" for seen in lettered(model.messages, "o") for action in model.actions),
        emissions=sparse.coo_array((model.emissions.data, cells), shape=(actions * states, messages * actions)),
        first_override=None if first is None else sparse.kron(first, np.full((1, actions), 1 / actions)),
    )


def _history(model: Model, length: int) -> Model:
    """Only histories that can occur become messages."""
    if length == 1:
        return model
    actions = model.num_actions
    check_sizes(1, 1, 1, model.num_outcomes)
    outcomes = model.with_messages(model.moves())
    by_state = np.argsort(outcomes.state, kind="stable")
    leaving = np.split(by_state, np.searchsorted(outcomes.state[by_state], np.arange(1, model.num_states)))

    first = sparse.coo_array(model.first_messages.multiply(model.start[:, None]))
    first.eliminate_zeros()
    # A new state is (old state, oldest message, ..., newest message).
    found = [(int(s), *(BLANK,) * (length - 1), int(m)) for s, m in zip(first.row, first.col, strict=True)]
    number = {state: index for index, state in enumerate(found)}
    targets = []
    for state, _, *kept in found:  # The list grows as it is walked.
        steps = leaving[state]
        for next_state, message in np.column_stack([outcomes.next_state[steps], outcomes.message[steps]]).tolist():
            target = (next_state, *kept, message)
            if target not in number:
                number[target] = len(found)
                found.append(target)
            targets.append(number[target])
        check_sizes(len(found), actions, 1, len(targets))

    table, size = np.array(found), len(found)
    histories, seen = np.unique(table[:, 1:], axis=0, return_inverse=True)
    steps = np.concatenate([leaving[state] for state in table[:, 0]])
    rows = outcomes.action[steps] * size + np.arange(size).repeat([len(leaving[state]) for state in table[:, 0]])
    words = lettered(model.messages, "o")
    messages = tuple("__".join(words[m] for m in history if m != BLANK) for history in histories)
    states = lettered(model.states, "s")
    return derive(
        model,
        state_of=table[:, 0],
        action_of=np.arange(actions),
        message_of=histories[:, -1],
        name=f"{model.name} with history {length}",
        states=tuple(f"{states[state]}__{messages[m]}" for state, m in zip(table[:, 0], seen, strict=True)),
        messages=messages,
        start=np.pad(first.data, (0, size - first.nnz)),
        transitions=sparse.coo_array((outcomes.probability[steps], (rows, targets)), shape=(actions * size, size)),
        emissions=sparse.eye_array(len(messages), format="csr")[np.tile(seen, actions)],
        first_override=None,
        history_length=model.history_length + length - 1,
    )
