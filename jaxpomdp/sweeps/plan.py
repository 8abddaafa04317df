"""A sweep's fixed facts: what runs, for how long, and where it is recorded."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.learners.by_name import name_of
from jaxpomdp.protocols import Learner
from jaxpomdp.rollouts import assessment, training
from jaxpomdp.sweeps.grid import Grid
from jaxpomdp.sweeps.layout import choose_layout
from jaxpomdp.sweeps.options import Options
from jaxpomdp.sweeps.task import Task


class Plan:
    """Making one checks the request. It compiles nothing."""

    def __init__(self, task: Task, learner: Learner, options: Options, label: str | None = None) -> None:
        self.task, self.options, self.label = task, options, label or name_of(learner)
        self.grid = Grid(learner, options.seeds)
        self.table = (len(task.messages), len(task.actions))
        self.layout = choose_layout(options.layout, math.prod(self.table), on_host=task.environment.on_host)
        self.seed = (np.uint32(options.seed % 2**32), np.uint32(options.seed >> 32))
        self.revision = getattr(learner, "revision", 1)

        example, index = self.grid.at(np.zeros(1, int), self.table[1])
        self.block = example.block_size(*self.table)
        self.like = jax.eval_shape(functools.partial(training.begin), task.environment, example, self.seed, index)
        self.steps = self._whole_blocks(options.steps)
        landmarks = {self._whole_blocks(digit * 10**power) for power in range(3, 15) for digit in (1, 2, 5)}
        # These do not depend on the run's length, so that an extended run has the same curve as an unbroken one.
        self.recorded_steps = [*sorted(step for step in landmarks if step < self.steps), self.steps]

        test_steps = options.test_steps
        if test_steps is None:
            test_steps = min(max(self.steps // 25, assessment.UNIT), 25 * assessment.UNIT)
        least = 1 if task.model is None else 0  # Without a model, the test is the only score there is.
        self.test_blocks = math.ceil(whole_number("test_steps", test_steps, least=least, most=10**9) / assessment.UNIT)

    def _whole_blocks(self, steps: int) -> int:
        return -(-steps // self.block) * self.block

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a stored run to go on."""
        return {
            "model": self.task.fingerprint(),
            "learner": name_of(self.grid.learner),
            "settings": self.grid.settings,
            "defaults": self.grid.defaults,
            "seeds": self.options.seeds,
            "seed": self.options.seed,
        }

    @functools.cached_property
    def record(self) -> np.dtype:
        """One learner's part of the result."""
        points = (len(self.recorded_steps),)
        return np.dtype(
            [(name, "f4", self.table) for name in ("policy", "advantage", "advantage_error")]
            + [("curve", "f8", points), ("earned", "f8", points)]
            + [("standard_error", "f8"), ("return_per_episode", "f8"), ("done", "?")],
            align=True,
        )
