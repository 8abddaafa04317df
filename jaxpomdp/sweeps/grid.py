"""The grid of settings that a learner's lists span."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxpomdp.protocols import BlockLearner
from jaxpomdp.rollouts.user_code import MappedLearner

RESERVED = ("seed", "step", "message", "action", "model", "learner")


class Grid:
    """Learners are numbered through the grid's points in row-major order, with seeds running fastest."""

    def __init__(self, learner: Any, seeds: int) -> None:
        missing = [name for name in ("init", "act", "update", "policy") if not hasattr(learner, name)]
        if missing or isinstance(learner, type):
            raise TypeError(f"A learner is an object with init, act, update and policy; {learner!r} is not.")
        if not dataclasses.is_dataclass(learner) or jax.tree_util.all_leaves([learner]):
            raise TypeError(
                f"{type(learner).__name__} must be a frozen dataclass decorated with jax.tree_util.register_dataclass."
            )
        self.learner: Any = learner
        self.seeds = seeds
        self.settings: dict[str, Any] = {}
        self.defaults = {
            field.name: field.default for field in dataclasses.fields(learner) if "range" in field.metadata
        }
        self.axes: dict[str, np.ndarray] = {}
        self._values: dict[str, np.ndarray] = {}
        for field in dataclasses.fields(learner):
            value = getattr(learner, field.name)
            if not jax.tree.leaves(dataclasses.replace(self._bare(), **{field.name: 0})):  # type: ignore[type-var]
                self.settings[field.name] = getattr(value, "__qualname__", None) or repr(value)
                continue
            values = self._values[field.name] = _checked(field, value)
            self.settings[field.name] = values.tolist()
            if values.ndim:
                self.axes[field.name] = values
        self.shape = (*map(len, self.axes.values()), seeds)
        self.size = math.prod(self.shape)

    def _bare(self) -> Any:
        """The learner without leaves. A field that stays so when given a number is static."""
        return jax.tree.map(lambda _: None, self.learner, is_leaf=lambda node: node is not self.learner)

    def at(self, learners: np.ndarray, num_actions: int) -> tuple[BlockLearner, np.ndarray]:
        """The learner with one value of each setting for each of these learners, and their seeds' indices."""
        *point, seed = np.unravel_index(learners, self.shape)
        where = dict(zip(self.axes, point, strict=True))
        each = {
            name: (values[where[name]] if values.ndim else np.full(len(learners), values)).astype(np.float32)
            for name, values in self._values.items()
        }
        learner = dataclasses.replace(self.learner, **each)
        lifted = learner if isinstance(learner, BlockLearner) else MappedLearner(learner, num_actions)
        return lifted, seed.astype(np.uint32)


def _checked(field: dataclasses.Field, value: Any) -> np.ndarray:
    try:
        values = np.array(value, np.float64)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"The setting {field.name} must be a finite number or a list of them, not {value!r}.")
    low, high = field.metadata.get("range", (-math.inf, math.inf))
    if values.min() < low or values.max() > high:
        allowed = f"at least {low:g}" if math.isinf(high) else f"from {low:g} to {high:g}"
        raise ValueError(f"The setting {field.name} must be {allowed}, not {value!r}.")
    if len(np.unique(values)) < values.size:
        raise ValueError(f"The setting {field.name} lists a value twice: {value!r}.")
    if values.ndim and field.name in RESERVED:
        raise ValueError(f"A setting called {field.name!r} cannot be an axis: results have one of that name.")
    return values
