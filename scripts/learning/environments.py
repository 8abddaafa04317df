"""Learners in gymnax's environments, judged by fresh rollouts."""

import itertools
from typing import Any

import numpy as np

import jaxpomdp
from jaxpomdp import Bins
from jaxpomdp.learners import Gradient, Online
from scripts.learning.common import Sizes, median_and_worst
from scripts.timing import show

SIGNS = Bins({2: [0], 3: [0]})  # Of the pole's angle, and of its angular velocity.
ANGLE = Bins({2: [-0.1, -0.05, -0.02, 0, 0.02, 0.05, 0.1]})
FINE = {entry: np.linspace(-size, size, 11).tolist() for entry, size in enumerate((1.0, 1.0, 0.1, 1.0))}


def _cells(edges: dict[int, list[float]]) -> np.ndarray:
    """For each message of `Bins(edges)`: a 1, and the place of each of its bins from -1 to 1."""
    places = itertools.product(*(np.linspace(-1, 1, len(cuts) + 1) for cuts in edges.values()))
    return np.array([(1, *place) for place in places])


def all_of_them(sizes: Sizes) -> None:
    signs, angle, fine = (jaxpomdp.from_gymnax("CartPole-v1", bins) for bins in (SIGNS, ANGLE, Bins(FINE)))
    chain = jaxpomdp.from_gymnax("MemoryChain-bsuite", Bins({2: [-0.5, 0.5]}))
    runs: list[tuple[str, Any, Any, float]] = [
        ("CartPole, signs of angle and angular velocity", signs, None, 1e5),
        ("CartPole, the angle in 8 bins", angle, None, 1e5),
        ("That, with a history of 3", jaxpomdp.with_history(angle, 3), None, 1e5),
        ("MemoryChain", chain, None, 1e5),
        ("That, with memory 2", jaxpomdp.with_memory(chain, 2), None, 1e5),
        (f"CartPole in {fine.num_messages:,} bins: the default", fine, None, 1e4),
        ("That, by Gradient on 5 features", fine, Gradient(features=_cells(FINE)), 1e4),
    ]
    rows, test = [], sizes.steps(4e4)
    for name, environment, learner, full in sizes.some(runs):
        steps, seeds = sizes.steps(full), sizes.seeds if environment is not fine else min(sizes.seeds, 16)
        result = jaxpomdp.sweep(environment, learner, seeds, 10 * steps, record_at=[steps], test_steps=test)
        first, last = (median_and_worst(result.curve[:, point]) for point in (0, -1))
        rows.append({"task": name, "seeds": seeds, "steps": f"{steps:,}", "return": first, "at ten times": last})
    show("Return per episode: median (worst)", rows)

    tables = np.eye(2)[list(itertools.product((0, 1), repeat=signs.num_messages))]
    fixed = jaxpomdp.sweep(signs, Online(), len(tables), 0, start=tables, test_steps=sizes.steps(1e6))
    best = fixed.value.argmax()
    found = {"actions": tables[best].argmax(axis=1), "return": fixed.value[best], "error": fixed.standard_error[best]}
    show("The best of CartPole's 16 deterministic policies on the signs", [found])
