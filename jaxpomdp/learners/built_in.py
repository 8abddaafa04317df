"""What the built-in learners share: how they declare their settings, and what they know of their task."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxpomdp import simplex
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import NO_INDEX, Index, PerLearner, PerPair, in_range, row_of
from jaxpomdp.protocols import Outline, State, Transition

# A number, a list of numbers (an axis of the grid), or inside `sweep` an array with one value per learner.
Setting = Any


def setting(default: float, low: float = 0.0, high: float = math.inf) -> Setting:
    """A numeric setting, with the range that `sweep` holds it to."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def part(default: Any) -> Any:
    """A field that holds a dataclass, whose settings can be swept as `field.setting`."""
    return dataclasses.field(default=default, metadata={"part": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuiltIn(abc.ABC):
    """A `Learner` of a table, whose code also takes arrays that end in an axis of learners.

    In a loop of your own, pass `outline=environment.outline`.

    Args:
        outline: what the learner knows of its task. `sweep` and `init` fill it in.
    """

    needs_messages, takes_copies, takes_key = True, False, False
    revision = 1  # Raise it when the state or a constant changes. Stored runs then go on through `start_from`.

    outline: Outline = dataclasses.field(default=Outline(), repr=False, metadata={"static": True})

    @property
    def episodic(self) -> bool:
        return self.outline.objective.episodic

    def block_size(self, num_messages: int, num_actions: int) -> int:
        """Steps between two changes of behaviour. Above 1, `update` gets that many transitions at once."""
        return 1

    @abc.abstractmethod
    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> State: ...

    @abc.abstractmethod
    def policy(self, state: State) -> PerPair: ...

    @abc.abstractmethod
    def _updated(self, state: State, transition: Transition) -> State: ...

    def behaviour(self, state: State) -> PerPair:
        """The policy that acts."""
        return self.policy(state)

    def chances(self, state: State, message: Index) -> Float[Array, "actions *learners"]:
        """One row of `behaviour`."""
        return row_of(self.behaviour(state), message)

    def act(self, key: Key[Array, ""], state: State, message: Index) -> Index:
        """A message out of range gives an action out of range."""
        if self.outline.is_driven:
            return simplex.draw(self.chances(state, message), streams.words_of(key)[0])
        safe, valid = in_range(jnp.asarray(message), jax.eval_shape(self.policy, state).shape[0])
        return jnp.where(valid, simplex.draw(self.chances(state, safe), streams.words_of(key, safe.shape)[0]), NO_INDEX)

    def update(self, state: State, transition: Transition) -> State:
        """An index out of range turns the state into NaN."""
        if not self.outline.is_driven:
            transition = transition.checked(*jax.eval_shape(self.policy, state).shape[:2])
        return self._updated(state, transition)

    def estimates(self, state: State) -> dict[str, Array]:
        """What `sweep` can record by name, beside the policy."""
        return {}

    @abc.abstractmethod
    def start_from(self, state: State, policy: PerPair, steps: PerLearner) -> State:
        """A state fresh from `init`, changed to go on from `policy` as if `steps` steps had led there."""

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
        table = self.outline.uniform(*shape[:2])
        return jnp.broadcast_to(table.reshape(*table.shape, *(1,) * (len(shape) - 2)), shape)
