"""Policy graphs as pomdp-solve writes them: a row has a node, its action, and the next node for each message."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxpomdp.formats.source import Source, as_index, is_index, shown
from jaxpomdp.models.model import Model, Outcomes, checked_model
from jaxpomdp.models.rows import check_sizes, numbered, reached, table_reward

NO_NODE = -1
NO_NODE_WORDS = ("X", "x", "-", "-1")  # For a message that cannot follow the action.


class Graph(NamedTuple):
    """Its nodes, in the order of the file."""

    source: Source
    names: list[int]
    lines: list[int]
    action: Int[np.ndarray, " nodes"]
    following: Int[np.ndarray, "nodes messages"]


def read(source: Source, model: Model) -> Graph:
    rows: dict[int, tuple[int, list[int]]] = {}
    for line, text in enumerate(source.text.split("\n"), 1):
        source.check_text(code := text.partition("#")[0], line)
        if not (words := re.findall(r"[^\s,;]+", code)):
            continue
        for at, word in enumerate(words):
            if not (is_index(word) or (at > 1 and word in NO_NODE_WORDS)):
                cause = f"a row of a policy graph has whole numbers, not {shown(word)}. Put # before a remark."
                raise source.error(line, "syntax", cause)
        if len(words) != 2 + model.num_messages:
            cause = (
                f"a row needs a node, its action and a next node for each of the {model.num_messages:,} messages of "
            )
            raise source.error(line, "wrong_count", f"{cause}{model.name}, but this one has {len(words):,} entries.")
        node, *entries = (as_index(word) if is_index(word) else NO_NODE for word in words)
        if entries[0] >= model.num_actions:
            cause = f"the actions of {model.name} count from 0 to {model.num_actions - 1}, so there is no {entries[0]}."
            raise source.error(line, "bad_index", cause)
        if node in rows:
            raise source.error(line, "duplicate", f"node {node} has a row already, on line {rows[node][0]}.")
        rows[node] = line, entries
        with source.blamed(line, "too_large"):
            check_sizes(len(rows) * model.num_states, 1, 1, len(rows) * model.num_messages)
    if not rows:
        raise source.error(None, "wrong_count", "this policy graph has no row.")
    number = {node: index for index, node in enumerate(rows)} | {NO_NODE: NO_NODE}
    for line, (_, *following) in rows.values():
        for node in set(following) - number.keys():
            cause = (
                f"node {node} has no row. pomdp-solve's graph is whole only once it has converged: solve for longer."
            )
            raise source.error(line, "bad_index", cause)
    return Graph(
        source,
        list(rows),
        [line for line, _ in rows.values()],
        np.array([entries[0] for _, entries in rows.values()]),
        np.array([[number[node] for node in entries[1:]] for _, entries in rows.values()]),
    )


def followed(model: Model, graph: Graph, start: int) -> tuple[Model, Float[np.ndarray, "1 2"]]:
    """The model whose state n * num_states + s is s with the graph at node n, and the policy that follows the graph.

    That policy takes the first action. The second ends the episode, so that the model has episodes even if the graph
    never finishes one.
    """
    nodes, states = len(graph.names), model.num_states
    size = nodes * states
    moves, faults = _moves(model, graph)
    first = np.kron(np.arange(nodes) == start, model.start)
    terminal = np.tile(model.terminal, nodes)
    for cell in np.flatnonzero(reached(moves, first) & ~terminal & (faults | ~model.possible[graph.action].ravel()))[
        :1
    ]:
        node, state = divmod(cell, states)
        fault = "can be followed by a message for which it has no next node" if faults[cell] else "is not offered"
        cause = (
            f"in state {model.states[state]!r}, the action {model.actions[graph.action[node]]!r} of this row {fault}"
        )
        raise graph.source.error(graph.lines[node], "bad_index", f"{cause}. Give the very model that was solved.")
    ending = sparse.csr_array((np.ones(size), np.full(size, terminal.argmax()), np.arange(size + 1)), (size, size))
    joint = checked_model(
        name=model.name,
        states=numbered(size),
        actions=("follow", "end"),
        messages=("any",),
        start=first,
        transitions=sparse.vstack([moves, ending]),
        emissions=np.ones((2 * size, 1)),
        reward=table_reward(np.stack([model.mean_reward[graph.action].ravel(), np.zeros(size)])),
        terminal_override=terminal,
    )
    kept = {name: getattr(model, name) for name in ("discount", "time_limit", "objective", "must_end")}
    return dataclasses.replace(joint, **kept), np.array([[1.0, 0.0]])


def _moves(model: Model, graph: Graph) -> tuple[sparse.csr_array, np.ndarray]:
    """The steps between pairs of node and state, and the pairs whose row lacks a next node, which stay at theirs."""
    nodes, states, moves = len(graph.names), model.num_states, model.moves()
    lengths = np.diff(model.emissions.indptr)[moves.action * states + moves.next_state]
    with graph.source.blamed(None, "too_large"):
        check_sizes(1, 1, 1, int(np.bincount(moves.action, lengths)[graph.action].sum()))
    total, faults = sparse.csr_array((nodes * states,) * 2), np.zeros(nodes * states, bool)
    for action in np.unique(graph.action):
        steps = model.with_messages(Outcomes(*(column[moves.action == action] for column in moves)))
        node = np.flatnonzero(graph.action == action)[:, None]
        rows, following = node * states + steps.state, graph.following[node, steps.message]
        faults[rows[following == NO_NODE]] = True
        columns = np.where(following == NO_NODE, node, following) * states + steps.next_state
        total += sparse.csr_array((np.tile(steps.probability, len(node)), (rows.ravel(), columns.ravel())), total.shape)
    return total, faults
