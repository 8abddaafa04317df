"""Learners in gymnax's environments, judged by fresh rollouts."""

import itertools
from typing import Any

import numpy as np

import jaxpomdp
from jaxpomdp import Bins
from jaxpomdp.learners import Online
from scripts.learning.common import Sizes, median_and_worst
from scripts.timing import show

SIGNS = Bins({2: [0], 3: [0]})  # Of the pole's angle, and of its angular velocity.


def all_of_them(sizes: Sizes) -> None:
    signs = jaxpomdp.from_gymnax("CartPole-v1", SIGNS)
    runs: list[tuple[str, Any, int]] = [
        ("CartPole, the signs of angle and angular velocity", signs, 1),
        *((name, f"gymnax:{name}", 1) for name in ("CartPole-v1", "Acrobot-v1", "Catch-bsuite")),
        ("MemoryChain with memory 2", jaxpomdp.from_gymnax("MemoryChain-bsuite", Bins({2: [-0.5, 0.5]})), 2),
    ]
    rows, steps = [], sizes.steps(1e5)
    for name, task, memory in sizes.some(runs):
        result = jaxpomdp.sweep(
            task, None, sizes.seeds, 10 * steps, memory=memory, record_at=[steps], test_steps=sizes.steps(4e4)
        )
        first, last = (median_and_worst(result.curve[:, point]) for point in (0, -1))
        rows.append(
            {"task": name, "messages": len(result.messages), f"return at {steps:,}": first, "at ten times": last}
        )
    show(f"Return per episode: median (worst) of {sizes.seeds} seeds", rows)

    tables = np.eye(2)[list(itertools.product((0, 1), repeat=signs.num_messages))]
    fixed = jaxpomdp.sweep(signs, Online(), len(tables), 0, start=tables, test_steps=sizes.steps(1e6))
    best = fixed.value.argmax()
    found = {"actions": tables[best].argmax(axis=1), "return": fixed.value[best], "error": fixed.standard_error[best]}
    show("The best of CartPole's 16 deterministic policies on the signs", [found])
