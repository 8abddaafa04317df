"""A policy for other tools: as a Graphviz graph, and as the Markov chain that it induces, in Storm's DRN."""

import re
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from jaxpomdp.exact.chain import chain_of
from jaxpomdp.exact.problem import Problem
from jaxpomdp.models.rows import canonical
from jaxpomdp.policy import Policy
from jaxpomdp.storage.text import printable


def graphviz(problem: Problem, policy: Policy) -> Iterator[str]:
    """A node for each memory state that is reached. An arrow lists the messages and actions that take it."""
    size, messages, actions = policy.names
    used, edges = chain_of(problem.model, problem.objective).rows_used(policy.table), {}  # type: ignore[var-annotated]
    for row, column in np.argwhere(policy.table * used[:, None]).tolist():
        chance = policy.table[row, column]
        text = f"{messages[row // size]}: {actions[column // size]}" + ("" if chance == 1 else f" ({chance:.3g})")
        edges.setdefault((row % size, column % size), []).append(_in_label(text))
    yield from (
        "digraph controller {",
        "  rankdir=LR;",
        "  node [shape=circle];",
        "  start [shape=point];",
        "  start -> 0;",
    )
    for (source, target), lines in sorted(edges.items()):
        label = "".join(line + r"\l" for line in lines)
        yield f'  {source} -> {target} [label="{label}"];'
    yield "}"


def _in_label(text: str) -> str:
    """In a quoted label, Graphviz gives a meaning to backslashes and to HTML's entities."""
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def drn(problem: Problem, policy: Policy) -> Iterator[str]:
    """State 0 takes the first step for all first states together, so that no step is added to any path."""
    model, chain = problem.model, chain_of(problem.model).followed(policy.table)
    weights = chain.shown @ policy.table.reshape(len(policy.table), model.num_actions, -1).sum(axis=2)
    pays = ~model.endings(problem.objective)[chain.state] if problem.objective.episodic else True
    structures = model.annotations.rewards or {"reward": model.mean_reward}
    rewards = np.column_stack([(weights * table.T[chain.state]).sum(axis=1) * pays for table in structures.values()])
    rewards = np.vstack([chain.start @ rewards, rewards, 0 * rewards[0]])
    moves = canonical(sparse.vstack([sparse.csr_array(chain.start[None]) @ chain.moves, chain.moves]))
    labels = {"terminal": model.terminal} | dict(model.annotations.labels)
    marks = {_word(label): states[chain.state] for label, states in labels.items()}
    first = [label for label, marked in marks.items() if marked[chain.start > 0].all()]
    # Storm knows only the labels that some state has, so a last state, which nothing leads to, has the others.
    unused, last = [label for label, marked in marks.items() if not marked.any()], chain.size + 1

    yield f"// The chain of a policy on {printable(model.name)}, written by jaxpomdp."
    yield from (
        "@type: DTMC",
        "@parameters",
        "",
        "@reward_models",
        " ".join(_word(name or "reward") for name in structures),
    )
    yield from ("@nr_states", str(last + bool(unused)), "@nr_choices", str(last + bool(unused)), "@model")
    for state in range(last + bool(unused)):
        if state in (0, last):
            held = unused if state else ["init", *first]
        else:
            held = [label for label, marked in marks.items() if marked[state - 1]]
        yield " ".join([f"state {state} [{', '.join(map(repr, (rewards[state] + 0.0).tolist()))}]", *held])
        if state not in (0, last):
            yield f"//[{printable(model.states[chain.state[state - 1]])}]"
        yield "\taction 0"
        if state == last:
            yield f"\t\t{last} : 1"
            continue
        row = slice(*moves.indptr[state : state + 2])
        for target, chance in zip(moves.indices[row].tolist(), moves.data[row].tolist(), strict=True):
            yield f"\t\t{target + 1} : {chance!r}"


def _word(name: str) -> str:
    """What Storm's properties can refer to."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII)


WRITERS = {".dot": graphviz, ".gv": graphviz, ".drn": drn}
