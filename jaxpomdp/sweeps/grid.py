"""The grid that the lists in a learner and an environment span."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpomdp.protocols import BlockEnvironment, BlockLearner
from jaxpomdp.rollouts.settings import checked_setting, parts_of, settings_of
from jaxpomdp.rollouts.user_code import MappedLearner, as_block_learner, with_settings

RESERVED = ("seed", "step", "message", "action", "model", "learner")


class Setup(NamedTuple):
    """What some learners have of their own. Every leaf ends in their axis."""

    learner: BlockLearner
    environment: dict[str, Any]  # Its settings that are axes.
    index: Any  # Of each one's seed.


class Grid:
    """Learners are numbered through the grid's points in row-major order, with seeds running fastest."""

    def __init__(self, learner: Any, environment: BlockEnvironment, seeds: int, copies: int) -> None:
        declared, parts = settings_of(learner), parts_of(learner)
        self._values = {name: checked_setting(field, value, name) for name, (field, value) in declared.items()}
        self._of_environment = environment.axes
        if twice := self._values.keys() & self._of_environment.keys():
            raise ValueError(f"The learner and the environment both have a setting {twice.pop()!r}. Rename one.")
        numbers = self._of_environment | self._values
        self.axes = {name: values for name, values in numbers.items() if values.ndim}
        if reserved := self.axes.keys() & RESERVED:
            raise ValueError(f"A setting called {reserved.pop()!r} cannot be an axis: results have one of that name.")
        self.settings = {name: values.tolist() for name, values in numbers.items()}
        for field in dataclasses.fields(learner):
            is_internal = field.name == "outline" or (isinstance(learner, BlockLearner) and not field.repr)
            if field.name not in (*numbers, *parts) and not is_internal:
                self.settings[field.name] = _described(getattr(learner, field.name))
        self.settings |= {path: type(part).__name__ for path, part in parts.items()}
        self.defaults = {name: field.default for name, (field, _) in declared.items() if "range" in field.metadata}
        self.learner = as_block_learner(learner, environment, copies)
        self.kinds = tuple(map(type, (self.learner, *parts.values())))
        self.seeds, self.shape = seeds, (*map(len, self.axes.values()), seeds)
        self.size = math.prod(self.shape)

    def at(self, learners: np.ndarray) -> Setup:
        *point, seed = np.unravel_index(learners, self.shape)
        where = dict(zip(self.axes, point, strict=True))

        def chosen(settings: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            each = {
                name: values[where[name]] if values.ndim else np.full(len(learners), values)
                for name, values in settings.items()
            }
            return {
                name: values.astype(np.int32 if values.dtype.kind == "i" else np.float32)
                for name, values in each.items()
            }

        learner = self.learner
        if not isinstance(learner, MappedLearner):  # Its arrays of data end in the axis of learners too.
            learner = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[..., None], len(learners), -1), learner)
        return Setup(
            with_settings(learner, chosen(self._values), learners.shape),
            chosen(self._of_environment),
            seed.astype(np.uint32),
        )


def _described(value: Any) -> str:
    """For people to read. What tells two functions or arrays apart is the digest of the learner's code."""
    text = getattr(value, "__qualname__", None) or repr(value)
    return type(value).__name__ if " at 0x" in text or hasattr(value, "shape") else text
