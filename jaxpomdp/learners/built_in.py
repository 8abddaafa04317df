"""What the built-in learners share: how they declare their settings, and what they know of their task."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.numerics.indexing import Index, PerPair
from jaxpomdp.protocols import BlockLearner, Outline, State, Transition

# A number, a list of numbers (an axis of the grid), or inside `sweep` an array with one value per learner.
Setting = Any


def setting(default: float, low: float = 0.0, high: float = math.inf) -> Setting:
    """A numeric setting, with the range that `sweep` holds it to."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuiltIn(BlockLearner):
    """In a loop of your own, pass `outline=environment.outline`."""

    outline: Outline = dataclasses.field(default=Outline(), repr=False, metadata={"static": True})

    @property
    def episodic(self) -> bool:
        return self.outline.objective.episodic

    def update(self, state: State, transition: Transition) -> State:
        """An index out of range turns the state into NaN."""
        return self.learn(state, transition.checked(*jax.eval_shape(self.policy, state).shape[:2]))

    @abc.abstractmethod
    def learn(self, state: State, transition: Transition) -> State: ...

    def offered(self, shape: tuple[int, ...]) -> Any:
        """For a table of this shape, where the action is offered. It is plain True if that is everywhere."""
        if self.outline.offers is None:
            return True
        return self.outline.offered(*shape[:2]).reshape(*shape[:2], *(1,) * (len(shape) - 2))

    def offered_row(self, shape: tuple[int, ...], message: Index) -> Any:
        """As `offered`, for each learner's own row."""
        if self.outline.offers is None:
            return True
        return jnp.moveaxis(jnp.asarray(self.outline.offered(*shape[:2]))[message], -1, 0)

    def uniform(self, *shape: int) -> PerPair:
        offered = np.broadcast_to(self.offered(shape), (*shape[:2], *(1,) * (len(shape) - 2)))
        return jnp.broadcast_to(jnp.asarray(offered / offered.sum(axis=1, keepdims=True), jnp.float32), shape)
