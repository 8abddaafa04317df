"""A gymnax environment as an `Environment`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxpomdp.checks.extras import optional
from jaxpomdp.numerics.indexing import NO_INDEX, Index, in_range
from jaxpomdp.protocols import State, Transition


@dataclasses.dataclass(frozen=True)
class GymnaxEnvironment:
    """The state is gymnax's own, and the message made of its last observation."""

    name: str
    inner: Any
    params: Any
    to_message: Callable[[Any], Index]
    num_messages: int
    num_actions: int

    def _message(self, observation: Any) -> Index:
        message = jnp.asarray(self.to_message(observation)).reshape(())
        message, valid = in_range(jnp.floor(message), self.num_messages)
        return jnp.where(valid, message, NO_INDEX).astype(jnp.int32)

    def init(self, key: Key[Array, ""]) -> State:
        observation, state = self.inner.reset(key, self.params)
        return state, self._message(observation)

    def observe(self, state: State) -> Index:
        return state[1]

    def step(self, key: Key[Array, ""], state: State, action: Index) -> tuple[State, Transition]:
        observation, moved, reward, terminated, truncated, info = self.inner.step(key, state[0], action, self.params)
        message = self._message(observation)
        # An episode that terminates on its very last step has not been cut short.
        cut = jnp.logical_and(truncated, jnp.logical_not(terminated))
        # Only a truncated episode's last observation is used. A terminal one may be out of `to_message`'s range.
        last = jnp.where(cut, self._message(info["final_observation"]), message)
        return (moved, message), Transition(
            state[1], action, reward, message, jnp.logical_or(terminated, cut), cut, last
        )


def from_gymnax(
    environment: Any, to_message: Callable[[Any], Index], num_messages: int | None = None, params: Any = None
) -> GymnaxEnvironment:
    """Wrap a gymnax environment with discrete actions, given itself or by its name.

    `to_message` is a JAX function from an observation to a message, from 0 to num_messages - 1. `Bins` is one,
    and knows that number. A parameter in `params` that is given as a list is an axis of a sweep's grid.
    """
    if (num_messages := num_messages or getattr(to_message, "num_messages", None)) is None:
        raise ValueError("from_gymnax needs num_messages, unless the messages come from `Bins`.")
    gymnax = optional("gymnax", "gymnax")
    inner = gymnax.make(environment)[0] if isinstance(environment, str) else environment
    params = inner.default_params if params is None else params
    space = inner.action_space(params)
    if not isinstance(space, gymnax.environments.spaces.Discrete):
        raise ValueError(f"{inner.name} has no discrete actions, and a policy here is a table.")
    return GymnaxEnvironment(inner.name, inner, params, to_message, num_messages, int(space.n))
