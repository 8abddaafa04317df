"""A gymnax environment as an `Environment`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxpomdp.checks.extras import optional
from jaxpomdp.encoders import Digits, Encoder, flattened
from jaxpomdp.envs import spaces
from jaxpomdp.numerics.indexing import NO_INDEX, Index, in_range
from jaxpomdp.protocols import State, Transition
from jaxpomdp.rollouts.settings import listed_fields, with_values

EXPLORING_LANES = 20


@dataclasses.dataclass(frozen=True)
class GymnaxEnvironment:
    """The state is gymnax's own, and the message made of its last observation."""

    name: str
    inner: Any
    params: Any
    to_message: Callable[[Any], Index]
    num_messages: int
    action_space: Any
    numbered_actions: Digits

    @property
    def num_actions(self) -> int:
        return self.numbered_actions.num_messages

    @property
    def encoder(self) -> Encoder | None:
        return self.to_message if isinstance(self.to_message, Encoder) else None

    @property
    def actions(self) -> tuple[str, ...]:
        return self.numbered_actions.messages

    def _message(self, observation: Any) -> Index:
        message = jnp.asarray(self.to_message(observation)).reshape(())
        message, valid = in_range(jnp.floor(message), self.num_messages)
        return jnp.where(valid, message, NO_INDEX).astype(jnp.int32)

    def init(self, key: Key[Array, ""]) -> State:
        observation, state = self.inner.reset(key, self.params)
        return state, self._message(observation)

    def observe(self, state: State) -> Index:
        return state[1]

    def inner_step(self, key: Key[Array, ""], state: State, action: Index) -> tuple:
        digits = self.numbered_actions
        entries = jnp.unravel_index(action, digits.sizes) if len(digits.sizes) > 1 else [action]
        shifted = (entry + low if low else entry for entry, low in zip(entries, digits.lows, strict=True))
        return self.inner.step(key, state, spaces.value_of(self.action_space, shifted, jnp), self.params)

    def step(self, key: Key[Array, ""], state: State, action: Index) -> tuple[State, Transition]:
        observation, moved, reward, done, *rest = self.inner_step(key, state[0], action)
        message, reward, done = self._message(observation), jnp.reshape(reward, ()), jnp.reshape(done, ())
        if len(rest) == 1:  # A step of five values does not say why an episode ended.
            return (moved, message), Transition(state[1], action, reward, message, done)
        # An episode that terminates on its very last step has not been cut short.
        cut = jnp.logical_and(rest[0], jnp.logical_not(done))
        # Only a truncated episode's last observation is used. A terminal one may be out of `to_message`'s range.
        last = jnp.where(cut, self._message(rest[1]["final_observation"]), message)
        return (moved, message), Transition(state[1], action, reward, message, jnp.logical_or(done, cut), cut, last)


class _FiveValued:
    """An environment with the `step` that gymnax gave it before version 1."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def step(self, key: Key[Array, ""], state: State, action: Any, params: Any = None) -> tuple:
        moving, opening = jax.random.split(key)
        *moved, reward, done, info = self._inner.step_env(moving, state, action, params)
        with contextlib.suppress(AttributeError):  # Only gymnax's own keep their time limit apart.
            done = jnp.logical_or(done, self._inner.is_truncated(moved[1], params))
        fresh = list(self._inner.reset_env(opening, params))
        return *jax.tree.map(lambda new, old: jnp.where(done, new, old), fresh, moved), reward, done, info


def _with_five_values(environment: Any) -> Any:
    """A copy of its wrappers, if it has any, around a `_FiveValued`."""
    if "_env" not in vars(environment):
        return _FiveValued(environment)
    wrapper = object.__new__(type(environment))
    vars(wrapper).update(vars(environment), _env=_with_five_values(environment._env))
    return wrapper


def _explored(task: GymnaxEnvironment) -> spaces.Vectors:
    def step(state: State, key: Key[Array, ""]) -> tuple[State, Array]:
        acting, moving = jax.random.split(key)
        observation, moved, *_ = task.inner_step(moving, state, jax.random.randint(acting, (), 0, task.num_actions))
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, state), flattened(observation)

    def lane(key: Key[Array, ""]) -> Array:
        keys = jax.random.split(key, spaces.EXPLORED_STEPS // EXPLORING_LANES)
        observation, state = task.inner.reset(keys[0], task.params)
        return jnp.vstack([flattened(observation), jax.lax.scan(step, jax.tree.map(jnp.asarray, state), keys[1:])[1]])

    return np.concatenate(jax.jit(jax.vmap(lane))(jax.random.split(jax.random.key(0), EXPLORING_LANES)))


def from_gymnax(
    environment: Any,
    to_message: Callable[[Any], Index] | None = None,
    num_messages: int | None = None,
    params: Any = None,
    *,
    name: str | None = None,
) -> GymnaxEnvironment:
    """Wrap a gymnax environment with finitely many actions.

    Args:
        environment: itself or its name. Its `step` may give six values, or five as before gymnax 1.
        to_message: a JAX function from an observation to a message, from 0 to num_messages - 1. Without it the messages
            are chosen and printed, and the result's `encoder` is that choice.
        num_messages: not needed with `Bins` or another `encoder`.
        params: gymnax's. A parameter that is given as a list is an axis of a sweep's grid.
        name: for results and reports.
    """
    if to_message is not None and (num_messages := num_messages or getattr(to_message, "num_messages", None)) is None:
        raise ValueError("from_gymnax needs num_messages, unless the messages come from `Bins`.")
    inner = optional("gymnax", "gymnax").make(environment)[0] if isinstance(environment, str) else environment
    params = getattr(inner, "default_params", None) if params is None else params
    first = with_values(params, {field: values[0].item() for field, values in listed_fields(params).items()})
    name, actions = name or getattr(inner, "name", type(inner).__name__), inner.action_space(first)
    task = GymnaxEnvironment(name, inner, first, flattened, 1, actions, spaces.numbered_actions(actions, name))
    example, state = jax.eval_shape(lambda key: inner.reset(key, first), key := jax.random.key(0))
    try:
        jax.eval_shape(task.inner_step, key, state, np.int32(0))
    except (AttributeError, ValueError):  # It inherits a `step` that wants a `time` of its state, and gives six values.
        task = dataclasses.replace(task, inner=_with_five_values(inner))
    if to_message is None:
        example = jax.tree.map(lambda leaf: np.broadcast_to(0, leaf.shape), example)
        to_message = spaces.chosen_encoder(name, inner.observation_space(first), example, lambda: _explored(task))
        num_messages = to_message.num_messages
    return dataclasses.replace(task, params=params, to_message=to_message, num_messages=num_messages or 0)
